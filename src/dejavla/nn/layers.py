"""Small parts that several networks use."""

import math

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

_ROTARY_BASE = 10_000.0


def mlp(inputs: int, hidden: int, outputs: int, *, start_at_zero: bool = False) -> nn.Sequential:
    last = zero_linear(hidden, outputs) if start_at_zero else nn.Linear(hidden, outputs)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), last)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def widen(values: Tensor, width: int) -> Tensor:
    """Pad the last axis with zeros."""
    return nn.functional.pad(values, (0, width - values.shape[-1]))


def sinusoids(values: Tensor, width: int, shortest: float, longest: float) -> Tensor:
    """Embed values [...] as [..., width]: sines, then cosines, of periods spaced geometrically."""
    dtype = torch.promote_types(values.dtype, torch.float32)
    periods = shortest * (longest / shortest) ** torch.linspace(
        0, 1, width // 2, dtype=dtype, device=values.device
    )
    angles = values[..., None] * (2 * math.pi / periods)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


@wrap_torch_function(lambda values, valid: (values, valid))  # Lets training count over a split batch.
def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of the entries where `valid`, which broadcasts to `values`, is set; 0 if there are none."""
    valid = valid.expand_as(values)
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)


def turns(positions: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines [B, 1, T, size] by which `rotate` encodes positions [B, T]."""
    angles = positions[:, None, :, None] / _ROTARY_BASE ** (
        torch.arange(0, size, 2, device=positions.device) / size
    )
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat([cosines, cosines], dim=-1), torch.cat([-sines, sines], dim=-1)


def rotate(heads: Tensor, by: tuple[Tensor, Tensor] | None) -> Tensor:
    """Rotary positions on [B, heads, T, D]. Channel j pairs with j + D/2."""
    if by is None:
        return heads
    return (heads * by[0] + heads.roll(heads.shape[-1] // 2, dims=-1) * by[1]).to(heads.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attention of query [B, heads, Q, D] over key and value [B, key heads, K, D].

    `mask` is bool, broadcasts to [B, heads, Q, K], and leaves every query at least one key. If consecutive
    heads share their keys, it is [B or 1, 1, Q or 1, K].
    """
    batch, heads, count, size = query.shape
    sharing = heads // key.shape[1]
    if sharing > 1:  # They become further queries of one head, so that no key is copied.
        query = query.reshape(batch, -1, sharing * count, size)
        mask = mask if mask is None or mask.shape[2] == 1 else mask.repeat(1, 1, sharing, 1)
    # On short bf16 sequences the fused CPU kernel trains about five times slower than plain products.
    # A GPU's fused kernels share out their work by heads and queries, and here would leave most of it idle.
    if query.requires_grad if query.device.type == "cpu" else sharing > 1:
        scores = (query * size**-0.5) @ key.mT
        if mask is not None:
            scores = scores + torch.where(mask, 0.0, -math.inf).to(scores.dtype)
        attended = scores.softmax(dim=-1) @ value
    else:
        attended = nn.functional.scaled_dot_product_attention(query, key, value, mask)
    return attended.reshape(batch, heads, count, -1)
