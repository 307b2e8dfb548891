"""The tables of episodes and of texts, in the same terms for every version."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, FiniteFloat

from dejavla.data.lerobot.info import INFO_FILE, Info, fill_template, read_info
from dejavla.data.tables import read_json_lines, read_parquet, reading
from dejavla.errors import UserError


class VideoSpan(NamedTuple):
    path: Path
    start: float = 0.0
    stop: float = np.inf


class _FileNumber(BaseModel):
    chunk_index: int
    file_index: int


class _VideoEntry(_FileNumber):
    from_timestamp: FiniteFloat
    to_timestamp: FiniteFloat


class Entry(BaseModel):
    """What the episode table declares about one episode."""

    episode_index: int
    length: int | None = None
    tasks: list[str] | str | None = None
    data: _FileNumber | None = None
    videos: dict[str, _VideoEntry] = {}


class _Text(BaseModel):
    task_index: int
    task: str


@dataclass(frozen=True)
class Catalogue:
    """All that the meta folder declares."""

    root: Path
    info: Info
    entries: dict[int, Entry]
    tasks: dict[int, str]
    subtasks: dict[int, str]

    def data_file(self, episode: int) -> Path:
        return self._file(self.info.data_path, episode, self.entries[episode].data)

    def video(self, episode: int, key: str) -> VideoSpan:
        if self.info.video_path is None:
            raise UserError(f"{self.root / INFO_FILE} declares the video {key!r}. Give it a video_path too.")
        entry = self.entries[episode].videos.get(key) if episode in self.entries else None
        path = self._file(self.info.video_path, episode, entry, video_key=key)
        if entry:
            return VideoSpan(path, entry.from_timestamp, entry.to_timestamp)
        # In a shared file, an episode with no declared span has no frames.
        return VideoSpan(path, 0.0, 0.0) if self.info.shares_files else VideoSpan(path)

    def _file(self, template: str, episode: int, number: _FileNumber | None, **fields: str) -> Path:
        if self.info.shares_files:
            chunk, file = (number.chunk_index, number.file_index) if number else (0, 0)
            return fill_template(self.root, template, chunk_index=chunk, file_index=file, **fields)
        chunk = episode // self.info.chunks_size
        return fill_template(self.root, template, episode_chunk=chunk, episode_index=episode, **fields)


def read_catalogue(root: Path) -> Catalogue:
    info, meta = read_info(root), root / "meta"
    if info.shares_files:
        paths = sorted(meta.glob("episodes/*/*.parquet")) or [meta / "episodes/chunk-000/file-000.parquet"]
        entries = [entry for path in paths for entry in _read_entries(path, info)]
        tasks = _read_texts(meta / "tasks.parquet", "task")
    else:
        entries = read_json_lines(meta / "episodes.jsonl", Entry)
        tasks = {line.task_index: line.task for line in read_json_lines(meta / "tasks.jsonl", _Text)}
    subtask_file = meta / "subtasks.parquet"
    subtasks = _read_texts(subtask_file, "subtask") if subtask_file.exists() else {}
    return Catalogue(root, info, {entry.episode_index: entry for entry in entries}, tasks, subtasks)


def _read_entries(path: Path, info: Info) -> list[Entry]:
    """Columns such as `videos/<key>/file_index` become nested fields."""
    entries = []
    with reading(path):
        for row in read_parquet(path, lambda name: not name.startswith("stats/")).to_pylist():
            data = _under(row, "data/") or None
            videos = {key: span for key in info.features if (span := _under(row, f"videos/{key}/"))}
            entries.append(Entry.model_validate({**row, "data": data, "videos": videos}))
    return entries


def _under(row: dict[str, object], prefix: str) -> dict[str, object]:
    return {
        name.removeprefix(prefix): it
        for name, it in row.items()
        if name.startswith(prefix) and it is not None
    }


def _read_texts(path: Path, noun: str) -> dict[int, str]:
    """The text is a column called `noun`, or what pandas makes of an index without a name."""
    columns = read_parquet(path, lambda _: True).to_pydict()
    with reading(path):
        texts = columns.get(noun, columns.get("__index_level_0__"))
        if texts is None:
            raise ValueError(f"it has no column {noun!r}")
        pairs = zip(columns.get(f"{noun}_index", range(len(texts))), texts, strict=True)
        lines = [_Text(task_index=index, task=text) for index, text in pairs]
    return {line.task_index: line.task for line in lines}
