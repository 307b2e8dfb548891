"""The World Expert, and the two heads that teach it in training.

Axes: B batch, Q transition tokens, W their width, V cameras, C feature channels.
"""

import torch
from torch import Tensor, nn

from dejavla.methods.queries import Queries
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.nn.images import CELLS, FrameDecoder
from dejavla.nn.layers import mlp
from dejavla.nn.trunk import Geometry

WORLD = "world"
_PIXEL_CHANNELS = 32


class WorldExpert(Queries):
    def __init__(self, settings: UniMPASettings, geometry: Geometry) -> None:
        super().__init__(WORLD, settings.queries, settings.world_width, geometry)


class LatentHead(nn.Module):
    def __init__(self, settings: UniMPASettings, views: int) -> None:
        super().__init__()
        width, outputs = settings.world_width, CELLS // settings.queries * settings.feature_channels
        self.views = nn.ModuleList(mlp(width, 2 * width, outputs) for _ in range(views))

    def forward(self, transition: Tensor) -> Tensor:
        """[B, Q, W] to future features [B, V, 16, C]."""
        return torch.stack(
            [view(transition).view(len(transition), CELLS, -1) for view in self.views], 1
        ).float()


class PixelHead(nn.Module):
    def __init__(self, settings: UniMPASettings, views: int) -> None:
        super().__init__()
        self.views = views
        self.cells = nn.Linear(settings.world_width, views * CELLS // settings.queries * _PIXEL_CHANNELS)
        if settings.has_visual_bank:
            self.experience = nn.Linear(settings.memory_width, views * CELLS * _PIXEL_CHANNELS)
        self.decoder = FrameDecoder(views, _PIXEL_CHANNELS, settings.pixel_size)

    def forward(self, transition: Tensor, retrieved: Tensor | None) -> Tensor:
        """[B, Q, W] and a visual bank value for each, to future pictures [B, V, size, size, 3]."""
        cells = self.cells(transition).unflatten(2, (self.views, -1)).transpose(1, 2)
        cells = cells.reshape(len(transition), self.views, CELLS, _PIXEL_CHANNELS)
        if retrieved is not None:
            cells = cells + self.experience(retrieved).view(cells.shape)
        return self.decoder(cells)
