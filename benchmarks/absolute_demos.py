"""Rewrite Meta-World demonstrations as a teleoperator would have left them.

Actions become absolute position targets, and each episode starts with a stretch of rest. A policy that merely
continues its own motion scores well on such data and never moves in the simulator.

    python benchmarks/absolute_demos.py --source DIR --out DIR [--seed S]
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import accumulate
from pathlib import Path

import numpy as np
import tyro

from dejavla import UserError, make_env, open_dataset
from dejavla.data import Dataset, write_dataset
from dejavla.data.lerobot.info import ROBOT_FILE
from dejavla.schema import Episode, Recording
from dejavla.sim.meta_world.instructions import INSTRUCTIONS
from dejavla.sim.meta_world.sawyer import SawyerEnv

FEWEST_IDLE_STEPS, MOST_IDLE_STEPS = 20, 80
GRIPPER_OPEN = -1.0
TASK_BY_INSTRUCTION = {instruction: task for task, instruction in INSTRUCTIONS.items()}


def rewrite(source: str | Path, out: str | Path, seed: int = 0) -> Path:
    """Copy the output of `dejavla collect` from `source` to `out`, with absolute targets and idle starts."""
    data = open_dataset(source)
    if any(action.kind == "absolute" for action in data.declared_actions or ()):
        raise UserError(f"{source} already holds absolute targets. Collect it with the default control.")
    write_dataset(Path(out), _rewritten(data, seed), _env_at_rest(data[0].instruction).robot)
    (Path(out) / ROBOT_FILE).unlink()  # Users' recordings do not say what their actions mean.
    return Path(out)


def _rewritten(data: Dataset, seed: int) -> Iterator[Recording]:
    random = np.random.default_rng(seed)
    for episode in data:
        yield _teleoperated(episode, int(random.integers(FEWEST_IDLE_STEPS, MOST_IDLE_STEPS, endpoint=True)))


def _teleoperated(episode: Episode, idle_steps: int) -> Recording:
    scene = _env_at_rest(episode.instruction).scene
    rest, *targets = accumulate(episode.actions[:, :3], scene.displaced, initial=scene.hand_target)
    resting = np.tile([*rest, GRIPPER_OPEN], (idle_steps, 1))
    moving = np.column_stack([targets, episode.actions[:, 3]])
    source_steps = np.arange(-idle_steps, len(episode)).clip(min=0)
    return Recording(
        index=episode.index,
        instruction=episode.instruction,
        states=episode.states[source_steps],
        actions=np.concatenate([resting, moving], dtype=np.float32),
        pictures={camera: np.stack(list(episode.frames(camera)))[source_steps] for camera in episode.cameras},
    )


@lru_cache(maxsize=1)
def _env_at_rest(instruction: str) -> SawyerEnv:
    """It knows the task's workspace and where the hand's target starts, which no seed changes."""
    if instruction not in TASK_BY_INSTRUCTION:
        raise UserError(f"No Meta-World task says {instruction!r}. Give the output of `dejavla collect`.")
    env = make_env(f"metaworld-mt50/{TASK_BY_INSTRUCTION[instruction]}", control="absolute")
    assert isinstance(env, SawyerEnv)
    env.render_on_demand = True
    env.reset(seed=0)
    return env


if __name__ == "__main__":
    tyro.cli(rewrite)
