"""Rollout videos for the page, each with its trace."""

import base64
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dejavla.evaluation.html.charts import Axis, Chart
from dejavla.evaluation.html.records import Rollout
from dejavla.evaluation.html.wording import value_text
from dejavla.files import PNG_ADDRESS
from dejavla.uaor.settings import TRACE_KEY

VIDEO_BYTES = 8_000_000  # For the whole page, which should still go by mail.


@dataclass(frozen=True, kw_only=True)
class Signal:
    """One key of a trace."""

    name: str
    texts: list[str]  # Its value at each of the trace's notes.
    chart: Chart | None  # If it is a number.


@dataclass(frozen=True, kw_only=True)
class Film:
    rollout: Rollout
    mp4: str  # In base64.
    signals: list[Signal]
    strips: dict[str, dict[int, str]]  # The trace's pictures, by key and by the step from which each holds.


def choose_films(evaluations: Sequence[Mapping[str, Any]], folder: Path) -> list[list[Film]]:
    """For each evaluation, the videos that exist and fit. Evaluations are served in the order given."""
    room = VIDEO_BYTES
    films: list[list[Film]] = []
    for evaluation in evaluations:
        films.append([])
        for rollout in _varied_first(evaluation["rollouts"]):
            video = folder / rollout["video"]
            strips = _strips(rollout["trace"])
            pictured = sum(len(address) for strip in strips.values() for address in strip.values())
            if video.is_file() and (size := video.stat().st_size + pictured) <= room:
                room -= size
                mp4 = base64.b64encode(video.read_bytes()).decode()
                signals = [
                    each for each in _signals(rollout["trace"], rollout["steps"]) if each.name not in strips
                ]
                films[-1].append(Film(rollout=rollout, mp4=mp4, signals=signals, strips=strips))
    return films


def _varied_first(rollouts: Sequence[Rollout]) -> list[Rollout]:
    """Every task's first success and first failure come before any task's second."""
    seen: Counter[tuple[str, bool]] = Counter()

    def rank(rollout: Rollout) -> int:
        seen[rollout["task"], rollout["success"]] += 1
        return seen[rollout["task"], rollout["success"]]

    return sorted(rollouts, key=rank)


def _strips(trace: Sequence[Mapping[str, Any]]) -> dict[str, dict[int, str]]:
    strips: dict[str, dict[int, str]] = {}
    for note in trace:
        for name, value in note.items():
            if isinstance(value, str) and value.startswith(PNG_ADDRESS):
                strips.setdefault(name, {})[note["step"]] = value
    return strips


def _signals(trace: Sequence[Mapping[str, Any]], steps: int) -> list[Signal]:
    ends = [*(note["step"] for note in trace), steps][1:]
    signals = []
    for name in dict.fromkeys(name for note in trace for name in note if name not in ("step", TRACE_KEY)):
        # A note holds until the next one, so the line is a staircase.
        points = [
            (step, note[name])
            for note, end in zip(trace, ends, strict=True)
            if isinstance(note.get(name), int | float)
            for step in (note["step"], end)
        ]
        chart = Chart.of({name: points}, Axis.counting(steps)) if points else None
        signals.append(Signal(name=name, texts=[value_text(note.get(name)) for note in trace], chart=chart))
    return signals
