"""The trunk: streams of tokens, each with its own weights, that meet in attention.

Axes: B batch, G groups, T tokens, W a stream's width, H heads, D head size. The groups of a block are
alternatives that share what they read and never see each other, such as several noise draws for one
observation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from dejavla.nn.layers import attend


@dataclass(frozen=True)
class Geometry:
    """What all streams of a trunk must agree on."""

    layers: int
    heads: int
    head_size: int


class _Layer(nn.Module):
    def __init__(self, geometry: Geometry, width: int, hidden: int, *, keys_only: bool) -> None:
        super().__init__()
        self.geometry = geometry
        self.keys_only = keys_only
        inner = geometry.heads * geometry.head_size
        self.project = nn.Linear(width, (2 if keys_only else 3) * inner, bias=False)
        if not keys_only:
            self.mix = nn.Linear(inner, width, bias=False)
            self.expand = nn.Linear(width, hidden)
            self.contract = nn.Linear(hidden, width, bias=False)

    def heads(self, tokens: Tensor) -> tuple[Tensor, ...]:
        """Tokens [B, G*T, W] to key, value and, if the layer has one, query: each [B, H, G*T, D]."""
        projected = self.project(_normalise(tokens))
        split = projected.unflatten(-1, (-1, self.geometry.heads, self.geometry.head_size))
        return tuple(part.transpose(1, 2) for part in split.unbind(2))

    def update(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + self.mix(attended.transpose(1, 2).flatten(2))
        return tokens + self.contract(nn.functional.silu(self.expand(_normalise(tokens))))


def _normalise(tokens: Tensor) -> Tensor:
    # A linear layer always follows, so a learned gain would add time and nothing else.
    return nn.functional.layer_norm(tokens, tokens.shape[-1:])


class Stream(nn.Module):
    """One set of weights. Without `output` it is only read by others, so its last layer ends at the keys."""

    def __init__(self, geometry: Geometry, width: int, hidden: int, *, output: bool = True) -> None:
        super().__init__()
        self.geometry = geometry
        self.width = width
        self.output = output
        self.layers = nn.ModuleList(
            _Layer(geometry, width, hidden, keys_only=not output and depth == geometry.layers - 1)
            for depth in range(geometry.layers)
        )

    def layer(self, depth: int) -> _Layer:
        layer = self.layers[depth]
        assert isinstance(layer, _Layer)
        return layer


@dataclass(frozen=True)
class Block:
    """Tokens on their way through a stream. They see each other and the blocks named in `reads`."""

    name: str
    stream: Stream
    tokens: Tensor  # [B, G, T, W]
    reads: tuple[str, ...] = ()
    valid: Tensor | None = None  # bool [B, T]; padding is hidden from every other token.
    mask: Tensor | None = None  # bool [T, T], row sees column, where the block is not fully connected.


@dataclass(frozen=True)
class KeyValues:
    """What later blocks need in order to read a block."""

    groups: int
    length: int
    valid: Tensor | None  # bool [B, T]
    keys: list[Tensor] = field(default_factory=list)  # For each layer [B, H, G*T, D].
    values: list[Tensor] = field(default_factory=list)


Cache = Mapping[str, KeyValues]


def run_trunk(blocks: Sequence[Block], cache: Cache | None = None) -> tuple[dict[str, Tensor], Cache]:
    """Run blocks side by side. They may read each other and whatever `cache` holds.

    Returns the normalised output [B, G, T, W] of each block that has one, and a new cache with them added.
    """
    known = dict(cache or {})
    for block in blocks:
        known[block.name] = KeyValues(block.tokens.shape[1], block.tokens.shape[2], block.valid)
    sources = [[known[name] for name in (*block.reads, block.name)] for block in blocks]
    masks = [_mask(block, seen) for block, seen in zip(blocks, sources, strict=True)]
    hidden = [block.tokens.flatten(1, 2) for block in blocks]

    for depth in range(blocks[0].stream.geometry.layers):
        queries = {}
        for number, block in enumerate(blocks):
            key, value, *query = block.stream.layer(depth).heads(hidden[number])
            known[block.name].keys.append(key)
            known[block.name].values.append(value)
            if query:
                queries[number] = query[0]
        for number, asked in queries.items():
            keys = torch.cat([source.keys[depth] for source in sources[number]], dim=2)
            values = torch.cat([source.values[depth] for source in sources[number]], dim=2)
            attended = attend(asked, keys, values, masks[number])
            hidden[number] = blocks[number].stream.layer(depth).update(hidden[number], attended)

    outputs = {
        block.name: _normalise(tokens).view(block.tokens.shape)
        for block, tokens in zip(blocks, hidden, strict=True)
        if block.stream.output
    }
    return outputs, known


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


def _mask(block: Block, sources: Sequence[KeyValues]) -> Tensor | None:
    """bool [B or 1, 1, G*T, keys of all sources], or None where everything is visible."""
    if block.mask is None and all(source.valid is None and source.groups == 1 for source in sources):
        return None
    batch, groups, length, _ = block.tokens.shape
    device = block.tokens.device
    rows = batch if any(source.valid is not None for source in sources) else 1
    query_group = torch.arange(groups * length, device=device)[:, None] // length
    parts = []
    for source in sources:
        key_group = torch.arange(source.groups * source.length, device=device) // source.length
        visible = ((key_group == query_group) | (source.groups == 1)).expand(rows, -1, -1)
        if source.valid is not None:
            visible = visible & source.valid.repeat(1, source.groups)[:, None]
        parts.append(visible)
    if block.mask is not None:
        parts[-1] = parts[-1] & block.mask.repeat(groups, groups)
    # Padding still sees itself, which keeps its softmax finite.
    parts[-1] = parts[-1] | torch.eye(groups * length, dtype=torch.bool, device=device)
    return torch.cat(parts, dim=-1)[:, None]
