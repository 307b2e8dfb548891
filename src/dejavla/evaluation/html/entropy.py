"""The geometry of UAOR's maps of entropy by layer and time. Positions are percentages of the map's width."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dejavla.evaluation.html.charts import Axis
from dejavla.uaor.settings import TRACE_KEY

_COLUMNS = 120  # At most. A longer trace is thinned.


@dataclass(frozen=True)
class Cell:
    left: float
    width: float
    shade: float  # From the layer's lowest entropy, 0, to its highest, 1.
    fired: bool


@dataclass(frozen=True)
class Lane:
    layer: int
    low: float
    high: float
    cells: list[Cell]


@dataclass(frozen=True)
class EntropyMap:
    x: Axis
    lanes: list[Lane]  # The deepest layer first.


def entropy_map(trace: Sequence[Mapping[str, Any]], steps: int) -> EntropyMap | None:
    """Each layer has a scale of its own, since layers differ far more than moments do."""
    notes = [note for note in trace if TRACE_KEY in note]
    if not notes:
        return None
    notes, x = notes[:: -(-len(notes) // _COLUMNS)], Axis.counting(steps)
    edges = [round(x.position(step), 2) for step in (*(note["step"] for note in notes), steps)]
    lanes = []
    for place, layer in enumerate(notes[0][TRACE_KEY]["layers"]):
        values, fired = ([note[TRACE_KEY][part][place] for note in notes] for part in ("entropy", "fired"))
        low, high = min(values), max(values)
        cells = [
            Cell(left, round(right - left, 2), round((value - low) / (high - low or 1), 2), flag)
            for left, right, value, flag in zip(edges, edges[1:], values, fired, strict=False)
        ]
        lanes.append(Lane(layer, low, high, cells))
    return EntropyMap(x, lanes[::-1])
