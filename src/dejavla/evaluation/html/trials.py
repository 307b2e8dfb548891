"""A run's trials on a real robot, as rates in the shape of a simulated evaluation."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dejavla.evaluation.html.records import Outcome
from dejavla.evaluation.rates import wilson_interval


def summarise_trials(name: str, outcomes: dict[Path, Outcome]) -> dict[str, Any]:
    """`outcomes` are by their file, which has the video beside it. An instruction counts as a task."""
    tasks: dict[str, list[Outcome]] = {}
    for outcome in outcomes.values():
        tasks.setdefault(outcome["instruction"], []).append(outcome)
    rollouts = [
        {**outcome, "task": outcome["instruction"], "video": str(path.resolve().with_suffix(".mp4"))}
        for path, outcome in outcomes.items()
    ]
    return _rate(list(outcomes.values())) | {
        "name": name,
        "dates": sorted({outcome["date"][:10] for outcome in outcomes.values()}),
        "tasks": {task: _rate(group) for task, group in tasks.items()},
        "rollouts": rollouts,
    }


def _rate(outcomes: Sequence[Outcome]) -> dict[str, Any]:
    scored = [outcome["success"] for outcome in outcomes if outcome["success"] is not None]
    return {
        "success": sum(scored) / len(scored) if scored else None,
        "interval": wilson_interval(sum(scored), len(scored)) if scored else None,
        "episodes": len(scored),
        "errors": len(outcomes) - len(scored),
        "failures": Counter(each["note"] for each in outcomes if each["success"] is False and each["note"]),
    }
