"""One pass of the model for the chunks of any number of episodes.

Methods need do nothing for it: what they recall is joined by its shape.

Axes: B batch, G noise draws, H chunk length, F the width of the noise.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dejavla.backbones import Inputs
from dejavla.nn.trunk import KeyValues
from dejavla.policy.guidance import Guide
from dejavla.policy.hardware import computing_in
from dejavla.policy.model import Model
from dejavla.policy.reinjecting import Reinjector
from dejavla.schema import Floats
from dejavla.uaor.trigger import Draw


class Query(NamedTuple):
    """One episode's part in a pass, as a batch of one."""

    instruction: str
    inputs: Inputs  # But for the text, which is padded for the whole batch.
    noise: Tensor  # [1, G, H, F]
    guide: Guide | None
    draw: Draw | None = None  # If UAOR is on.

    @property
    def form(self) -> Hashable:
        """Queries of one form can share a pass."""
        return _form(self[1:])


class Sampled(NamedTuple):
    chunks: Floats  # [G, H, F], scaled.
    notes: dict[str, Any]  # Plain values for the trace.


def sample_together(
    model: Model, dtype: torch.dtype, queries: Sequence[Query], uaor: Reinjector | None = None
) -> list[Sampled]:
    """The queries must be of one form."""
    is_guided = queries[0].guide is not None
    # Guidance differentiates, which tensors made in inference mode do not allow. Joining copies them.
    with torch.inference_mode(not is_guided), torch.no_grad(), computing_in(dtype, model.device):
        parts = [query[1:] for query in queries]
        inputs, noise, guide, draw = _join(parts) if is_guided or len(parts) > 1 else parts[0]
        instructions = [query.instruction for query in queries]
        text = model.prompt(instructions, inputs.state.cpu().numpy(), inputs.recalled)
        inputs = inputs._replace(text=text.to(noise.device))
        if uaor is None or draw is None:
            return [Sampled(each, {}) for each in model.sample(inputs, noise, guide=guide).cpu().numpy()]
        chunks, trace = uaor.sample(inputs, noise, draw, guide)
        return list(map(Sampled, chunks.cpu().numpy(), uaor.notes(trace)))


def _form(value: Any) -> Hashable:
    if isinstance(value, Tensor) and value.shape[:1] == (1,):
        return value.shape, value.dtype
    if isinstance(value, KeyValues) and value.groups == 1:
        return KeyValues
    if isinstance(value, dict):
        return tuple((name, _form(part)) for name, part in value.items())
    if isinstance(value, tuple):
        return type(value), *map(_form, value)
    return value if isinstance(value, str | int | float | None) else id(value)


def _join(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, Tensor):
        return torch.cat(list(values)) if first.shape[:1] == (1,) else first.clone()
    if isinstance(first, KeyValues) and first.groups == 1:
        return _join_keys(values)
    if isinstance(first, dict):
        return {name: _join([value[name] for value in values]) for name in first}
    if isinstance(first, tuple):
        return getattr(first, "_make", tuple)(map(_join, zip(*values, strict=True)))
    return first


def _join_keys(blocks: Sequence[KeyValues]) -> KeyValues:
    """Shorter memories are padded, and the padding is hidden."""
    length, valid = max(block.length for block in blocks), None

    def padded(layer: Sequence[Tensor]) -> Tensor:
        return torch.cat([nn.functional.pad(part, (0, 0, 0, length - part.shape[2])) for part in layer])

    keys = [padded(layer) for layer in zip(*(block.keys for block in blocks), strict=True)]
    values = [padded(layer) for layer in zip(*(block.values for block in blocks), strict=True)]
    if any(block.valid is not None or block.length < length for block in blocks):
        valid = keys[0].new_zeros(len(blocks), length, dtype=torch.bool)
        for row, block in enumerate(blocks):
            valid[row, : block.length] = True if block.valid is None else block.valid[0]
    return replace(blocks[0], length=length, valid=valid, keys=keys, values=values)
