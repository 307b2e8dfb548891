"""MaP-WAM's time and memory as an episode grows, beside an executor that reads its full history.

    python benchmarks/memory_latency.py DATA [--steps N]

DATA is any dataset; its first episode is shown in a loop. Both policies have the default sizes. Their weights
do not matter, so they train for a moment. Their planners may not say that the task is done, and segments end
at the demonstrated pace, so memory fills as a trained policy's does. It writes results/memory.json and
../docs/memory-latency.svg.
"""

import gc
import time
from collections import defaultdict
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from unittest.mock import patch

import numpy as np
import torch
import tyro
from matplotlib import pyplot
from trials import record

import dejavla
from dejavla.methods.mapwam.planning import Planning
from dejavla.methods.mapwam.progress import Progress
from dejavla.methods.mapwam.recall import PlanRecall

CONTEXTS = {"plan": "MaP-WAM", "full_history": "full history"}
POINTS = 10
CHUNKS = 100  # Timed at each point.
PANELS = {
    "chunk_ms": "Executor, ms a chunk",
    "plan_ms": "Planners, ms a plan",
    "megabytes": "Episode state, MB",
}


class Episode:
    """A controller that is shown a recording again and again. Plans are timed apart from chunks."""

    def __init__(self, policy, observations: list[dict]) -> None:
        self.controller, self.step = policy.start(policy.instructions[0]), 0
        self._observations = observations

    def next_chunk(self) -> float:
        """Go on until a chunk is predicted, and give the milliseconds of its steps, without planning."""
        last, began = self.controller.trace.get("step"), time.process_time()
        planned = sum(PLANS)
        while self.controller.trace.get("step") == last:
            self.controller.step(self._observations[self.step % len(self._observations)])
            self.step += 1
        return 1000 * (time.process_time() - began) - (sum(PLANS) - planned)


PLANS: list[float] = []  # Milliseconds.


def timed(plan):
    def timed_plan(self) -> None:
        began = time.process_time()
        plan(self)
        PLANS.append(1000 * (time.process_time() - began))

    return timed_plan


def unheeded(calibrate):
    """It takes its time, but an untrained plan must not hold the progress back."""

    def unheeded_calibrate(self, estimate: float) -> float:
        calibrate(self, estimate)
        return estimate

    return unheeded_calibrate


def at_the_usual_pace(expect):
    def paced_expect(self, forecast: np.ndarray) -> int | None:
        return expect(self, self.estimate + self._pace * np.arange(1, len(forecast) + 1))

    return paced_expect


def megabytes_held(controller) -> float:
    """The tensors that a controller reaches, but for the model's."""
    seen, sizes, pending = set(), {}, [controller]
    while pending:
        each = pending.pop()
        if id(each) in seen or isinstance(
            each, torch.nn.Module | type | ModuleType | FunctionType | MethodType
        ):
            continue
        seen.add(id(each))
        if isinstance(each, torch.Tensor):
            sizes[each.untyped_storage().data_ptr()] = each.untyped_storage().nbytes()
        else:
            pending += gc.get_referents(each)
    return sum(sizes.values()) / 1e6


def measure(policy, observations: list[dict], steps: int) -> dict[str, list]:
    """At each point, chunks of the long episode take turns with those of new ones, so drift cancels."""
    long, curves = Episode(policy, observations), defaultdict(list)
    for point in np.linspace(0, steps, POINTS + 1):
        while long.step < point:
            long.next_chunk()
        curves["step"].append(long.step)
        curves["segments"].append(long.controller.trace.get("segments_finished", 0))
        curves["megabytes"].append(round(megabytes_held(long.controller), 3))
        late, early, plans = [], [], []
        for chunk in range(CHUNKS if point == steps else CHUNKS // 4):
            if chunk % 5 == 0:
                new = Episode(policy, observations)
                new.next_chunk()
            early.append(new.next_chunk())
            PLANS.clear()
            late.append(long.next_chunk())
            plans += PLANS
        curves["chunk_ms"].append(round(float(np.median(late)), 2))
        curves["chunk_ms_at_start"].append(round(float(np.median(early)), 2))
        curves["plan_ms"].append(round(float(np.median(plans)), 2) if plans else None)
    return curves


def plot(results: dict[str, dict]) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "dejavla", "font.family": "sans-serif"})
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(10, 2.8), layout="constrained")
    for panel, (key, title) in zip(panels, PANELS.items(), strict=True):
        for context, label in CONTEXTS.items():
            panel.plot(results[context]["step"], np.array(results[context][key], float), ".-", label=label)
        panel.set(title=title, xlabel="Steps of history", ylim=(0, 1.15 * panel.get_ylim()[1]))
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, loc="lower right")
    figure.savefig(Path(__file__).parents[1] / "docs" / "memory-latency.svg", metadata={"Date": None})


def trial(data: Path, steps: int, work: Path) -> dict:
    torch.set_num_threads(1)
    shown, results = dejavla.open_dataset(data)[0], {}
    observations = [
        {"images": dict(zip(shown.cameras, pictures, strict=True)), "state": state}
        for state, *pictures in zip(shown.states, *map(shown.frames, shown.cameras), strict=True)
    ]
    choose = Planning.choose_labels
    for context in CONTEXTS:
        settings = {"method": "mapwam", "mapwam": {"context": context}, "steps": 30, "holdout": 0}
        run = dejavla.train(data, work / f"run-latency-{context}", resume=True, device="cpu", **settings)
        with (
            patch.object(Planning, "choose_labels", lambda *given, may_end: choose(*given, may_end=False)),
            patch.object(PlanRecall, "_plan", timed(PlanRecall._plan)),
            patch.object(Progress, "expect", at_the_usual_pace(Progress.expect)),
            patch.object(PlanRecall, "_calibrate", unheeded(PlanRecall._calibrate)),
        ):
            results[context] = measure(dejavla.load(run, "cpu"), observations, steps)
    plot(results)
    return results


def main(data: Path, /, steps: int = 5000, work: Path = Path("runs/benchmarks")) -> None:
    record("memory", work, "latency", lambda: trial(data, steps, work))


if __name__ == "__main__":
    tyro.cli(main)
