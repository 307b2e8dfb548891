"""What every backbone offers.

Axes: B batch, V cameras, S state width, A action width, H chunk length, G noise draws.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from dejavla.nn.trunk import Block, Stream
from dejavla.schema import Robot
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


class Inputs(NamedTuple):
    """What a policy may know when it acts, in training and in use alike."""

    images: Tensor  # uint8 [B, V, size, size, 3]
    state: Tensor  # [B, S], scaled.
    text: Tensor  # int64 [B, L], from `Backbone.tokenize`.
    recalled: dict[str, Any]  # By method: what it keeps of the episode so far.


class Backbone(nn.Module, ABC):
    settings_type: ClassVar[type[Settings]]
    expert: Stream  # The action stream. Streams that methods add take its geometry.
    actions_per_token: int

    @abstractmethod
    def __init__(self, settings: Any, layout: Layout) -> None:
        super().__init__()

    @abstractmethod
    def tokenize(self, instructions: Sequence[str]) -> Tensor:
        """int64 [instructions, L], padded."""

    @abstractmethod
    def context(self, inputs: Inputs) -> Block:
        """The observation's tokens, as the block named `CONTEXT`."""

    def pack(self, chunks: Tensor) -> Tensor:
        """Chunks [..., H, A] to one row for each action token, [..., T, actions_per_token * A]."""
        padded = nn.functional.pad(chunks, (0, 0, 0, -chunks.shape[-2] % self.actions_per_token))
        return padded.unflatten(-2, (-1, self.actions_per_token)).flatten(-2)

    @abstractmethod
    def embed_actions(self, noisy: Tensor, time: Tensor) -> Tensor:
        """Noisy chunks [B, G, H, A] at flow times [B, G] to tokens [B, G, T, W] for the expert."""

    @abstractmethod
    def read_actions(self, hidden: Tensor) -> Tensor:
        """The expert's output [B, G, T, W] to its estimate of the clean chunk, float32 [B, G, H, A]."""
