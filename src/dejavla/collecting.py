"""Record a suite's scripted experts as a dataset."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from dejavla.console import progress_bar, say
from dejavla.data import write_dataset
from dejavla.errors import UserError
from dejavla.schema import Floats, Recording, Robot, Segment
from dejavla.sim.catalog import Task, find_tasks
from dejavla.sim.seeds import Purpose, episode_seed
from dejavla.sim.workers import Workers, reused_env

if TYPE_CHECKING:
    from gymnasium.spaces import Box

    from dejavla.sim.suite import RobotEnv

_ATTEMPTS = 50  # For one demonstration, before the expert is declared unable.


def collect(
    suite: str,
    out: str | Path,
    *,
    episodes: int = 50,
    seed: int = 0,
    image_size: int = 96,
    overwrite: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Path:
    """Write `episodes` successful demonstrations of each task to the folder `out`, using all cores.

    `suite` is `SUITE`, `SUITE/TASK` or a comma-separated list of those. `options` go to each environment.
    """
    if episodes < 1 or image_size < 1:
        raise UserError(f"episodes and image_size must be at least 1, got {episodes} and {image_size}.")
    if "perturb" in (options or {}):
        raise UserError("Perturbations test what training never saw, so they are for `dejavla eval` only.")
    tasks = find_tasks(suite)
    options = {"image_size": image_size, **(options or {})}
    robot = _common_robot(tasks, options)
    jobs = [(task, episode) for task in tasks for episode in range(episodes)]
    dropped: Counter[str] = Counter()

    def recordings(workers: Workers) -> Iterator[Recording]:
        results = workers.map(partial(_demonstrate, seed=seed, options=options), jobs, ahead=4)
        with progress_bar() as bar:
            for index, (recording, failed) in enumerate(
                bar.track(results, len(jobs), description="Collecting")
            ):
                dropped[jobs[index][0].name] += failed
                recording.index = index
                yield recording

    with Workers(at_most=len(jobs)) as workers:
        write_dataset(Path(out), recordings(workers), robot, overwrite=overwrite)
    say(f"Wrote {len(jobs)} demonstrations to {out}.")
    if dropped.total():
        by_task = ", ".join(f"{task} {count}" for task, count in dropped.most_common() if count)
        say(f"Failed tries, left out: {dropped.total()} ({by_task}).")
    return Path(out)


def _common_robot(tasks: Sequence[Task], options: Mapping[str, Any]) -> Robot:
    one_of_each_suite = {task.suite: task for task in tasks}
    robots = {task.make(options).robot for task in one_of_each_suite.values()}
    if len(robots) > 1:
        suites = " and ".join(one_of_each_suite)
        raise UserError(f"{suites} have different robots, and a dataset holds one. Collect them apart.")
    return robots.pop()


def _demonstrate(job: tuple[Task, int], seed: int, options: Mapping[str, Any]) -> tuple[Recording, int]:
    """One successful demonstration, and the number of tries that failed before it."""
    task, episode = job
    env = reused_env(task, options)
    for attempt in range(_ATTEMPTS):
        start = episode_seed(Purpose.COLLECTION, seed, task.name, episode, attempt)
        if rehearsal := _rehearse(env, start):
            return _record(env, start, *rehearsal), attempt
    raise UserError(f"The expert of {task} failed {_ATTEMPTS} times in a row. Collect without that task.")


def _rehearse(env: "RobotEnv", start: int) -> tuple[Floats, tuple[Segment, ...]] | None:
    """The expert's actions [T, A] and segments, if it succeeds. Without pictures, a try costs a tenth."""
    env.reset(seed=start)
    expert, limits = env.expert(), cast("Box", env.action_space)
    actions = []
    while True:
        actions.append(expert.act().clip(limits.low, limits.high))  # As it will be executed.
        _, _, terminated, truncated, info = env.step(actions[-1])
        if terminated or truncated:
            return (np.array(actions, np.float32), expert.segments()) if info["success"] else None


def _record(env: "RobotEnv", start: int, actions: Floats, segments: tuple[Segment, ...]) -> Recording:
    observation, _ = env.reset(seed=start)
    states, views = [], []
    for action in actions:
        states.append(observation["state"])
        views.append(dict(observation["images"]))
        observation, _, _, _, info = env.step(action)
    if not info["success"]:
        raise RuntimeError(f"The simulator did not repeat a successful episode, from seed {start}.")
    return Recording(
        index=0,
        instruction=env.instruction,
        states=np.array(states, np.float32),
        actions=actions,
        pictures={camera: np.stack([view[camera] for view in views]) for camera in env.robot.cameras},
        segments=segments,
    )
