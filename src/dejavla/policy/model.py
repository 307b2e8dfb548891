"""One backbone and its methods, joined into a flow-matching policy.

Axes: B batch, G noise draws for each observation, H chunk length, A action width, F = A, padded as the
backbone needs, plus the widths of the methods' channels, which follow in the order of the methods.
With several robots, A is the folded robot's width (see `backbones/fleet.py`).
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dejavla.backbones import BACKBONES, Inputs, Layout
from dejavla.backbones.base import ACTIONS, CONTEXT, Spans
from dejavla.backbones.fleet import Folding
from dejavla.methods import METHODS, Method
from dejavla.methods.base import Contribution, Figures, Sample
from dejavla.nn import flow
from dejavla.nn.layers import masked_mean, widen
from dejavla.nn.trunk import Block, Cache, Tap, run_trunk
from dejavla.policy.gate import Gate
from dejavla.policy.guidance import Guide, guided_velocity
from dejavla.policy.settings import PolicySettings
from dejavla.schema import Floats

# Shown the context before it runs. It may return a tap, which then holds the state of that one call.
Watch = Callable[[Block, Spans], Tap | None]


@dataclass(frozen=True)
class Encoded:
    """All that does not depend on the noisy actions, computed once for each chunk."""

    contributions: list[Contribution]  # One for each method.
    outputs: dict[str, Tensor]
    cache: Cache
    gates: dict[str, Tensor]  # Of the blocks that the actions read through one.
    robots: Tensor | None = None  # As in `Inputs`.


class Model(nn.Module):
    def __init__(self, settings: PolicySettings, layout: Layout) -> None:
        super().__init__()
        self.layout = layout
        self.flow_steps = settings.flow_steps
        self.backbone = BACKBONES[settings.backbone](getattr(settings, settings.backbone), layout.folded)
        self.folding = Folding(layout.fleet)
        self.robots: nn.Embedding | None = None  # Tells the actions whose they are.
        if layout.members:
            blank = torch.zeros(len(layout.members), self.backbone.expert.width)
            self.robots = nn.Embedding.from_pretrained(blank, freeze=False)
        self.methods: list[Method] = []
        for name in settings.methods:
            self.methods.append(METHODS[name](getattr(settings, name), layout, self.backbone))
            self.add_module(name, self.methods[-1])
        gated = settings.methods if self.backbone.pretrained else []
        self.gates: Any = nn.ModuleDict({name: Gate(self.backbone) for name in gated})

    def save_files(self, folder: Path) -> None:
        """All but the weights that it needs in order to be built again without a network."""
        self.backbone.save_files(folder)
        for method in self.methods:
            method.save_files(folder)

    def policy_parts(self) -> list[nn.Module]:
        """What the policy's stage trains, but for the backbone's `frozen_parts`."""
        return [
            self.backbone,
            self.gates,
            *([] if self.robots is None else [self.robots]),
            *(part for method in self.methods for part in method.policy_parts()),
        ]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def widths(self) -> list[int]:
        """The parts of F: the actions, then each method's channel."""
        return [self.backbone.action_width, *(method.channel_width for method in self.methods)]

    def prompt(self, instructions: Sequence[str], states: Floats, recalled: Mapping[str, Any]) -> Tensor:
        """`Inputs.text`, on the CPU, for B instructions at scaled states [B, S]."""
        if self.backbone.pretrained:
            for method in self.methods:
                instructions = method.instruct(recalled[method.name], instructions)
        return self.backbone.prompt(instructions, states)

    def encode(self, inputs: Inputs, watch: Watch | None = None) -> Encoded:
        contributions = [method.contribute(inputs, self.backbone) for method in self.methods]
        added = [block for contribution in contributions for block in contribution.blocks]
        prefix = {
            name: block for contribution in contributions for name, block in contribution.prefix.items()
        }
        for_context, for_actions = {}, {}
        for number, gate in enumerate(self.gates.values()):
            contribution = contributions[number] = gate.admit(contributions[number])
            for name in contribution.prefix:
                for_context[name] = gate.for_context()
            for name in [*contribution.prefix, *(block.name for block in contribution.blocks)]:
                for_actions[name] = gate.for_actions()
        context = _reading(self.backbone.context(inputs), list(prefix), for_context)
        if watch is not None:
            context = replace(context, tap=watch(context, self.backbone.spans(inputs, context)))
        return Encoded(contributions, *run_trunk([context, *added], prefix), for_actions, inputs.robots)

    def source(self, encoded: Encoded, noise: Tensor) -> Tensor:
        """Where the flow starts, given unit noise [B, G, H, F]."""
        for contribution in encoded.contributions:
            if contribution.shift is not None:
                shift = self.folding.actions(contribution.shift, encoded.robots)
                noise = noise + widen(shift, noise.shape[-1])[:, None]
        return noise

    def denoise(self, encoded: Encoded, noisy: Tensor, time: Tensor, timing: Tensor | None = None) -> Tensor:
        """Estimate the clean chunks [B, G, H, F] from noisy ones at flow times [B, G]."""
        actions, *channels = noisy.split(self.widths, dim=-1)
        timing = self.backbone.timing(time) if timing is None else timing
        tokens = self.backbone.embed_actions(self.folding.hide_padding(actions, encoded.robots), timing)
        if self.robots is not None:
            tokens = tokens + self.robots(encoded.robots)[:, None, None].to(tokens.dtype)
        for contribution in encoded.contributions:
            if contribution.action_bias is not None:
                tokens = tokens + contribution.action_bias[:, None]
        blocks = [self.backbone.action_block(tokens, timing, encoded.cache[CONTEXT])]
        gates = dict(encoded.gates)
        readers: dict[str, Callable[[Tensor], Tensor]] = {
            ACTIONS: lambda hidden: self.backbone.estimate(hidden, actions, time)
        }
        for method, contribution, channel in zip(self.methods, encoded.contributions, channels, strict=True):
            if method.channel_width:
                blocks.append(method.embed_channel(contribution, channel, time))
                readers[blocks[-1].name] = method.read_channel
                if self.backbone.pretrained:
                    gates[blocks[-1].name] = self.gates[method.name].for_actions()
        names = [*encoded.cache, *readers]
        blocks = [_reading(block, names, gates if block.name == ACTIONS else {}) for block in blocks]
        outputs, _ = run_trunk(blocks, encoded.cache)
        return torch.cat([read(outputs[name]) for name, read in readers.items()], dim=-1)

    def sample(
        self, inputs: Inputs, noise: Tensor, watch: Watch | None = None, guide: Guide | None = None
    ) -> Tensor:
        """Scaled chunks [B, G, H, F], one for each draw of noise."""
        encoded = self.encode(inputs, watch)
        steps = self.flow_steps
        times = (torch.arange(steps, 0, -1, device=noise.device) / steps)[:, None, None]
        timings = self.backbone.timing(times)

        def velocity(noisy: Tensor, time: float) -> Tensor:
            step, draws = round((1 - time) * steps), noisy.shape[:2]
            timing = timings[step].expand(*draws, *timings.shape[3:])
            denoise = partial(self.denoise, encoded, time=times[step].expand(draws), timing=timing)
            if guide is not None:
                return guided_velocity(guide, denoise, noisy, time)
            return flow.velocity_towards(denoise(noisy), noisy, time)

        given = [
            widen(self.folding.actions(each.chunk, inputs.robots), self.widths[0])
            for each in encoded.contributions
            if each.chunk is not None
        ]
        if given and not any(self.widths[1:]):
            return given[0][:, None].expand_as(noise)
        chunks = flow.integrate(velocity, self.source(encoded, noise), steps)
        if given:
            chunks[..., : self.widths[0]] = given[0][:, None]
        return chunks

    def figures(self, sample: Sample, draws: int, progress: float) -> Figures:
        """The losses of a batch. Encoding costs most, so each observation serves several noise draws."""
        # Steps past the end repeat the last real one, so that padding cannot act through the noisy input.
        last_real = (sample.valid.cumsum(dim=1) - 1)[..., None].expand_as(sample.chunk)
        channels = [method.channel_targets(sample) for method in self.methods if method.channel_width]
        chunk = self.folding.actions(sample.chunk.gather(1, last_real), sample.inputs.robots)
        clean = torch.cat([widen(chunk, self.widths[0]), *channels], dim=-1)[:, None]
        encoded = self.encode(sample.inputs)
        time = flow.draw_times((len(clean), draws), clean.device)
        noise = torch.randn(len(clean), draws, *clean.shape[2:], device=clean.device)
        noisy = flow.interpolate(clean, self.source(encoded, noise), time[..., None, None])
        error, *channel_errors = (
            (self.denoise(encoded, noisy, time) - clean).square().split(self.widths, dim=-1)
        )
        error = self.folding.weigh(self.backbone.flow_errors(error, time), sample.inputs.robots)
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


def _reading(block: Block, names: Sequence[str], gates: Mapping[str, Tensor]) -> Block:
    """The block, set to read the others of these names. Those in `gates` it reads through their gate."""
    direct = [name for name in names if name != block.name and name not in gates]
    return replace(block, reads=tuple(direct), gates=gates)
