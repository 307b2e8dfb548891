"""One backbone and its methods, joined into a flow-matching policy.

Axes: B batch, G noise draws for each observation, H chunk length, A action width, F = A plus the
widths of the methods' channels, which follow the actions in the order of the methods.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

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

    @property
    def widths(self) -> list[int]:
        """The parts of F: the actions, then each method's channel."""
        return [self.layout.robot.action_dim, *(method.channel_width for method in self.methods)]

    def encode(self, inputs: Inputs) -> Encoded:
        contributions = [method.contribute(inputs, self.backbone) for method in self.methods]
        added = [block for contribution in contributions for block in contribution.blocks]
        prefix = {
            name: block for contribution in contributions for name, block in contribution.prefix.items()
        }
        context = replace(self.backbone.context(inputs), reads=tuple(prefix))
        return Encoded(contributions, *run_trunk([context, *added], prefix))

    def source(self, encoded: Encoded, noise: Tensor) -> Tensor:
        """Where the flow starts, given unit noise [B, G, H, F]."""
        for contribution in encoded.contributions:
            if contribution.shift is not None:
                noise = noise + nn.functional.pad(contribution.shift, (0, sum(self.widths[1:])))[:, None]
        return noise

    def denoise(self, encoded: Encoded, noisy: Tensor, time: Tensor) -> Tensor:
        """Estimate the clean chunks [B, G, H, F] from noisy ones at flow times [B, G]."""
        actions, *channels = noisy.split(self.widths, dim=-1)
        tokens = self.backbone.embed_actions(actions, time)
        for contribution in encoded.contributions:
            if contribution.action_bias is not None:
                tokens = tokens + contribution.action_bias[:, None]
        blocks = [Block(ACTIONS, self.backbone.expert, tokens)]
        readers: dict[str, Callable[[Tensor], Tensor]] = {ACTIONS: self.backbone.read_actions}
        for method, contribution, channel in zip(self.methods, encoded.contributions, channels, strict=True):
            if method.channel_width:
                blocks.append(method.embed_channel(contribution, channel, time))
                readers[blocks[-1].name] = method.read_channel
        names = [*encoded.cache, *readers]
        blocks = [
            replace(block, reads=tuple(name for name in names if name != block.name)) for block in blocks
        ]
        outputs, _ = run_trunk(blocks, encoded.cache)
        return torch.cat([read(outputs[name]) for name, read in readers.items()], dim=-1)

    def sample(self, inputs: Inputs, noise: Tensor) -> Tensor:
        """Scaled chunks [B, G, H, F], one for each draw of noise."""
        encoded = self.encode(inputs)

        def velocity(noisy: Tensor, time: float) -> Tensor:
            clean = self.denoise(encoded, noisy, noisy.new_full(noisy.shape[:2], time))
            return flow.velocity_towards(clean, noisy, time)

        given = [each.chunk for each in encoded.contributions if each.chunk is not None]
        if given and not any(self.widths[1:]):
            return given[0][:, None].expand_as(noise)
        chunks = flow.integrate(velocity, self.source(encoded, noise), self.flow_steps)
        if given:
            chunks[..., : self.widths[0]] = given[0][:, None]
        return chunks

    def figures(self, sample: Sample, draws: int, progress: float) -> Figures:
        """The losses of a batch. Encoding costs most, so each observation serves several noise draws."""
        # Steps past the end repeat the last real one, so that padding cannot act through the noisy input.
        last_real = (sample.valid.cumsum(dim=1) - 1)[..., None].expand_as(sample.chunk)
        channels = [method.channel_targets(sample) for method in self.methods if method.channel_width]
        clean = torch.cat([sample.chunk.gather(1, last_real), *channels], dim=-1)[:, None]
        encoded = self.encode(sample.inputs)
        time = flow.draw_times((len(clean), draws), clean.device)
        noise = torch.randn(len(clean), draws, *clean.shape[2:], device=clean.device)
        noisy = flow.interpolate(clean, self.source(encoded, noise), time[..., None, None])
        error, *channel_errors = (
            (self.denoise(encoded, noisy, time) - clean).square().split(self.widths, dim=-1)
        )
        figures = {"loss_action": masked_mean(error, sample.valid[:, None, :, None])}
        for method, contribution, missed in zip(
            self.methods, encoded.contributions, channel_errors, strict=True
        ):
            if method.channel_width:
                figures[f"loss_{method.channel_name}"] = missed.mean()
            blocks = method.training_blocks(sample, contribution)
            outputs = encoded.outputs | (run_trunk(blocks, encoded.cache)[0] if blocks else {})
            figures |= method.figures(sample, contribution, outputs, progress)
        return figures
