"""Ordinary video files as a dataset: one episode for each, with pictures and neither state nor actions."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cache, cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import cpu_count

from dejavla.data.clips import ClipFault, Stamp
from dejavla.data.dataset import Dataset, LostEpisodes, StoredEpisode
from dejavla.data.decoding import Decoder, timeline_of
from dejavla.data.selection import Selection
from dejavla.data.tables import read_text
from dejavla.data.video import ResampledClip, steps_in
from dejavla.errors import UserError

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi"),
    *(".mts", ".m2ts", ".ts", ".mpg", ".mpeg", ".wmv", ".flv"),
)
CAMERA = "video"
MAX_FPS = 30  # Slow-motion footage would otherwise fill the frame cache with near copies.
MAX_HOURS = 24


class _Length(NamedTuple):
    seconds: float  # From the first frame to the last.
    fps: float


class _Footage(StoredEpisode):
    @cached_property
    def fingerprint(self) -> str:
        """It has no numbers to be told by, so a stretch from the middle of its file stands in."""
        path, size, _ = self.clips[self.cameras[0]].stamp()
        with path.open("rb") as file:
            file.seek(max(size // 2 - 2**15, 0))
            return hashlib.sha256(str(size).encode() + file.read(2**16)).hexdigest()[:20]


def read_footage(paths: Sequence[Path], source: str, selection: Selection) -> Dataset:
    """Every file is opened here, so that an unreadable one is named before any work is spent on the rest."""
    indices = selection.pick_episodes(range(len(paths)), source)
    cameras = tuple(selection.pick_cameras([CAMERA], source))
    if not cameras:
        raise UserError(f"{source} holds only pictures, so its camera cannot be left out.")
    with ThreadPoolExecutor(cpu_count()) as threads:
        results = dict(zip(indices, threads.map(_measure, [paths[index] for index in indices]), strict=True))
    lengths = {index: it for index, it in results.items() if isinstance(it, _Length)}
    if faults := {index: it for index, it in results.items() if isinstance(it, str)}:
        raise LostEpisodes(f"{'; '.join(list(faults.values())[:20])}. Restore such files.", list(faults))
    usual = float(np.quantile([it.fps for it in lengths.values()], 0.5, method="lower"))
    fps = float(selection.fps or min(max(round(usual), 1), MAX_FPS))
    episode = partial(_episode, fps=fps, camera=cameras[0], instruction=selection.instruction or "")
    return Dataset(
        source=source,
        format="video",
        fps=fps,
        cameras=cameras,
        state_names=(),
        action_names=(),
        indices=indices,
        loaders=[cache(partial(episode, index, paths[index], lengths[index].seconds)) for index in indices],
    )


def _measure(path: Path) -> _Length | str:
    """A file's length, or what is wrong with it."""
    try:
        stamp = Stamp.of(path)
        seconds = timeline_of(stamp).seconds
        with closing(Decoder(stamp)) as decoder:
            decoder.read(0)
    except ClipFault as fault:
        return f"{path} {fault}"
    except OSError as error:
        return f"{path} cannot be read ({error.strerror})"
    if seconds[-1] > MAX_HOURS * 3600:
        return f"{path} says that it lasts {seconds[-1] / 3600:.0f} hours, and the limit is {MAX_HOURS}"
    return _Length(seconds[-1], (len(seconds) - 1) / seconds[-1] if seconds[-1] else MAX_FPS)


def _episode(
    index: int, path: Path, seconds: float, fps: float, camera: str, instruction: str
) -> StoredEpisode:
    nothing, caption = np.empty((steps_in(seconds, fps), 0), np.float32), path.with_suffix(".txt")
    return _Footage(
        index=index,
        instruction=" ".join(read_text(caption).split()) if caption.is_file() else instruction,
        states=nothing,
        actions=nothing,
        cameras=(camera,),
        clips={camera: ResampledClip(path=path, episode=index, camera=camera, fps=fps)},
    )
