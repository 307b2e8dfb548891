"""Runs of frames as tokens, four to a token, and back.

Axes: n tokens, D a frame's width, W a stream's width, C feature channels.
"""

import torch
from torch import Tensor, nn

from dejavla.methods.frames import FrameEncoder
from dejavla.nn.images import CELLS, GRID, conv
from dejavla.nn.layers import sinusoids, zero_linear

FRAMES_PER_TOKEN = 4
_FRAME_FEATURES = 64
_CELL_FEATURES = 16
_TIME_FEATURES = 32


class ClipEncoder(nn.Module):
    def __init__(self, frame_width: int, tokens: int, width: int) -> None:
        super().__init__()
        self.frame = nn.Linear(frame_width, _FRAME_FEATURES)
        self.token = nn.Linear(FRAMES_PER_TOKEN * _FRAME_FEATURES, width)
        self.places = nn.Parameter(0.3 * torch.randn(tokens, width))

    def forward(self, frames: Tensor) -> Tensor:
        """[..., 4n, D] to [..., n, W]."""
        features = nn.functional.silu(self.frame(frames))
        tokens = self.token(features.unflatten(-2, (-1, FRAMES_PER_TOKEN)).flatten(-2))
        return tokens + self.places.to(tokens.dtype)


class ClipDenoiser(nn.Module):
    """Both ends of a flow over coming frames, which are taken as changes to the present one.

    The background then costs nothing to draw. A token is too narrow to carry every detail of a picture, so
    the drawing is done by a convolution that also sees a few known frames, cell by cell.
    """

    def __init__(self, frames: FrameEncoder, tokens: int, guides: int, width: int) -> None:
        super().__init__()
        channels = frames.settings.feature_channels
        self.widths = [FRAMES_PER_TOKEN * frames.state_width, CELLS * _CELL_FEATURES]
        self.picture_width, self.state_gain = frames.picture_width, frames.state_gain
        self.noisy = ClipEncoder(frames.width, tokens, width)
        self.present = nn.Linear(frames.width, width)
        self.time = nn.Linear(_TIME_FEATURES, width)
        self.unpack = zero_linear(width, sum(self.widths))
        self.blend = conv(_CELL_FEATURES + guides * channels, 4 * channels, 3, 1)
        self.paint = zero_linear(4 * channels, FRAMES_PER_TOKEN * channels)

    def embed(self, noisy: Tensor, time: Tensor, present: Tensor) -> Tensor:
        """Noisy changes [..., 4n, D] at flow times [...] to the frame `present` [..., D], as [..., n, W]."""
        known = self.present(present) + self.time(sinusoids(time, _TIME_FEATURES, 0.1, 4.0))
        return self.noisy(noisy) + known[..., None, :]

    def read(self, hidden: Tensor, guides: Tensor) -> Tensor:
        """Outputs [..., n, W] and known frames [..., guides, D] to clean changes, float32 [..., 4n, D]."""
        *leading, tokens, _ = hidden.shape
        states, cells = self.unpack(hidden).split(self.widths, dim=-1)
        known = guides[..., : self.picture_width].unflatten(-1, (CELLS, -1)).transpose(-3, -2).flatten(-2)
        known = known[..., None, :, :].expand(*leading, tokens, -1, -1).to(cells.dtype)
        joined = torch.cat([cells.unflatten(-1, (CELLS, -1)), known], dim=-1)  # [..., n, 16, features]
        planes = joined.reshape(-1, GRID, GRID, joined.shape[-1]).permute(0, 3, 1, 2)
        painted = self.paint(nn.functional.silu(self.blend(planes)).permute(0, 2, 3, 1))
        pictures = painted.reshape(-1, CELLS, FRAMES_PER_TOKEN, painted.shape[-1] // FRAMES_PER_TOKEN)
        shape = (*leading, tokens * FRAMES_PER_TOKEN)
        parts = (
            pictures.transpose(1, 2).reshape(*shape, self.picture_width).float(),
            states.reshape(*shape, self.widths[0] // FRAMES_PER_TOKEN).float() * self.state_gain,
        )
        return torch.cat(parts, dim=-1)
