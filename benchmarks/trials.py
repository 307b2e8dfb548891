"""Running dejavla's command line for a benchmark, and keeping the figures."""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

from joblib import cpu_count

from dejavla.files import write_json

COMMAND = [sys.executable, "-m", "dejavla"]


def train(data: Path | list[Path], run: Path, *flags: str) -> dict:
    sources = data if isinstance(data, list) else [data]
    process = subprocess.Popen([*COMMAND, "train", *sources, "--out", run, "--resume", *flags])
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


def machine() -> dict:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    processor = next(
        (line.split(": ")[1] for line in lines if line.startswith("model name")), platform.machine()
    )
    return {"processor": processor, "cores": cpu_count(), "torch": version("torch")}


def record(benchmark: str, work: Path, name: str, trial: Callable[[], dict]) -> None:
    """Run the trial, unless `work` shows that it is done, and put its figures among the benchmark's."""
    if (done := work / f"{name}.json").exists():
        return
    result = trial() | {"machine": machine()}
    results = Path(__file__).parent / "results" / f"{benchmark}.json"
    write_json(results, (json.loads(results.read_text()) if results.exists() else {}) | {name: result})
    write_json(done, result)
