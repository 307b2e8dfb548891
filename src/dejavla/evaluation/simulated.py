"""A policy's success rate in a simulated suite, from rollouts on all cores."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from dejavla.console import progress_bar
from dejavla.evaluation.fitting import fitting_options, fitting_robot
from dejavla.evaluation.rates import by_task, summarise
from dejavla.evaluation.rollouts import Rollout, Trial, roll_out
from dejavla.evaluation.videos import film, worth_filming
from dejavla.policy import Policy, load
from dejavla.policy.hardware import pick_device
from dejavla.sim.catalog import find_tasks
from dejavla.sim.workers import Workers

_AHEAD = 64  # Results are small, and a short queue would let cores idle behind one long episode.
_GPU_WORKERS = 8  # Each holds a context and a copy of the policy on the card.


@dataclass(frozen=True)
class Clip:
    task: str  # Its key in the result.
    rollout: Rollout
    mp4: bytes


def score_in_env(
    run: Path,
    suite: str,
    *,
    episodes: int,
    seed: int,
    device: str | None,
    videos: int,
    options: Mapping[str, Any],
    execute: int | None,
    robot: str | None = None,
) -> tuple[dict[str, Any], list[Clip]]:
    began = time.perf_counter()
    trials = _plan(load(run, robot=robot, device="cpu"), suite, episodes, seed, options, execute)
    on_cpu = pick_device(device).type == "cpu"
    with (
        Workers(at_most=len(trials) if on_cpu else min(len(trials), _GPU_WORKERS)) as workers,
        progress_bar() as bar,
    ):
        play = partial(_roll_out_in_worker, run=run.resolve(), device=device, execute=execute)
        rollouts = list(
            bar.track(workers.map(play, trials, ahead=_AHEAD), len(trials), description="Rollouts")
        )
        result = summarise(rollouts)
        chosen = [
            (task, rollout)
            for task, group in by_task(rollouts).items()
            for rollout in worth_filming(group, videos)
        ]
        films = workers.map(film, [rollout for _, rollout in chosen], ahead=_AHEAD)
        films_shown = bar.track(films, len(chosen), description="Videos")
        clips = [Clip(*which, mp4) for which, mp4 in zip(chosen, films_shown, strict=True) if mp4]
    seconds = round(time.perf_counter() - began, 1)
    return result | {"suite": suite, "seed": seed, "mujoco": version("mujoco"), "seconds": seconds}, clips


def _plan(
    policy: Policy, suite: str, episodes: int, seed: int, given: Mapping[str, Any], execute: int | None
) -> list[Trial]:
    execute = execute or policy.config.policy.execute
    tasks = find_tasks(suite)
    one_of_each_suite = {task.suite: task for task in tasks}
    fitted = {name: fitting_robot(policy, task, given, execute) for name, task in one_of_each_suite.items()}
    options = {
        name: fitting_options(fitted[name], task, given, execute) for name, task in one_of_each_suite.items()
    }
    return [
        Trial(
            task=task,
            episode=episode,
            seed=seed,
            options=options[task.suite],
            robot=fitted[task.suite].chosen,
        )
        for task in tasks
        for episode in range(episodes)
    ]


def _roll_out_in_worker(trial: Trial, run: Path, device: str | None, execute: int | None) -> Rollout:
    return roll_out(_worker_policy(run, device), trial, execute)


@cache  # Workers end with their evaluation, so a run that is trained again is loaded again.
def _worker_policy(run: Path, device: str | None) -> Policy:
    torch.set_num_threads(1)
    return load(run, device=device)
