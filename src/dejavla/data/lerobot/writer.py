"""Writing LeRobot v3.0. Pictures stream to disk; the numbers are kept, as exact statistics need them."""

import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dejavla.data.columns import require_finite
from dejavla.data.dataset import require_camera
from dejavla.data.lerobot.encoder import FILES_PER_CHUNK, MAX_FILE_MB, VIDEO_PATH, CameraEncoder, plain_number
from dejavla.data.lerobot.folder import replacing_dataset
from dejavla.data.lerobot.info import INFO_FILE, ROBOT_FILE, RobotFile
from dejavla.data.lerobot.labels import LABEL_COLUMN, START_COLUMN
from dejavla.data.statistics import statistics
from dejavla.data.tables import numbers
from dejavla.errors import UserError
from dejavla.files import write_json
from dejavla.schema import Episode, Recording, Robot

DATA_PATH = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
EPISODES_FILE = "meta/episodes/chunk-000/file-000.parquet"
TASKS_FILE = "meta/tasks.parquet"
MAX_DATA_FILE_MB = 100


def write_dataset(
    folder: Path, episodes: Iterable[Episode], robot: Robot, *, overwrite: bool = False
) -> None:
    """Write episodes, numbered from 0, as LeRobot v3.0. The folder appears only once it is complete."""
    check_camera_names(robot)
    with replacing_dataset(Path(folder), overwrite=overwrite) as root:
        tables, entries, tasks = [], [], dict[str, int]()
        encoders = {camera: CameraEncoder(root, camera, robot.fps) for camera in robot.cameras}
        row_count = 0
        with ExitStack() as open_videos:
            for encoder in encoders.values():
                open_videos.enter_context(closing(encoder))
            for index, episode in enumerate(episodes):
                task = tasks.setdefault(episode.instruction, len(tasks))
                tables.append(episode_rows(episode, robot, index, row_count, task))
                entry = episode_entry(episode, index, row_count)
                for camera, encoder in encoders.items():
                    require_camera(episode, camera, episode.cameras)
                    entry |= encoder.add(episode.index, episode.frames(camera), len(episode))
                entries.append(entry)
                row_count += len(episode)
        if not entries:
            raise UserError(f"There are no episodes to write to {folder}. Give at least one.")
        if not any(numbers(table, START_COLUMN).any() for table in tables):
            tables = [table.drop_columns([LABEL_COLUMN, START_COLUMN]) for table in tables]
        places = _write_rows(root, tables)
        episode_table = pa.Table.from_pylist([a | b for a, b in zip(entries, places, strict=True)])
        _write_table(root / EPISODES_FILE, [episode_table])
        _write_table(root / TASKS_FILE, [task_table(list(tasks))])
        write_summaries(root, tables, encoders.values(), robot, len(tasks))


def check_camera_names(robot: Robot) -> None:
    if unfit := [camera for camera in robot.cameras if not camera or set(camera) & set("/\\\0")]:
        raise UserError(f"The camera name {unfit[0]!r} cannot be part of a file name. Rename the camera.")


def episode_entry(episode: Episode, index: int, first_row: int) -> dict[str, Any]:
    """Its row of the episode table, but for where its rows and pictures lie."""
    return {
        "episode_index": index,
        "tasks": [episode.instruction],
        "length": len(episode),
        "dataset_from_index": first_row,
        "dataset_to_index": first_row + len(episode),
        "meta/episodes/chunk_index": 0,
        "meta/episodes/file_index": 0,
    }


def write_summaries(
    root: Path, tables: Sequence[pa.Table], encoders: Collection[CameraEncoder], robot: Robot, tasks: int
) -> None:
    """From each episode's rows. `info.json` comes last."""
    rows = pa.concat_tables(tables)
    write_json(root / "meta/stats.json", _stats(rows, encoders))
    write_json(root / ROBOT_FILE, _robot_file(robot, tables[0]).model_dump())
    write_json(root / INFO_FILE, _info(rows, encoders, robot, len(tables), tasks))


