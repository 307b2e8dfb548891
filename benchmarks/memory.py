"""Methods side by side on the memory suite, with the same demonstrations, training time and episodes.

    python benchmarks/memory.py --minutes M [--quick] [--methods NAME ...] [--work DIR]

Each trial's figures replace those in results/memory.json. A trial that `work` holds is skipped or resumed, so
measure a changed dejavla in a new folder.
"""

import subprocess
from functools import partial
from pathlib import Path

import tyro
from trials import COMMAND, evaluate, record, train

from dejavla.sim.memory import QUICK_SET, TASKS


def trial(work: Path, quick: bool, method: str, minutes: float) -> dict:
    suite = ",".join(f"memory/{task}" for task in QUICK_SET) if quick else "memory"
    data = work / ("memory-quick" if quick else "memory")
    if not data.exists():
        subprocess.run([*COMMAND, "collect", suite, "--out", data, "--episodes", "50"], check=True)
    run = work / f"run-{data.name}-{method}-{minutes:g}"
    training = train(data, run, "--method", method, "--minutes", f"{minutes:g}", "--holdout", "0")
    score = evaluate(run, "--env", suite, "--episodes", "50")
    return {
        "training": training,
        "score": score,
        "guess": {task: TASKS[task].guess for task in score["tasks"]},
    }


def main(
    minutes: float,
    quick: bool = False,
    methods: tuple[str, ...] = ("mapwam", "history", "flow"),
    work: Path = Path("runs/benchmarks"),
) -> None:
    for method in methods:
        name = f"{'quick' if quick else 'all'}-{method}-{minutes:g}"
        record("memory", work, name, partial(trial, work, quick, method, minutes))


if __name__ == "__main__":
    tyro.cli(main)
