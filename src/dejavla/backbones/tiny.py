"""A small backbone, trained from scratch in minutes on a CPU."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from dejavla.backbones.base import CONTEXT, Backbone, Inputs, Layout
from dejavla.backbones.words import Vocabulary
from dejavla.nn.images import ConvStem, Keypoints, shift_at_random
from dejavla.nn.layers import mlp, sinusoids, zero_linear
from dejavla.nn.trunk import Block, Geometry, Stream
from dejavla.settings import Count, Settings

_TIME_FEATURES = 32
_STEM_GRID = 6


class TinySettings(Settings):
    layers: Annotated[int, Field(ge=3)] = 3
    """Layers of the trunk."""
    width: Count = 192
    """Width of the stream that reads the observation."""
    expert_width: Count = 128
    """Width of the stream that makes actions."""
    heads: Count = 4
    """Attention heads."""
    head_size: Count = 32
    """Width of an attention head."""
    channels: Count = 32
    """Channels of the first convolution; they double twice."""
    grid: Count = 2
    """Each picture becomes this many tokens a side."""
    keypoints: Count = 16
    """Points tracked in each picture. They make one more token."""
    shift: Annotated[float, Field(ge=0, lt=0.5)] = 0.03
    """In training, the convolutions see each picture moved by up to this share of its side."""
    actions_per_token: Count = 4
    """Consecutive actions that share a token."""


class _Eye(nn.Module):
    """One camera's tokens: a grid of convolutional features, and its keypoints."""

    def __init__(self, settings: TinySettings) -> None:
        super().__init__()
        self.grid, self.shift = settings.grid, settings.shift
        self.cell = -(-_STEM_GRID // settings.grid)
        channels = [settings.channels * factor for factor in (1, 2, 4)]
        self.stem = ConvStem(channels, self.cell * self.grid)
        self.cells = nn.Linear(self.cell**2 * channels[-1], settings.width)
        self.keypoints = Keypoints(settings.keypoints)
        self.places = mlp(2 * settings.keypoints, settings.width, settings.width)

    def forward(self, pictures: Tensor) -> Tensor:
        """uint8 [B, size, size, 3] to [B, grid * grid + 1, W]."""
        # Keypoints see the picture unmoved, as a shift would only blur what they measure.
        points = self.places(self.keypoints(pictures))
        if self.training:
            pictures = shift_at_random(pictures, round(self.shift * pictures.shape[2]))
        features = self.stem(pictures)  # [B, side, side, C]
        cells = features.reshape(len(features), self.grid, self.cell, self.grid, -1).transpose(2, 3)
        return torch.cat([self.cells(cells.reshape(len(features), self.grid**2, -1)), points[:, None]], dim=1)


class Tiny(Backbone):
    settings_type = TinySettings
    action_parts = ("action_in", "time", "action_places", "expert", "action_out")

    def __init__(self, settings: TinySettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        robot, width = layout.robot, settings.width
        self.chunk = layout.chunk
        self.actions_per_token = settings.actions_per_token
        geometry = Geometry(settings.layers, settings.heads, settings.head_size)

        self.eyes = nn.ModuleList(_Eye(settings) for _ in robot.cameras)
        self.vocabulary = Vocabulary(layout.instructions)
        self.words = nn.EmbeddingBag(len(self.vocabulary), width, padding_idx=0)
        self.state = mlp(robot.state_dim, width, width)
        self.places = nn.Parameter(0.3 * torch.randn(len(robot.cameras) * (settings.grid**2 + 1) + 2, width))
        self.reader = Stream(geometry, width, 3 * width, output=False)

        packed = settings.actions_per_token * robot.action_dim
        tokens = -(-layout.chunk // settings.actions_per_token)
        self.action_in = nn.Linear(packed, settings.expert_width)
        self.time = mlp(_TIME_FEATURES, settings.expert_width, settings.expert_width)
        self.action_places = nn.Parameter(0.3 * torch.randn(tokens, settings.expert_width))
        self.expert = Stream(geometry, settings.expert_width, 3 * settings.expert_width)
        self.action_out = zero_linear(settings.expert_width, packed)

    def tokenize(self, instructions: Sequence[str]) -> Tensor:
        return self.vocabulary.encode(instructions)

    def context(self, inputs: Inputs) -> Block:
        state = self.state(inputs.state)[:, None]
        text = self.words(inputs.text)[:, None].to(state.dtype)
        tokens = [eye(inputs.images[:, camera]) for camera, eye in enumerate(self.eyes)]
        joined = torch.cat([*tokens, text, state], dim=1) + self.places.to(state.dtype)
        valid = None
        if inputs.cameras is not None:
            seen = inputs.cameras.repeat_interleave(tokens[0].shape[1], dim=1)
            valid = nn.functional.pad(seen, (0, 2), value=True)
        return Block(CONTEXT, self.reader, joined[:, None], valid=valid)

    def embed_actions(self, noisy: Tensor, time: Tensor) -> Tensor:
        tokens = self.action_in(self.pack(noisy))
        when = self.time(sinusoids(time, _TIME_FEATURES, 0.1, 4.0))[:, :, None]
        return tokens + when + self.action_places.to(tokens.dtype)

    def read_actions(self, hidden: Tensor) -> Tensor:
        packed = self.action_out(hidden).float()
        return packed.unflatten(-1, (self.actions_per_token, -1)).flatten(2, 3)[:, :, : self.chunk]
