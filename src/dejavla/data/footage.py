"""Ordinary video files as a dataset: one episode for each, with pictures and neither state nor actions."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from joblib import cpu_count

from dejavla.data.clips import ClipFault, Stamp
from dejavla.data.dataset import Dataset, StoredEpisode
from dejavla.data.decoding import Decoder, timeline_of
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


def read_footage(paths: Sequence[Path], source: str, fps: float | None = None) -> Dataset:
    """Every file is opened here, so that an unreadable one is named before any work is spent on the rest."""
    with ThreadPoolExecutor(cpu_count()) as threads:
        results = list(threads.map(_measure, paths))
    lengths = [it for it in results if isinstance(it, _Length)]
    if faults := [it for it in results if isinstance(it, str)]:
        raise UserError(f"{'; '.join(faults[:20])}. Restore such files, or move them out of {source}.")
    rate = fps or min(
        max(round(float(np.quantile([it.fps for it in lengths], 0.5, method="lower"))), 1), MAX_FPS
    )
    return Dataset(
        source=source,
        format="video",
        fps=float(rate),
        cameras=(CAMERA,),
        state_names=(),
        action_names=(),
        loaders=[partial(_episode, n, path, lengths[n].seconds, rate) for n, path in enumerate(paths)],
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


def _episode(index: int, path: Path, seconds: float, fps: float) -> StoredEpisode:
    nothing, caption = np.empty((steps_in(seconds, fps), 0), np.float32), path.with_suffix(".txt")
    return _Footage(
        index=index,
        instruction=" ".join(read_text(caption).split()) if caption.is_file() else "",
        states=nothing,
        actions=nothing,
        cameras=(CAMERA,),
        clips={CAMERA: ResampledClip(path=path, episode=index, camera=CAMERA, fps=fps)},
    )
