"""Ten times the usual dataset: how long `inspect` takes, and how much memory training holds.

    python benchmarks/large_data.py WORK [--quick] [--layouts v3 v2 hdf5] [--method M] [--image-size N]

5,000 episodes of 200 steps, with 14 joints and two cameras whose video files are copies of one. Their
frames take 55 GB in the cache at 96 px. `--method none` measures `inspect` alone. Linux only.
"""

import argparse
import json
import os
import re
import subprocess
import time
from functools import partial
from pathlib import Path

import av
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from trials import COMMAND, record

STEPS, JOINTS, FPS = 200, 14, 30
CAMERAS = ("observation.images.top", "observation.images.wrist")
EPISODES_PER_VIDEO = 10


def joints(episode: int) -> tuple[np.ndarray, np.ndarray]:
    """States, and targets that lead them by two steps."""
    path = np.random.default_rng(episode).normal(0, 0.01, (STEPS + 2, JOINTS)).cumsum(0).astype(np.float32)
    return path[:-2], path[2:]


def rows(episode: int) -> pa.Table:
    steps = np.arange(STEPS)
    state, action = (pa.FixedSizeListArray.from_arrays(it.ravel(), JOINTS) for it in joints(episode))
    numbers = {
        "episode_index": episode + 0 * steps,
        "task_index": 0 * steps,
        "index": episode * STEPS + steps,
    }
    clock = {"timestamp": (steps / FPS).astype(np.float32), "frame_index": steps}
    return pa.table({"observation.state": state, "action": action, **clock, **numbers})


def film(path: Path, frames: int, size: int) -> None:
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", FPS, {"preset": "ultrafast", "g": "10"})
        stream.height = stream.width = size
        for number in range(frames):
            picture = np.full((size, size, 3), 80, np.uint8)
            picture[number % size] = picture[:, number * 3 % size] = 250
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture, format="rgb24")))
        file.mux(stream.encode())


def placed(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_info(root: Path, version: str, data_path: str, video_path: str) -> None:
    info = {"codebase_version": version, "fps": FPS, "data_path": data_path, "video_path": video_path}
    features = {camera: {"dtype": "video"} for camera in CAMERAS}
    placed(root / "meta/info.json").write_text(json.dumps(info | {"features": features}))


def write_v2(root: Path, episodes: int, size: int) -> None:
    data_path = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
    video_path = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
    film(placed(root / "original.mp4"), STEPS, size)
    for episode in range(episodes):
        fields = {"episode_chunk": episode // 1000, "episode_index": episode}
        pq.write_table(rows(episode), placed(root / data_path.format(**fields)))
        for camera in CAMERAS:
            placed(root / video_path.format(video_key=camera, **fields)).hardlink_to(root / "original.mp4")
    lines = (json.dumps({"episode_index": it, "length": STEPS}) for it in range(episodes))
    placed(root / "meta/episodes.jsonl").write_text("\n".join(lines))
    (root / "meta/tasks.jsonl").write_text(json.dumps({"task_index": 0, "task": "wander"}))
    write_info(root, "v2.1", data_path, video_path)


def write_v3(root: Path, episodes: int, size: int) -> None:
    data_path = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
    video_path = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    film(placed(root / "original.mp4"), EPISODES_PER_VIDEO * STEPS, size)
    entries = []
    with pq.ParquetWriter(
        placed(root / data_path.format(chunk_index=0, file_index=0)), rows(0).schema
    ) as file:
        for episode in range(episodes):
            file.write_table(rows(episode))
            number, place = divmod(episode, EPISODES_PER_VIDEO)
            span = {"from_timestamp": place * STEPS / FPS, "to_timestamp": (place + 1) * STEPS / FPS}
            span |= {"chunk_index": 0, "file_index": number}
            videos = {f"videos/{camera}/{name}": it for camera in CAMERAS for name, it in span.items()}
            entries.append({"episode_index": episode, "data/chunk_index": 0, "data/file_index": 0, **videos})
            for camera in CAMERAS if place == 0 else ():
                placed(root / video_path.format(video_key=camera, **span)).hardlink_to(root / "original.mp4")
    pq.write_table(pa.Table.from_pylist(entries), placed(root / "meta/episodes/chunk-000/file-000.parquet"))
    pq.write_table(pa.table({"task_index": [0], "task": ["wander"]}), root / "meta/tasks.parquet")
    write_info(root, "v3.0", data_path, video_path)


def write_hdf5(root: Path, episodes: int, size: int) -> None:
    """The pictures are declared and never written, so they read as grey."""
    with h5py.File(placed(root / "demos.hdf5"), "w") as file:
        for episode in range(episodes):
            demo = file.create_group(f"data/demo_{episode}")
            demo["obs/joint_pos"], demo["actions"] = joints(episode)
            for camera in ("top", "wrist"):
                demo.create_dataset(f"obs/{camera}", (STEPS, size, size, 3), np.uint8, fillvalue=80)


LAYOUTS = {"v3": write_v3, "v2": write_v2, "hdf5": write_hdf5}


def measure(*arguments: str | Path) -> dict:
    """Memory is the peak of the process's anonymous pages, so mapped files do not count."""
    began, peak = time.monotonic(), 0
    process = subprocess.Popen([*COMMAND, *arguments], stdout=subprocess.DEVNULL)
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
        if own := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak = max(peak, int(own[1]) * 1024)
        time.sleep(0.05)
    if ended[1]:
        raise SystemExit(f"dejavla {arguments[0]} failed.")
    return {
        "seconds": round(time.monotonic() - began, 1),
        "cpu_seconds": round(ended[2].ru_utime + ended[2].ru_stime, 1),
        "own_memory_gb": round(peak / 1e9, 2),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("work", type=Path)
    parser.add_argument("--quick", action="store_true", help="50 episodes, and nothing is recorded")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--method", default="unimpa", help="it trains on the first layout")
    parser.add_argument("--image-size", type=int, default=96)
    options = parser.parse_args()
    episodes, size = 50 if options.quick else 5000, options.image_size
    os.environ["DEJAVLA_CACHE"] = str(options.work / "cache")
    trials = {}
    for layout in options.layouts:
        data = options.work / f"{layout}-{episodes}-{size}px"
        if not data.exists():
            draft = data.with_name(f"{data.name}.{os.getpid()}")
            LAYOUTS[layout](draft, episodes, size)
            draft.rename(data)
        if layout == options.layouts[0] and options.method != "none":
            name = f"train-{options.method}-{layout}-{size}px"
            flags = ["--method", options.method, "--image-size", str(size), "--steps", "20", "--overwrite"]
            trials[name] = partial(measure, "train", data, "--out", options.work / name, *flags)
        trials[f"inspect-{layout}-{size}px"] = partial(measure, "inspect", data, "--json")
    for name, trial in sorted(trials.items()):
        if options.quick:
            print(name, trial())
        else:
            record("large_data", options.work, name, trial)


if __name__ == "__main__":
    main()
