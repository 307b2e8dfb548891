"""Decoding video files. Frames are found by their whole-number timestamps, so none is ever a neighbour."""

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

from dejavla.data.clips import ClipFault, Stamp
from dejavla.schema import Picture

# Playlist formats are left out: under the name of a video, they could point at any file or address.
_CONTAINERS = "mov,matroska,avi,mpegts,mpeg,asf,flv"
_INDEXED = ("mov", "matroska")  # In these a seek lands on the keyframe asked for.


@dataclass(frozen=True, eq=False)
class Timeline:
    """The F frames of a file, in the order in which they are shown."""

    ticks: NDArray[np.int64]  # [F] presentation timestamps.
    keyframes: NDArray[np.int64]  # The ticks at which decoding can start.
    seconds: NDArray[np.float64]  # [F] from the first frame.
    period: float

    def span(self, start: float, stop: float) -> range:
        return frames_between(self.seconds, self.period, start, stop)


def frames_between(seconds: NDArray[np.float64], period: float, start: float, stop: float) -> range:
    """The frames of a stretch of time, whose ends may be rounded by up to half a frame."""
    return range(*seconds.searchsorted([start - period / 2, stop - period / 2]))


@lru_cache(maxsize=32)
def timeline_of(stamp: Stamp) -> Timeline:
    ticks, keyframes, packets = [], [], 0
    with _reporting_damage(), _open(stamp.path) as container:
        stream, counted = container.streams.video[0], _lacks_timestamps(container)
        for packet in container.demux(stream):
            tick = packet.dts if counted else packet.pts
            if tick is None or packet.is_corrupt or not packet.size:
                continue
            packets += 1
            if packet.is_keyframe:
                keyframes.append(tick)
            if not packet.is_discard:
                ticks.append(tick)
        if counted and ticks:
            # Its header counts ticks, also those at which the picture stays as it is.
            packets = ticks[-1] - ticks[0] + int(np.diff(ticks, prepend=ticks[0] - 1).max())
        if packets < stream.frames or not ticks or not keyframes or not stream.time_base:
            raise ClipFault(f"is damaged (it holds {packets} of its {stream.frames} frames)")
        shown = np.sort(ticks)
        seconds = (shown - shown[0]) * float(stream.time_base)
        period = float(np.median(np.diff(seconds))) if len(seconds) > 1 else 1e-3
        # Matroska gives no count of frames, and a cut file just ends.
        if container.format.name.startswith("matroska") and len(container.streams) == 1:
            declared = (container.duration or 0) / av.time_base - shown[0] * float(stream.time_base)
            if declared > seconds[-1] + 1 + 2 * np.diff(seconds, prepend=0).max():
                raise ClipFault(f"is damaged (it holds {seconds[-1]:.1f} of its {declared:.1f} seconds)")
    return Timeline(shown, np.sort(keyframes), seconds, period)


class Decoder:
    """Gives a file's frames as a player shows them: upright, and with square pixels."""

    def __init__(self, stamp: Stamp) -> None:
        self._path, self._timeline = stamp.path, timeline_of(stamp)
        self._converter = VideoReformatter()  # Costs more to set up than to run.
        with _reporting_damage():
            self._start()
        self._indexed = self._container.format.name.startswith(_INDEXED)

    def read(self, position: int) -> Picture:
        with _reporting_damage():
            frame = self._seek(position) if self._indexed else self._wind(position)
            if frame is None or frame.is_corrupt:
                raise ClipFault(f"is damaged (its frame {position} does not decode)")
            width = round(frame.width * min(max(self._stream.sample_aspect_ratio or 1, 0.25), 4))
            rgb = self._converter.reformat(frame, width, format="rgb24", threads=1)
        return cast(Picture, _upright(rgb.to_ndarray(), frame).copy())

    def _start(self) -> None:
        self._container = _open(self._path)
        self._stream = self._container.streams.video[0]
        self._stream.thread_count = 1  # Callers decode many clips at once instead.
        self._frames: Iterator[av.VideoFrame] = self._container.decode(self._stream)
        self._frame: av.VideoFrame | None = None
        self._position = -1

    def close(self) -> None:
        self._container.close()
        self._frames, self._frame = iter(()), None

    def _seek(self, position: int) -> av.VideoFrame | None:
        tick, keyframes = int(self._timeline.ticks[position]), self._timeline.keyframes
        keyframe = int(keyframes[max(int(keyframes.searchsorted(tick, "right")) - 1, 0)])
        at = self._frame.pts if self._frame else None
        follows = position > 0 and at == self._timeline.ticks[position - 1]
        if at is None or not (follows or keyframe <= at <= tick):
            self._container.seek(keyframe, stream=self._stream)
            self._frames, at = self._container.decode(self._stream), None
        if at != tick:
            self._frame = next((frame for frame in self._frames if (frame.pts or 0) >= tick), None)
        return self._frame if self._frame and self._frame.pts == tick else None

    def _wind(self, position: int) -> av.VideoFrame | None:
        """Without an index, the only way to a frame is through those before it."""
        if position < self._position:
            self.close()
            self._start()
        ticks = self._timeline.ticks
        while self._position < position:
            if (frame := next(self._frames, None)) is None:
                # An interlaced picture may be two packets, so the last one has no frame of its own.
                return self._frame if self._position >= len(ticks) - 2 else None
            counted = frame.pts is None or _lacks_timestamps(self._container)
            self._position = self._position + 1 if counted else int(ticks.searchsorted(frame.pts or 0))
            self._frame = frame
        return self._frame


def _upright(picture: np.ndarray, frame: av.VideoFrame) -> np.ndarray:
    """Phones store the sensor's view, with a matrix that turns it and may mirror it."""
    # Only asked for when needed, since a frame and its side data refer to each other and so linger.
    if not frame.rotation:
        return picture
    a, b, _, c, d = np.frombuffer(bytes(frame.side_data["DISPLAYMATRIX"]), np.int32)[:5].tolist()
    if abs(b) > abs(a):
        return picture.swapaxes(0, 1)[:: -1 if b < 0 else 1, :: -1 if c < 0 else 1]
    return picture[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1]


def _lacks_timestamps(container: InputContainer) -> bool:
    """AVI records only the order of decoding."""
    return container.format.name == "avi"


def _open(path: Path) -> InputContainer:
    # An absolute path, because FFmpeg takes what comes before a colon for a protocol.
    container = av.open(path.absolute(), options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore")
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
