"""Datasets to read, and tools with which to spoil them."""

import json
from collections.abc import Callable
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic import random_recording, robot_for

from dejavla.data import write_dataset


class Folder:
    """A dataset on disk, with one camera called `top`."""

    def __init__(self, path: Path, rows: str, video: str) -> None:
        self.path = path
        self.rows = path / rows  # The files that hold episode 1.
        self.video = path / video

    def edit_info(self, **changes: object) -> None:
        path = self.path / "meta/info.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def set_columns(self, columns: dict[str, object], file: str | None = None) -> None:
        """Replace or add columns, or drop those given as None."""
        path = self.path / file if file else self.rows
        table = pq.read_table(path)
        merged = dict(zip(table.column_names, table.columns, strict=True)) | columns
        pq.write_table(pa.table({name: it for name, it in merged.items() if it is not None}), path)

    def set_spans(self, starts: list[float], stops: list[float]) -> None:
        prefix = "videos/observation.images.top"
        spans = {f"{prefix}/from_timestamp": starts, f"{prefix}/to_timestamp": stops}
        self.set_columns(spans, "meta/episodes/chunk-000/file-000.parquet")

    @staticmethod
    def write_video(path: Path, pictures, fps=10, *, codec=None, container=None, ticks=None) -> None:
        """Lossless, unless the codec's options say otherwise."""
        path.parent.mkdir(parents=True, exist_ok=True)
        with av.open(path, "w", options=container) as file:
            stream = file.add_stream("libx264rgb", fps, {"crf": "0", "preset": "veryfast", **(codec or {})})
            stream.height, stream.width = pictures[0].shape[:2]
            stream.pix_fmt, stream.thread_count = "rgb24", 1
            for tick, picture in zip(ticks or range(len(pictures)), pictures, strict=True):
                frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
                frame.pts = tick
                file.mux(stream.encode(frame))
            file.mux(stream.encode(None))


@pytest.fixture
def recordings():
    return [random_recording(n, 10 + n, instruction=f"task {n % 2}") for n in range(4)]


@pytest.fixture
def v3(tmp_path, recordings) -> Folder:
    write_dataset(tmp_path / "v3", recordings, robot_for(recordings[0]))
    (tmp_path / "v3/meta/dejavla.json").unlink()
    video = "videos/observation.images.top/chunk-000/file-000.mp4"
    return Folder(tmp_path / "v3", "data/chunk-000/file-000.parquet", video)


@pytest.fixture
def v2(write_v2, recordings) -> Folder:
    return write_v2(recordings)


@pytest.fixture(params=["v2", "v3"])
def either(request) -> Folder:
    return request.getfixturevalue(request.param)


@pytest.fixture
def write_v2(tmp_path) -> Callable[..., Folder]:
    """Writes LeRobot v2.1 without using the package."""
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"

    def files(index: int) -> list[str]:
        fields = {"episode_chunk": index // 2, "episode_index": index, "video_key": "observation.images.top"}
        return [data_path.format(**fields), video_path.format(**fields)]

    def write(episodes) -> Folder:
        root = tmp_path / "v2 données"
        (root / "meta").mkdir(parents=True)
        tasks = sorted({episode.instruction for episode in episodes})
        for episode in episodes:
            rows, video = (root / name for name in files(episode.index))
            steps = np.arange(len(episode))
            columns = {
                "observation.state": episode.states.tolist(),
                "action": episode.actions.tolist(),
                "timestamp": steps / 10,
                "frame_index": steps,
                "episode_index": steps * 0 + episode.index,
                "task_index": steps * 0 + tasks.index(episode.instruction),
            }
            rows.parent.mkdir(parents=True, exist_ok=True)
            pq.write_table(pa.table(columns), rows)
            Folder.write_video(video, episode.pictures["top"])
        info = {
            "codebase_version": "v2.1",
            "fps": 10,
            "chunks_size": 2,
            "data_path": data_path,
            "video_path": video_path,
            "features": {"observation.images.top": {"dtype": "video"}},
        }
        meta = {
            "info.json": [info],
            "tasks.jsonl": [{"task_index": n, "task": task} for n, task in enumerate(tasks)],
            "episodes.jsonl": [
                {"episode_index": it.index, "length": len(it), "tasks": [it.instruction]} for it in episodes
            ],
        }
        for name, lines in meta.items():
            (root / "meta" / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
        return Folder(root, *files(1))

    return write
