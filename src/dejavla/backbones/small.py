"""`tiny`'s trunk over frozen, pretrained encoders of pictures and of text.

Axes: B batch, V cameras, C an encoder's width, W the context's width.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Inputs, Layout
from dejavla.backbones.tiny import Tiny, TinySettings
from dejavla.backbones.words import most_alike
from dejavla.nn.layers import zero_linear
from dejavla.nn.pretrained import PictureEncoder, TextEncoder
from dejavla.nn.trunk import Block
from dejavla.settings import Count, Weight

_PATCH_WIDTH = 32
_SURVEYED_INSTRUCTIONS = 256
_COMPARED_INSTRUCTIONS = 128  # With a new one, whose episode waits while they are encoded.


class SmallSettings(TinySettings):
    picture_encoder: str = "facebook/dinov2-small"
    """Hub id or folder of the frozen picture encoder."""
    text_encoder: str = "sentence-transformers/all-mpnet-base-v2"
    """Hub id or folder of the frozen sentence encoder."""
    patches: Count = 3
    """Each of a picture's tokens takes in this many of the encoder's patches a side."""
    text_noise: Weight = 0.6
    """Noise on an instruction's vector in training, so that the policy also follows what lies near it."""


class _Meaning(nn.Module):
    """An instruction's vector as one token."""

    centre: Tensor

    def __init__(self, centre: Tensor, width: int, noise: float) -> None:
        super().__init__()
        self.noise = noise
        self.register_buffer("centre", centre)
        # Starting from zero, it hears little of the ways in which new wordings differ and known ones do not.
        self.project = zero_linear(len(centre), width)

    def forward(self, vectors: Tensor) -> Tensor:
        """Unit vectors [B, C] to [B, W]."""
        apart = (vectors - self.centre) * len(self.centre) ** 0.5
        return self.project(apart + self.noise * torch.randn_like(apart) if self.training else apart)


class Small(Tiny):
    settings_type = SmallSettings
    saved_parts = ("picture_encoder", "text_encoder")

    def __init__(self, settings: SmallSettings, layout: Layout) -> None:
        super().__init__(settings, layout)
        del self.vocabulary
        self.grid, self.patches = settings.grid, settings.patches
        if layout.files is None:
            remedy = "Check the name and the network, or give --small.{}-encoder another hub id or a folder."
            self.encoder = PictureEncoder.pretrained(settings.picture_encoder, remedy.format("picture"))
            self.language = TextEncoder(settings.text_encoder, remedy.format("text"))
            centre = self.tokenize(layout.instructions[:_SURVEYED_INSTRUCTIONS]).mean(dim=0)
        else:
            self.encoder = PictureEncoder.blank(layout.files / "pictures")
            self.language = TextEncoder(layout.files.absolute() / "text", "Copy the run's whole folder.")
            centre = torch.zeros(self.language.width)
        self.words: Any = _Meaning(centre, settings.width, settings.text_noise)
        self.narrow = nn.Sequential(
            nn.LayerNorm(self.encoder.width), nn.Linear(self.encoder.width, _PATCH_WIDTH), nn.SiLU()
        )
        cameras = len(layout.robot.cameras)
        self.gather = nn.ModuleList(
            zero_linear(settings.patches**2 * _PATCH_WIDTH, settings.width) for _ in range(cameras)
        )

    def save_files(self, folder: Path) -> None:
        self.encoder.save_shape(folder / "pictures")
        self.language.save(folder / "text")

    def hold_in(self, dtype: torch.dtype) -> None:
        for module in self.encoder.modules():
            if isinstance(module, nn.Linear):
                module.to(dtype)

    def frozen_parts(self) -> Sequence[nn.Module]:
        return (self.encoder,)

    @property
    def sees_frozen(self) -> bool:
        return not any(weight.requires_grad for weight in self.encoder.parameters())

    def frozen_features(self, images: Tensor) -> Tensor:
        """float16 [B, V, patches, C]."""
        features = self.encoder(images.flatten(0, 1), self.grid * self.patches)
        return features.half().unflatten(0, images.shape[:2])

    def picture_encoder(self) -> nn.Module:
        return self.encoder

    def tokenize(self, instructions: Sequence[str]) -> Tensor:
        return torch.from_numpy(np.stack([self.language.encode(text) for text in instructions]))

    def nearest_instruction(self, instruction: str, known: Sequence[str]) -> int:
        """As the policy hears them. To the encoder alone, a sentence is often nearest to its opposite."""
        if instruction in known:
            return known.index(instruction)
        places = most_alike(instruction, known, _COMPARED_INSTRUCTIONS)
        apart = self.tokenize([known[place] for place in places]) - self.tokenize([instruction])
        return places[int((apart @ self.words.project.weight.detach().cpu().T).norm(dim=1).argmin())]

    def context(self, inputs: Inputs) -> Block:
        """The encoder's patches are added to the convolutions' tokens, so the trunk costs no more."""
        block = super().context(inputs)
        features = self.frozen_features(inputs.images) if inputs.features is None else inputs.features
        patches = self.narrow(features.to(block.tokens.dtype))
        cells = patches.view(*features.shape[:2], self.grid, self.patches, self.grid, -1).transpose(3, 4)
        cells = cells.reshape(*features.shape[:2], self.grid**2, -1)
        seen = torch.stack([gather(cells[:, camera]) for camera, gather in enumerate(self.gather)], dim=1)
        # After each camera's grid comes its token of keypoints, and after the cameras the text and the state.
        added = nn.functional.pad(nn.functional.pad(seen, (0, 0, 0, 1)).flatten(1, 2), (0, 0, 0, 2))
        return replace(block, tokens=block.tokens + added[:, None])
