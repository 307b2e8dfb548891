"""What every simulated suite offers to collection and evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import gymnasium
import numpy as np
from gymnasium import spaces

from dejavla.errors import UserError
from dejavla.schema import Floats, Picture, Robot, Segment


class Expert(Protocol):
    """A scripted demonstrator for one episode. It may read the simulator's hidden state."""

    def act(self) -> Floats:
        """The action [A] for the environment's present state."""

    def segments(self) -> tuple[Segment, ...]:
        """Labelled segments that tile the steps taken so far; none if the suite has no labels."""


@dataclass(frozen=True)
class Table:
    """Where a task takes place, on a surface at z = 0. Perturbations scale with it."""

    centre: tuple[float, float]
    reach: float  # From the centre to the edge of the work area, in metres.


class RobotEnv(gymnasium.Env[dict[str, Any], Floats], ABC):
    """One task. Observations hold `images` and `state`, and nothing else.

    `step` ends an episode by success or failure (terminated) or at the step limit (truncated). Its `info`
    holds `success` and, after a failure, the reason as `failure`.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    render_mode = "rgb_array"
    longest_chunk: int | None = None  # The most actions that may run from one observation.
    table: Table | None = None  # Without one, it cannot be perturbed.
    start_offset = np.zeros(3)  # From the hand's usual start, in metres, for the next `reset`.

    def __init__(self, robot: Robot, instruction: str, step_limit: int, image_size: int) -> None:
        if not isinstance(image_size, int) or image_size < 1:
            raise UserError(f"image_size must be a positive number of pixels, got {image_size!r}.")
        self.robot = robot
        self.instruction = instruction
        self.step_limit = step_limit
        self.image_size = image_size
        self.render_on_demand = False  # If set, `images` is a mapping that renders when it is read.
        self._moment = 0
        picture = spaces.Box(0, 255, (image_size, image_size, 3), np.uint8)
        self.observation_space = spaces.Dict(
            images=spaces.Dict(dict.fromkeys(robot.cameras, picture)),
            state=spaces.Box(-np.inf, np.inf, (robot.state_dim,), np.float32),
        )

    @abstractmethod
    def picture(self, camera: str, size: int) -> Picture:
        """Render one camera now, upright, [size, size, 3]."""

    @abstractmethod
    def expert(self) -> Expert:
        """A demonstrator for the episode that `reset` has just begun."""

    def render(self) -> Any:
        return self.picture(self.robot.cameras[0], self.image_size)

    def checked(self, action: Floats) -> Floats:
        """A copy of `action` [A], unless it is malformed."""
        command = np.array(action, np.float32)
        if command.shape != (self.robot.action_dim,) or not np.isfinite(command).all():
            names = ", ".join(dimension.name for dimension in self.robot.actions)
            raise UserError(
                f"An action must be {self.robot.action_dim} finite numbers ({names}), got {action}."
            )
        return command

    def outcome(
        self, state: Floats, success: bool, steps: int
    ) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        """What `step` returns in a task that only time can fail."""
        out_of_time = not success and steps >= self.step_limit
        info = {"success": success, "failure": "timeout"} if out_of_time else {"success": success}
        return self.observe(state), float(success), success, out_of_time, info

    def observe(self, state: Floats) -> dict[str, Any]:
        """Make the observation that `reset` or `step` returns."""
        self._moment += 1
        images = _PicturesOnDemand(self)
        return {"images": images if self.render_on_demand else dict(images), "state": state}


class _PicturesOnDemand(Mapping[str, Picture]):
    def __init__(self, env: RobotEnv) -> None:
        self._env = env
        self._moment = env._moment
        self._rendered: dict[str, Picture] = {}

    def __getitem__(self, camera: str) -> Picture:
        if camera not in self:
            raise KeyError(camera)
        if camera not in self._rendered:
            if self._moment != self._env._moment:
                raise RuntimeError("The simulator has moved on: read pictures before the next step.")
            self._rendered[camera] = self._env.picture(camera, self._env.image_size)
        return self._rendered[camera]

    def __contains__(self, camera: object) -> bool:
        return camera in self._env.robot.cameras

    def __iter__(self) -> Iterator[str]:
        return iter(self._env.robot.cameras)

    def __len__(self) -> int:
        return len(self._env.robot.cameras)


@dataclass(frozen=True, kw_only=True)
class Suite:
    tasks: tuple[str, ...]
    make: Callable[..., RobotEnv]  # make(task, **options)
    cameras: tuple[str, ...] = ()  # All that the option `cameras` may name, if there is one.
    groups: Mapping[str, str] = field(default_factory=dict)  # By task, if it is scored by groups.


def chosen_cameras(names: str, choices: Collection[str]) -> tuple[str, ...]:
    """The value of the option `cameras`: names joined by commas."""
    cameras = tuple(dict.fromkeys(name.strip() for name in str(names).split(",")))
    if unknown := [camera for camera in cameras if camera not in choices]:
        raise UserError(f"There is no camera {unknown[0]!r}. Choose from: {', '.join(choices)}.")
    return cameras
