"""What turns the backbone into the world-action-progress executor: three more streams.

The plan reads nothing, so its keys and values last for a whole segment. Progress is denoised together with
the actions. Future frames are denoised in training only, where nothing reads them.

Axes: B batch, G noise draws, N = 8 frames, D a frame's width, H chunk length, W a stream's width.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from dejavla.backbones.base import CONTEXT, Backbone
from dejavla.methods.frames import FrameEncoder
from dejavla.methods.mapwam.clips import ClipDenoiser, ClipEncoder
from dejavla.methods.mapwam.planners import TOKENS
from dejavla.methods.mapwam.settings import MaPWAMSettings
from dejavla.methods.phrases import Phrases
from dejavla.nn import flow
from dejavla.nn.layers import mlp, sinusoids, zero_linear
from dejavla.nn.trunk import Block, Geometry, KeyValues, Stream, run_trunk

PLAN, PROGRESS, VIDEO = "plan", "progress", "video"
_FEATURES = 32


def progress_features(progress: Tensor) -> Tensor:
    """[B] to [B, features]. The shortest period is longer than the jitter that training adds."""
    return sinusoids(progress, _FEATURES, 0.3, 4.0)


class PlanExpert(nn.Module):
    def __init__(
        self, settings: MaPWAMSettings, frames: FrameEncoder, labels: Sequence[str], geometry: Geometry
    ) -> None:
        super().__init__()
        width = settings.plan_width
        self.label = Phrases(labels, width)
        self.label_place = nn.Parameter(0.3 * torch.randn(width))
        self.clips = ClipEncoder(frames.width, TOKENS, width) if settings.visual_plan else None
        self.stream = Stream(geometry, width, 3 * width, output=False)

    def forward(self, label: Tensor, plan: Tensor | None) -> KeyValues:
        """Labels [B] and plans [B, N, D], as the context and the actions read them."""
        tokens = (self.label(label) + self.label_place)[:, None]
        if self.clips is not None:
            pictured = self.clips(plan)
            tokens = torch.cat([tokens.to(pictured.dtype), pictured], dim=1)
        return run_trunk([Block(PLAN, self.stream, tokens[:, None])])[1][PLAN]


class ProgressExpert(nn.Module):
    """One token holds the progress after each of a chunk's actions, scaled to run from -1 to 1."""

    def __init__(self, settings: MaPWAMSettings, chunk: int, backbone: Backbone) -> None:
        super().__init__()
        width = settings.progress_width
        self.token = mlp(chunk + 2 * _FEATURES, 2 * width, width)
        self.stream = Stream(backbone.expert.geometry, width, 3 * width)
        self.out = zero_linear(width, chunk)
        self.for_actions = mlp(_FEATURES, backbone.expert.width, backbone.expert.width)

    def block(self, noisy: Tensor, time: Tensor, told: Tensor) -> Block:
        """Noisy progress [B, G, H, 1] at flow times [B, G], given `progress_features` of the present."""
        when = sinusoids(time, _FEATURES, 0.1, 4.0)
        tokens = self.token(torch.cat([noisy[..., 0], when, told[:, None].expand_as(when)], dim=-1))
        return Block(PROGRESS, self.stream, tokens[:, :, None])

    def read(self, hidden: Tensor) -> Tensor:
        """[B, G, 1, W] to float32 [B, G, H, 1]."""
        with torch.autocast(hidden.device.type, enabled=False):  # bf16 is coarse near the gate's threshold.
            return self.out(hidden.float()).mT


class VideoExpert(nn.Module):
    """One token holds four frames, which are spread over the chunk."""

    def __init__(self, settings: MaPWAMSettings, frames: FrameEncoder, geometry: Geometry) -> None:
        super().__init__()
        width = settings.plan_width
        self.ends = ClipDenoiser(frames, 1, 1, width)
        self.progress = nn.Linear(_FEATURES, width)
        self.stream = Stream(geometry, width, 3 * width)

    def block(self, frames: Tensor, told: Tensor) -> Block:
        """From the present frame and the four to come, [B, 5, D]. It draws its own noise and flow time."""
        changes = frames[:, 1:] - frames[:, :1]
        time = flow.draw_times((len(frames),), frames.device)
        noisy = flow.interpolate(changes, torch.randn_like(changes), time[:, None, None])
        tokens = self.ends.embed(noisy, time, frames[:, 0]) + self.progress(told)[:, None]
        return Block(VIDEO, self.stream, tokens[:, None], reads=(PLAN, CONTEXT))

    def loss(self, hidden: Tensor, frames: Tensor) -> Tensor:
        present = frames[:, :1]
        return (present + self.ends.read(hidden[:, 0], present) - frames[:, 1:]).square().mean()
