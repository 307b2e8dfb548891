"""Opening a replay buffer: arrays under `data` that join all episodes, and the rows at which those end."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dejavla.data.arrays import Look, is_picture_array, look_of, numeric_width
from dejavla.data.clips import Clip
from dejavla.data.columns import MAX_WIDTH, Vector, listed, rate_of, whole_columns
from dejavla.data.dataset import Dataset, StoredEpisode
from dejavla.data.limits import MAX_STEPS, require_sane
from dejavla.data.replay.store import Store, ZarrClip
from dejavla.data.selection import Selection
from dejavla.data.video import VideoClip
from dejavla.errors import UserError

ASSUMED_FPS = 10  # That of Diffusion Policy's own tasks.
_REAL_BUFFER = "replay_buffer.zarr"  # On real robots, videos/<episode>/<camera>.mp4 lie beside it.


@dataclass(kw_only=True)
class _Buffer:
    store: Store
    arrays: Mapping[str, Any]  # Only their declarations are used.
    state: Vector
    action: Vector
    cameras: Mapping[str, tuple[str, Look]]
    films: Mapping[str, str]  # The file name of each camera that is kept as video.
    fps: float
    instruction: str
    _blocks: dict[str, tuple[range, NDArray[Any]]] = field(default_factory=dict)

    def episode(self, index: int, rows: range) -> StoredEpisode:
        path = self.store.path
        for name in [*self.state.columns, *self.action.columns, *(it for it, _ in self.cameras.values())]:
            short = self.arrays[name].shape[0] < rows.stop
            if short or (name not in dict(self.cameras.values()) and None in self._chunks(name, rows)):
                raise UserError(
                    f"Episode {index} in {path} lacks some of the rows {rows.start} to {rows.stop} of "
                    f"data/{name}. Restore them, or leave the episode out: --skip-episodes {index}"
                )
        numbers = partial(self._numbers, rows=rows)
        return StoredEpisode(
            index=index,
            instruction=self.instruction,
            states=self.state.read(numbers, len(rows), index, path),
            actions=self.action.read(numbers, len(rows), index, path),
            cameras=(*self.cameras, *self.films),
            clips=self._videos(index, len(rows))
            | {
                camera: ZarrClip(
                    path=path,
                    episode=index,
                    camera=camera,
                    array=f"{self.store.root}data/{name}",
                    rows=rows,
                    look=look,
                    chunks=self._chunks(name, rows),
                )
                for camera, (name, look) in self.cameras.items()
            },
        )

    def _videos(self, index: int, steps: int) -> dict[str, Clip]:
        folder, times = self.store.path.with_name("videos") / str(index), np.arange(steps) / self.fps
        return {
            camera: VideoClip(path=folder / name, episode=index, camera=camera, times=times)
            for camera, name in self.films.items()
        }

    def _chunks(self, name: str, rows: range) -> tuple[tuple[int, int] | None, ...]:
        return tuple(self.store.chunks(f"data/{name}", self.arrays[name], rows))

    def _numbers(self, name: str, rows: range) -> NDArray[Any]:
        """Read ahead, since a chunk often holds thousands of episodes and is decoded whole."""
        held, values = self._blocks.get(name, (range(0), np.empty(0)))
        if rows.start < held.start or rows.stop > held.stop:
            with self.store.array(f"data/{name}") as array:
                require_sane(len(rows), numeric_width(array), name, self.store.path)
                side = array.chunks[0]
                # Only up to the ends of its own chunks, so that a damaged one spoils no other episode.
                held = range(rows.start // side * side, min(-(-rows.stop // side) * side, array.shape[0]))
                values = array[held.start : held.stop].reshape(len(held), -1)
            self._blocks[name] = held, values
        return values[rows.start - held.start : rows.stop - held.start]


def read_replay_buffer(path: Path, source: str, selection: Selection) -> Dataset:
    store = Store(path)
    spans = _episode_rows(store)
    indices = selection.pick_episodes(spans, source)
    arrays, pictures, widths = {}, [], {}
    for name in store.names("data"):
        with store.array(f"data/{name}") as array:
            arrays[name] = array
            if len(array.shape) == 4 and is_picture_array(name, array):
                pictures.append(name)
            elif width := numeric_width(array):
                widths[name] = width
    videos = path.parent.glob("videos/*/[0-9]*.mp4") if path.name == _REAL_BUFFER and not pictures else ()
    filmed = {f"camera_{it.stem}": it.name for it in sorted(videos, key=lambda it: it.name)}
    cameras, films = {}, {}
    for camera, name in selection.pick_cameras([*pictures, *filmed], source).items():
        if name in filmed:
            films[camera] = filmed[name]
            continue
        with store.array(f"data/{name}") as array:
            cameras[camera] = name, look_of(name, array, path)
    stored_fps = _rate(store) if widths.get("timestamp") == 1 else None
    known, problems = whole_columns(widths), []
    if not (state := selection.state):
        state = _usual_state(widths, bool(pictures or filmed))
        if not state:
            raise UserError(
                f"{source} does not say what the state is. Choose with --state among {listed(known)}."
            )
        if state != ("state",):
            problems.append(f"The state joins {', '.join(state)}. --state chooses among {listed(known)}.")
    buffer = _Buffer(
        store=store,
        arrays=arrays,
        state=Vector.choose("state", state, known, source),
        action=Vector.choose("action", selection.action or ("action",), known, source),
        cameras=cameras,
        films=films,
        fps=stored_fps or selection.fps or ASSUMED_FPS,
        instruction=selection.instruction or "",
    )
    if (rest := arrays[buffer.action.columns[0]].shape[0] - max(it.stop for it in spans.values())) > 0:
        problems.append(f"{rest:,} rows lie after the last episode's end, and are left out.")
    return Dataset(
        source=source,
        format="diffusion_policy_zarr",
        fps=selection.fps or buffer.fps,
        fps_assumed=not (selection.fps or stored_fps),
        cameras=(*cameras, *films),
        state_names=buffer.state.names("state"),
        action_names=buffer.action.names("action"),
        indices=indices,
        loaders=[cache(partial(buffer.episode, index, spans[index])) for index in indices],
        layout_problems=problems,
    )


def _episode_rows(store: Store) -> dict[int, range]:
    with store.array("meta/episode_ends") as array:
        if len(array.shape) != 1 or array.dtype.kind not in "iu" or not 0 < array.shape[0] <= MAX_STEPS:
            raise ValueError(f"it holds {array.dtype} in the shape {array.shape}")
        bounds = [0, *array[:].tolist()]
        if bounds != sorted(bounds) or not bounds[-1]:
            raise ValueError("the episodes' ends do not rise")
    return {index: range(*pair) for index, pair in enumerate(pairwise(bounds)) if pair[0] < pair[1]}


def _rate(store: Store) -> float | None:
    with store.array("data/timestamp") as array:
        return rate_of(array[:300].ravel())


def _usual_state(widths: Mapping[str, int], has_cameras: bool) -> tuple[str, ...]:
    """The robot's own senses, if cameras show the rest."""
    if has_cameras and widths.get("state") == 5 and "n_contacts" in widths:
        return ("state[0:2]",)  # Push-T: the other three are the block's pose.
    if named := [name for name in ("state", "agent_pos", "obs") if name in widths]:
        return (named[0],)
    # UMI's robot0_demo_end_pose tells at every step where the demonstration will end.
    own = (name for name in widths if name.startswith("robot") and "_demo_" not in name)
    return tuple(name for name in own if widths[name] <= MAX_WIDTH)
