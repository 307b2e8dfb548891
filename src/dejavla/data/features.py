"""What a frozen encoder makes of a dataset's pictures, kept beside the decoded frames for later runs.

Steps are encoded in sweeps over all episodes, each of every 16th step, in an order that keeps the encoded
steps evenly spread. Work that the clock cuts short therefore still covers every episode.
"""

import hashlib
import math
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dejavla.console import progress_bar, say
from dejavla.data.cache import mapped_clips
from dejavla.data.packs import Pack, cache_folder, make_room, reporting_disk_faults, write_clip
from dejavla.schema import Picture

Rows = NDArray[np.int64]
Bytes = NDArray[np.uint8]

_SWEEPS = (0, 8, 4, 12, 2, 10, 6, 14, 1, 9, 5, 13, 3, 11, 7, 15)  # The first step of each.
_VALUES_AT_ONCE = 3 << 20  # Of the pictures in a batch.
_PATIENCE = 0.1  # The share of the time after which the pace is trusted: the first batches are slow.
_TIMED_SECONDS, _LONG_SECONDS = 20, 600  # After the first, work that will outlast the second is announced.


class _OutOfTime(Exception):
    pass


class _OutOfRoom(Exception):
    pass


def cache_features(
    lengths: Sequence[int],
    frames: Callable[[Rows], Picture],
    encode: Callable[[Picture], Bytes],
    seconds: float = math.inf,
    enough: float = math.inf,
    sweeps_at_least: int = 0,
) -> tuple[Rows, Callable[[Rows], Bytes]]:
    """Go through as many sweeps as fit in `seconds` and on the disk, or until there are `enough` rows.

    Rows number the episodes' steps. `encode` maps pictures [B, V, size, size, 3] to B rows of bytes.
    Returns the rows that have features, in order, and a function that reads some of them.
    """
    job = _Job(frames, encode, seconds)
    starts = np.cumsum([0, *lengths])
    records: dict[int, Bytes] = {}
    with reporting_disk_faults(), progress_bar() as bar:
        cache_folder().mkdir(parents=True, exist_ok=True)
        for number in bar.track(range(len(_SWEEPS)), description="Encoding pictures"):
            if len(records) >= enough:
                break
            clips = [
                np.arange(start + _SWEEPS[number], start + length, len(_SWEEPS))
                for start, length in zip(starts, lengths, strict=False)
            ]
            # A disk that could not hold the rest would leave the run with a part of its data.
            rest = (int(starts[-1]) - len(records)) * job.width
            job.left = min(int(starts[-1]), max(enough, sum(map(len, clips)))) - len(records)
            try:
                records |= job.sweep([rows for rows in clips if len(rows)], rest, number < sweeps_at_least)
            except _OutOfTime:
                break
            except _OutOfRoom:
                records = {}
                break

    def read(rows: Rows) -> Bytes:
        return np.stack([records[row][: job.width] for row in rows.tolist()])

    return np.array(sorted(records), np.int64), read


class _Job:
    def __init__(
        self, frames: Callable[[Rows], Picture], encode: Callable[[Picture], Bytes], seconds: float
    ) -> None:
        self._frames, self._encode = frames, encode
        self._seconds, self._began = seconds, time.monotonic()
        self._encoded, self._encoding_took = 0, 0.0
        self.left = 0.0  # Rows that are still wanted.
        # An encoder is known by what it makes of fixed noise, which covers its weights and its precision.
        noise = np.random.default_rng(0).integers(
            256, size=frames(np.zeros(1, np.int64)).shape, dtype=np.uint8
        )
        self._signature = encode(noise).tobytes()
        self._largest_batch = max(1, _VALUES_AT_ONCE // noise.size)
        self.width = len(self._signature)
        self._side = math.ceil(math.sqrt(self.width / 3))  # A pack holds squares; a row fills the least one.

    def sweep(self, clips: Sequence[Rows], room: int, whatever_the_time: bool) -> dict[int, Bytes]:
        keyed = [(self._key(rows), rows) for rows in clips]
        stored, reused = mapped_clips(dict(keyed), self._side)
        if missing := {key: rows for key, rows in keyed if key not in stored}:
            if 2 * room > shutil.disk_usage(cache_folder()).free:
                raise _OutOfRoom
            pack = Pack(self._side, {key: len(rows) for key, rows in missing.items()})
            make_room(pack.offsets()[1], keep={*reused, pack.path})

            def fill(draft: Path, offsets: Mapping[str, int]) -> None:
                batches = self._batches(np.concatenate(list(missing.values())), whatever_the_time)
                write_clip(draft, min(offsets.values()), batches)

            stored |= pack.create(fill)
        return {
            row: record
            for key, rows in keyed
            for row, record in zip(rows.tolist(), stored[key].reshape(len(rows), -1), strict=True)
        }

    def _key(self, rows: Rows) -> str:
        digest = hashlib.sha256(self._signature)
        for row in rows:
            digest.update(self._frames(np.array([row])).data)
        return digest.hexdigest()[:24]

    def _batches(self, rows: Rows, whatever_the_time: bool) -> Iterator[Bytes]:
        while len(rows):
            began = time.monotonic()
            spent = began - self._began
            end = spent + len(rows) * self._encoding_took / max(self._encoded, 1)
            if spent > _PATIENCE * self._seconds and end > self._seconds and not whatever_the_time:
                raise _OutOfTime
            # Batches grow, so that an encoder which is far too slow is found out early.
            batch, rows = np.split(rows, [min(self._encoded + 1, self._largest_batch)])
            features = self._encode(self._frames(batch))
            yield np.pad(features, ((0, 0), (0, 3 * self._side**2 - self.width)))
            self._count(len(batch), time.monotonic() - began)

    def _count(self, rows: int, seconds: float) -> None:
        is_timed = self._encoding_took <= _TIMED_SECONDS < self._encoding_took + seconds
        self._encoded += rows
        self._encoding_took += seconds
        self.left -= rows
        rest = self.left * self._encoding_took / self._encoded
        if is_timed and rest > _LONG_SECONDS and self._seconds == math.inf:
            say(f"Encoding the pictures takes roughly {rest / 60:,.0f} more minutes. Later runs reuse them.")
