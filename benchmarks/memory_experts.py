"""Measure the memory suite's experts, and probe their episodes for leaks.

Each part is saved as it ends. A second run does only what is missing; delete the file to start anew.

    python benchmarks/memory_experts.py [--out FILE]
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import tyro

from dejavla.files import write_json
from dejavla.sim.memory import TASKS, make
from dejavla.sim.memory.audit import Question, Score, audit, demonstrate

EPISODES_PER_SECRET = 100
VARIANT_EPISODES = 48
PROBE_EPISODES = 480
FIRST_SEED = 1_000_000


def _summary(score: Score) -> dict[str, Any]:
    return {"hits": score.hits, "trials": score.trials, "interval": [round(end, 4) for end in score.interval]}


def _successes(infos: list[dict[str, Any]]) -> dict[str, Any]:
    return _summary(Score(sum(info["success"] for info in infos), len(infos)))


def run_experts(task: str, episodes: int, **options: Any) -> dict[str, Any]:
    env = make(task, **options)
    by_secret = defaultdict(list)
    lengths = []
    began = time.process_time()
    for seed in range(FIRST_SEED, FIRST_SEED + episodes):
        episode, info = demonstrate(env, seed, pictures=False)
        by_secret[str(env.secret) if env.secrets else "continuous"].append(info)
        lengths.append(len(episode))
    infos = [info for group in by_secret.values() for info in group]
    return {
        "success": _successes(infos),
        "by_secret": {secret: _successes(group) for secret, group in sorted(by_secret.items())},
        "failures": Counter(info["failure"] for info in infos if "failure" in info),
        "steps": {"least": min(lengths), "mean": round(float(np.mean(lengths)), 1), "most": max(lengths)},
        "cpu_ms_per_step": round(1000 * (time.process_time() - began) / sum(lengths), 2),
    }


def run_probes(task: str) -> list[dict[str, Any]]:
    """One probe in forty beats chance by luck, so an alarm is put to a second test on fresh seeds."""

    @cache
    def scores(batch: int) -> dict[tuple[Question, str], Score]:
        first = FIRST_SEED + batch * PROBE_EPISODES
        return audit(make(task), range(first, first + PROBE_EPISODES))

    def verdict(batch: int, question: Question, channel: str) -> dict[str, Any]:
        score = scores(batch)[question, channel]
        return _summary(score) | {"above_chance": score.interval[0] > 1 / question.classes}

    rows = []
    for question, channel in scores(0):
        hidden = channel != "cue" and not (channel == "timing" and question.timing_tells)
        row = {"question": question.name, "channel": channel, "must_be_hidden": hidden}
        row |= {"chance": round(1 / question.classes, 4), **verdict(0, question, channel)}
        if hidden and row["above_chance"]:
            row["second_test"] = verdict(1, question, channel)
        rows.append(row)
    return rows


def time_pictures(task: str, repeats: int = 500) -> dict[str, float]:
    """CPU milliseconds for one picture at 96 px, by camera."""
    env = make(task)
    env.reset(seed=FIRST_SEED)
    times = {}
    for camera in env.robot.cameras:
        began = time.process_time()
        for _ in range(repeats):
            env.picture(camera, env.image_size)
        times[camera] = round(1000 * (time.process_time() - began) / repeats, 2)
    return times


PARTS: dict[str, Callable[[str], Any]] = {
    "probes": run_probes,
    "noisy_experts": lambda task: run_experts(task, VARIANT_EPISODES, expert_noise=0.15),
    "experts_parking_for_decisions": lambda task: run_experts(task, VARIANT_EPISODES, park="decisions"),
    "strict_experts": lambda task: run_experts(task, VARIANT_EPISODES, strict=True, hide_cards=True),
    "experts": lambda task: run_experts(task, EPISODES_PER_SECRET * max(len(TASKS[task].secrets), 4)),
    "cpu_ms_per_picture": time_pictures,
}


def main(out: Path = Path(__file__).parent / "results" / "memory_experts.json") -> None:
    out.parent.mkdir(parents=True, exist_ok=True)
    results = json.loads(out.read_text(encoding="utf-8")) if out.exists() else {}
    for part, measure in PARTS.items():
        for task in TASKS:
            if task not in results.setdefault(part, {}):
                results[part][task] = measure(task)
                write_json(out, results)
                print(f"{part}: {task}", flush=True)


if __name__ == "__main__":
    tyro.cli(main)
