"""Small parts that several networks use."""

import math

import torch
from torch import Tensor, nn


def mlp(inputs: int, hidden: int, outputs: int, *, start_at_zero: bool = False) -> nn.Sequential:
    last = zero_linear(hidden, outputs) if start_at_zero else nn.Linear(hidden, outputs)
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), last)


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def sinusoids(values: Tensor, width: int, shortest: float, longest: float) -> Tensor:
    """Embed values [...] as [..., width]: sines, then cosines, of periods spaced geometrically."""
    periods = shortest * (longest / shortest) ** torch.linspace(0, 1, width // 2, device=values.device)
    angles = values[..., None] * (2 * math.pi / periods)
    return torch.cat([angles.sin(), angles.cos()], dim=-1)


def masked_mean(values: Tensor, valid: Tensor) -> Tensor:
    """The mean of the entries where `valid`, which broadcasts to `values`, is set; 0 if there are none."""
    valid = valid.expand_as(values)
    return torch.where(valid, values, 0).sum() / valid.sum().clamp(min=1)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Attention of query [B, heads, Q, D] over key and value [B, heads, K, D].

    `mask` is bool, broadcasts to [B, heads, Q, K], and leaves every query at least one key.
    """
    if query.device.type != "cpu" or not query.requires_grad:
        return nn.functional.scaled_dot_product_attention(query, key, value, mask)
    # On short bf16 sequences the fused CPU kernel trains about five times slower than this.
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    if mask is not None:
        scores = scores + torch.where(mask, 0.0, -math.inf).to(scores.dtype)
    return scores.softmax(dim=-1) @ value
