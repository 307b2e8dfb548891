"""What a controller and the network behind it tell each other, in one process or over the wire.

Axes: S state width, A action width, H chunk length, G samples. All values are in the data's own units.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from ..schema import Floats, Framing, Picture, Robot


class ForRobot(ABC):
    """What a policy, local or remote, tells of its robot."""

    @property
    @abstractmethod
    def robot(self) -> Robot: ...

    @property
    def cameras(self) -> tuple[str, ...]:
        return self.robot.cameras

    @property
    def state_dim(self) -> int:
        return self.robot.state_dim

    @property
    def action_dim(self) -> int:
        return self.robot.action_dim

    @property
    def fps(self) -> float:
        return self.robot.fps


@dataclass(frozen=True, kw_only=True)
class Profile:
    """All that a controller knows of its policy."""

    robot: Robot
    image_size: int
    framing: Framing
    chunk: int
    execute: int
    noise_width: int
    has_state: bool
    strides: tuple[int, ...]  # Memory reads pictures at the multiples of each.
    cameras_optional: bool = False  # As with LeRobot's checkpoints, some cameras may be left out.


class Report(NamedTuple):
    """A step whose pictures are needed, checked and copied."""

    step: int
    state: Floats  # [S]
    pictures: dict[str, Picture]  # In the order of training.
    executed: Floats  # [steps since the latest report, A]; empty for a policy without state.


class Overlap(NamedTuple):
    """What the robot goes on doing while the next chunk is computed."""

    queued: Floats  # [1 to H, A], from the present step on.
    delay: int  # How many of them are expected to run meanwhile.


class Forecast(NamedTuple):
    chunks: Floats  # [G, H, A]
    limit: int | None  # How many actions may run, if a method ends the chunk early.
    trace: dict[str, Any]


class Predictor(Protocol):
    """An episode's memory and random state. It is given steps in order, and one call at a time."""

    def remember(self, report: Report) -> None:
        """Show memory a step between two forecasts."""

    def forecast(self, report: Report, noise: Floats | int, overlap: Overlap | None) -> Forecast:
        """Remember the step too. `noise` is [H, noise width], or else the number of chunks to draw."""

    def instruct(self, instruction: str) -> None: ...

    def close(self) -> None: ...
