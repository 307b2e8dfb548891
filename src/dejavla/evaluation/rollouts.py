"""One episode of a policy in a simulator."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from dejavla.errors import UserError
from dejavla.schema import Floats, Picture
from dejavla.sim.catalog import Task
from dejavla.sim.seeds import Purpose, episode_seed
from dejavla.sim.workers import forget_env, reused_env

if TYPE_CHECKING:
    from dejavla.policy import Policy


@dataclass(frozen=True, kw_only=True)
class Trial:
    """All that decides an episode's start and the policy's noise in it."""

    task: Task
    episode: int
    seed: int
    options: Mapping[str, Any]
    robot: str | None = None  # Of a policy's several.

    def seed_for(self, purpose: Purpose) -> int:
        return episode_seed(purpose, self.seed, self.task.name, self.episode)


@dataclass(kw_only=True)
class Rollout:
    trial: Trial
    instruction: str = ""
    actions: list[Floats] = field(default_factory=list)  # Each [A]. Replaying them gives the video.
    trace: list[dict[str, Any]] = field(default_factory=list)  # What the controller told of each chunk.
    success: bool = False
    failure: str | None = None  # Why the policy failed.
    error: str | None = None  # What the simulator raised. The episode then has no outcome.


class SimulatorCrash(Exception):
    """A fault of the simulator, as opposed to one of the policy or of the set-up."""


@contextmanager
def simulating() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        forget_env()  # Its state cannot be trusted in later episodes.
        raise SimulatorCrash(f"{type(error).__name__}: {error}") from error


def roll_out(policy: "Policy", trial: Trial, execute: int | None = None) -> Rollout:
    """A crash of the simulator is recorded in the result. One of the policy is raised."""
    rollout = Rollout(trial=trial)
    try:
        _play(policy.for_robot(trial.robot) if trial.robot else policy, rollout, execute)
    except SimulatorCrash as crash:
        rollout.error = str(crash)
    return rollout


def _play(policy: "Policy", rollout: Rollout, execute: int | None) -> None:
    trial = rollout.trial
    with simulating():
        env = reused_env(trial.task, trial.options)
        observation, _ = env.reset(seed=trial.seed_for(Purpose.EVALUATION))
    rollout.instruction = env.instruction
    controller = policy.start(env.instruction, seed=trial.seed_for(Purpose.POLICY_NOISE), execute=execute)
    terminated = truncated = False
    while not (terminated or truncated):
        images = _PolicyView(observation["images"], policy.cameras)
        action = controller.step({"images": images, "state": observation["state"]})
        rollout.actions.append(np.array(action))
        if rollout.trace[-1:] != [controller.trace]:
            rollout.trace.append(deepcopy(controller.trace))
        with simulating():
            observation, _, terminated, truncated, info = env.step(action)
    rollout.success = bool(info["success"])
    rollout.failure = None if rollout.success else info["failure"]


class _PolicyView(Mapping[str, Picture]):
    """Only the policy's cameras. They render inside its call, yet a crash there is the simulator's."""

    def __init__(self, images: Mapping[str, Picture], cameras: Sequence[str]) -> None:
        self._images = images
        self._cameras = cameras

    def __getitem__(self, camera: str) -> Picture:
        if camera not in self:
            raise KeyError(camera)
        with simulating():
            return self._images[camera]

    def __contains__(self, camera: object) -> bool:
        return camera in self._cameras

    def __iter__(self) -> Iterator[str]:
        return iter(self._cameras)

    def __len__(self) -> int:
        return len(self._cameras)
