"""When an mp4 file's frames are shown, from its index alone.

FFmpeg decodes a frame to open a file and reads all of it to list the rest, which takes minutes over ten
thousand videos. This only ever vouches for a file: anything unusual is left to FFmpeg.
"""

import mmap
import struct
from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from dejavla.data.clips import Stamp

_MAX_FRAMES = 10**7
_MAX_BOXES = 1000


@lru_cache(maxsize=32)
def indexed_seconds(stamp: Stamp) -> NDArray[np.float64] | None:
    """[F] times from the first frame, if the file is whole and has one track, of video."""
    try:
        with stamp.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            top = dict(_boxes(data, 0, len(data)))
            (track,) = (span for kind, span in _boxes(data, *top[b"moov"]) if kind == b"trak")
            media = dict(_boxes(data, *dict(_boxes(data, *track))[b"mdia"]))
            tables = dict(_boxes(data, *dict(_boxes(data, *media[b"minf"]))[b"stbl"]))
            header, handler, (start, stop) = media[b"mdhd"][0], media[b"hdlr"][0], tables[b"stts"]
            if b"mdat" not in top or b"moof" in top or data[handler + 8 : handler + 12] != b"vide":
                return None
            (ticks_a_second,) = struct.unpack_from(">I", data, header + (20 if data[header] else 12))
            counts, durations = np.frombuffer(data[start + 8 : stop], ">u4").reshape(-1, 2).T
    except (OSError, KeyError, IndexError, ValueError, struct.error):
        return None
    if not ticks_a_second or not 1 < counts.sum() <= _MAX_FRAMES:
        return None
    lasting = np.repeat(durations / ticks_a_second, counts)
    return lasting.cumsum() - lasting


def _boxes(data: mmap.mmap, start: int, stop: int) -> Iterator[tuple[bytes, tuple[int, int]]]:
    """The kind of each box in a stretch of the file, and where its content lies."""
    for _ in range(_MAX_BOXES):
        if start == stop:
            return
        (size, kind), header = struct.unpack_from(">I4s", data, start), 8
        if size == 1:
            (size,), header = struct.unpack_from(">Q", data, start + 8), 16
        if not header <= size <= stop - start:
            break
        yield kind, (start + header, start + size)
        start += size
    raise ValueError("The file is cut short, or no plain mp4.")
