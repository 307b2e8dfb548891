"""What every backbone offers.

Axes: B batch, V cameras, S state width, A action width, H chunk length, G noise draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.fleet import Fleet, Member
from dejavla.backbones.words import nearest_instruction
from dejavla.nn.trunk import Block, KeyValues, Stream
from dejavla.schema import Floats, Framing, Robot
from dejavla.settings import Settings

CONTEXT = "context"
ACTIONS = "actions"


@dataclass(frozen=True, kw_only=True)
class Layout:
    """The sizes that a model is built for."""

    robot: Robot
    instructions: tuple[str, ...]  # Those seen in training; a task is a position in this list.
    image_size: int
    chunk: int
    labels: tuple[str, ...] = ()  # Those of the data's segments.
    framing: Framing = "stretch"
    border: float = 0.0  # The grey level of what a framing adds, where pictures are not cached.
    # The folder that `Backbone.save_files` wrote. If it is set, weights are about to be loaded, so a backbone
    # builds itself from these files alone and may leave its parameters on the meta device.
    files: Path | None = None
    members: tuple[Member, ...] = ()  # The robots, if there are several. `robot` is then the joint one.

    @cached_property
    def fleet(self) -> Fleet:
        return Fleet(self.members or [Member(robot=self.robot, instructions=self.instructions)])

    @property
    def folded(self) -> "Layout":
        """As the backbone sees it: with one robot."""
        return replace(self, robot=self.fleet.folded, members=())


class Inputs(NamedTuple):
    """What a policy may know when it acts, in training and in use alike."""

    images: Tensor  # uint8 [B, V, size, size, 3]
    state: Tensor  # [B, S], scaled.
    text: Tensor  # From `Backbone.prompt`: int64 tokens [B, L], or a vector for each instruction.
    recalled: dict[str, Any]  # By method: what it keeps of the episode so far.
    features: Tensor | None = None  # [B, V, ...]: `Backbone.frozen_features` of the images, if cached.
    unrounded: Tensor | None = None  # float32: the images before they were rounded, where that is known.
    cameras: Tensor | None = (
        None  # bool [B, V]: false where a sample lacks the camera. None if all are there.
    )
    robots: Tensor | None = None  # int64 [B]: each sample's robot, if there are several.

    def of_robots(self, fleet: Fleet, robots: np.ndarray) -> "Inputs":
        """With `robots` [B] and their cameras filled in."""
        if len(fleet) == 1:
            return self
        device = self.state.device
        cameras = None if fleet.has_view.all() else torch.from_numpy(fleet.has_view[robots]).to(device)
        return self._replace(robots=torch.from_numpy(robots).to(device), cameras=cameras)


class Spans(NamedTuple):
    """Where each kind of token lies in the context. `Block.valid` tells which of them are padding."""

    pictures: slice
    text: slice
    state: slice  # Empty if the state is part of the text.


class Backbone(nn.Module, ABC):
    settings_type: ClassVar[type[Settings]]
    defaults: ClassVar[Mapping[str, Any]] = {}  # Its own values for a run's settings, such as the chunk.
    framing: ClassVar[Framing] = "stretch"
    predicts: ClassVar[Literal["clean", "velocity"]] = "clean"
    # Its trunk has been trained already: what methods add enters through gates, and it understands any text.
    pretrained: ClassVar[bool] = False
    default_origin: ClassVar[str | None] = None  # What a training starts from, unless it is told otherwise.
    normalisation: ClassVar[str | None] = None  # LeRobot's name of the scaling that its weights are used to.
    saved_parts: ClassVar[
        tuple[str, ...]
    ] = ()  # Its settings that name a model, of which a run holds a copy.
    action_parts: ClassVar[tuple[str, ...]]  # The attributes whose weights turn noisy actions into estimates.
    action_width: int  # Of its noise: A, or more if it pads the actions.
    word_head: nn.Module | None  # The context's residual stream [..., W] to logits, if it has a vocabulary.
    expert: Stream  # The action stream. Streams that methods add take its geometry.
    actions_per_token: int

    @abstractmethod
    def __init__(self, settings: Any, layout: Layout) -> None:
        super().__init__()
        self.action_width = layout.robot.action_dim
        self.word_head = None

    def save_files(self, folder: Path) -> None:
        """Write all but the weights that it needs in order to be built again without a network."""

    def hold_in(self, dtype: torch.dtype) -> None:
        """For inference in `dtype`: convert its large weights once, if that saves doing so at every call."""

    def frozen_parts(self) -> Sequence[nn.Module]:
        """What its own settings keep from training."""
        return ()

    @property
    def sees_frozen(self) -> bool:
        """Whether `frozen_features` always gives the same for a picture, so that training may cache it."""
        return False

    def frozen_features(self, images: Tensor) -> Tensor:
        """Images [B, V, size, size, 3] to `Inputs.features`. Only asked if it `sees_frozen`."""
        raise NotImplementedError

    def picture_encoder(self) -> nn.Module | None:
        """Its pretrained vision tower: uint8 [N, size, size, 3] to a square of tokens [N, T, `width`]."""
        return None

    @abstractmethod
    def tokenize(self, instructions: Sequence[str]) -> Tensor:
        """int64 [instructions, L], padded; or a frozen encoder's vector for each."""

    def nearest_instruction(self, instruction: str, known: Sequence[str]) -> int:
        """The position of the known instruction that is most like this one."""
        return nearest_instruction(instruction, known)

    def prompt(self, instructions: Sequence[str], states: Floats) -> Tensor:
        """`Inputs.text` for B instructions at scaled states [B, S]."""
        places = {text: place for place, text in enumerate(dict.fromkeys(instructions))}
        return torch.from_numpy(self.tokenize(list(places)).numpy()[[places[text] for text in instructions]])

    @abstractmethod
    def context(self, inputs: Inputs) -> Block:
        """The observation's tokens, as the block named `CONTEXT`."""

    def spans(self, inputs: Inputs, context: Block) -> Spans:
        """By default the pictures come first, then one token of text and one of state."""
        length = context.tokens.shape[2]
        return Spans(slice(0, length - 2), slice(length - 2, length - 1), slice(length - 1, length))

    def pack(self, chunks: Tensor) -> Tensor:
        """Chunks [..., H, A] to one row for each action token, [..., T, actions_per_token * A]."""
        padded = nn.functional.pad(chunks, (0, 0, 0, -chunks.shape[-2] % self.actions_per_token))
        return padded.unflatten(-2, (-1, self.actions_per_token)).flatten(-2)

    def timing(self, time: Tensor) -> Tensor:
        """All that depends only on flow times [...]. The sampler works it out for all its steps at once."""
        return time

    @abstractmethod
    def embed_actions(self, noisy: Tensor, timing: Tensor, /) -> Tensor:
        """Noisy chunks [B, G, H, action_width] and their `timing` [B, G, ...] to tokens [B, G, T, W]."""

    def action_block(self, tokens: Tensor, timing: Tensor, context: KeyValues) -> Block:
        """Those tokens, as the block named `ACTIONS`."""
        return Block(ACTIONS, self.expert, tokens)

    @abstractmethod
    def read_actions(self, hidden: Tensor) -> Tensor:
        """The expert's output [B, G, T, W] to what it `predicts`, float32 [B, G, H, action_width]."""

    def estimate(self, hidden: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """That output as the clean chunks, given the noisy ones and their flow times [B, G]."""
        read = self.read_actions(hidden)
        return noisy - time[..., None, None] * read if self.predicts == "velocity" else read

    def flow_errors(self, squares: Tensor, time: Tensor) -> Tensor:
        """Squared errors of clean chunks, as those of what it `predicts`."""
        return squares / time[..., None, None].square() if self.predicts == "velocity" else squares
