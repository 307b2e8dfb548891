"""Small videos of rollouts, made afterwards by replaying their actions, so they cannot change a score."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from dejavla.console import say
from dejavla.data.previews import browser_video
from dejavla.evaluation.rollouts import Rollout, SimulatorCrash, simulating
from dejavla.schema import Picture
from dejavla.sim.seeds import Purpose
from dejavla.sim.workers import reused_env

if TYPE_CHECKING:
    from dejavla.sim.suite import RobotEnv

_SIZE = 128  # Pixels a side for each camera.
_STEPS_PER_FRAME = 4
_FRAMES_PER_SECOND = 10
SECONDS_PER_STEP = 1 / (_STEPS_PER_FRAME * _FRAMES_PER_SECOND)  # Of video time.


def worth_filming(rollouts: Sequence[Rollout], count: int) -> list[Rollout]:
    """Of one task's rollouts: the first `count`, and a failure if there was one and those hold none."""
    finished = [rollout for rollout in rollouts if rollout.error is None]
    chosen = finished[:count]
    if chosen and all(rollout.success for rollout in chosen):
        chosen += [rollout for rollout in finished if not rollout.success][:1]
    return chosen


def film(rollout: Rollout) -> bytes | None:
    """An mp4 with the cameras side by side, or None if the simulator crashes."""
    try:
        with simulating():
            frames = _replay(rollout)
    except SimulatorCrash as crash:
        say(f"No video of {rollout.trial.task}, episode {rollout.trial.episode}: {crash}")
        return None
    return browser_video(frames, _FRAMES_PER_SECOND)


def _replay(rollout: Rollout) -> list[Picture]:
    env = reused_env(rollout.trial.task, rollout.trial.options)
    env.reset(seed=rollout.trial.seed_for(Purpose.EVALUATION))
    frames = []
    for step, action in enumerate(rollout.actions):
        if step % _STEPS_PER_FRAME == 0:
            frames.append(_side_by_side(env))
        env.step(action)
    return [*frames, _side_by_side(env)]


def _side_by_side(env: "RobotEnv") -> Picture:
    return np.hstack([env.picture(camera, _SIZE) for camera in env.robot.cameras])
