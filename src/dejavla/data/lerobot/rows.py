"""Turning the rows of one parquet file into episodes."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dejavla.data.clips import Clip
from dejavla.data.columns import Vector
from dejavla.data.dataset import StoredEpisode
from dejavla.data.embedded import EmbeddedClip
from dejavla.data.lerobot import labels
from dejavla.data.lerobot.catalogue import Catalogue
from dejavla.data.tables import integers, numbers, read_parquet, reading, whole_numbers
from dejavla.data.video import VideoClip
from dejavla.errors import UserError

DRIFT = "Timestamps drift from frame_index / fps by over half a step; pictures pair by index if counts agree"
NO_CLOCK = "Timestamps are missing or out of order, so frame_index / fps is used"
MISCOUNTED = "The declared length differs from the number of rows"
_TASK_COLUMNS = (
    "task_index",
    "annotation.human.action.task_description",
    "annotation.human.task_description",
)

Rows = NDArray[np.int64]


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What all of a dataset's files have in common."""

    catalogue: Catalogue
    state: Vector
    action: Vector
    cameras: tuple[str, ...]  # Those that have files.
    camera_keys: Mapping[str, str]  # Also of those that have none.
    embedded: frozenset[str]  # The features whose pictures are in the rows.
    fps: float
    instruction: str  # For episodes that have none.


class _Table:
    """A file's rows. Each column is converted once, for all of its episodes."""

    def __init__(self, table: pa.Table, sole_episode: int | None) -> None:
        self.arrow, self.names = table, frozenset(table.column_names)
        self._columns: dict[str, NDArray[Any] | None] = {}
        if sole_episode is None:
            owners = integers(table, "episode_index")
            order = np.argsort(owners, kind="stable")
            indices, starts = np.unique(owners[order], return_index=True)
            self.unread = dict(zip(indices.tolist(), np.split(order, starts[1:]), strict=True))
        else:
            self.unread = {sole_episode: np.arange(len(table))}

    def numbers(self, name: str, rows: Rows) -> NDArray[Any]:
        if name not in self._columns:
            self._columns[name] = None
            with suppress(ValueError):  # Then only the episodes with the bad rows are to blame.
                self._columns[name] = numbers(self.arrow, name)
        column = self._columns[name]
        return numbers(self.arrow.take(rows), name) if column is None else column[rows]

    def in_order(self, episode: int) -> Rows:
        """Sorted by frame, unless frame numbers repeat and so say nothing about the order."""
        if (rows := self.unread.get(episode)) is None:
            raise ValueError("it changed while it was being read")
        frames = self.numbers("frame_index", rows)[:, 0] if "frame_index" in self.names else rows
        if (frames[1:] > frames[:-1]).all():
            return rows
        distinct, order = np.unique(frames, return_index=True)
        return rows[order] if len(distinct) == len(rows) else rows


class DataFile:
    def __init__(self, path: Path, layout: Layout, sole_episode: int | None) -> None:
        self.path, self.layout = path, layout
        self._sole_episode = sole_episode  # In version 2 the file's name says whose rows it holds.
        self._table: _Table | None = None

    def episode(self, index: int) -> StoredEpisode:
        layout, table = self.layout, self._table
        with reading(self.path):
            if table is None or index not in table.unread:
                wanted = {*layout.state.columns, *layout.action.columns, *labels.COLUMNS, *_TASK_COLUMNS}
                wanted |= {"frame_index", "timestamp", *(["episode_index"] * (self._sole_episode is None))}
                table = _Table(read_parquet(self.path, wanted.__contains__), self._sole_episode)
            self._table = table
            episode = self._episode(index, table, table.in_order(index))
        table.unread.pop(index, None)
        if not table.unread:
            self._table = None  # Its episodes hold all that is needed.
        return episode

    def _episode(self, index: int, table: _Table, rows: Rows) -> StoredEpisode:
        layout, catalogue, column = self.layout, self.layout.catalogue, partial(table.numbers, rows=rows)
        stamps = column("timestamp")[:, 0] if "timestamp" in table.names else None
        times, oddities = _times(stamps, len(rows), layout.fps)
        task_column = next((name for name in _TASK_COLUMNS if name in table.names), None)
        tasks = whole_numbers(column(task_column), task_column) if task_column and catalogue.tasks else None
        instruction = self._instruction(index, tasks)
        labelled = table.arrow.select([name for name in labels.COLUMNS if name in table.names])
        segments, label_oddities = labels.read_segments(
            labelled.take(rows) if labelled.num_columns else labelled, times, tasks, catalogue
        )
        clips: dict[str, Clip] = {}
        for camera, key in layout.camera_keys.items():
            if key in layout.embedded:
                clips[camera] = EmbeddedClip(
                    path=self.path, episode=index, camera=camera, column=key, rows=rows
                )
            elif catalogue.info.video_path:
                path, start, stop = catalogue.video(index, key)
                clips[camera] = VideoClip(
                    path=path, episode=index, camera=camera, times=times, start=start, stop=stop
                )
        if (entry := catalogue.entries.get(index)) and entry.length not in (None, len(rows)):
            oddities.append(MISCOUNTED)
        return StoredEpisode(
            index=index,
            instruction=instruction or layout.instruction,
            states=layout.state.read(column, len(rows), index, self.path),
            actions=layout.action.read(column, len(rows), index, self.path),
            cameras=layout.cameras,
            segments=segments,
            clips=clips,
            oddities=(*oddities, *label_oddities),
        )

    def _instruction(self, index: int, tasks: Rows | None) -> str:
        catalogue = self.layout.catalogue
        if tasks is None:
            declared = catalogue.entries[index].tasks if index in catalogue.entries else None
            return declared if isinstance(declared, str) else next(iter(declared or []), "")
        if unknown := set(tasks.tolist()) - catalogue.tasks.keys():
            raise UserError(
                f"Episode {index} in {self.path} uses task {min(unknown)}, which the table of tasks in "
                f"{catalogue.root / 'meta'} lacks. Add the task there."
            )
        return catalogue.tasks[int(tasks[0])]


def _times(stamps: NDArray[Any] | None, steps: int, fps: float) -> tuple[NDArray[np.float64], list[str]]:
    nominal = np.arange(steps) / fps
    if stamps is None:
        return nominal, [NO_CLOCK]
    times = stamps.astype(np.float64)
    if (
        not np.isfinite(times).all()
        or (times[1:] < times[:-1]).any()
        or (steps > 1 and times[0] == times[-1])
    ):
        return nominal, [NO_CLOCK]
    return times, [DRIFT] if np.abs(times - times[0] - nominal).max() > 0.5 / fps else []
