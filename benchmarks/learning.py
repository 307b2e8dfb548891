"""What dejavla learns in a fixed time, through its command line and with its default settings.

    python benchmarks/learning.py [--work DIR] [--real-arm DATA] [--only NAME ...]

Each trial's figures replace those in results/learning.json. A trial that `work` holds is skipped or
resumed, so measure a changed dejavla in a new folder.
"""

import json
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import tyro
from absolute_demos import rewrite
from joblib import cpu_count

from dejavla.files import write_json

RESULTS = Path(__file__).parent / "results" / "learning.json"
SUITE = "metaworld-mt10"
COMMAND = [sys.executable, "-m", "dejavla"]


def train(data: Path, run: Path, *flags: str) -> dict:
    process = subprocess.Popen([*COMMAND, "train", data, "--out", run, "--resume", *flags])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Training {run} failed.")
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    return {
        "flags": " ".join(flags),
        "seconds": last["seconds"],
        "policy_updates": last["update"],
        "peak_memory_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),  # Mapped frames included.
    }


def evaluate(run: Path, *flags: str | Path) -> dict:
    return json.loads(subprocess.check_output([*COMMAND, "eval", run, "--json", *flags]))


def mt10(work: Path, method: str, absolute: bool) -> dict:
    data = work / "mt10"
    if not data.exists():
        subprocess.run([*COMMAND, "collect", SUITE, "--out", data, "--episodes", "50"], check=True)
    if absolute:
        rewritten = work / "mt10-absolute"
        data = rewritten if rewritten.exists() else rewrite(data, rewritten)
    run = work / f"run-{data.name}-{method}"
    training = train(data, run, "--method", method, "--minutes", "10", "--holdout", "0")
    return {"training": training, "score": evaluate(run, "--env", SUITE, "--episodes", "20")}


def recorded(work: Path, data: Path) -> dict:
    run = work / "run-real-arm"
    training = train(data, run, "--minutes", "5")
    return {"data": data.name, "training": training, "score": evaluate(run, "--data", data)}


def machine() -> dict:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next(
        (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()
    )
    return {"processor": processor, "cores": cpu_count(), "torch": version("torch")}


def main(
    work: Path = Path("runs/benchmarks"), real_arm: Path | None = None, only: tuple[str, ...] = ()
) -> None:
    trials = {
        "mt10-unimpa": lambda: mt10(work, "unimpa", absolute=False),
        "mt10-flow": lambda: mt10(work, "flow", absolute=False),
        "mt10-absolute-unimpa": lambda: mt10(work, "unimpa", absolute=True),
    }
    if real_arm:
        trials["real-arm"] = lambda: recorded(work, real_arm)
    for name in only or trials:
        if not (done := work / f"{name}.json").exists():
            result = trials[name]() | {"machine": machine()}
            write_json(RESULTS, json.loads(RESULTS.read_text()) | {name: result})
            write_json(done, result)


if __name__ == "__main__":
    tyro.cli(main)
