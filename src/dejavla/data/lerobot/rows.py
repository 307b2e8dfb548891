"""Turning the rows of one parquet file into episodes."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from dejavla.data.clips import Clip
from dejavla.data.dataset import StoredEpisode
from dejavla.data.embedded import EmbeddedClip
from dejavla.data.lerobot import labels
from dejavla.data.lerobot.catalogue import Catalogue
from dejavla.data.tables import integers, numbers, read_parquet, reading
from dejavla.data.video import VideoClip
from dejavla.errors import UserError
from dejavla.schema import Floats

DRIFT = "Timestamps drift from frame_index / fps by over half a step; pictures pair by index if counts agree"
NO_CLOCK = "Timestamps are missing or out of order, so frame_index / fps is used"


@dataclass(frozen=True)
class Column:
    name: str
    width: int


@dataclass(frozen=True, kw_only=True)
class Layout:
    """What all of a dataset's files have in common."""

    catalogue: Catalogue
    state: Column
    action: Column
    cameras: tuple[str, ...]
    episodes: frozenset[int]  # Those to read. A file may hold the rows of others too.


@dataclass(frozen=True)
class DataFile:
    path: Path
    layout: Layout
    sole_episode: int | None  # In version 2 the file's name says whose rows it holds, as the videos' do.

    def episode(self, index: int) -> StoredEpisode:
        return self._episodes[index]

    @cached_property
    def _episodes(self) -> dict[int, StoredEpisode]:
        wanted = {self.layout.state.name, self.layout.action.name, *labels.COLUMNS}
        wanted |= {"episode_index", "frame_index", "task_index", "timestamp"}
        table = read_parquet(self.path, wanted.__contains__)
        with reading(self.path):
            if self.sole_episode is None:
                owners = integers(table, "episode_index")
            else:
                owners = np.full(len(table), self.sole_episode)
            order = np.argsort(owners, kind="stable")
            indices, starts = np.unique(owners[order], return_index=True)
            groups = zip(indices.tolist(), np.split(order, starts[1:]), strict=True)
            frames = integers(table, "frame_index") if "frame_index" in table.column_names else order * 0
            table = table.combine_chunks()
            return {
                index: self._episode(index, table, _in_order(rows, frames))
                for index, rows in groups
                if index in self.layout.episodes
            }

    def _episode(self, index: int, table: pa.Table, row_numbers: NDArray[np.int64]) -> StoredEpisode:
        catalogue, rows = self.layout.catalogue, table.take(row_numbers)
        instruction = self._instruction(index, rows)
        times, clock_oddities = _times(rows, catalogue.info.fps)
        segments, label_oddities = labels.read_segments(rows, times, catalogue.tasks, catalogue.subtasks)
        clips: dict[str, Clip] = {}
        for camera, key in catalogue.info.camera_keys().items():
            if catalogue.info.features[key].dtype == "image":
                clips[camera] = EmbeddedClip(
                    path=self.path, episode=index, camera=camera, column=key, rows=row_numbers
                )
            elif catalogue.info.video_path:
                path, start, stop = catalogue.video(index, key)
                clips[camera] = VideoClip(
                    path=path, episode=index, camera=camera, times=times, start=start, stop=stop
                )
        entry = catalogue.entries.get(index)
        miscounted = entry and entry.length not in (None, len(rows))
        length_oddities = ["The declared length differs from the number of rows"] if miscounted else []
        return StoredEpisode(
            index=index,
            instruction=instruction,
            states=self._vectors(index, rows, self.layout.state),
            actions=self._vectors(index, rows, self.layout.action),
            cameras=self.layout.cameras,
            segments=segments,
            clips=clips,
            oddities=(*clock_oddities, *length_oddities, *label_oddities),
        )

    def _vectors(self, index: int, rows: pa.Table, column: Column) -> Floats:
        with np.errstate(over="ignore"):  # What float32 cannot hold is reported below, as infinite.
            values = numbers(rows, column.name).astype(np.float32)
        if values.shape[1] != column.width:
            raise UserError(
                f"Episode {index} in {self.path} has {values.shape[1]} numbers in {column.name!r}, where "
                f"{column.width} were expected, as in the first episode. Keep each robot's data apart."
            )
        require_finite(values, f"Episode {index} in {self.path}", column.name)
        return values

    def _instruction(self, index: int, rows: pa.Table) -> str:
        catalogue = self.layout.catalogue
        if "task_index" not in rows.column_names:
            declared = catalogue.entries[index].tasks if index in catalogue.entries else None
            return declared if isinstance(declared, str) else next(iter(declared or []), "")
        used = integers(rows, "task_index").tolist()
        if unknown := set(used) - catalogue.tasks.keys():
            raise UserError(
                f"Episode {index} in {self.path} uses task {min(unknown)}, which the table of tasks in "
                f"{catalogue.root / 'meta'} lacks. Add the task there."
            )
        return catalogue.tasks[used[0]]


def require_finite(values: Floats, owner: str, name: str) -> None:
    if not np.isfinite(values).all():
        step, dimension = np.argwhere(~np.isfinite(values))[0]
        found = "NaN" if np.isnan(values[step, dimension]) else "an infinite value"
        raise UserError(
            f"{owner} has {found} in {name!r} at step {step}, dimension {dimension}, where a finite number "
            "was expected. Repair that row, or remove the episode."
        )


def _in_order(rows: NDArray[np.int64], frame_indices: NDArray[np.int64]) -> NDArray[np.int64]:
    """Sorted by frame, unless frame numbers repeat and so say nothing about the order."""
    distinct, order = np.unique(frame_indices[rows], return_index=True)
    return rows[order] if len(distinct) == len(rows) else rows


def _times(rows: pa.Table, fps: float) -> tuple[NDArray[np.float64], list[str]]:
    nominal = np.arange(len(rows)) / fps
    if "timestamp" not in rows.column_names:
        return nominal, [NO_CLOCK]
    times = numbers(rows, "timestamp")[:, 0].astype(np.float64)
    if not np.isfinite(times).all() or (np.diff(times) < 0).any() or (len(times) > 1 and np.ptp(times) == 0):
        return nominal, [NO_CLOCK]
    return times, [DRIFT] if np.abs(times - times[0] - nominal).max() > 0.5 / fps else []
