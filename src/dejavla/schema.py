"""The words that all layers share.

The light client holds this file too, so it imports only `errors`, relatively, and runs on Python 3.10.

Axes: T steps, S state width, A action width. Pictures are uint8 [height, width, 3] in RGB order.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray
from typing_extensions import NotRequired, TypedDict

from .errors import UserError

Picture = NDArray[np.uint8]
Floats = NDArray[np.float32]
ActionKind = Literal["absolute", "delta", "velocity", "gripper"]
# How a picture is made square: stretched, or kept in shape and put in the centre or the bottom right corner.
Framing = Literal["stretch", "centre", "corner"]


class Observation(TypedDict):
    """What a controller is told at one control step, in the data's own units."""

    images: Mapping[str, Picture]
    state: ArrayLike | Mapping[str, float]  # [S], or values by state name.
    step: NotRequired[int]  # The control step, for callers that execute chunks themselves.
    executed: NotRequired[ArrayLike]  # [steps since the last call, A], if not what the controller gave.


@dataclass(frozen=True)
class ActionDimension:
    name: str
    kind: ActionKind | None  # None where a checkpoint does not record it.
    anchor: int | None = None  # For an absolute target: the state entry that follows it, in the same units.


@dataclass(frozen=True, kw_only=True)
class Robot:
    """What a robot senses and what its actions mean."""

    cameras: tuple[str, ...]
    state_names: tuple[str, ...]
    actions: tuple[ActionDimension, ...]
    fps: float

    @property
    def state_dim(self) -> int:
        return len(self.state_names)

    @property
    def action_dim(self) -> int:
        return len(self.actions)


@dataclass(frozen=True)
class Segment:
    """Steps `start` up to but not including `stop`, and what happens in them."""

    start: int
    stop: int
    label: str


class Episode(ABC):
    """One demonstration. The action of a step is the command that follows its observation."""

    index: int  # Its number in the files.
    instruction: str
    states: Floats  # [T, S]
    actions: Floats  # [T, A]
    cameras: tuple[str, ...]
    segments: tuple[Segment, ...] = ()

    def __len__(self) -> int:
        return len(self.actions)

    @abstractmethod
    def frame(self, camera: str, step: int) -> Picture:
        """One picture, as recorded."""

    def frames(self, camera: str) -> Iterator[Picture]:
        """All T pictures in order."""
        return (self.frame(camera, step) for step in range(len(self)))

    @property
    def fingerprint(self) -> str:
        """Tells episodes apart by content, whatever their number, folder or format."""
        digest = hashlib.sha256(self.states.tobytes())
        digest.update(self.actions.tobytes())
        return digest.hexdigest()[:20]


@dataclass(kw_only=True, eq=False)
class Recording(Episode):
    """An episode held in memory."""

    index: int
    instruction: str
    states: Floats
    actions: Floats
    pictures: Mapping[str, Sequence[Picture] | Picture]  # T pictures for each camera.
    segments: tuple[Segment, ...] = ()
    cameras: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        self.cameras = tuple(self.pictures)
        for what, entries in {"states": self.states, **self.pictures}.items():
            if len(entries) != len(self):
                raise UserError(
                    f"Episode {self.index} has {len(self)} actions, but {len(entries)} of {what!r}."
                )

    def frame(self, camera: str, step: int) -> Picture:
        return self.pictures[camera][step]


@dataclass(frozen=True, kw_only=True)
class Gallery:
    """Rows of pictures that a method shows in the report."""

    title: str
    caption: str
    rows: Mapping[str, Sequence[Picture]]  # By the row's label; one picture for each column.
    columns: Sequence[str]


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """Signals along one episode that a method shows in the report."""

    title: str
    caption: str
    curves: Mapping[str, Sequence[float]]  # One value for each step; each curve gets its own axis.
    events: Mapping[str, Sequence[bool]]  # One flag for each step.


Exhibit = Gallery | Timeline
