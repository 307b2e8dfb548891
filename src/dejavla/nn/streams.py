"""Streams: the trunk's sets of transformer weights. One layer class serves every backbone.

Axes: B batch, G groups, T tokens, W a stream's width, H heads, D head size.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Geometry:
    """What all streams of a trunk must agree on."""

    layers: int
    heads: int
    head_size: int
    heads_per_key: int = 1  # Query heads that share their keys and values.

    @property
    def key_heads(self) -> int:
        return self.heads // self.heads_per_key


@dataclass(frozen=True, kw_only=True)
class Style:
    """How a stream's layers are built. The default is the cheapest to train from scratch."""

    norm: Literal["plain", "layer", "rms", "adaptive"] = (
        "plain"  # The last is RMS, set by `Block.modulation`.
    )
    epsilon: float = 1e-5
    activation: Literal["silu", "gelu"] = "silu"
    gated: bool = False  # Half of the feed-forward step's expansion gates the other half.
    biases: Literal["expand", "all", "none"] = "expand"
    crossing: tuple[
        int, ...
    ] = ()  # Layers that attend only to what the block reads, by their own maps of it.
    stride: int = 1  # It has a layer at every so many depths of the trunk.

    def make_norm(self, width: int) -> Callable[[Tensor], Tensor]:
        if self.norm == "plain":  # A linear layer always follows, so a learned gain would only add time.
            return partial(functional.layer_norm, normalized_shape=(width,), eps=self.epsilon)
        if self.norm == "layer":
            return nn.LayerNorm(width, self.epsilon)
        return nn.RMSNorm(width, self.epsilon, elementwise_affine=self.norm == "rms")


# A scale, a shift and a gate, [B, G, 3, W], for each group's tokens.
Modulation = Tensor | None


def modulate(tokens: Tensor, by: Modulation) -> Tensor:
    """Scale and shift normalised tokens [B, G*T, W]."""
    if by is None:
        return tokens
    return (tokens.unflatten(1, (by.shape[1], -1)) * (1 + by[:, :, :1]) + by[:, :, 1:2]).flatten(1, 2)


def _add(tokens: Tensor, branch: Tensor, by: Modulation) -> Tensor:
    if by is None:
        return tokens + branch
    return tokens + (branch.unflatten(1, (by.shape[1], -1)) * by[:, :, 2:]).flatten(1, 2)


class Layer(nn.Module):
    def __init__(
        self, geometry: Geometry, style: Style, width: int, hidden: int, *, keys_only: bool, crosses: bool
    ) -> None:
        super().__init__()
        self.geometry, self.style = geometry, style
        self.keys_only, self.crosses = keys_only, crosses
        key_heads, size, bias = (
            0 if crosses else geometry.key_heads,
            geometry.head_size,
            style.biases == "all",
        )
        self._split = [key_heads, key_heads] + ([] if keys_only else [geometry.heads])
        self.before_attention = style.make_norm(width)
        self.project = nn.Linear(width, sum(self._split) * size, bias=bias)
        if crosses:
            self.read_keys = nn.Linear(geometry.key_heads * size, geometry.key_heads * size, bias=bias)
            self.read_values = nn.Linear(geometry.key_heads * size, geometry.key_heads * size, bias=bias)
        if not keys_only:
            self.mix = nn.Linear(geometry.heads * size, width, bias=bias)
            self.before_feed_forward = style.make_norm(width)
            self.expand = nn.Linear(width, (1 + style.gated) * hidden, bias=style.biases != "none")
            self.contract = nn.Linear(hidden, width, bias=bias)

    def heads(self, tokens: Tensor, by: Modulation = None) -> tuple[Tensor, ...]:
        """Tokens [B, G*T, W] to key, value and, if the layer has one, query: each [B, its heads, G*T, D]."""
        projected = self.project(modulate(self.before_attention(tokens), by))
        parts = projected.unflatten(-1, (-1, self.geometry.head_size)).split(self._split, dim=2)
        return tuple(part.transpose(1, 2) for part in parts)

    def read(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Another stream's keys and values, as a layer that crosses sees them."""

        def mapped(linear: nn.Module, heads: Tensor) -> Tensor:
            return linear(heads.transpose(1, 2).flatten(2)).unflatten(2, (heads.shape[1], -1)).transpose(1, 2)

        return mapped(self.read_keys, keys), mapped(self.read_values, values)

    def update(
        self,
        tokens: Tensor,
        attended: Tensor,
        by: tuple[Modulation, Modulation] = (None, None),
        blend: Callable[[Tensor, Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Add what the tokens attended to, then the feed-forward step, whose output `blend` may replace."""
        tokens = _add(tokens, self.mix(attended.transpose(1, 2).flatten(2)), by[0])
        normed = modulate(self.before_feed_forward(tokens), by[1])
        expanded = self.expand(normed)
        if self.style.gated:
            gate, linear = expanded.chunk(2, dim=-1)
            output = self.contract(self._activate(gate) * linear)
        else:
            output = self.contract(self._activate(expanded))
        return _add(tokens, output if blend is None else blend(normed, output), by[1])

    def _activate(self, values: Tensor) -> Tensor:
        if self.style.activation == "gelu":
            return functional.gelu(values, approximate="tanh")
        return functional.silu(values)


_FROM_SCRATCH = Style()


class Stream(nn.Module):
    """One set of weights. Without `output` it is only read by others, so its last layer ends at the keys."""

    def __init__(
        self,
        geometry: Geometry,
        width: int,
        hidden: int,
        *,
        output: bool = True,
        style: Style = _FROM_SCRATCH,
    ) -> None:
        super().__init__()
        self.geometry, self.style = geometry, style
        self.width, self.hidden = width, hidden
        self.output = output
        self.recompute = False  # In training, keep only each layer's input and work the rest out again.
        count = geometry.layers // style.stride
        self.layers = nn.ModuleList(
            Layer(
                geometry,
                style,
                width,
                hidden,
                keys_only=not output and number == count - 1,
                crosses=number in style.crossing,
            )
            for number in range(count)
        )
        if output:
            self.norm = style.make_norm(width)

    def layer(self, depth: int) -> Layer:
        layer = self.layers[depth // self.style.stride]
        assert isinstance(layer, Layer)
        return layer
