"""How often the scripted experts succeed on each robot of MT10, and what a picture costs there."""

import time
from functools import partial
from pathlib import Path

import tyro
from trials import record

from dejavla.evaluation.rates import wilson_interval
from dejavla.sim.catalog import find_tasks
from dejavla.sim.seeds import Purpose, episode_seed


def measure(suite: str, episodes: int) -> dict:
    successes, seconds, pictures = {}, 0.0, 0
    for task in find_tasks(suite):
        env = task.make({})
        env.render_on_demand, successes[task.name] = True, 0
        for episode in range(episodes):
            env.reset(seed=episode_seed(Purpose.EVALUATION, 0, task.name, episode))
            expert, terminated, truncated = env.expert(), False, False
            while not (terminated or truncated):
                observation, _, terminated, truncated, info = env.step(expert.act())
            successes[task.name] += info["success"]
        env.render()  # The first picture also uploads the model.
        began = time.process_time()
        pictures += len(dict(observation["images"]))
        seconds += time.process_time() - began
    won, total = sum(successes.values()), episodes * len(successes)
    return {
        "success": won / total,
        "interval": wilson_interval(won, total),
        "episodes": total,
        "successes": successes,
        "cpu_ms_per_picture": round(1000 * seconds / pictures, 1),
    }


def main(work: Path, quick: bool = False) -> None:
    work.mkdir(parents=True, exist_ok=True)
    for suite in ("metaworld-mt10", "elbow-mt10", "scara-mt10"):
        if quick:
            print(suite, measure(suite, episodes=2))
        else:
            record("arm_experts", work, suite, partial(measure, suite, episodes=20))


if __name__ == "__main__":
    tyro.cli(main)
