"""Success in a 30 Hz loop whose every chunk comes 200 ms late, beside the same episodes without delay.

    PYTHONPATH=tests python benchmarks/realtime.py RUN WORK [--suite SUITE] [--episodes N] [--quick]

Success is measured on a simulated clock: one step of the simulator is one tick, and a chunk arrives 7 ticks
(233 ms) after it was asked for, which is the delay plus its own computing. A second trial keeps a real 30 Hz
clock, with a real server that sleeps for 200 ms, and counts the ticks without an action.
"""

import argparse
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
from late import Delayed
from trials import record

import dejavla
from dejavla.evaluation.fitting import fitting_options
from dejavla.evaluation.rates import summarise
from dejavla.evaluation.rollouts import Trial, roll_out
from dejavla.serving import Server
from dejavla.sim.catalog import find_tasks

HZ, DELAY_SECONDS, DELAY_TICKS = 30, 0.2, 7


@dataclass
class DelayedPolicy:
    policy: dejavla.Policy
    latest: Delayed | None = None

    def __getattr__(self, name):
        return getattr(self.policy, name)

    def start(self, *arguments, **options):
        self.latest = Delayed(self.policy.start(*arguments, **options), DELAY_TICKS)
        return self.latest


def success(policy: dejavla.Policy, options: argparse.Namespace, delayed: bool) -> dict:
    tasks = find_tasks(options.suite)
    fitted = fitting_options(policy, tasks[0], {}, policy.config.policy.execute)
    player, rollouts, held = DelayedPolicy(policy) if delayed else policy, [], 0
    for task in tasks:
        for episode in range(options.episodes):
            rollouts.append(
                roll_out(player, Trial(task=task, episode=episode, seed=options.seed, options=fitted))
            )
            held += player.latest.held if delayed else 0
    result = summarise(rollouts)
    return {name: result[name] for name in ("success", "interval", "episodes")} | {
        "tasks": {task: rates["success"] for task, rates in result["tasks"].items()},
        "ticks": sum(len(rollout.actions) for rollout in rollouts),
        "ticks_held": held,
        "suite": options.suite,
        "seed": options.seed,
    }


def real_clock(policy: dejavla.Policy, ticks: int) -> dict:
    sample_together = dejavla.Policy.sample_together
    passes = []

    def late(*arguments):
        began, used = time.perf_counter(), time.thread_time()
        time.sleep(DELAY_SECONDS)
        sampled = sample_together(*arguments)
        passes.append((time.perf_counter() - began, time.thread_time() - used))
        return sampled

    picture = np.random.default_rng(0).integers(0, 256, (224, 224, 3), np.uint8)
    observation = {"images": dict.fromkeys(policy.cameras, picture), "state": policy.scaling.state.centre}
    figures: dict = {"load_average": round(os.getloadavg()[0], 1)}  # A busy machine adds to the delay.
    with mock.patch.object(dejavla.Policy, "sample_together", late), Server(policy, port=0) as server:
        for where, served in {"local": policy, "remote": dejavla.connect(server.url)}.items():
            with served.start(policy.instructions[0], realtime=True) as controller:
                controller.step(observation)  # The first call waits for its chunk.
                took = []
                for _ in range(ticks):
                    time.sleep(max(1 / HZ - sum(took[-1:]), 0))
                    began = time.perf_counter()
                    controller.step(observation)
                    took.append(time.perf_counter() - began)
            median, longest = (round(1000 * float(value), 2) for value in np.quantile(took, [0.5, 1]))
            figures[where] = {
                "ticks": ticks,
                "ticks_held": controller.held,
                "step_ms": median,
                "longest_step_ms": longest,
            }
    wall, processor = (1000 * np.median(passes, axis=0)).round(1).tolist()
    return figures | {"pass_with_delay_ms": wall, "pass_processor_ms": processor}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("work", type=Path, help="finished trials are noted here, and not run again")
    parser.add_argument("--suite", default="metaworld-mt10")
    parser.add_argument("--episodes", type=int, default=20, help="for each task")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--quick", action="store_true", help="one episode a task, printed and not recorded")
    options = parser.parse_args()
    options.episodes = 1 if options.quick else options.episodes
    policy = dejavla.load(options.run)
    trials = {
        "delayed": partial(success, policy, options, True),
        "undelayed": partial(success, policy, options, False),
        "real clock": partial(real_clock, policy, 30 if options.quick else 600),
    }
    options.work.mkdir(parents=True, exist_ok=True)
    for name, trial in trials.items():
        if options.quick:
            print(name, trial())
        else:
            record("realtime", options.work, f"{policy.config.policy.method} {name}", trial)


if __name__ == "__main__":
    main()
