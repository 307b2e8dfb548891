"""The trunk: streams of tokens, each with its own weights, that meet in attention.

Axes: B batch, G groups, T tokens, W a stream's width, H heads, D head size. The groups of a block are
alternatives that share what they read and never see each other, such as several noise draws for one
observation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function
from torch.utils.checkpoint import checkpoint

from dejavla.nn.layers import attend, rotate, turns
from dejavla.nn.streams import Geometry, Modulation, Stream, Style, modulate

__all__ = [
    "Block",
    "Cache",
    "Geometry",
    "KeyValues",
    "Stream",
    "Style",
    "Tap",
    "causal_mask",
    "run_after",
    "run_trunk",
]


class Tap(Protocol):
    """Follows one block through one call of the trunk. Tensors are [B, G*T, W].

    A layer that ends at the keys has no feed-forward step, and calls neither method.
    """

    def feed_forward(self, depth: int, normed: Tensor, output: Tensor) -> Tensor:
        """Given that step's input and output, what to add to the residual stream."""

    def after_layer(self, depth: int, hidden: Tensor) -> None:
        """Shown the residual stream after the whole layer."""


@dataclass(frozen=True)
class Block:
    """Tokens on their way through a stream. They see each other and the blocks named in `reads`."""

    name: str
    stream: Stream
    tokens: Tensor  # [B, G, T, W]
    reads: tuple[str, ...] = ()
    valid: Tensor | None = None  # bool [B, T]; padding is hidden from every other token.
    mask: Tensor | None = None  # bool [T, T], row sees column, where the block is not fully connected.
    positions: Tensor | None = None  # int64 [B, T], for a stream with rotary positions.
    modulation: Tensor | None = None  # [B, G, 2 * layers + 1, 3, W], for a stream with adaptive norms.
    # Further blocks to read, each in a softmax of its own whose result is scaled by a gate [layers, H].
    gates: Mapping[str, Tensor] = field(default_factory=dict)
    tap: Tap | None = None


@dataclass(frozen=True)
class KeyValues:
    """What later blocks need in order to read a block."""

    groups: int
    length: int
    valid: Tensor | None  # bool [B, T]
    # For each layer [B, key heads, G*T, D], or empty where the block offers none.
    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)


Cache = Mapping[str, KeyValues]


# Training skips the trunk in a pass that only counts the entries of masks.
@wrap_torch_function(lambda blocks, cache=None: (blocks[0].tokens,))
def run_trunk(blocks: Sequence[Block], cache: Cache | None = None) -> tuple[dict[str, Tensor], Cache]:
    """Run blocks side by side. They may read each other and whatever `cache` holds.

    Returns the normalised output [B, G, T, W] of each block that has one, and a new cache with them added.
    """
    known = dict(cache or {})
    for block in blocks:
        known[block.name] = KeyValues(block.tokens.shape[1], block.tokens.shape[2], block.valid)
    passes = [_Pass(block, known) for block in blocks]
    for depth in range(blocks[0].stream.geometry.layers):
        queries = [each.offer(depth) for each in passes]
        for each, query in zip(passes, queries, strict=True):
            if query is not None:
                each.advance(depth, query)
    return {each.block.name: each.output() for each in passes if each.block.stream.output}, known


