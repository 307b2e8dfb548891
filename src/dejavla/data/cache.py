"""Decode pictures once, and serve any of them from mapped memory. V counts cameras."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from joblib import cpu_count
from numpy.typing import ArrayLike

from dejavla.console import progress_bar
from dejavla.data.dataset import StoredEpisode, require_camera
from dejavla.data.packs import Pack, make_room, reporting_disk_faults, stored_packs, write_clip
from dejavla.data.pictures import resize
from dejavla.errors import UserError
from dejavla.schema import Episode, Framing, Picture

VERSION = b"1"  # Raise it when decoding or resizing changes what a picture looks like.
MIN_PACK_BYTES = 256 << 20  # The most decoding that a kill wastes, on all but huge datasets.
MAX_NEW_PACKS = 32
MAX_OPEN_PACKS = 128  # Each holds a file open.

Sources = Mapping[str, tuple[Episode, str]]  # An episode and a camera, by the clip's key.


class FrameCache:
    """The pictures of some episodes at one size. Rows number their steps, one episode after another."""

    def __init__(
        self, clips: Sequence[Sequence[Picture]], lengths: Sequence[int], cameras: Sequence[str], size: int
    ) -> None:
        self.cameras = tuple(cameras)
        self.size = size
        self._clips = clips  # By episode, then camera: [T, size, size, 3].
        self._starts = np.cumsum([0, *lengths])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, rows: ArrayLike) -> Picture:
        """Map rows, int64 [...], to a new array, uint8 [..., V, size, size, 3]."""
        flat = np.asarray(rows, np.int64).ravel()
        if flat.size and not 0 <= flat.min() <= flat.max() < len(self):
            raise IndexError(f"Rows {flat.min()} to {flat.max()} are not all among the {len(self)} cached.")
        episodes = self._starts.searchsorted(flat, "right") - 1
        steps = flat - self._starts[episodes]
        pictures = np.empty((len(flat), len(self.cameras), self.size, self.size, 3), np.uint8)
        for slot, (episode, step) in enumerate(zip(episodes.tolist(), steps.tolist(), strict=True)):
            for view, clip in enumerate(self._clips[episode]):
                pictures[slot, view] = clip[step]
        return pictures.reshape(*np.shape(rows), *pictures.shape[1:])


def cache_frames(
    episodes: Sequence[Episode], cameras: Sequence[str], size: int, framing: Framing = "stretch"
) -> FrameCache:
    """Map the episodes' pictures at [size, size], decoding those that the cache does not hold yet."""
    if size < 1:
        raise UserError(f"The picture size is {size}. Give a positive number of pixels.")
    keys, lengths, sources = [], [], {}
    for episode in episodes:
        keys.append([_key(episode, camera, framing) for camera in cameras])
        lengths.append(len(episode))
        sources.update({key: (episode, camera) for key, camera in zip(keys[-1], cameras, strict=True)})
    with reporting_disk_faults():
        clips, reused = mapped_clips(sources, size)
        if missing := {key: source for key, source in sources.items() if key not in clips}:
            clips |= _decode(missing, size, framing, reused)
    return FrameCache([[clips[key] for key in row] for row in keys], lengths, cameras, size)


def _key(episode: Episode, camera: str, framing: Framing) -> str:
    """Changes whenever the pictures may have: with the file's stamp, or else with the pictures themselves."""
    digest = hashlib.sha256(VERSION + str(len(episode)).encode())
    digest.update(b"" if framing == "stretch" else framing.encode())
    if isinstance(episode, StoredEpisode):
        clip = episode.clip(camera)
        path, size, modified = clip.stamp()
        digest.update(bytes(path) + f"\0{size} {modified}\0".encode() + clip.selection())
    else:
        require_camera(episode, camera, episode.cameras)
        for picture in episode.frames(camera):
            digest.update(str(picture.shape).encode())
            digest.update(np.ascontiguousarray(picture).data)
    return digest.hexdigest()[:24]


def mapped_clips(keys: Iterable[str], size: int) -> tuple[dict[str, Picture], list[Path]]:
    """Map the stored packs that hold the most of what is wanted."""
    wanted, chosen = set(keys), []
    for pack in sorted(stored_packs(size), key=lambda pack: -len(wanted.intersection(pack.lengths))):
        if not wanted.isdisjoint(pack.lengths):
            wanted.difference_update(pack.lengths)
            chosen.append(pack)
    if len(chosen) > MAX_OPEN_PACKS:
        # Clips that were cached a few at a time are decoded again, into fewer files.
        del chosen[MAX_OPEN_PACKS - MAX_NEW_PACKS :]
    clips = {key: clip for pack in chosen for key, clip in pack.map().items()}
    return clips, [pack.path for pack in chosen]


def _decode(sources: Sources, size: int, framing: Framing, reused: list[Path]) -> dict[str, Picture]:
    # One camera after another, so that each video file is read from front to back.
    lengths = {key: len(sources[key][0]) for key in sorted(sources, key=lambda key: sources[key][1])}
    total = sum(lengths.values())
    packs = _plan(lengths, size, max(MIN_PACK_BYTES // (3 * size**2), total // MAX_NEW_PACKS + 1))
    make_room(3 * size**2 * total, keep={*reused, *(pack.path for pack in packs)})
    clips: dict[str, Picture] = {}
    # Decoders and the resizer release the interpreter's lock, and threads leave nothing behind after a kill.
    with progress_bar() as bar, ThreadPoolExecutor(cpu_count()) as threads:
        advance = partial(bar.advance, bar.add_task("Decoding frames", total=total))

        def fill(draft: Path, offsets: Mapping[str, int]) -> None:
            pictures = (_resized(*sources[key], size, framing, advance) for key in offsets)
            list(threads.map(partial(write_clip, draft), offsets.values(), pictures))

        for pack in packs:
            clips |= pack.create(fill)
    return clips


def _plan(lengths: Mapping[str, int], size: int, frames_per_pack: int) -> list[Pack]:
    groups: dict[int, dict[str, int]] = {}
    frames = 0
    for key, length in lengths.items():
        groups.setdefault(frames // frames_per_pack, {})[key] = length
        frames += length
    return [Pack(size, group) for group in groups.values()]


def _resized(
    episode: Episode, camera: str, size: int, framing: Framing, advance: Callable[[int], None]
) -> Iterator[Picture]:
    count = 0
    for picture in episode.frames(camera):
        if picture.dtype != np.uint8 or picture.shape[2:] != (3,):
            raise UserError(
                f"Episode {episode.index} has a {picture.dtype} picture of shape {picture.shape} from "
                f"{camera!r}. Give uint8 [height, width, 3]."
            )
        count += 1
        yield resize(picture, size, framing)
    if count != len(episode):
        raise UserError(
            f"Episode {episode.index} has {count} pictures from {camera!r} for {len(episode)} steps. "
            "Give one for each step."
        )
    advance(count)
