"""pi0.5: PaliGemma, and a Gemma expert that is told the flow time through its norms.

Gemma's norms scale by 1 + weight. The weight adapter adds the 1, so the trunk's plain RMS norm serves.

Axes: B batch, G noise draws, H chunk length, W a stream's width.
"""

from dataclasses import replace
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Inputs, Spans
from dejavla.backbones.pretrained.architecture import Architecture
from dejavla.backbones.pretrained.base import TRAINING, VisionLanguage, in_float32
from dejavla.errors import UserError
from dejavla.nn.layers import mlp
from dejavla.nn.trunk import Block, KeyValues, Stream, Style
from dejavla.schema import Floats
from dejavla.settings import Settings

_BINS = np.linspace(-1, 1, 257)[:-1]


class Pi05Settings(Settings):
    train: Literal["expert", "language", "all"] = "all"
    """What trains: the action expert, the language model too, or the vision tower as well."""
    state_in_prompt: bool = True
    """Write the state into the prompt. openpi's pi05_libero was trained without."""
    pad_state_in_prompt: bool = False
    """Pad that state to 32 numbers, as LeRobot 0.4 did."""


class Pi05(VisionLanguage):
    settings_type = Pi05Settings
    normalisation = "QUANTILES"
    framing = "centre"
    defaults: ClassVar[dict[str, Any]] = TRAINING | {
        "image_size": 224,
        "batch_size": 32,
        "draws": 2,
        "learning_rate": 2.5e-5,
        "gradient_checkpointing": True,
        "weight_decay": 0.01,
    }
    style: ClassVar[dict[str, Any]] = {"activation": "gelu"}
    action_parts = ("action_in", "time", "modulation", "expert", "action_out")

    def _build(self, sizes: Architecture, style: Style) -> None:
        width = sizes.expert_width
        self.connector = nn.Linear(sizes.tower.width, sizes.width)
        self.time = mlp(width, width, width)
        # For all the expert's norms at once. In a list, it counts as one of the large parts.
        self.modulation = nn.ModuleList([nn.Linear(width, (2 * sizes.layers + 1) * 3 * width)])
        self.expert = Stream(
            sizes.geometry, width, sizes.expert_hidden, style=replace(style, norm="adaptive")
        )

    def hold_in(self, dtype: torch.dtype) -> None:
        super().hold_in(dtype)
        self.modulation.to(dtype)

    def _prompt_tokens(self, instruction: str, state: Floats) -> list[int]:
        text = "Task: " + instruction.strip().replace("_", " ").replace("\n", " ")
        if self.settings.state_in_prompt:
            if self.settings.pad_state_in_prompt:
                state = np.pad(state, (0, self.architecture.state_width - len(state)))
            text += ", State: " + " ".join(map(str, (np.digitize(state, _BINS) - 1).tolist()))
        tokens, most = self._encode(text + ";\nAction: "), self.architecture.longest_prompt
        if len(tokens) > most:
            raise UserError(
                f"With the state, the prompt for {instruction[:200]!r} has {len(tokens)} tokens, and pi05 "
                f"reads {most}. Shorten the instruction."
            )
        return tokens

    def context(self, inputs: Inputs) -> Block:
        return self._context(inputs, self._picture_tokens(inputs))

    def spans(self, inputs: Inputs, context: Block) -> Spans:
        end = context.tokens.shape[2]
        text = end - inputs.text.shape[1]
        return Spans(slice(0, text), slice(text, end), slice(end, end))

    def timing(self, time: Tensor) -> Tensor:
        """[..., norms, 3, W]: each norm's scale, shift and gate."""
        with in_float32(time):
            condition = nn.functional.silu(self.time(self._time_features(time)))
        return self.modulation[0](condition).float().unflatten(-1, (-1, 3, condition.shape[-1]))

    def embed_actions(self, noisy: Tensor, timing: Tensor) -> Tensor:
        with in_float32(noisy):
            return self.action_in(noisy)

    def action_block(self, tokens: Tensor, timing: Tensor, context: KeyValues) -> Block:
        return replace(super().action_block(tokens, timing, context), modulation=timing)
