"""How a planner picks a few facts out of a record.

A frame is a fingerprint of its episode, and a planner that is given all of it learns fifty demonstrations by
heart. A glimpse attends to one place or one moment, and does so in the same way wherever that lies.

Axes: M glimpses, P cells of a picture, C their features, N = 8 frames, S state width, W the planner's width.
"""

import math
from typing import TypeVar

import torch
from torch import Tensor, nn

from dejavla.nn.images import conv, convolve_colours, to_planes
from dejavla.nn.layers import mlp, zero_linear
from dejavla.schema import Picture

Pictures = TypeVar("Pictures", Picture, Tensor)

_SIDE = 96  # Larger pictures are thinned towards this.
_CELL = 8  # Pixels a side.
_COLOURS, _SHAPES = 16, 32
_FEATURES = _SHAPES + 4  # With a cell's coordinates and their squares, a query can single out any place.
_TINT, _STATE_NOISE = 0.1, 0.04  # In training. They hide what only tells episodes apart.
_GLIMPSES = 8
_HUES = 6
_OUTLINE_NOISE = 0.15
_SPECK, _COMPACT = 0.003, 0.15  # Variances of a patch, in a picture that runs from -2 to 2.
_READ = 8  # Numbers that a glimpse takes from the look of a place.


def thin(pictures: Pictures) -> Pictures:
    """uint8 [..., size, size, 3], as `Sight` takes them."""
    every = max(pictures.shape[-2] // _SIDE, 1)
    return pictures[..., ::every, ::every, :]


class Sight(nn.Module):
    """Features of a keyframe, which are finer than a frame's and learn with the planners."""

    def __init__(self) -> None:
        super().__init__()
        self.colours = conv(3, _COLOURS, 4, 4)
        self.shapes = conv(_COLOURS, _SHAPES, 3, 2)

    def forward(self, pictures: Tensor) -> Tensor:
        """Thinned uint8 [..., side, side, 3] to [..., P, C]."""
        # In training the cells fall anywhere, so that a thing looks the same in every place.
        down, right = (torch.randint(_CELL, (2,)) - _CELL // 2).tolist() if self.training else (0, 0)
        planes = to_planes(pictures.roll((down, right), (-3, -2)))
        found = convolve_colours(self.colours, planes)
        if self.training:
            found = found + _TINT * torch.randn_like(found[:, :, :1, :1])
        shapes = self.shapes(found.relu_()).relu_()
        line = _CELL * torch.arange(shapes.shape[-1], device=shapes.device)
        places = (4 * torch.cartesian_prod(line - down, line - right) / pictures.shape[-2] - 2).to(
            shapes.dtype
        )
        places = torch.cat([places.square(), places], dim=1).expand(len(shapes), -1, -1)
        return torch.cat([shapes.flatten(2).mT, places], dim=-1).unflatten(0, pictures.shape[:-3])


class _Glimpses(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, _GLIMPSES * _FEATURES)

    def find(self, sights: Tensor, words: Tensor) -> Tensor:
        """The features [..., M, C] at the places in sights [..., P, C] that words [..., W] ask for."""
        queries = self.query(words).unflatten(-1, (_GLIMPSES, -1))
        return (queries @ sights.mT).softmax(dim=-1) @ sights


class Reading(_Glimpses):
    """Tells what is there."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.read = nn.Parameter(torch.randn(_GLIMPSES, _FEATURES, _READ) / _FEATURES**0.5)
        self.out = nn.Linear(_GLIMPSES * _READ, width)

    def forward(self, sights: Tensor, words: Tensor) -> Tensor:
        return self.out(torch.einsum("...mc,mcr->...mr", self.find(sights, words), self.read).flatten(-2))


class Pointing(_Glimpses):
    """Tells where it is, and nothing else."""

    def __init__(self, width: int) -> None:
        super().__init__(width)
        self.out = nn.Linear(2 * _GLIMPSES, width)

    def forward(self, sights: Tensor, words: Tensor) -> Tensor:
        return self.out(3 * self.find(sights, words)[..., -2:].flatten(-2))


class Outlines(nn.Module):
    """Tells where the patch of each of a few colours lies, and which way it is stretched.

    Cells are too coarse for the angle of a small thing, and fifty examples too few to learn it from them.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        angles = 2 * math.pi * (torch.arange(_HUES)[:, None] / _HUES - torch.arange(3) / 3)
        self.hues = nn.Parameter(angles.cos())
        self.query = zero_linear(width, _HUES * _HUES)
        self.query.bias.data.copy_(torch.eye(_HUES).flatten())
        self.out = nn.Linear(4 * _HUES, width)

    def forward(self, pictures: Tensor, words: Tensor) -> Tensor:
        """Thinned uint8 [..., side, side, 3] and words [..., W] to [..., W]."""
        planes = nn.functional.avg_pool2d(to_planes(pictures), 2)
        strengths = (planes.flatten(2).mT @ self.hues.T).relu_()
        heat = (5 * self.query(words).view(-1, _HUES, _HUES) @ strengths.mT).float().softmax(dim=-1)
        with torch.autocast(heat.device.type, enabled=False):
            line = torch.linspace(-2, 2, planes.shape[-1], device=heat.device)
            y, x = torch.cartesian_prod(line, line).T
            y, x, yy, xx, xy = (heat @ torch.stack([y, x, y * y, x * x, x * y], dim=1)).unbind(-1)
        yy, xx, xy = yy - y * y, xx - x * x, xy - x * y
        # The stretch of a scattered colour means nothing.
        gain = 4 / (xx + yy + _SPECK) / (1 + (xx + yy).detach() / _COMPACT)
        outlines = torch.cat([y, x, gain * (yy - xx), 2 * gain * xy], dim=-1)
        if self.training:
            outlines = outlines + _OUTLINE_NOISE * torch.randn_like(outlines)
        return self.out(outlines).view(words.shape)


class Moments(nn.Module):
    """Finds telling moments of a record, such as a grasp, and tells the robot's state at them."""

    def __init__(self, state_width: int, width: int) -> None:
        super().__init__()
        self.scores = mlp(state_width + 1, 64, _GLIMPSES)
        self.out = nn.Linear(_GLIMPSES * (state_width + 1), width)

    def forward(self, states: Tensor) -> Tensor:
        """Scaled states [..., N, S] to [..., W]."""
        if self.training:
            states = states + _STATE_NOISE * torch.randn_like(states)
        order = torch.linspace(-2, 2, states.shape[-2], device=states.device).expand(states.shape[:-1])
        moments = torch.cat([states, order[..., None]], dim=-1)
        return self.out(((4 * self.scores(moments)).softmax(dim=-2).mT @ moments).flatten(-2))
