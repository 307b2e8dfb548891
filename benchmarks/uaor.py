"""What UAOR does to success, beside its controls, and what it adds to the time of a chunk.

    python benchmarks/uaor.py success [--work DIR] [--quick] [--seed S]
    python benchmarks/uaor.py cost CHECKPOINT [--work DIR] [--dtype D] [--chunks N]

Figures replace those in results/uaor.json. What `work` holds is skipped or resumed.
"""

import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal
from unittest import mock

import numpy as np
import torch
import tyro
from trials import COMMAND, record, train

import dejavla
from dejavla.policy.reinjecting import Reinjector
from dejavla.uaor import UAORSettings
from dejavla.uaor.lookup import Lookup
from dejavla.uaor.reinjection import Reinjection
from dejavla.uaor.trigger import Trigger

SUITE = "metaworld-mt10"
WORK = Path("runs/benchmarks")
TUNING_SEED = 100
PAIRS = 1300  # Enough to find a gain of 3 points four times in five.


def success(work: Path = WORK, quick: bool = False, seed: int = 0) -> None:
    """On tasks that a policy solves only sometimes, where a change can show.

    `quick` takes learning.py's `flow` policy, whose one such task is `reach`. Otherwise a policy of six
    layers, which leave four readings that can matter, is trained briefly.
    """
    data, run = work / "mt10", work / ("run-mt10-flow" if quick else "run-uaor")
    length = ("--minutes", "10", "--holdout", "0") if quick else ("--tiny.layers", "6", "--steps", "1500")

    def trial() -> dict:
        if not data.exists():
            subprocess.run([*COMMAND, "collect", SUITE, "--out", data, "--episodes", "50"], check=True)
        if not (run / "model.safetensors").exists():
            train(data, run, "--method", "flow", *length)
        found = dejavla.calibrate(run, data)  # On a busy machine, training's own calibration is cut short.
        del found["timeline"]
        tasks = ["reach"] if quick else unsure_tasks(run)
        env, episodes = ",".join(f"{SUITE}/{task}" for task in tasks), 50 if quick else PAIRS // len(tasks)
        comparison = dejavla.compare([run], env=env, episodes=episodes, seed=seed, uaor=True)
        return {"training": " ".join(length), "calibration": found, **comparison}

    record("uaor", work, f"uaor-success{'-quick' * quick}-seed{seed}", trial)


def unsure_tasks(run: Path) -> list[str]:
    scores = dejavla.evaluate(run, env=SUITE, seed=TUNING_SEED, videos=0)["tasks"]
    tasks = [task for task, score in scores.items() if 0.2 <= score["success"] <= 0.8]
    if not tasks:
        raise SystemExit("Every task is nearly always or nearly never solved. Train for another length.")
    return tasks


@contextmanager
def timing_uaor() -> Iterator[list[float]]:
    """The seconds of each call that UAOR makes in the block."""
    spent = []

    def timed(function: Callable) -> Callable:
        def call(*arguments, **named):
            began = time.process_time()
            result = function(*arguments, **named)
            spent.append(time.process_time() - began)
            return result

        return call

    parts = {
        Trigger: ("draw", "note"),
        Lookup: ("__init__",),
        Reinjection: ("__init__", "after_layer", "feed_forward"),
        Reinjector: ("notes",),
    }
    with ExitStack() as stack:
        for owner, names in parts.items():
            for name in names:
                stack.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def cost(
    checkpoint: str, /, work: Path = WORK, dtype: Literal["float32", "bfloat16"] = "float32", chunks: int = 20
) -> None:
    """On the CPU, in processor time. A chunk's time varies by more than UAOR adds, so that is timed too."""

    def trial() -> dict:
        plain = dejavla.load(checkpoint, "cpu", dtype)
        fifth = (0.2,) * (plain.model.backbone.expert.geometry.layers - 2)
        switches = {
            "a fifth fires": {"trigger": "random", "random_rates": fifth},
            "all fire": {"trigger": "always"},
        }
        arms = {"off": plain} | {
            name: replace(plain, uaor=Reinjector(plain.model, UAORSettings(**each), None))
            for name, each in switches.items()
        }
        random, shape = np.random.default_rng(0), (plain.image_size, plain.image_size, 3)
        images = {camera: random.integers(256, size=shape, dtype=np.uint8) for camera in plain.cameras}
        observation = {"images": images, "state": np.zeros(plain.state_dim, np.float32)}
        controllers = {name: policy.start("put the cube in the bowl") for name, policy in arms.items()}
        whole, inside = {name: [] for name in arms}, {name: [] for name in arms}
        for _ in range(chunks + 1):  # The first is a warm-up.
            for name, controller in controllers.items():
                with timing_uaor() as spent:
                    began = time.process_time()
                    controller.predict(observation)
                    whole[name].append(time.process_time() - began)
                inside[name].append(sum(spent))
        chunk = statistics.median(whole["off"][1:])
        return {
            "cameras": len(plain.cameras),
            "threads": torch.get_num_threads(),
            "chunks": chunks,
            "median_chunk_seconds": {name: statistics.median(each[1:]) for name, each in whole.items()},
            "share_added": {name: statistics.fmean(inside[name][1:]) / chunk for name in switches},
        }

    work.mkdir(parents=True, exist_ok=True)
    record("uaor", work, f"uaor-cost-{dtype}", trial)


if __name__ == "__main__":
    tyro.extras.subcommand_cli_from_dict({"success": success, "cost": cost})
