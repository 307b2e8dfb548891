"""A LeRobot v3.0 folder that grows by an episode at a time, and is whole after each.

Every episode has files of its own, so adding one encodes nothing again. `info.json` is written last, and
whatever a kill leaves beyond its count is replaced by the next episode.
"""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dejavla.data.lerobot import writer
from dejavla.data.lerobot.encoder import FILES_PER_CHUNK, CameraEncoder
from dejavla.data.lerobot.info import INFO_FILE
from dejavla.data.lerobot.labels import LABEL_COLUMN, START_COLUMN
from dejavla.errors import UserError, reading
from dejavla.files import replacing, write_json
from dejavla.schema import Episode, Robot

OUTCOMES = "outcomes"  # In a folder of trials: a JSON file and a small video for each episode.
_LEVELS_FILE = "meta/pixel_levels.json"  # The histograms from which the pictures' statistics are kept up.


class NextEpisode:
    """Give its `encoders` their pictures, close them, then `commit`."""

    def __init__(self, root: Path, robot: Robot) -> None:
        writer.check_camera_names(robot)
        self._root, self._robot = root, robot
        self.index = 0
        self.shapes: dict[str, tuple[int, ...]] = {}  # Of each camera's pictures so far.
        if (root / INFO_FILE).exists():
            with reading(root / INFO_FILE) as path:
                self._resume(json.loads(path.read_bytes()))
        self.encoders = {name: CameraEncoder(root, name, robot.fps, self.index) for name in robot.cameras}

    def _resume(self, info: dict) -> None:
        robot, features = self._robot, info["features"]
        self.index = info["total_episodes"]
        self.shapes = {
            key.removeprefix("observation.images."): tuple(feature["shape"])
            for key, feature in features.items()
            if feature["dtype"] == "video"
        }
        held = (
            tuple(self.shapes),
            features["observation.state"]["names"],
            features["action"]["names"],
            info["fps"],
        )
        if held != (robot.cameras, [*robot.state_names], [it.name for it in robot.actions], robot.fps):
            raise UserError(f"{self._root} holds the episodes of another robot. Choose another folder.")

    def commit(self, episode: Episode, succeeded: bool) -> None:
        """`episode` has the numbers. LeRobot's column `next.success` is set on the last row of a success."""
        root, index, encoders = self._root, self.index, self.encoders.values()
        entries = pq.read_table(root / writer.EPISODES_FILE).to_pylist()[:index] if index else []
        tables = [pq.read_table(self._rows_file(earlier)) for earlier in range(index)]
        tasks = list(dict.fromkeys([*(entry["tasks"][0] for entry in entries), episode.instruction]))
        first_row = sum(map(len, tables))
        table = writer.episode_rows(episode, self._robot, index, first_row, tasks.index(episode.instruction))
        ends_well = succeeded & (np.arange(len(episode)) == len(episode) - 1)
        tables.append(
            table.drop_columns([LABEL_COLUMN, START_COLUMN]).append_column("next.success", [ends_well])
        )

        chunk, file = divmod(index, FILES_PER_CHUNK)
        entries.append(
            writer.episode_entry(episode, index, first_row)
            | {"data/chunk_index": chunk, "data/file_index": file}
        )
        earlier_levels = json.loads((root / _LEVELS_FILE).read_bytes()) if index else {}
        for encoder in encoders:
            entries[-1] |= encoder.columns(0, len(episode))
            encoder.levels += earlier_levels.get(encoder.key, 0)

        for path, content in {
            self._rows_file(index): tables[-1],
            root / writer.TASKS_FILE: writer.task_table(tasks),
            root / writer.EPISODES_FILE: pa.Table.from_pylist(entries),
        }.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as draft:
                pq.write_table(content, draft)
        write_json(root / _LEVELS_FILE, {encoder.key: encoder.levels.tolist() for encoder in encoders})
        writer.write_summaries(root, tables, encoders, self._robot, len(tasks))

    def _rows_file(self, index: int) -> Path:
        chunk, file = divmod(index, FILES_PER_CHUNK)
        return self._root / writer.DATA_PATH.format(chunk_index=chunk, file_index=file)
