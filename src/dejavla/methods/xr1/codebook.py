"""The quantiser, and the loss that aligns its two users.

Axes: B batch, M codes, D a code's width, K rows of the codebook.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

_GAIN = 8.0  # Rows have unit scale. Without it, AdamW's small steps would leave them behind the encoders.
_CODEBOOK_WEIGHT = 0.25
_PATIENCE = 20  # Updates without use, after which a row is seeded again.


class Codes(NamedTuple):
    vectors: Tensor  # [B, M, D]: the nearest rows, through which gradients pass straight to the encoder.
    indices: Tensor  # int64 [B, M]
    loss: Tensor


class CodeHead(nn.Module):
    """Hidden tokens [B, M, W] to latents, float32 [B, M, D].

    Each channel is standardised. Equal codes minimise the alignment loss, and this rules them out.
    """

    def __init__(self, width: int, count: int, code_dim: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(width, width), nn.Tanh(), nn.Linear(width, code_dim, bias=False)
        )
        self.standardise = nn.BatchNorm1d(count * code_dim, eps=1e-8, affine=False)

    def forward(self, hidden: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            latents = self.layers(hidden.float())
            return self.standardise(latents.flatten(1)).view_as(latents)


class Codebook(nn.Module):
    seeds: Tensor
    idle: Tensor

    def __init__(self, size: int, code_dim: int) -> None:
        super().__init__()
        self.learned = nn.Parameter(torch.zeros(size, code_dim))
        self.register_buffer("seeds", torch.randn(size, code_dim))
        self.register_buffer("idle", torch.full((size,), _PATIENCE))

    @property
    def rows(self) -> Tensor:
        """[K, D]."""
        return self.seeds + _GAIN * self.learned

    def distances(self, latents: Tensor) -> Tensor:
        """Squared, from latents [..., D] to every row: [..., K]. In bf16, near rows would tie."""
        with torch.autocast(latents.device.type, enabled=False):
            rows = self.rows.detach()
            return latents.square().sum(-1, keepdim=True) - 2 * latents @ rows.T + rows.square().sum(-1)

    def forward(self, latents: Tensor) -> Codes:
        indices = self.distances(latents.detach()).argmin(dim=-1)
        nearest = nn.functional.embedding(indices, self.rows)
        commitment = (latents - nearest.detach()).square().mean()
        loss = commitment + _CODEBOOK_WEIGHT * (latents.detach() - nearest).square().mean()
        return Codes(nearest.detach() + (latents - latents.detach()), indices, loss)

    @torch.no_grad()
    def reseed(self, latents: Tensor) -> None:
        """Move the rows that have long been idle, or were never used, to some of the latents [N, D]."""
        drawn = latents[torch.randint(len(latents), self.idle.shape, device=latents.device)]
        dead = self.idle >= _PATIENCE
        self.seeds.copy_(torch.where(dead[:, None], self.seeds + drawn - self.rows, self.seeds))
        self.idle.masked_fill_(dead, 0).add_(1)
        self.idle.index_fill_(0, self.distances(latents).argmin(dim=-1), 0)


def alignment(motion: Tensor, vision: Tensor) -> Tensor:
    """KL(motion || vision) between softmaxes over the last axis of logits [B, M, ...]: a mean over codes."""
    taught, learned = motion.log_softmax(dim=-1), vision.log_softmax(dim=-1)
    return (taught.exp() * (taught - learned)).sum(dim=-1).mean()


def redundancy(latents: Tensor) -> Tensor:
    """The mean squared correlation between the channels of standardised latents [B, M, D].

    It is about 1 / k if they span k dimensions. Without it, the branches meet the alignment by filling every
    channel with one number, or by shrinking below the norm's floor.
    """
    with torch.autocast(latents.device.type, enabled=False):
        moments = torch.einsum("bmi,bmj->mij", latents, latents) / len(latents)
        return moments.square().mean() + 2 * (1 - moments.diagonal(dim1=1, dim2=2)).square().mean()


def posterior_logits(codebook: Codebook, latents: Tensor) -> Tensor:
    """[B, M, K]: nearer rows are likelier."""
    distances = codebook.distances(latents)
    return -distances / distances.detach().std().clamp(min=1e-6)


def usage(indices: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """How many rows the indices use, and their perplexity."""
    shares = indices.flatten().bincount(minlength=size) / indices.numel()
    return (shares > 0).sum().float(), torch.special.entr(shares).sum().exp()
