"""Methods side by side on the memory suite, with the same demonstrations, training time and episodes.

    python benchmarks/memory.py --minutes M [--quick] [--arms NAME ...] [--work DIR]

Each trial's figures replace those in results/memory.json. A trial that `work` holds is skipped or resumed, so
measure a changed dejavla in a new folder.
"""

import os
import subprocess
from functools import partial
from pathlib import Path

import tyro
from trials import COMMAND, evaluate, record, train

from dejavla.sim.memory import QUICK_SET, TASKS

ARMS = {
    "mapwam": ("--method", "mapwam", "--execute", "4"),
    "history": ("--method", "history", "--execute", "4"),
    "flow": ("--method", "flow"),
    "discovered": ("--method", "mapwam", "--execute", "4", "--mapwam.segments", "discovered"),
    "combined": ("--method", "unimpa,xr1,mapwam", "--execute", "4"),
}


def trial(work: Path, quick: bool, arm: str, minutes: float) -> dict:
    suite = ",".join(f"memory/{task}" for task in QUICK_SET) if quick else "memory"
    data = work / ("memory-quick" if quick else "memory")
    if not data.exists():
        subprocess.run([*COMMAND, "collect", suite, "--out", data, "--episodes", "50"], check=True)
    run = work / f"run-{data.name}-{arm}-{minutes:g}"
    training = train(data, run, *ARMS[arm], "--minutes", f"{minutes:g}", "--holdout", "0")
    closely = () if quick or arm == "flow" else ("--execute", "2")
    score = evaluate(run, "--env", suite, "--episodes", "50", *closely)
    return {
        "training": training | {"threads": os.environ.get("OMP_NUM_THREADS", "all")},
        "score": score,
        "guess": {task: TASKS[task].guess for task in score["tasks"]},
    }


def main(
    minutes: float,
    quick: bool = False,
    arms: tuple[str, ...] = ("mapwam", "history", "flow"),
    work: Path = Path("runs/benchmarks"),
) -> None:
    for arm in arms:
        name = f"{'quick' if quick else 'all'}-{arm}-{minutes:g}"
        record("memory", work, name, partial(trial, work, quick, arm, minutes))


if __name__ == "__main__":
    tyro.cli(main)