class _Pass:
    """One block within one call of the trunk."""

    def __init__(self, block: Block, known: Cache) -> None:
        self.block, self._known = block, known
        self._hidden = block.tokens.flatten(1, 2)
        self._masks: dict[tuple[str, ...], Tensor | None] = {}  # By the names of the blocks that are seen.
        self._turns = self._turns_from_zero = None
        if block.positions is not None:
            positions, size = (
                block.positions.repeat(1, block.tokens.shape[1]),
                block.stream.geometry.head_size,
            )
            self._turns = turns(positions, size)
            if block.stream.style.crossing:
                self._turns_from_zero = turns(positions - positions[:, :1], size)

    def offer(self, depth: int) -> Tensor | None:
        """Put this layer's keys and values where others find them. Returns its queries, if it has any."""
        stream, own = self.block.stream, self._known[self.block.name]
        if depth % stream.style.stride:
            key = value = self._hidden.new_empty(0)
            query = []
        else:
            layer = stream.layer(depth)
            key, value, *query = layer.heads(self._hidden, self._modulation(2 * depth))
            key = key if layer.crosses else rotate(key, self._turns)
        own.keys.append(key)
        own.values.append(value)
        return query[0] if query else None

    def advance(self, depth: int, query: Tensor) -> None:
        if self.block.stream.recompute and torch.is_grad_enabled():
            self._hidden = checkpoint(self._layer, depth, self._hidden, query, use_reentrant=False)
        else:
            self._hidden = self._layer(depth, self._hidden, query)
        if self.block.tap is not None:
            self.block.tap.after_layer(depth, self._hidden)

    def output(self) -> Tensor:
        return modulate(self.block.stream.norm(self._hidden), self._modulation(-1)).view(
            self.block.tokens.shape
        )

    def _modulation(self, norm: int) -> Modulation:
        return None if self.block.modulation is None else self.block.modulation[:, :, norm]

    def _layer(self, depth: int, hidden: Tensor, query: Tensor) -> Tensor:
        block, known = self.block, self._known
        layer = block.stream.layer(depth)
        names = tuple([name for name in (*block.reads, block.name) if known[name].keys[depth].numel()])
        keys = _joined([known[name].keys[depth] for name in names])
        values = _joined([known[name].values[depth] for name in names])
        if layer.crosses:
            keys, values = layer.read(keys, values)
        rotated = rotate(query, self._turns_from_zero if layer.crosses else self._turns)
        attended = attend(rotated, keys, values, self._mask(names))
        for name, gate in block.gates.items():
            attended = attended + self._through_gate(depth, query, name, gate[depth, :, None, None])
        by = self._modulation(2 * depth), self._modulation(2 * depth + 1)
        blend = None if block.tap is None else partial(block.tap.feed_forward, depth)
        return layer.update(hidden, attended, by, blend)

    def _through_gate(self, depth: int, query: Tensor, name: str, gate: Tensor) -> Tensor:
        source, mask = self._known[name], self._mask((name,))
        if mask is not None:  # A row may have nothing to read there.
            sees = mask.any(dim=-1, keepdim=True)
            mask, gate = mask | ~sees, gate * sees
        return gate.to(query.dtype) * attend(query, source.keys[depth], source.values[depth], mask)

    def _mask(self, names: tuple[str, ...]) -> Tensor | None:
        if names not in self._masks:
            sources = [self._known[name] for name in names]
            self._masks[names] = _mask(self.block, sources, ends_with_itself=names[-1] == self.block.name)
        return self._masks[names]


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim=2)


def run_after(block: Block, earlier: KeyValues | None) -> tuple[Tensor, KeyValues]:
    """Run a block of one group as the continuation of `earlier`, all of which it sees.

    Returns its output [B, T, W], and the keys and values of both together.
    """
    cache = {} if earlier is None else {f"earlier {block.name}": earlier}
    outputs, known = run_trunk([replace(block, reads=tuple(cache))], cache)
    joined = known[block.name]
    if earlier is not None:
        keys = [torch.cat(pair, dim=2) for pair in zip(earlier.keys, joined.keys, strict=True)]
        values = [torch.cat(pair, dim=2) for pair in zip(earlier.values, joined.values, strict=True)]
        joined = KeyValues(1, earlier.length + joined.length, None, keys, values)
    return outputs[block.name][:, 0], joined


def causal_mask(spans: int, length: int, device: torch.device) -> Tensor:
    """bool [T, T] for so many spans of `length` tokens. A span sees itself and those before it."""
    span = torch.arange(spans * length, device=device) // length
    return span[:, None] >= span


def _mask(block: Block, sources: Sequence[KeyValues], *, ends_with_itself: bool) -> Tensor | None:
    """bool [B or 1, 1, G*T or 1, keys of all sources], or None where everything is visible."""
    within = block.mask if ends_with_itself else None
    if within is None and all(source.valid is None and source.groups == 1 for source in sources):
        return None
    batch, groups, length, _ = block.tokens.shape
    device = block.tokens.device
    if within is None and all(source.groups == 1 for source in sources):  # All queries see the same.
        everything = [torch.ones(batch, each.length, dtype=torch.bool, device=device) for each in sources]
        seen = torch.cat(
            [
                whole if each.valid is None else each.valid.expand_as(whole)
                for each, whole in zip(sources, everything, strict=True)
            ],
            dim=1,
        )[:, None, None]
        return seen | ~seen.any(dim=-1, keepdim=True) if ends_with_itself else seen
    rows = batch if any(source.valid is not None for source in sources) else 1
    query_group = torch.arange(groups * length, device=device)[:, None] // length
    parts = []
    for source in sources:
        key_group = torch.arange(source.groups * source.length, device=device) // source.length
        visible = ((key_group == query_group) | (source.groups == 1)).expand(rows, -1, -1)
        if source.valid is not None:
            visible = visible & source.valid.repeat(1, source.groups)[:, None]
        parts.append(visible)
    if within is not None:
        parts[-1] = parts[-1] & within.repeat(groups, groups)
    if ends_with_itself:  # Padding still sees itself, which keeps its softmax finite.
        parts[-1] = parts[-1] | torch.eye(groups * length, dtype=torch.bool, device=device)
    return torch.cat(parts, dim=-1)[:, None]
