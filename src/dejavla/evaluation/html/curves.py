"""Charts of the training log, and of the methods' timelines."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from dejavla.evaluation.html.charts import Axis, Chart, spans
from dejavla.evaluation.html.records import Log, Timeline


@dataclass(frozen=True, kw_only=True)
class StageCurves:
    name: str
    updates: int
    ended: float  # Seconds on the run's clock.
    charts: dict[str, Chart]  # By the figure's name, losses first.


@dataclass(frozen=True, kw_only=True)
class Lanes:
    """A timeline's signals, one above the other on one axis of steps."""

    x: Axis
    events: dict[str, list[tuple[float, float]]]
    curves: dict[str, Chart]


def training_curves(logs: Sequence[Log]) -> list[StageCurves]:
    return [_stage(name, list(rows)) for name, rows in groupby(logs, key=lambda row: row["stage"])]


def lanes(timeline: Timeline) -> Lanes:
    lengths = [*map(len, timeline["curves"].values()), *map(len, timeline["events"].values())]
    x = Axis.counting(max(lengths, default=0))
    return Lanes(
        x=x,
        events={name: spans(flags, x) for name, flags in timeline["events"].items()},
        curves={
            name: Chart.of({name: list(enumerate(values))}, x) for name, values in timeline["curves"].items()
        },
    )


def _stage(name: str, rows: Sequence[Log]) -> StageCurves:
    figures: dict[str, dict[str, list[tuple[float, float]]]] = {}
    for row in rows:
        parts = {
            "train": row["train"] | {"learning_rate": row["learning_rate"]},
            "held_out": row.get("held_out", {}),
        }
        for part, values in parts.items():
            for figure, value in values.items():
                figures.setdefault(figure, {}).setdefault(part, []).append((row["update"], value))
    x = Axis.counting(rows[-1]["update"])
    charts = {
        figure: Chart.of(figures[figure], x, may_be_logarithmic=_is_loss(figure))
        for figure in sorted(figures, key=lambda figure: not _is_loss(figure))
    }
    return StageCurves(name=name, updates=rows[-1]["update"], ended=rows[-1]["seconds"], charts=charts)


def _is_loss(figure: str) -> bool:
    return figure.startswith("loss")
