"""The vision branch: codes for the change between two pictures of one camera.

Axes: B batch, T cells of a picture, C their channels, M codes, D a code's width, W the transformers' width.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dejavla.methods.xr1.codebook import CodeHead
from dejavla.methods.xr1.settings import XR1Settings
from dejavla.nn.images import CELLS, GRID, ConvStem, FrameDecoder, Keypoints, pool, shift_at_random, shrink
from dejavla.nn.layers import mlp
from dejavla.nn.trunk import Block, Geometry, Stream, run_trunk

_SIDE = 6  # Cells that the encoder reads, along a side.
_KEYPOINTS = 16
_HEADS = 4
_MOVING_QUANTILE = 0.8
_LEAST_CHANGE = 0.01  # Of the range of a colour. In a clean render, less than a fifth of the picture moves.
_MOVING_WEIGHT = 0.9
_COVER_GAIN = 8.0


def small_geometry(settings: XR1Settings) -> Geometry:
    return Geometry(settings.layers, _HEADS, settings.width // _HEADS)


class Seen(NamedTuple):
    cells: Tensor  # [B, 6, 6, W]
    points: Tensor  # [B, 2 * keypoints]


class VisionBranch(nn.Module):
    started: Tensor  # Its tower has taken the backbone's weights, if that has one.

    def __init__(self, settings: XR1Settings, count: int, tower: nn.Module | None) -> None:
        super().__init__()
        width, geometry, self.pixel_size = settings.width, small_geometry(settings), settings.pixel_size
        channels = [settings.channels * factor for factor in (1, 2, 4)]
        self.tower = ConvStem(channels, _SIDE) if tower is None else tower
        self.narrow = nn.Linear(channels[-1] if tower is None else tower.width, width)  # type: ignore[arg-type]
        self.keypoints = Keypoints(_KEYPOINTS)
        self.pair_cells, self.pair_points = nn.Linear(2 * width, width), mlp(4 * _KEYPOINTS, width, width)
        self.places = nn.Parameter(0.3 * torch.randn(_SIDE**2 + 1, width))
        self.queries = nn.Parameter(0.3 * torch.randn(count, width))
        self.reader = Stream(geometry, width, 2 * width, output=False)
        self.encoder = Stream(geometry, width, 2 * width)
        self.head = CodeHead(width, count, settings.code_dim)

        self.summary = mlp(count * settings.code_dim, 2 * width, width)
        self.canvas_places = nn.Parameter(0.3 * torch.randn(CELLS, width))
        self.decoder = Stream(geometry, width, 2 * width)
        self.painter = FrameDecoder(2, width, settings.pixel_size)  # A picture, and where it shows.
        self.register_buffer("started", torch.tensor(False))

    def see(self, pictures: Tensor) -> Seen:
        """From uint8 [B, size, size, 3]."""
        tokens = self.narrow(self.tower(pictures).flatten(1, -2))
        side = math.isqrt(tokens.shape[1])
        return Seen(_pooled(tokens.unflatten(1, (side, side)), _SIDE), self.keypoints(pictures))

    def encode(self, now: Seen, later: Seen) -> Tensor:
        """Latents [B, M, D]."""
        cells, points = (torch.cat([a, 4 * (b - a)], dim=-1) for a, b in zip(now, later, strict=True))
        tokens = torch.cat([self.pair_cells(cells).flatten(1, 2), self.pair_points(points)[:, None]], dim=1)
        pair = Block("pair", self.reader, (tokens + self.places.to(tokens.dtype))[:, None])
        # Through young attention alone, so little would tell the pairs apart that the codes could die out.
        queries = (self.queries + (tokens[:, -1] + tokens[:, :-1].amax(dim=1))[:, None])[:, None]
        outputs, _ = run_trunk([pair, Block("codes", self.encoder, queries, reads=("pair",))])
        return self.head(outputs["codes"][:, 0])

    def decode(self, pictures: Tensor, now: Seen, codes: Tensor) -> Tensor:
        """The later picture, float [B, side, side, 3], from the present one and codes [B, M, D]."""
        cells = _pooled(now.cells, GRID).flatten(1, 2)
        tokens = cells + self.summary(codes.flatten(1))[:, None] + self.canvas_places.to(cells.dtype)
        hidden = run_trunk([Block("canvas", self.decoder, tokens[:, None])])[0]["canvas"]
        # Painting over the present erases the arm without knowing its pixels. A change to add could not.
        painted, cover = self.painter(hidden.expand(-1, 2, -1, -1)).float().unbind(1)
        share = (_COVER_GAIN * (cover.mean(dim=-1, keepdim=True) - 0.5) - 1).sigmoid()
        return shrink(pictures, self.pixel_size).lerp(painted, share)


def _pooled(cells: Tensor, side: int) -> Tensor:
    if cells.shape[1] == side:
        return cells
    return pool(cells.permute(0, 3, 1, 2), side).permute(0, 2, 3, 1)


def shift_together(pairs: Tensor, share: float) -> Tensor:
    """Move both pictures of uint8 [B, 2, size, size, 3] alike, or the shift would pass for motion."""
    return shift_at_random(pairs.flatten(1, 2), round(share * pairs.shape[2])).view(pairs.shape)


def moving(now: Tensor, later: Tensor) -> Tensor:
    """bool [B, side, side]: the fifth of each picture [B, side, side, 3] that changes most, if it does."""
    with torch.autocast(now.device.type, enabled=False):
        line = (-0.5 * torch.arange(-2.0, 3.0, device=now.device) ** 2).softmax(dim=0)
        change = (later - now).abs().mean(dim=-1)[:, None]
        blurred = nn.functional.conv2d(change, line.outer(line)[None, None], padding=2)[:, 0]
    rank = math.ceil(_MOVING_QUANTILE * blurred[0].numel())
    return blurred > blurred.flatten(1).kthvalue(rank).values.clamp(min=_LEAST_CHANGE)[:, None, None]


def picture_error(drawn: Tensor, later: Tensor, moved: Tensor, fixed: Tensor) -> Tensor:
    """[B], on a scale of -1 to 1. Where the camera is `fixed` [B], what `moved` counts most."""
    squares = (2 * (drawn - later)).square()
    overall = squares.mean(dim=(1, 2, 3))
    in_motion = (squares.sum(dim=-1) * moved).sum(dim=(1, 2)) / moved.sum(dim=(1, 2)).clamp(min=1)
    return torch.where(fixed, _MOVING_WEIGHT * in_motion + (1 - _MOVING_WEIGHT) * overall, overall)
