"""Real-time chunking (Black, Galliker and Levine, 2025): steer a new chunk to agree with the one that runs.

Axes: B batch, G noise draws, H chunk length, A action width, F = A plus padding and the methods' channels.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dejavla.backbones.scaling import Scaling
from dejavla.control import Overlap
from dejavla.nn import flow
from dejavla.schema import Floats

_LARGEST_GAIN = 5.0


class Guide(NamedTuple):
    target: Tensor  # [B, H, A], scaled.
    weights: Tensor  # [B, H]


def overlap_weights(chunk: int, queued: int, delay: int) -> Floats:
    """[H]: 1 for the rows that will run meanwhile, falling exponentially to 0 at the end of the queue."""
    share = ((queued - np.arange(chunk)) / (queued - min(delay, queued) + 1)).clip(0, 1)
    return (share * np.expm1(share) / (math.e - 1)).astype(np.float32)


def guide_towards(overlap: Overlap, state: Floats, scaling: Scaling, device: torch.device) -> Guide:
    """A batch of one. Targets that are relative to the state are expressed against the present `state`."""
    chunk, queued = len(scaling.chunk.centre), len(overlap.queued)
    target = scaling.scale_chunk(np.pad(overlap.queued, ((0, chunk - queued), (0, 0)), "edge"), state)
    parts = target, overlap_weights(chunk, queued, overlap.delay)
    return Guide(*(torch.from_numpy(part).to(device)[None] for part in parts))


def guided_velocity(guide: Guide, denoise: Callable[[Tensor], Tensor], noisy: Tensor, time: float) -> Tensor:
    """The velocity at `noisy` [B, G, H, F], bent by the weighted miss of the clean chunk ahead."""
    with torch.enable_grad():
        point = noisy.detach().requires_grad_()
        clean = denoise(point)
        actions = clean[..., : guide.target.shape[-1]]
        miss = (guide.target[:, None] - actions.detach()) * guide.weights[:, None, :, None]
        # Given a vector to pull back, PyTorch would import SymPy in the first guided chunk and miss ticks.
        (pull,) = torch.autograd.grad((actions * miss).sum(), point)
    gain = min(_LARGEST_GAIN, (time**2 + (1 - time) ** 2) / max(time * (1 - time), 1e-9))
    return flow.velocity_towards(clean.detach(), noisy, time) - gain * pull
