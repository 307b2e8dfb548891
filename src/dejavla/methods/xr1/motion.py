"""The motion branch: codes for a chunk of actions, and a copy of the action expert that decodes them.

Axes: B batch, G noise draws, H chunk length, A and S the folded robot's action and state widths, M codes,
D a code's width, W the transformers' width.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dejavla.backbones.base import ACTIONS, CONTEXT, Backbone, Layout
from dejavla.backbones.fleet import Folding
from dejavla.methods.xr1.borrowing import action_side, duplicate
from dejavla.methods.xr1.codebook import CodeHead
from dejavla.methods.xr1.settings import STRIDES, XR1Settings
from dejavla.methods.xr1.vision import small_geometry
from dejavla.nn import flow
from dejavla.nn.layers import masked_mean, widen
from dejavla.nn.trunk import Block, Cache, Stream, causal_mask, run_trunk

_KERNELS = (5, 3, 3)
_DRAWS = 2
_STEPS = 10


class Motions(NamedTuple):
    chunk: Tensor  # [B, H, joint A], scaled. Steps past the episode's end hold still.
    valid: Tensor  # bool [B, H]
    state: Tensor  # [B, S], scaled.
    robot: Tensor  # int64 [B]


class _CausalConvolution(nn.Module):
    """Each output covers the steps up to the end of its own stride."""

    def __init__(self, width: int, kernel: int, stride: int) -> None:
        super().__init__()
        self.kernel, self.stride = kernel, stride
        self.mix = nn.Linear(kernel * width, width)

    def forward(self, steps: Tensor) -> Tensor:
        padded = nn.functional.pad(steps, (0, 0, self.kernel - self.stride, -steps.shape[1] % self.stride))
        mixed = self.mix(padded.unfold(1, self.kernel, self.stride).flatten(2))
        return nn.functional.mish(nn.functional.layer_norm(mixed, mixed.shape[-1:]))


class MotionBranch(nn.Module):
    started: Tensor  # Its decoder has taken the action expert's weights.

    def __init__(self, settings: XR1Settings, count: int, layout: Layout, backbone: Backbone) -> None:
        super().__init__()
        width, robot, robots = settings.width, layout.fleet.folded, len(layout.fleet)
        self.folding = Folding(layout.fleet)
        self.actions = nn.Linear(robot.action_dim, width)
        self.robots = nn.Parameter(torch.randn(robots, width))  # The same numbers move each in its own way.
        self.convolutions = nn.Sequential(
            *(_CausalConvolution(width, *sizes) for sizes in zip(_KERNELS, STRIDES, strict=True))
        )
        self.places = nn.Parameter(0.3 * torch.randn(count, width))
        self.encoder = Stream(small_geometry(settings), width, 2 * width)
        self.head = CodeHead(width, count, settings.code_dim)

        self.codes, self.state = nn.Linear(settings.code_dim, width), nn.Linear(robot.state_dim + 1, width)
        self.given_places = nn.Parameter(0.3 * torch.randn(count + 1, width))
        self.reader = Stream(backbone.expert.geometry, width, 2 * width, output=False)
        self.decoder = duplicate(action_side(backbone))
        self.register_buffer("started", torch.tensor(False))

    def encode(self, motions: Motions) -> Tensor:
        """Latents [B, M, D]."""
        steps = self.actions(self.folding.actions(motions.chunk, motions.robot))
        tokens = self.convolutions(steps + 0.3 * self.robots[motions.robot, None].to(steps.dtype))
        tokens = tokens + self.places.to(tokens.dtype)
        mask = causal_mask(tokens.shape[1], 1, tokens.device)
        outputs, _ = run_trunk([Block("codes", self.encoder, tokens[:, None], mask=mask)])
        return self.head(outputs["codes"][:, 0])

    def loss(self, motions: Motions, codes: Tensor) -> Tensor:
        clean = self._clean(motions)
        time = flow.draw_times((len(clean), _DRAWS), clean.device)
        noise = torch.randn(len(clean), _DRAWS, *clean.shape[2:], device=clean.device)
        noisy = flow.interpolate(clean, noise, time[..., None, None])
        errors = (self._denoise(motions, self._given(motions, codes), noisy, time) - clean).square()
        return self._mean(self.decoder.flow_errors(errors, time), motions)

    def decoding_error(self, motions: Motions, codes: Tensor) -> Tensor:
        """The mean squared error of chunks that are sampled from pure noise and codes [B, M, D]."""
        clean, given = self._clean(motions), self._given(motions, codes)

        def velocity(noisy: Tensor, time: float) -> Tensor:
            estimate = self._denoise(motions, given, noisy, noisy.new_full(noisy.shape[:2], time))
            return flow.velocity_towards(estimate, noisy, time)

        noise = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).to(clean.device)
        return self._mean((flow.integrate(velocity, noise, _STEPS) - clean).square(), motions)

    def _clean(self, motions: Motions) -> Tensor:
        return widen(self.folding.actions(motions.chunk, motions.robot), self.decoder.action_width)[:, None]

    def _mean(self, errors: Tensor, motions: Motions) -> Tensor:
        return masked_mean(self.folding.weigh(errors, motions.robot), motions.valid[:, None, :, None])

    def _given(self, motions: Motions, codes: Tensor) -> Cache:
        """The codes and the state, which take the context's place."""
        # One more input, since a robot may have no state.
        state = self.state(nn.functional.pad(motions.state, (0, 1)))
        state = state + self.robots[motions.robot].to(state.dtype)
        tokens = torch.cat([self.codes(codes), state[:, None]], dim=1) + self.given_places.to(state.dtype)
        return run_trunk([Block(CONTEXT, self.reader, tokens[:, None])])[1]

    def _denoise(self, motions: Motions, given: Cache, noisy: Tensor, time: Tensor) -> Tensor:
        """Clean chunks [B, G, H, padded A] from noisy ones at flow times [B, G]."""
        expert, timing = self.decoder, self.decoder.timing(time)
        tokens = expert.embed_actions(self.folding.hide_padding(noisy, motions.robot), timing)
        block = replace(expert.action_block(tokens, timing, given[CONTEXT]), reads=(CONTEXT,))
        return expert.estimate(run_trunk([block], given)[0][ACTIONS], noisy, time)