def episode_rows(episode: Episode, robot: Robot, index: int, first_row: int, task: int) -> pa.Table:
    steps, columns = np.arange(len(episode)), {}
    vectors = {
        "observation.state": (episode.states, robot.state_dim),
        "action": (episode.actions, robot.action_dim),
    }
    for name, (given, width) in vectors.items():
        values = np.array(given, np.float32)  # A copy, since a recorder may reuse its buffer.
        if values.shape != (len(steps), width) or not values.size:
            raise UserError(
                f"Episode {episode.index} has {name!r} of shape {values.shape}. Give {width} numbers for "
                "each step, and at least one step."
            )
        require_finite(values, episode.index, "", name)
        # LeRobot takes a vector of one number as a scalar.
        columns[name] = (
            values.ravel() if width == 1 else pa.FixedSizeListArray.from_arrays(values.ravel(), width)
        )
    labels, starts, labelled_until = [""] * len(steps), np.zeros(len(steps), bool), 0
    for segment in episode.segments:
        if not labelled_until <= segment.start < segment.stop <= len(steps):
            raise UserError(
                f"Episode {episode.index} has {segment}. Give segments in order, without overlap, and "
                f"within its {len(steps)} steps."
            )
        labels[segment.start : segment.stop] = [segment.label] * (segment.stop - segment.start)
        starts[segment.start], labelled_until = True, segment.stop
    bookkeeping = {
        "timestamp": (steps / robot.fps).astype(np.float32),
        "frame_index": steps,
        "episode_index": np.full_like(steps, index),
        "index": first_row + steps,
        "task_index": np.full_like(steps, task),
    }
    return pa.table({**columns, LABEL_COLUMN: labels, START_COLUMN: starts, **bookkeeping})


def _write_rows(root: Path, tables: Sequence[pa.Table]) -> list[dict[str, int]]:
    """Fill files with whole episodes. Returns each episode's columns of the episode table."""
    sizes = np.array([table.nbytes for table in tables])
    _, file_numbers = np.unique((sizes.cumsum() - sizes) // (MAX_DATA_FILE_MB * 2**20), return_inverse=True)
    for number in range(file_numbers[-1] + 1):
        chunk, file = divmod(number, FILES_PER_CHUNK)
        members = [tables[index] for index in np.flatnonzero(file_numbers == number).tolist()]
        _write_table(root / DATA_PATH.format(chunk_index=chunk, file_index=file), members)
    places = (divmod(number, FILES_PER_CHUNK) for number in file_numbers.tolist())
    return [{"data/chunk_index": chunk, "data/file_index": file} for chunk, file in places]


def _write_table(path: Path, row_groups: Sequence[pa.Table]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with pq.ParquetWriter(path, row_groups[0].schema) as writer:
        for group in row_groups:
            writer.write_table(group)


def _robot_file(robot: Robot, first: pa.Table) -> RobotFile:
    states, actions = numbers(first, "observation.state"), numbers(first, "action")
    as_written = Recording(index=0, instruction="", states=states, actions=actions, pictures={})
    return RobotFile(actions=robot.actions, first_episode=as_written.fingerprint)


def task_table(tasks: list[str]) -> pa.Table:
    """LeRobot reads it with pandas, and needs the text to come back as the index."""
    types = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
    columns = [
        {"name": name, "field_name": name, "pandas_type": logical, "numpy_type": stored, "metadata": None}
        for name, (logical, stored) in types.items()
    ]
    pandas = {"index_columns": ["task"], "column_indexes": [], "columns": columns}
    return pa.table({"task_index": range(len(tasks)), "task": tasks}, metadata={"pandas": json.dumps(pandas)})


def _stats(rows: pa.Table, encoders: Iterable[CameraEncoder]) -> dict[str, Any]:
    def summary(values: np.ndarray, shape: tuple[int, ...]) -> dict[str, Any]:
        fields = asdict(statistics(values))
        return {name: value.reshape(shape).tolist() for name, value in fields.items()} | {
            "count": [len(rows)]
        }

    stats = {name: summary(numbers(rows, name), (-1,)) for name in rows.column_names if name != LABEL_COLUMN}
    return stats | {encoder.key: summary(encoder.pixel_sample(), (3, 1, 1)) for encoder in encoders}


def _info(
    rows: pa.Table, encoders: Iterable[CameraEncoder], robot: Robot, episodes: int, tasks: int
) -> dict[str, Any]:
    videos = {encoder.key: encoder.feature() for encoder in encoders}
    vectors = {"observation.state": list(robot.state_names), "action": [it.name for it in robot.actions]}
    features = dict(videos)
    for field in rows.schema:
        names = vectors.get(field.name)
        dtype = "float32" if names or field.type == pa.float32() else str(field.type)
        features[field.name] = {"dtype": dtype, "shape": [len(names) if names else 1], "names": names}
    return {
        "codebase_version": "v3.0",
        "robot_type": None,
        "fps": plain_number(robot.fps),
        "total_episodes": episodes,
        "total_frames": len(rows),
        "total_tasks": tasks,
        "splits": {"train": f"0:{episodes}"},
        "chunks_size": FILES_PER_CHUNK,
        "data_files_size_in_mb": MAX_DATA_FILE_MB,
        "video_files_size_in_mb": MAX_FILE_MB,
        "data_path": DATA_PATH,
        "video_path": VIDEO_PATH if videos else None,
        "features": features,
    }
