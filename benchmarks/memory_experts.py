"""Measure the memory suite's experts, and probe their episodes for leaks.

Each part is saved as it ends. A second run does only what is missing; delete the file to start anew.

    python benchmarks/memory_experts.py [--out FILE]
"""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import tyro

from dejavla.files import write_json
from dejavla.schema import Recording
from dejavla.sim.memory import TASKS, make
from dejavla.sim.memory.audit import Question, Score, audit, demonstrate

EPISODES_PER_SECRET = 100
PROBE_EPISODES = 400
VARIANT_EPISODES = 48
FIRST_SEED = 1_000_000


def _summary(score: Score) -> dict[str, Any]:
    return {"hits": score.hits, "trials": score.trials, "interval": [round(end, 4) for end in score.interval]}


def _successes(infos: list[dict[str, Any]]) -> dict[str, Any]:
    return _summary(Score(sum(info["success"] for info in infos), len(infos)))


class Tally:
    """Plays the expert on consecutive seeds, and keeps count of every episode."""

    def __init__(self, task: str, **options: Any) -> None:
        self.env = make(task, **options)
        self.lengths: list[int] = []
        self._by_secret: dict[str, list[dict[str, Any]]] = defaultdict(list)

    def play(self, *, pictures: bool) -> Recording:
        episode, info = demonstrate(self.env, FIRST_SEED + len(self.lengths), pictures=pictures)
        self._by_secret[str(self.env.secret) if self.env.secrets else "continuous"].append(info)
        self.lengths.append(len(episode))
        return episode

    def probe(self) -> dict[tuple[Question, str], dict[str, Any]]:
        scores = audit(self.env, (self.play(pictures=True) for _ in range(PROBE_EPISODES)))
        return {
            key: _summary(score) | {"above_chance": score.interval[0] > 1 / key[0].classes}
            for key, score in scores.items()
        }

    def summary(self, episodes: int) -> dict[str, Any]:
        """The counts, once at least so many episodes have been played."""
        while len(self.lengths) < episodes:
            self.play(pictures=False)
        infos = [info for group in self._by_secret.values() for info in group]
        return {
            "success": _successes(infos),
            "by_secret": {secret: _successes(group) for secret, group in sorted(self._by_secret.items())},
            "failures": Counter(info["failure"] for info in infos if "failure" in info),
            "steps": {"least": min(self.lengths), "most": max(self.lengths)},
        }


def run_default(task: str) -> dict[str, Any]:
    tally = Tally(task)
    second_test = cache(tally.probe)
    probes = []
    for (question, channel), result in tally.probe().items():
        hidden = channel != "cue" and not (channel == "timing" and question.timing_tells)
        # One probe in forty beats chance by luck, so an alarm is put to a second test on fresh seeds.
        if hidden and result["above_chance"]:
            result["second_test"] = second_test()[question, channel]
        facts = {"question": question.name, "channel": channel, "must_be_hidden": hidden}
        probes.append(facts | {"chance": round(1 / question.classes, 4)} | result)
    return tally.summary(EPISODES_PER_SECRET * len(tally.env.secrets)) | {"probes": probes}


def run_variant(task: str, **options: Any) -> dict[str, Any]:
    tally = Tally(task, **options)
    began = time.process_time()
    summary = tally.summary(VARIANT_EPISODES)
    del summary["by_secret"]  # Too few episodes for each.
    return summary | {"cpu_ms_per_step": round(1000 * (time.process_time() - began) / sum(tally.lengths), 2)}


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
    "default": run_default,
    "noisy": partial(run_variant, expert_noise=0.15),
    "parking_for_decisions": partial(run_variant, park="decisions"),
    "strict_with_hidden_cards": partial(run_variant, strict=True, hide_cards=True),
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
