"""Segments, from the four ways in which LeRobot data attaches text to part of an episode."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, FiniteFloat

from dejavla.data.lerobot.catalogue import Catalogue
from dejavla.data.tables import integers
from dejavla.schema import Segment

LABEL_COLUMN = "subtask"
START_COLUMN = "subtask_start"  # Ours: true on a segment's first row, so that equal neighbours stay apart.
END_COLUMN = "subtask_end"  # RMBench's: true on a segment's last few rows.
COLUMNS = ("language_persistent", "subtask_index", LABEL_COLUMN, START_COLUMN, END_COLUMN)

GAP = "Segment labels leave a gap of unlabelled steps"
OVERLAP = "Segment labels overlap, and the later one is used"


class _Annotation(BaseModel):
    content: str | None = None
    style: str | None = None
    timestamp: FiniteFloat


def read_segments(
    rows: pa.Table, times: NDArray[np.float64], tasks: NDArray[np.int64] | None, catalogue: Catalogue
) -> tuple[tuple[Segment, ...], list[str]]:
    """One episode's segments, from the most specific source that has any, and what is odd about them."""
    starts = (
        _annotated_starts(rows, times)
        or _subtask_starts(rows, catalogue.subtasks)
        or _task_starts(tasks, catalogue.tasks)
    )
    if not starts:
        return (), []
    bounds = [
        Segment(start, stop, label) for (start, label), (stop, _) in pairwise([*starts, (len(times), "")])
    ]
    segments = tuple(segment for segment in bounds if segment.label and segment.start < segment.stop)
    oddities = []
    if sum(segment.stop - segment.start for segment in segments) < len(times):
        oddities.append(GAP)
    if any(segment.start == segment.stop < len(times) for segment in bounds):
        oddities.append(OVERLAP)
    return segments, oddities


def _annotated_starts(rows: pa.Table, times: NDArray[np.float64]) -> list[tuple[int, str]]:
    if "language_persistent" not in rows.column_names:
        return []
    # Every row carries the whole episode's list.
    annotations = map(_Annotation.model_validate, rows["language_persistent"][0].as_py() or [])
    subtasks = sorted((it for it in annotations if it.style == "subtask"), key=lambda it: it.timestamp)
    # The annotations' times are float32, whatever the rows' are.
    return [(int(np.searchsorted(times, it.timestamp - 1e-4)), it.content or "") for it in subtasks]


def _subtask_starts(rows: pa.Table, subtasks: Mapping[int, str]) -> list[tuple[int, str]]:
    labels: list[str] = []
    if subtasks and "subtask_index" in rows.column_names:
        labels = [subtasks.get(index, "") for index in integers(rows, "subtask_index").tolist()]
    elif LABEL_COLUMN in rows.column_names:
        labels = [label if isinstance(label, str) else "" for label in rows[LABEL_COLUMN].to_pylist()]
    if not any(labels):
        return []
    marked = np.zeros(len(rows), bool)
    if START_COLUMN in rows.column_names:
        marked |= integers(rows, START_COLUMN) != 0
    if END_COLUMN in rows.column_names:
        marked[1:] |= np.diff(integers(rows, END_COLUMN)) < 0
    return _starts(labels, marked)


def _task_starts(indices: NDArray[np.int64] | None, tasks: Mapping[int, str]) -> list[tuple[int, str]]:
    if indices is None or (indices == indices[0]).all():
        return []
    return _starts([tasks[index] for index in indices.tolist()], np.diff(indices, prepend=indices[0]) != 0)


def _starts(labels: Sequence[str], marked: NDArray[np.bool_]) -> list[tuple[int, str]]:
    return [
        (step, it) for step, it in enumerate(labels) if step == 0 or marked[step] or it != labels[step - 1]
    ]
