"""One backbone and its methods, joined into a flow-matching policy.

Axes: B batch, G noise draws for each observation, H chunk length, A action width.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dejavla.backbones import BACKBONES, Inputs, Layout
from dejavla.backbones.base import ACTIONS
from dejavla.methods import METHODS, Method
from dejavla.methods.base import Contribution, Figures, Sample
from dejavla.nn import flow
from dejavla.nn.layers import masked_mean
from dejavla.nn.trunk import Block, Cache, run_trunk
from dejavla.policy.settings import PolicySettings


@dataclass(frozen=True)
class Encoded:
    """All that does not depend on the noisy actions, computed once for each chunk."""

    contributions: list[Contribution]  # One for each method.
    outputs: dict[str, Tensor]
    cache: Cache


class Model(nn.Module):
    def __init__(self, settings: PolicySettings, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.flow_steps = settings.flow_steps
        self.backbone = BACKBONES[settings.backbone](getattr(settings, settings.backbone), layout)
        self.methods: list[Method] = []
        for name in settings.methods:
            self.methods.append(METHODS[name](getattr(settings, name), layout, self.backbone))
            self.add_module(name, self.methods[-1])

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def encode(self, inputs: Inputs) -> Encoded:
        contributions = [method.contribute(inputs, self.backbone) for method in self.methods]
        added = [block for contribution in contributions for block in contribution.blocks]
        return Encoded(contributions, *run_trunk([self.backbone.context(inputs), *added]))

    def source(self, encoded: Encoded, noise: Tensor) -> Tensor:
        """Where the flow starts, given unit noise [B, G, H, A]."""
        for contribution in encoded.contributions:
            if contribution.shift is not None:
                noise = noise + contribution.shift[:, None]
        return noise

    def denoise(self, encoded: Encoded, noisy: Tensor, time: Tensor) -> Tensor:
        """Estimate the clean chunks [B, G, H, A] from noisy ones at flow times [B, G]."""
        tokens = self.backbone.embed_actions(noisy, time)
        for contribution in encoded.contributions:
            if contribution.action_bias is not None:
                tokens = tokens + contribution.action_bias[:, None]
        block = Block(ACTIONS, self.backbone.expert, tokens, reads=tuple(encoded.cache))
        return self.backbone.read_actions(run_trunk([block], encoded.cache)[0][ACTIONS])

    def sample(self, inputs: Inputs, noise: Tensor) -> Tensor:
        """Scaled chunks [B, G, H, A], one for each draw of noise."""
        encoded = self.encode(inputs)
        for contribution in encoded.contributions:
            if contribution.chunk is not None:
                return contribution.chunk[:, None].expand_as(noise)

        def velocity(noisy: Tensor, time: float) -> Tensor:
            clean = self.denoise(encoded, noisy, noisy.new_full(noisy.shape[:2], time))
            return flow.velocity_towards(clean, noisy, time)

        return flow.integrate(velocity, self.source(encoded, noise), self.flow_steps)

    def figures(self, sample: Sample, draws: int, progress: float) -> Figures:
        """The losses of a batch. Encoding costs most, so each observation serves several noise draws."""
        # Steps past the end repeat the last real one, so that padding cannot act through the noisy input.
        last_real = (sample.valid.cumsum(dim=1) - 1)[..., None].expand_as(sample.chunk)
        clean = sample.chunk.gather(1, last_real)[:, None]
        encoded = self.encode(sample.inputs)
        time = flow.draw_times((len(clean), draws), clean.device)
        noise = torch.randn(len(clean), draws, *clean.shape[2:], device=clean.device)
        noisy = flow.interpolate(clean, self.source(encoded, noise), time[..., None, None])
        error = (self.denoise(encoded, noisy, time) - clean).square()
        figures = {"loss_action": masked_mean(error, sample.valid[:, None, :, None])}
        for method, contribution in zip(self.methods, encoded.contributions, strict=True):
            figures |= method.figures(sample, contribution, encoded.outputs, progress)
        return figures
