"""SmolVLA: the first layers of SmolVLM2, and an expert that alternates self- and cross-attention.

Axes: B batch, V cameras, G noise draws, H chunk length, T tokens, W a stream's width.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from dejavla.backbones.base import Inputs, Spans
from dejavla.backbones.pretrained.architecture import Architecture
from dejavla.backbones.pretrained.base import TRAINING, VisionLanguage, in_float32
from dejavla.console import say
from dejavla.errors import UserError
from dejavla.nn.layers import mlp
from dejavla.nn.trunk import Block, KeyValues, Stream, Style, causal_mask
from dejavla.schema import Floats
from dejavla.settings import Settings

_say_once = lru_cache(maxsize=256)(say)


class SmolVLASettings(Settings):
    train: Literal["expert", "language", "all"] = "expert"
    """What trains: the action expert, the language model too, or the vision tower as well."""
    resolution: Annotated[int, Field(ge=16, le=1024)] | None = None
    """Pixels a side that the vision tower is given, if not the checkpoint's. Fewer are faster."""


class SmolVLA(VisionLanguage):
    settings_type = SmolVLASettings
    normalisation = "MEAN_STD"
    framing = "corner"
    default_origin = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    defaults: ClassVar[dict[str, Any]] = TRAINING | {
        "image_size": 512,
        "batch_size": 32,
        "draws": 2,
        "learning_rate": 1e-4,
        "weight_decay": 0.0,
        "clip": 10.0,
    }
    style: ClassVar[dict[str, Any]] = {"activation": "silu"}
    action_parts = ("action_in", "time", "expert", "action_out")

    def _adjust(self, sizes: Architecture) -> Architecture:
        side, step = self.settings.resolution or sizes.tower.resolution, sizes.tower.patch * sizes.pooling
        if side % step:
            raise UserError(
                f"SmolVLA cannot see {side} pixels a side. Give --smolvla.resolution a multiple of {step}."
            )
        return sizes.model_copy(update={"tower": sizes.tower.model_copy(update={"resolution": side})})

    def _build(self, sizes: Architecture, style: Style) -> None:
        self.connector = nn.Linear(sizes.tower.width * sizes.pooling**2, sizes.width, bias=False)
        self.state = nn.Linear(sizes.state_width, sizes.width)
        self.time = mlp(2 * sizes.expert_width, sizes.expert_width, sizes.expert_width)
        style = replace(style, crossing=sizes.crossing, stride=sizes.expert_stride)
        self.expert = Stream(sizes.geometry, sizes.expert_width, sizes.expert_hidden, style=style)

    def _prompt_tokens(self, instruction: str, state: Floats) -> list[int]:
        tokens, most = self._encode(instruction.removesuffix("\n") + "\n"), self.architecture.longest_prompt
        if len(tokens) > most:
            _say_once(f"SmolVLA reads only {most} of the {len(tokens)} tokens of {instruction[:200]!r}.")
        return tokens[-most:] if self.architecture.keeps_end else tokens[:most]

    def context(self, inputs: Inputs) -> Block:
        sizes = self.architecture
        pictures = self._picture_tokens(inputs) * sizes.width**0.5
        empty = []
        if sizes.markers is not None:
            first, second = (self.words(inputs.text.new_full((1,), n)).float() for n in sizes.markers)
            before, after = torch.cat([first, second]), first
            shape = (*pictures.shape[:2], -1, -1)
            pictures = torch.cat([before.expand(shape), pictures, after.expand(shape)], dim=2)
            empty = [before, after] * sizes.empty_cameras
        with in_float32(pictures):
            state = self.state(
                nn.functional.pad(inputs.state, (0, sizes.state_width - inputs.state.shape[1]))
            )
        block = self._context(inputs, pictures, before=empty, after=[state[:, None]])
        # The state sees everything, and nothing else sees the state.
        is_state = torch.arange(block.tokens.shape[2], device=state.device) == block.tokens.shape[2] - 1
        return replace(block, mask=is_state[:, None] | ~is_state)

    def spans(self, inputs: Inputs, context: Block) -> Spans:
        state = context.tokens.shape[2] - 1
        text = state - inputs.text.shape[1]
        return Spans(slice(0, text), slice(text, state), slice(state, state + 1))

    def timing(self, time: Tensor) -> Tensor:
        return self._time_features(time)

    def embed_actions(self, noisy: Tensor, timing: Tensor) -> Tensor:
        with in_float32(noisy):
            tokens = self.action_in(noisy)
            return self.time(torch.cat([tokens, timing[:, :, None].expand_as(tokens)], dim=-1))

    def action_block(self, tokens: Tensor, timing: Tensor, context: KeyValues) -> Block:
        block = super().action_block(tokens, timing, context)
        return replace(block, mask=causal_mask(tokens.shape[2], 1, tokens.device))
