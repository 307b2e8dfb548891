"""Flow matching on a straight path: time 1 is the source (noise), time 0 is the data."""

from collections.abc import Callable

import torch
from torch import Tensor


def draw_times(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Beta(1.5, 1), which favours the noisy end, kept away from 0."""
    return 0.001 + 0.999 * torch.rand(shape, device=device) ** (1 / 1.5)


def interpolate(clean: Tensor, source: Tensor, time: Tensor) -> Tensor:
    return time * source + (1 - time) * clean


def velocity_towards(clean: Tensor, noisy: Tensor, time: Tensor | float) -> Tensor:
    """The velocity, source minus data, of the path through `noisy` that ends at `clean`."""
    return (noisy - clean) / time


def integrate(velocity: Callable[[Tensor, float], Tensor], source: Tensor, steps: int) -> Tensor:
    """Euler steps from the source to the data."""
    point = source
    for step in range(steps):
        point = point - velocity(point, 1 - step / steps) / steps
    return point
