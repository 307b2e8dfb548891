"""How soon `dejavla train` reaches its first update on a CPU, and how it fares beside a busy program.

    python benchmarks/cpu_training.py DATA --work DIR [--quick]

Run it on an idle machine. 300,000 is the number of spins that GNU OpenMP takes by itself.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from joblib import cpu_count
from trials import COMMAND, record

SPINS = ("300000", "30000", "10000", "3000", "1000", "0")


def start(data: Path, work: Path, *flags: str, **environment: str) -> subprocess.Popen:
    command = [*COMMAND, "train", data, "--out", work / "run", "--overwrite", "--device", "cpu", *flags]
    environment = os.environ | {"OMP_NUM_THREADS": str(cpu_count())} | environment
    return subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True)


def stop_at(process: subprocess.Popen, words: str) -> float:
    """End the process once it says these words, and return its CPU time."""
    with process.stderr:
        if not any(words in line for line in process.stderr):
            sys.exit("The training failed.")
        process.kill()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    return usage.ru_utime + usage.ru_stime


def first_update(data: Path, work: Path) -> dict:
    """A stage of up to ten updates tells of each."""
    began = time.monotonic()
    used = stop_at(start(data, work, "--steps", "10"), "update 1,")
    return {"seconds": round(time.monotonic() - began, 2), "cpu_seconds": round(used, 2)}


def pace(data: Path, work: Path, spins: str, busy: bool, seconds: float) -> dict:
    with ExitStack() as stack:
        if busy:
            stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"])).kill)
        flags = "--method", "flow", "--holdout", "0", "--minutes", str(seconds / 60)
        stop_at(start(data, work, *flags, GOMP_SPINCOUNT=spins), "Trained in")
    last = json.loads((work / "run" / "metrics.jsonl").read_text().splitlines()[-1])
    return {"updates_per_second": round(last["update"] / last["seconds"], 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--quick", action="store_true", help="short trials, printed and not recorded")
    given = parser.parse_args()
    data, work = given.data, given.work
    first_update(data, work)  # Fills the frame cache.
    trials = {"first update": partial(first_update, data, work)}
    for spins in SPINS[::3] if given.quick else SPINS:
        for busy in (True,) if given.quick else (False, True):
            name = f"{spins} spins, {'busy' if busy else 'idle'}"
            trials[name] = partial(pace, data, work, spins, busy, 4 if given.quick else 15)
    for name, trial in trials.items():
        print(name, trial()) if given.quick else record("cpu_training", work, name, trial)


if __name__ == "__main__":
    main()
