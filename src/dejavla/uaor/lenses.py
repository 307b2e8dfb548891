"""Lenses decode a layer's rows early, and tell how uncertain they are: from 0 (sure) to 1 (uniform).

Axes: W the stream's width, D action dimensions.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

TOP = 256
BINS = 64

Lens = Callable[[Tensor], Tensor]  # Rows [..., W] to float32 [...].


def entropy(logits: Tensor) -> Tensor:
    """Of the softmax over the last axis, divided by its largest possible value."""
    nats = torch.special.entr(logits.float().softmax(dim=-1)).sum(dim=-1)
    return (nats / math.log(logits.shape[-1])).clamp(max=1)


@dataclass(frozen=True, eq=False)
class VocabularyLens:
    """A language model's own final norm and output head. Only the likeliest words count."""

    norm: Callable[[Tensor], Tensor]
    head: Tensor  # [words, W]
    cap: float | None = None  # Gemma 2 squashes its logits into this range.

    def logits(self, rows: Tensor) -> Tensor:
        """The largest ones, float32 [..., at most TOP], in no order."""
        normalised = self.norm(rows)
        # Autocast would copy the whole head at every layer.
        with torch.autocast(rows.device.type, enabled=False):
            scores = nn.functional.linear(normalised.to(self.head.dtype), self.head)
            likeliest = scores.topk(min(TOP, len(self.head)), sorted=False).indices
            # Scored again, as half precision rounds a logit by more than entropies differ.
            logits = (self.head[likeliest].float() @ normalised.float()[..., None])[..., 0]
        return logits if self.cap is None else self.cap * torch.tanh(logits / self.cap)

    def __call__(self, rows: Tensor) -> Tensor:
        return entropy(self.logits(rows))


@dataclass(frozen=True, eq=False)
class BinLens:
    """For a backbone without a vocabulary: a linear head that puts each dimension of an action in a bin."""

    weight: Tensor  # [D * BINS, W]
    bias: Tensor  # [D * BINS]

    def logits(self, rows: Tensor) -> Tensor:
        """float32 [..., D, BINS]."""
        with torch.autocast(rows.device.type, enabled=False):
            flat = nn.functional.linear(_normalise(rows), self.weight, self.bias)
        return flat.unflatten(-1, (-1, BINS))

    def __call__(self, rows: Tensor) -> Tensor:
        return entropy(self.logits(rows)).mean(dim=-1)

    def surprise(self, rows: Tensor, bins: Tensor) -> Tensor:
        """The mean cross-entropy of rows [N, layers, W] about their actions' bins [N, D]."""
        return _cross_entropy(self.logits(rows), bins)


def action_bins(actions: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """int64 [..., D]: which of equal bins from `low` to `high` [D] each value falls in."""
    return (BINS * (actions - low) / (high - low).clamp(min=1e-9)).long().clamp(0, BINS - 1)


def marginal_lens(bins: Tensor, width: int) -> BinLens:
    """A head that ignores its rows and gives the frequencies of `bins` [N, D]: the one to beat."""
    counts = nn.functional.one_hot(bins, BINS).sum(dim=0) + 0.5
    bias = (counts / counts.sum(dim=-1, keepdim=True)).log().flatten()
    return BinLens(bias.new_zeros(len(bias), width), bias)


def fit_bin_lens(rows: Tensor, bins: Tensor, steps: int = 200, batch: int = 128) -> BinLens:
    """One head for all the layers of rows [N, layers, W], from the bins [N, D] of their actions."""
    features = _normalise(rows)
    # What the rows share is most of their length, and would slow the fit.
    mean, spread = features.mean(dim=(0, 1)), features.std(dim=(0, 1), correction=0).clamp(min=1e-3)
    features = (features - mean) / spread
    start = marginal_lens(bins, rows.shape[-1])
    weight, bias = nn.Parameter(start.weight), nn.Parameter(start.bias)
    # With few rows the head would learn them by heart, so it is held nearer to the frequencies.
    groups = [{"params": [weight], "weight_decay": 2048 / len(rows)}, {"params": [bias], "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, fused=True)
    draws = torch.randint(len(rows), (steps, batch), generator=torch.Generator().manual_seed(0))
    with torch.enable_grad():
        for step, chosen in enumerate(draws):
            for group in optimizer.param_groups:
                group["lr"] = min(0.02, len(rows) / 4096) * (1 - step / steps)
            logits = nn.functional.linear(features[chosen], weight, bias).unflatten(-1, (-1, BINS))
            _cross_entropy(logits, bins[chosen]).backward()
            optimizer.step()
            optimizer.zero_grad()
    folded = weight.detach() / spread
    return BinLens(folded, bias.detach() - folded @ mean)


def _normalise(rows: Tensor) -> Tensor:
    return nn.functional.layer_norm(rows.float(), rows.shape[-1:])


def _cross_entropy(logits: Tensor, bins: Tensor) -> Tensor:
    wanted = bins[:, None].expand(logits.shape[:-1])
    return nn.functional.cross_entropy(logits.flatten(0, -2), wanted.flatten())
