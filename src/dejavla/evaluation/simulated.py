"""A policy's success rate in a simulated suite, from rollouts on all cores."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from dejavla.console import progress_bar
from dejavla.errors import visible
from dejavla.evaluation.fitting import fitting_options, fitting_robot
from dejavla.evaluation.rates import by_task, summarise
from dejavla.evaluation.rollouts import Rollout, Trial, roll_out
from dejavla.evaluation.uncertainty import summarise_uaor
from dejavla.evaluation.videos import film, worth_filming
from dejavla.policy import Policy, load
from dejavla.policy.hardware import pick_device
from dejavla.sim.catalog import find_tasks
from dejavla.sim.workers import Workers
from dejavla.uaor.settings import UAORSettings

_AHEAD = 64  # Results are small, and a short queue would let cores idle behind one long episode.
_GPU_WORKERS = 8  # Each holds a context and a copy of the policy on the card.


@dataclass(frozen=True)
class Clip:
    task: str  # Its key in the result.
    rollout: Rollout
    mp4: bytes


@dataclass(frozen=True)
class Player:
    """A policy, as a worker can load it."""

    run: Path
    device: str | None
    execute: int | None
    uaor: UAORSettings | None = None
    robot: str | None = None

    def play(
        self, trials: Sequence[Trial], workers: Workers, title: str
    ) -> tuple[list[Rollout], dict[str, Any]]:
        """The rollouts and their summary."""
        with progress_bar() as bar:
            played = workers.map(self._roll_out, trials, ahead=_AHEAD)
            rollouts = list(bar.track(played, len(trials), description=visible(title)))
        result = summarise(rollouts)
        return rollouts, result if self.uaor is None else result | {
            "uaor": summarise_uaor(rollouts, self.uaor)
        }

    def _roll_out(self, trial: Trial) -> Rollout:
        return roll_out(_worker_policy(self), trial, self.execute)


def rollout_workers(trials: int, device: str | None) -> Workers:
    return Workers(at_most=trials if pick_device(device).type == "cpu" else min(trials, _GPU_WORKERS))


def score_in_env(
    player: Player, suite: str, episodes: int, seed: int, videos: int, options: Mapping[str, Any]
) -> tuple[dict[str, Any], list[Clip]]:
    began = time.perf_counter()
    trials = plan(player, suite, episodes, seed, options)
    with rollout_workers(len(trials), player.device) as workers:
        rollouts, result = player.play(trials, workers, "Rollouts")
        chosen = [
            (task, rollout)
            for task, group in by_task(rollouts).items()
            for rollout in worth_filming(group, videos)
        ]
        films = workers.map(film, [rollout for _, rollout in chosen], ahead=_AHEAD)
        with progress_bar() as bar:
            films_shown = bar.track(films, len(chosen), description="Videos")
            clips = [Clip(*which, mp4) for which, mp4 in zip(chosen, films_shown, strict=True) if mp4]
    seconds = round(time.perf_counter() - began, 1)
    return result | {"suite": suite, "seed": seed, "mujoco": version("mujoco"), "seconds": seconds}, clips


def plan(player: Player, suite: str, episodes: int, seed: int, given: Mapping[str, Any]) -> list[Trial]:
    policy = load(player.run, "cpu", uaor=player.uaor, robot=player.robot)
    execute = player.execute or policy.config.policy.execute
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


@lru_cache(maxsize=1)  # Workers end with their evaluation, so a run that is trained again is loaded again.
def _worker_policy(player: Player) -> Policy:
    torch.set_num_threads(1)
    return load(player.run, player.device, uaor=player.uaor)
