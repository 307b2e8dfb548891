"""Convolutional picture encoders and decoders.

Axes: B batch, V views, C channels. They use no batch or group norm: the first ties samples to each
other, and the second costs more than the convolutions on a CPU.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

GRID = 4
CELLS = GRID * GRID


def to_planes(pictures: Tensor) -> Tensor:
    """uint8 [..., height, width, 3] to float [all leading axes, 3, height, width] from -2 to 2."""
    device = pictures.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    return pictures.flatten(0, -4).permute(0, 3, 1, 2).to(dtype).sub_(128).div_(64)


def shift_at_random(pictures: Tensor, reach: int) -> Tensor:
    """Move each picture of [B, height, width, 3] by up to `reach` pixels each way. Its borders wrap round."""
    batch, _, width, _ = pictures.shape
    values = pictures.flatten(1)
    margin = 3 * reach * (width + 1)
    # Rolled as one long row, a picture moves in a single copy.
    ring = torch.cat([values[:, values.shape[1] - margin :], values, values[:, :margin]], dim=1)
    down, right = torch.randint(2 * reach + 1, (batch, 2), device=pictures.device).T
    moved = ring.unfold(1, values.shape[1], 3)[
        torch.arange(batch, device=pictures.device), down * width + right
    ]
    return moved.view(pictures.shape)


def pool(planes: Tensor, size: int) -> Tensor:
    """Average [N, C, height, width] down to `size` a side."""
    if planes.is_mps:  # It pools only where the sizes divide.
        return pool_by_products(planes, size)
    return nn.functional.adaptive_avg_pool2d(planes, size)


def pool_by_products(planes: Tensor, size: int) -> Tensor:
    """Pooling is linear, so its matrix for each axis is a pooled identity."""
    down, across = (
        nn.functional.adaptive_avg_pool1d(torch.eye(length), size).to(planes) for length in planes.shape[-2:]
    )
    return down.T @ planes @ across


def shrink(pictures: Tensor, size: int) -> Tensor:
    """uint8 [..., height, width, 3] to float [..., size, size, 3] from 0 to 1."""
    planes = pictures.flatten(0, -4).permute(0, 3, 1, 2).float()
    small = pool(planes, size) / 255
    return small.permute(0, 2, 3, 1).unflatten(0, pictures.shape[:-3])


def to_pictures(values: Tensor) -> Tensor:
    """float from 0 to 1 back to uint8."""
    return (values.float().clamp(0, 1) * 255).round().to(torch.uint8)


def conv(inputs: int, outputs: int, kernel: int, stride: int) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, kernel, stride, padding=(kernel - stride + 1) // 2)
    nn.init.kaiming_normal_(layer.weight)
    assert layer.bias is not None
    nn.init.zeros_(layer.bias)
    return layer


def convolve_colours(layer: nn.Conv2d, planes: Tensor) -> Tensor:
    """Apply a first layer with brightness damped: it varies far more than colour, and would hide it."""
    weight = 3 * (layer.weight - 0.9 * layer.weight.mean(dim=1, keepdim=True))
    return nn.functional.conv2d(planes, weight, layer.bias, layer.stride, layer.padding)


class ConvStem(nn.Module):
    """Patches of 4 px, then a halving for each further entry of `channels`, pooled to `grid` a side."""

    def __init__(self, channels: Sequence[int], grid: int) -> None:
        super().__init__()
        self.grid = grid
        layers: list[nn.Module] = [conv(3, channels[0], 4, 4), nn.SiLU()]
        for inputs, outputs in pairwise(channels):
            layers += [conv(inputs, outputs, 3, 2), nn.SiLU()]
        self.layers = nn.Sequential(*layers)

    def forward(self, pictures: Tensor) -> Tensor:
        """uint8 [..., height, width, 3] to [..., grid, grid, C]."""
        features = self.layers(to_planes(pictures))
        if features.shape[-1] != self.grid:
            features = pool(features, self.grid)
        return features.permute(0, 2, 3, 1).unflatten(0, pictures.shape[:-3])


class Keypoints(nn.Module):
    """Where in a picture each of several learned colour patterns lies, to a fraction of a pixel.

    A few numbers cannot memorise a scene, so they find small objects where a deep stem learns the
    demonstrations by heart.
    """

    def __init__(self, count: int, channels: int = 16) -> None:
        super().__init__()
        self.patterns = conv(3, channels, 4, 2)
        self.mixture = nn.Parameter(0.35 * torch.randn(count, channels))

    def forward(self, pictures: Tensor) -> Tensor:
        """uint8 [B, size, size, 3] to coordinates from -4 to 4, [B, 2 * count]."""
        found = convolve_colours(self.patterns, to_planes(pictures)).relu_()
        mixture = (2 * self.mixture).to(found.dtype).expand(len(found), -1, -1)
        heat = torch.bmm(mixture, found.flatten(2)).softmax(dim=-1)  # [B, count, places]
        line = torch.linspace(-4, 4, found.shape[-1], device=found.device)
        return (heat @ torch.cartesian_prod(line, line)).flatten(1)


class FrameDecoder(nn.Module):
    """Draws each view from a 4 x 4 grid of features, as a change to that view's mean picture."""

    backdrop: Tensor

    def __init__(self, views: int, channels: int, size: int, hidden: int = 48) -> None:
        super().__init__()
        self.register_buffer("backdrop", torch.full((views, size, size, 3), 0.5))
        self.places = nn.Parameter(torch.zeros(views, CELLS, 4 * hidden))
        self.enlarge = nn.Linear(channels, 4 * hidden)
        self.blend = conv(hidden, 2 * hidden, 3, 1)
        self.paint = nn.Linear(2 * hidden, 3 * (size // (2 * GRID)) ** 2)
        nn.init.zeros_(self.paint.weight)
        nn.init.zeros_(self.paint.bias)

    def forward(self, features: Tensor) -> Tensor:
        """[B, V, 16, C] to float [B, V, size, size, 3], from 0 to 1."""
        cells = self.enlarge(features)
        cells = nn.functional.silu(cells + self.places.to(cells.dtype))
        fine = _tile(cells.view(-1, GRID, GRID, cells.shape[-1]), 2)
        fine = nn.functional.silu(self.blend(fine.permute(0, 3, 1, 2))).permute(0, 2, 3, 1)
        change = _tile(self.paint(fine), self.backdrop.shape[1] // (2 * GRID))
        return self.backdrop + change.unflatten(0, features.shape[:2]) / 4


def _tile(cells: Tensor, side: int) -> Tensor:
    """[N, rows, columns, side*side*C] to [N, rows*side, columns*side, C]."""
    count, rows, columns, _ = cells.shape
    patches = cells.reshape(count, rows, columns, side, -1).transpose(2, 3)
    return patches.reshape(count, rows * side, columns * side, -1)


class FrameAutoencoder(nn.Module):
    """Learns 4 x 4 features of each view from which the view can be drawn again."""

    mean: Tensor
    spread: Tensor

    def __init__(self, views: int, channels: int, size: int) -> None:
        super().__init__()
        self.stem = ConvStem((16, 32, 64), GRID)
        self.squeeze = nn.Linear(64, channels)
        self.decoder = FrameDecoder(views, channels, size)
        self.register_buffer("mean", torch.zeros(views, CELLS, channels))
        self.register_buffer("spread", torch.ones(views, 1, channels))

    def encode(self, pictures: Tensor) -> Tensor:
        """uint8 [B, V, height, width, 3] to [B, V, 16, C]."""
        return self.squeeze(self.stem(pictures).flatten(2, 3))

    def standardise_on(self, pictures: Tensor) -> None:
        features = self.encode(pictures).float()
        self.mean.copy_(features.mean(dim=0))
        spread = (features - self.mean).square().mean(dim=(0, 2)).sqrt()[:, None]
        self.spread.copy_(spread.clamp(min=1e-3))

    def features(self, pictures: Tensor) -> Tensor:
        """As `encode`, with zero mean and unit variance over the pictures given to `standardise_on`."""
        return (self.encode(pictures).float() - self.mean) / self.spread
