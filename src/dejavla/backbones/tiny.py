"""A small backbone, trained from scratch in minutes on a CPU."""

from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from dejavla.backbones.base import CONTEXT, Backbone, Inputs, Layout
from dejavla.backbones.words import Vocabulary
from dejavla.nn.images import ConvStem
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
    actions_per_token: Count = 4
    """Consecutive actions that share a token."""


class Tiny(Backbone):
    settings_type = TinySettings

    def __init__(self, settings: TinySettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        robot, width = layout.robot, settings.width
        self.chunk = layout.chunk
        self.grid = settings.grid
        self.actions_per_token = settings.actions_per_token
        geometry = Geometry(settings.layers, settings.heads, settings.head_size)

        channels = [settings.channels * factor for factor in (1, 2, 4)]
        self.cell = -(-_STEM_GRID // settings.grid)
        self.stems = nn.ModuleList(ConvStem(channels, self.cell * self.grid) for _ in robot.cameras)
        self.patches = nn.ModuleList(nn.Linear(self.cell**2 * channels[-1], width) for _ in robot.cameras)
        self.vocabulary = Vocabulary(layout.instructions)
        self.words = nn.EmbeddingBag(len(self.vocabulary), width, padding_idx=0)
        self.state = mlp(robot.state_dim, width, width)
        self.places = nn.Parameter(0.3 * torch.randn(len(robot.cameras) * self.grid**2 + 2, width))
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
        tokens = []
        for camera, (stem, patches) in enumerate(zip(self.stems, self.patches, strict=True)):
            features = stem(inputs.images[:, camera])  # [B, side, side, C]
            cells = features.reshape(len(features), self.grid, self.cell, self.grid, -1).transpose(2, 3)
            tokens.append(patches(cells.reshape(len(features), self.grid**2, -1)))
        joined = torch.cat([*tokens, text, state], dim=1) + self.places.to(state.dtype)
        return Block(CONTEXT, self.reader, joined[:, None])

    def embed_actions(self, noisy: Tensor, time: Tensor) -> Tensor:
        tokens = self.action_in(self.pack(noisy))
        when = self.time(sinusoids(time, _TIME_FEATURES, 0.1, 4.0))[:, :, None]
        return tokens + when + self.action_places.to(tokens.dtype)

    def read_actions(self, hidden: Tensor) -> Tensor:
        packed = self.action_out(hidden).float()
        return packed.unflatten(-1, (self.actions_per_token, -1)).flatten(2, 3)[:, :, : self.chunk]
