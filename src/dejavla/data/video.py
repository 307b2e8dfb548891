"""Which frames of a video file belong to an episode's steps."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dejavla.data.clips import ClipFault, Reader, Stamp, StreamedClip
from dejavla.data.decoding import Decoder, frames_between, timeline_of
from dejavla.data.mp4 import indexed_seconds

# Recorders often lose the last frame. A video that falls further short than this is cut or misplaced.
MAX_SHORTFALL_FRAMES = 1.5
MAX_SURPLUS = 1.25  # How many times as long as its rows an episode's span of a shared file may be.


@dataclass(frozen=True, kw_only=True, eq=False)
class VideoClip(StreamedClip):
    times: NDArray[np.float64]  # [T] the rows' timestamps, in seconds from the episode's start.
    start: float = 0.0  # The episode's span in a shared file, in seconds, end excluded.
    stop: float = np.inf

    def selection(self) -> bytes:
        return np.append(self.times, [self.start, self.stop]).tobytes()

    def check(self) -> str | None:
        stamp = self.stamp()
        if (seconds := indexed_seconds(stamp)) is not None:
            span = frames_between(seconds, seconds[1], self.start, self.stop)
            if len(span) == len(self.times):
                return None
        with self._naming_faults():
            self._positions(stamp)
            if len(timeline_of(stamp).span(self.start, self.stop)) == len(self.times):
                return None
        return f"Camera {self.camera!r} has more or fewer frames than rows, so they are paired by time"

    def _positions(self, stamp: Stamp) -> NDArray[np.int64]:
        timeline = timeline_of(stamp)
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
        if self.stop < np.inf and held[-1] - held[0] > MAX_SURPLUS * np.ptp(wanted) + 2 * slack:
            raise ClipFault(
                f"is said to hold the episode from {self.start:.2f} s to {self.stop:.2f} s, but its rows "
                f"last {np.ptp(wanted):.2f} s, so its frames cannot be told from its neighbours'"
            )
        return span.start + np.searchsorted((held[:-1] + held[1:]) / 2, wanted)

    def _reader(self, stamp: Stamp) -> Reader:
        return Decoder(stamp)


@dataclass(frozen=True, kw_only=True, eq=False)
class ResampledClip(StreamedClip):
    """A whole file at a steady rate, whatever its own: each step shows the frame nearest in time."""

    fps: float

    def selection(self) -> bytes:
        return repr(float(self.fps)).encode()

    def _positions(self, stamp: Stamp) -> NDArray[np.int64]:
        seconds = timeline_of(stamp).seconds
        times = np.arange(steps_in(seconds[-1], self.fps)) / self.fps
        return np.searchsorted((seconds[:-1] + seconds[1:]) / 2, times)

    def _reader(self, stamp: Stamp) -> Reader:
        return Decoder(stamp)


def steps_in(seconds: float, fps: float) -> int:
    """The steps from a first frame to a last one that comes `seconds` later."""
    return round(seconds * fps) + 1
