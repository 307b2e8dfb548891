"""Kill trainings at random moments, resume them, and compare their weights with an unbroken run's.

    python benchmarks/kills.py [--quick]

Each run is forked after the imports, starts from an empty frame cache, and saves after every update, so that
kills can fall within a save. The kill is a timer's signal that nothing handles: it ends the process as
SIGKILL does, but after a share of the run's CPU time, which a busy machine does not change.
"""

import argparse
import json
import os
import signal
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from trials import record

from dejavla import train
from dejavla.data import write_dataset
from dejavla.policy.run import Run, read_tensors
from dejavla.schema import ActionDimension, Recording, Robot

SETTINGS = {
    "steps": 6,
    "save_every": 1e-9,
    "average": 0.9,
    "freeze": ["backbone.words"],
    "image_size": 32,
    "chunk": 8,
    "flow_steps": 2,
    "batch_size": 8,
    "tiny": {"width": 32, "expert_width": 32, "heads": 2, "head_size": 16, "channels": 8},
    "unimpa": {"world_width": 16, "pixel_size": 16, "memory_width": 16}
    | {"frames_share": 0.25, "banks_share": 0.25},
}
FINISHED = {"config.json", "statistics.json", "model.safetensors", "metrics.jsonl", "exhibits.json"}
FINISHED |= {"report.html", "evaluations", "held-out.json", ".lock", "uaor.safetensors"}


def write_noise(folder: Path) -> None:
    random = np.random.default_rng(0)
    episodes = [
        Recording(
            index=index,
            instruction="move the block",
            states=random.standard_normal((12, 2), np.float32),
            actions=random.standard_normal((12, 1), np.float32),
            pictures={"top": random.integers(0, 256, (12, 32, 32, 3), np.uint8)},
        )
        for index in range(4)
    ]
    robot = Robot(cameras=("top",), state_names=("x", "y"), actions=(ActionDimension("dx", "delta"),), fps=10)
    write_dataset(folder, episodes, robot)


def forked(work: Callable[[], object], seconds: float = 0) -> tuple[int, float]:
    """The exit code and CPU time of a child that is killed after so many seconds of it, if any."""
    if not (child := os.fork()):
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    _, status, usage = os.wait4(child, 0)
    return os.waitstatus_to_exitcode(status), usage.ru_utime + usage.ru_stime


def moment(run: Run) -> str:
    if run.weights.exists():
        return "scoring and reporting"
    if not run.config_file.exists():
        return "reading the data"
    stage = read_tensors(run.checkpoint)[1]["stage"] if run.checkpoint.exists() else 0
    return f"stage {stage + 1}"


def measure(work: Path, kills: int) -> dict:
    def attempt(name: str, seconds: float = 0) -> tuple[int, float]:
        os.environ["DEJAVLA_CACHE"] = str(work / f"cache-{name}")
        return forked(
            lambda: train(work / "data", work / name, resume=True, device="cpu", **SETTINGS), seconds
        )

    forked(lambda: write_noise(work / "data"))
    code, length = attempt("unbroken")
    if code:
        sys.exit("The unbroken run failed.")
    expected = Run(work / "unbroken").weights.read_bytes()
    random = np.random.default_rng(0)
    moments: Counter[str] = Counter()
    counts = dict.fromkeys(("kills", "within_a_save", "resumed", "same_weights", "no_leftovers"), 0)
    for number in range(10 * kills):
        run = Run(work / f"run-{number}")
        if (code := attempt(run.path.name, random.uniform(1e-3, length))[0]) == 0:
            continue  # It finished first.
        if code != -signal.SIGPROF:
            sys.exit("A run failed before its kill.")
        moments[moment(run)] += 1
        counts["kills"] += 1
        counts["within_a_save"] += any(path.name != ".lock" for path in run.path.rglob(".*"))
        if attempt(run.path.name)[0] == 0:
            counts["resumed"] += 1
            counts["same_weights"] += run.weights.read_bytes() == expected
            counts["no_leftovers"] += {path.name for path in run.path.rglob("*")} <= FINISHED
        if counts["kills"] == kills:
            break
    return counts | {"moments": dict(sorted(moments.items())), "cpu_seconds_of_a_run": round(length, 2)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="three kills, printed and not recorded")
    quick = parser.parse_args().quick
    torch.set_num_threads(1)
    import_module("torch._dynamo")  # Optimisers import it on first use, which would take most of each run.
    with tempfile.TemporaryDirectory() as folder:
        result = measure(Path(folder), 3 if quick else 50)
        print(json.dumps(result))
        if not quick:
            record("kills", Path(folder), "unimpa", lambda: result)


if __name__ == "__main__":
    main()
