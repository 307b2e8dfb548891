"""The SigLIP vision tower, as one more stream of the trunk.

Axes: N pictures, T patches, W width.
"""

import torch
from torch import Tensor, nn

from dejavla.nn.trunk import Block, Geometry, Stream, Style, run_trunk
from dejavla.settings import Count, Positive, Settings


class TowerSizes(Settings):
    layers: Count
    width: Count
    hidden: Count
    heads: Count
    patch: Count
    grid: Count  # Patches a side for which it has learned positions.
    resolution: Count  # Pixels a side that it is given.
    epsilon: Positive = 1e-6


class Tower(nn.Module):
    def __init__(self, sizes: TowerSizes) -> None:
        super().__init__()
        self.sizes, self.width = sizes, sizes.width
        self.side = sizes.resolution // sizes.patch
        self.patches = nn.Linear(3 * sizes.patch**2, sizes.width)
        self.places = nn.Embedding.from_pretrained(torch.zeros(sizes.grid**2, sizes.width), freeze=False)
        style = Style(norm="layer", epsilon=sizes.epsilon, activation="gelu", biases="all")
        geometry = Geometry(sizes.layers, sizes.heads, sizes.width // sizes.heads)
        self.stream = Stream(geometry, sizes.width, sizes.hidden, style=style)

    def forward(self, pictures: Tensor) -> Tensor:
        """Pictures [N, size, size, 3] of any size, from 0 to 255, to [N, T, W] in reading order."""
        side, patch, pixels = self.side, self.sizes.patch, pictures.float()
        if pixels.shape[1] != self.sizes.resolution:
            planes = pixels.permute(0, 3, 1, 2)
            pixels = nn.functional.interpolate(planes, self.sizes.resolution, mode="bilinear").permute(
                0, 2, 3, 1
            )
        pixels = pixels[:, : side * patch, : side * patch] / 127.5 - 1
        squares = (
            pixels.reshape(-1, side, patch, side, 3 * patch).transpose(2, 3).reshape(len(pixels), side**2, -1)
        )
        line = torch.arange(side, device=pixels.device) * self.sizes.grid // side
        tokens = self.patches(squares).float() + self.places(
            (line[:, None] * self.sizes.grid + line).flatten()
        )
        return run_trunk([Block("patches", self.stream, tokens[:, None])])[0]["patches"][:, 0]
