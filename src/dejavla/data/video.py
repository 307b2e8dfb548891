"""Pictures in video files. Frames are found by their whole-number timestamps, so none is ever a neighbour."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import cast

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from dejavla.data.clips import Clip, ClipFault, Reader, Stamp
from dejavla.schema import Picture

# Recorders often lose the last frame. A video that falls further short than this is cut or misplaced.
MAX_SHORTFALL_FRAMES = 1.5


@dataclass(frozen=True, kw_only=True, eq=False)
class VideoClip(Clip):
    times: NDArray[np.float64]  # [T] the rows' timestamps, in seconds from the episode's start.
    start: float = 0.0  # The episode's span in a shared file, in seconds, end excluded.
    stop: float = np.inf

    def selection(self) -> bytes:
        return np.append(self.times, [self.start, self.stop]).tobytes()

    def check(self) -> str | None:
        stamp = self.stamp()
        with self._naming_faults():
            self._positions(stamp)
            if len(_timeline(stamp).span(self.start, self.stop)) == len(self.times):
                return None
        return f"Camera {self.camera!r} has more or fewer frames than rows, so they are paired by time"

    def _positions(self, stamp: Stamp) -> NDArray[np.int64]:
        timeline = _timeline(stamp)
        span = timeline.span(self.start, self.stop)
        if len(span) == len(self.times):
            return np.arange(span.start, span.stop)
        wanted, held = self.start + self.times, timeline.seconds[span.start : span.stop]
        slack = MAX_SHORTFALL_FRAMES * timeline.period
        if not span or not held[0] - slack <= wanted.min() <= wanted.max() <= held[-1] + slack:
            raise ClipFault(
                f"is too short: it has {len(span)} frames for the episode's {len(wanted)} rows, which run "
                f"from {wanted.min():.2f} s to {wanted.max():.2f} s of a video that lasts "
                f"{timeline.seconds[-1] + timeline.period:.2f} s"
            )
        return span.start + np.searchsorted((held[:-1] + held[1:]) / 2, wanted)

    def _reader(self, stamp: Stamp) -> Reader:
        return _Decoder(stamp)


@dataclass(frozen=True, eq=False)
class _Timeline:
    """The F frames of a file, in the order in which they are shown."""

    ticks: NDArray[np.int64]  # [F] presentation timestamps.
    keyframes: NDArray[np.int64]  # The ticks at which decoding can start.
    seconds: NDArray[np.float64]  # [F] from the first frame.
    period: float

    def span(self, start: float, stop: float) -> range:
        """The frames of a stretch of time, whose ends may be rounded by up to half a frame."""
        return range(*np.searchsorted(self.seconds, np.array([start, stop]) - self.period / 2))


@lru_cache(maxsize=32)
def _timeline(stamp: Stamp) -> _Timeline:
    ticks, keyframes, packets = [], [], 0
    with _reporting_damage(), _open(stamp.path) as container:
        stream = container.streams.video[0]
        for packet in container.demux(stream):
            if packet.pts is None or packet.is_corrupt:
                continue
            packets += 1
            if packet.is_keyframe:
                keyframes.append(packet.pts)
            if not packet.is_discard:
                ticks.append(packet.pts)
        if packets < stream.frames or not ticks or not keyframes or not stream.time_base:
            raise ClipFault(f"is damaged (it holds {packets} of its {stream.frames} frames)")
        shown = np.sort(ticks)
        seconds = (shown - shown[0]) * float(stream.time_base)
    period = float(np.median(np.diff(seconds))) if len(seconds) > 1 else 1e-3
    return _Timeline(shown, np.sort(keyframes), seconds, period)


class _Decoder:
    def __init__(self, stamp: Stamp) -> None:
        self._timeline = _timeline(stamp)
        with _reporting_damage():
            self._container = _open(stamp.path)
        self._stream = self._container.streams.video[0]
        self._stream.thread_count = 1  # Callers decode many clips at once instead.
        self._converter = VideoReformatter()  # Costs more to set up than to run.
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._frame: av.VideoFrame | None = None

    def read(self, position: int) -> Picture:
        tick, keyframes = int(self._timeline.ticks[position]), self._timeline.keyframes
        keyframe = int(keyframes[max(int(keyframes.searchsorted(tick, "right")) - 1, 0)])
        at = self._frame.pts if self._frame else None
        follows = position > 0 and at == self._timeline.ticks[position - 1]
        with _reporting_damage():
            if at is None or not (follows or keyframe <= at <= tick):
                self._container.seek(keyframe, stream=self._stream)
                self._frames, at = self._container.decode(self._stream), None
            if at != tick:
                self._frame = next((frame for frame in self._frames if (frame.pts or 0) >= tick), None)
            if self._frame is None or self._frame.pts != tick or self._frame.is_corrupt:
                raise ClipFault(f"is damaged (its frame {position} does not decode)")
            rgb = self._converter.reformat(self._frame, format="rgb24", threads=1)
        return cast(Picture, rgb.to_ndarray().copy())

    def close(self) -> None:
        self._container.close()
        self._frames, self._frame = iter(()), None


def _open(path: Path) -> InputContainer:
    # Playlist formats are left out: under the name of a video, they could point at any file or address.
    container = av.open(path, options={"format_whitelist": "mov,matroska,avi"}, metadata_errors="ignore")
    if not container.streams.video or container.streams.video[0].codec_context is None:
        container.close()
        raise ClipFault("holds no video that can be decoded")
    return container


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise ClipFault(f"is damaged ({error.strerror})") from error
