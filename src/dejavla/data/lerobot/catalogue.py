"""The tables of episodes and of texts, in the same terms for every version."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat

from dejavla.data.lerobot.info import (
    INFO_FILE,
    Info,
    fill_template,
    find_files,
    read_info,
    require_plausible,
    template_fields,
)
from dejavla.data.lerobot.modality import Modality, read_modality
from dejavla.data.limits import MAX_STEPS, require_within
from dejavla.data.tables import read_json_lines, read_parquet, reading
from dejavla.errors import UserError

# What LeRobot's own writers use, by whether episodes share files.
_FIELDS = {True: {"chunk_index", "file_index"}, False: {"episode_chunk", "episode_index"}}
_DATA_PATHS = {
    True: ["data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"],
    False: ["data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"],
}
_VIDEO_PATHS = {
    True: [
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
        "videos/chunk-{chunk_index:03d}/{video_key}/file-{file_index:03d}.mp4",
    ],
    False: [
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
        "videos/{video_key}/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.mp4",
    ],
}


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

    episode_index: Annotated[int, Field(ge=0, lt=10**18)]
    length: int | None = None
    tasks: list[str] | str | None = None
    data: _FileNumber | None = None
    videos: dict[str, _VideoEntry] = {}


class _Text(BaseModel):
    task_index: int
    task: str


@dataclass(frozen=True, kw_only=True)
class Catalogue:
    """All that the meta folder declares, with path templates that fit the files."""

    root: Path
    info: Info
    modality: Modality
    entries: dict[int, Entry]
    tasks: dict[int, str]
    subtasks: dict[int, str]
    problems: list[str]

    @cached_property
    def camera_keys(self) -> dict[str, str]:
        return self.info.camera_keys(self.modality.camera_names())

    @cached_property
    def data_files(self) -> dict[Path, dict[str, int]]:
        """Those on disk, each with the numbers in its path."""
        return dict(sorted(find_files(self.root, self.info.data_path or ""), key=lambda it: str(it[0])))

    @cached_property
    def listed(self) -> set[int]:
        """The episodes that the table or a file's name mentions."""
        return {*self.entries, *self._chunks}

    @cached_property
    def _chunks(self) -> dict[int, int]:
        files = self.data_files.values()
        return {it["episode_index"]: it.get("episode_chunk", -1) for it in files if "episode_index" in it}

    def data_file(self, episode: int) -> Path:
        return self._file(self.info.data_path or "", episode, self.entries[episode].data)

    def video(self, episode: int, key: str) -> VideoSpan:
        entry = self.entries[episode].videos.get(key) if episode in self.entries else None
        path = self._file(self.info.video_path or "", episode, entry, key)
        if entry:
            return VideoSpan(path, entry.from_timestamp, entry.to_timestamp)
        # In a shared file, an episode with no declared span has no frames.
        return VideoSpan(path, 0.0, 0.0) if self.info.shares_files else VideoSpan(path)

    def _file(self, template: str, episode: int, number: _FileNumber | None, key: str = "") -> Path:
        if self.info.shares_files:
            chunk, file = (number.chunk_index, number.file_index) if number else (0, 0)
            return fill_template(self.root, template, key, chunk_index=chunk, file_index=file)
        # The folder that its rows lie in outranks the declared size of a chunk.
        if (chunk := self._chunks.get(episode, -1)) < 0:
            size = self.info.chunks_size
            chunk = episode // (size if isinstance(size, int) and size > 0 else 1000)
        return fill_template(self.root, template, key, episode_chunk=chunk, episode_index=episode)


def read_catalogue(root: Path) -> Catalogue:
    info, meta = read_info(root), root / "meta"
    require_plausible(root, info)
    info, problems = _fit_to_files(root, info)
    if info.shares_files:
        paths = sorted(meta.glob("episodes/*/[!.]*.parquet")) or [
            meta / "episodes/chunk-000/file-000.parquet"
        ]
        entries = [entry for path in paths for entry in _read_entries(path, info)]
    else:
        entries = (
            read_json_lines(meta / "episodes.jsonl", Entry) if (meta / "episodes.jsonl").exists() else []
        )
    for entry in entries:
        what = f"the length of episode {entry.episode_index}"
        require_within(MAX_STEPS, entry.length, what, f"The table of episodes in {meta}")
    names = ["tasks.parquet", "tasks.jsonl"][:: 1 if info.shares_files else -1]
    task_file = next((meta / name for name in names if (meta / name).exists()), meta / names[0])
    if not task_file.exists() and entries and all(_has_one_task(entry) for entry in entries):
        tasks = {}
        problems.append(f"meta/{task_file.name} is missing, so instructions come from the table of episodes.")
    elif task_file.suffix == ".parquet":
        tasks = _read_texts(task_file, "task")
    else:
        tasks = {line.task_index: line.task for line in read_json_lines(task_file, _Text)}
    subtask_file = meta / "subtasks.parquet"
    return Catalogue(
        root=root,
        info=info,
        modality=read_modality(root),
        entries={entry.episode_index: entry for entry in entries},
        tasks=tasks,
        subtasks=_read_texts(subtask_file, "subtask") if subtask_file.exists() else {},
        problems=problems,
    )


def _has_one_task(entry: Entry) -> bool:
    return isinstance(entry.tasks, str) or len(entry.tasks or []) == 1


def _fit_to_files(root: Path, info: Info) -> tuple[Info, list[str]]:
    """Converters leave one version's number or templates beside another's files."""
    problems, changes = [], {}
    tables = {True: root / "meta/episodes", False: root / "meta/episodes.jsonl"}
    if not tables[info.shares_files].exists() and tables[not info.shares_files].exists():
        version = "v2.1" if info.shares_files else "v3.0"
        problems.append(f"{INFO_FILE} says {info.codebase_version}, and the files are those of {version}.")
        info = info.model_copy(update={"codebase_version": version})
    shared = info.shares_files

    def finds_files(template: str, keys: list[str]) -> bool:
        found = any(next(find_files(root, template, key), None) for key in keys)
        return found and template_fields(template) <= {*_FIELDS[shared], "video_key"}

    choices = [
        ("data_path", _DATA_PATHS, [""]),
        ("video_path", _VIDEO_PATHS, [*info.camera_keys({}).values()]),
    ]
    for name, usual, keys in choices:
        declared = getattr(info, name)
        if declared and finds_files(declared, keys):
            continue
        if template := next((it for it in usual[shared] if finds_files(it, keys)), None):
            problems.append(f"{INFO_FILE} gives {name} as {declared!r}, and the files lie at {template!r}.")
            changes[name] = template
    if not (changes.get("data_path") or info.data_path):
        raise UserError(
            f"{root / INFO_FILE} gives no data_path, and data holds no files of rows. Restore them."
        )
    return info.model_copy(update=changes), problems


def _read_entries(path: Path, info: Info) -> list[Entry]:
    """Columns such as `videos/<key>/file_index` become nested fields."""
    entries = []
    with reading(path):
        filmed = info.camera_keys({}).values()
        for row in read_parquet(path, lambda name: not name.startswith("stats/")).to_pylist():
            data = _under(row, "data/") or None
            videos = {key: span for key in filmed if (span := _under(row, f"videos/{key}/"))}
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
