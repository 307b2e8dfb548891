"""The encoders that turn the steps of an episode into bank entries.

Axes: B episodes, T steps, V cameras, C feature channels, A action width, W memory width.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.nn.images import CELLS
from dejavla.nn.layers import attend, mlp
from dejavla.nn.mamba import Mamba, State

_LAYERS = 2
_STATE_SIZE = 16
_GRADIENT_STEPS = 8
_FUSION_HEADS = 8


def unit(vectors: Tensor) -> Tensor:
    return nn.functional.normalize(vectors.float(), dim=-1)


class _PerStep(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = mlp(width, 4 * width, width)

    def forward(self, inputs: Tensor, valid: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        return (inputs + self.layers(inputs)).float(), ()


class _Windowed(nn.Module):
    """Runs Mamba afresh over the last `span` steps, for every step."""

    def __init__(self, width: int, span: int) -> None:
        super().__init__()
        self.span = span
        self.mamba = Mamba(width, _LAYERS, _STATE_SIZE)

    def forward(self, inputs: Tensor, valid: Tensor, state: State | None = None) -> tuple[Tensor, State]:
        (longer, known), state = _with_recent((inputs, valid), state, self.span - 1)
        windows = longer.unfold(1, self.span, 1).mT.flatten(0, 1)  # [B*T, span, W]
        outputs, _ = self.mamba(windows, known.unfold(1, self.span, 1).flatten(0, 1))
        return outputs[:, -1].view(inputs.shape), state


def _with_recent(sequences: State, recent: State | None, steps: int) -> tuple[State, State]:
    """Put the `steps` before each sequence [B, T, ...] in front of it; also return its own last `steps`."""
    recent = recent or tuple(part.new_zeros(len(part), steps, *part.shape[2:]) for part in sequences)
    longer = tuple(torch.cat(pair, dim=1) for pair in zip(recent, sequences, strict=True))
    return longer, tuple(part[:, part.shape[1] - steps :] for part in longer)


def _temporal(settings: UniMPASettings) -> nn.Module:
    if settings.temporal == "none":
        return _PerStep(settings.memory_width)
    if settings.temporal == "window":
        return _Windowed(settings.memory_width, settings.span)
    return Mamba(settings.memory_width, _LAYERS, _STATE_SIZE, cut=_GRADIENT_STEPS)


class _Fusion(nn.Module):
    """Adds to each step of one stream what it finds in the latest steps of the other."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.query, self.key, self.value, self.mix = (nn.Linear(width, width) for _ in range(4))

    def forward(self, own: Tensor, other: Tensor, mask: Tensor) -> Tensor:
        projected = self.query(own), self.key(other), self.value(other)
        query, key, value = (part.unflatten(-1, (_FUSION_HEADS, -1)).transpose(1, 2) for part in projected)
        return own + self.mix(attend(query, key, value, mask[:, None]).transpose(1, 2).flatten(2))


class Encoding(NamedTuple):
    """Each [B, T, W]."""

    visual_values: Tensor
    action_values: Tensor
    action_keys: Tensor


Carried = tuple[State | None, State | None, State | None]


class MemoryEncoder(nn.Module):
    def __init__(self, settings: UniMPASettings, views: int, action_dim: int) -> None:
        super().__init__()
        width, features = settings.memory_width, views * CELLS * settings.feature_channels
        self.span = settings.span
        self.features_in, self.actions_in = nn.Linear(features, width), nn.Linear(action_dim, width)
        self.vision, self.motion = _temporal(settings), _temporal(settings)
        self.vision_fusion, self.motion_fusion = _Fusion(width), _Fusion(width)
        self.visual_key_head, self.action_key_head = mlp(features, width, width), mlp(width, width, width)

    def visual_keys(self, features: Tensor) -> Tensor:
        """Keys and queries [..., W] from the features [..., V, 16, C] at which a transition ends."""
        return unit(self.visual_key_head(features.flatten(-3).float()))

    def action_keys(self, previous: Tensor, valid: Tensor, state: State | None) -> tuple[Tensor, State]:
        """Keys and queries [B, T, W] from actions alone, as `forward` gives them."""
        motion, state = self.motion(self.actions_in(previous), valid, state)
        return unit(self.action_key_head(motion)), state or ()

    def forward(
        self, features: Tensor, previous: Tensor, valid: Tensor, carried: Carried | None = None
    ) -> tuple[Encoding, Carried]:
        """Encode steps from their features [B, T, V, 16, C] and the action before each [B, T, A]."""
        vision_state, motion_state, recent = carried or (None, None, None)
        vision, vision_state = self.vision(self.features_in(features.flatten(2).float()), valid, vision_state)
        motion, motion_state = self.motion(self.actions_in(previous), valid, motion_state)

        (seen, moved, known), recent = _with_recent((vision, motion, valid), recent, self.span - 1)
        places = torch.arange(known.shape[1], device=valid.device)
        age = places[self.span - 1 :, None] - places  # [T, span - 1 + T]
        mask = ((age > 0) & (age < self.span) & known[:, None]) | (age == 0)
        encoding = Encoding(
            self.vision_fusion(vision, moved, mask),
            self.motion_fusion(motion, seen, mask),
            unit(self.action_key_head(motion)),
        )
        return encoding, (vision_state, motion_state, recent)
