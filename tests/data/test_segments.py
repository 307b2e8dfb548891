"""The four ways to label part of an episode. Episode 1 has 11 steps, at 10 a second."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dejavla.data import open_dataset
from dejavla.schema import Segment


def annotations(*entries):
    row = [{"role": "user", "content": text, "style": style, "timestamp": at} for text, style, at in entries]
    return {"language_persistent": [row] * 11}


@pytest.mark.parametrize(
    ("columns", "expected", "problem"),
    [
        ({}, [], None),
        ({"subtask": [""] * 11}, [], None),
        ({"task_index": [1] * 4 + [0] * 7}, [(0, 4, "task 1"), (4, 11, "task 0")], None),
        ({"subtask_index": [1] * 3 + [0] * 8}, [(0, 3, "drop"), (3, 11, "lift")], None),
        ({"subtask": ["a"] * 5 + ["b"] * 6}, [(0, 5, "a"), (5, 11, "b")], None),
        (
            {"subtask": ["a"] * 11, "subtask_end": [step in (3, 4, 9, 10) for step in range(11)]},
            [(0, 5, "a"), (5, 11, "a")],
            None,
        ),
        (
            annotations(("a", "subtask", 0.30000001192), ("plan", "plan", 0.5), ("a", "subtask", 0.0)),
            [(0, 3, "a"), (3, 11, "a")],
            None,
        ),
        ({"subtask": ["a"] * 5 + [None] + ["b"] * 5}, [(0, 5, "a"), (6, 11, "b")], "gap"),
        ({"subtask_index": [0] * 9 + [-1] * 2}, [(0, 9, "lift")], "gap"),
        (annotations(("a", "subtask", 0.25)), [(3, 11, "a")], "gap"),
        (annotations(("a", "subtask", 0.0), ("b", "subtask", 0.0)), [(0, 11, "b")], "overlap"),
    ],
)
def test_segments(v2, columns, expected, problem):
    pq.write_table(pa.table({"__index_level_0__": ["lift", "drop"]}), v2.path / "meta/subtasks.parquet")
    v2.set_columns(columns)
    data = open_dataset(v2.path)
    assert data[1].segments == tuple(Segment(*fields) for fields in expected)
    assert data[1].instruction == "task 1"
    assert len(data.problems) == bool(problem)
    assert all(problem in sentence and "(episode 1)" in sentence for sentence in data.problems)
