"""Where an episode's pictures lie, and a bounded pool of open files to read them from."""

import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from dejavla.data.tables import require_downloaded
from dejavla.errors import UserError
from dejavla.schema import Picture

MAX_IDLE_READERS = 8


class Stamp(NamedTuple):
    """A file in one state. Changing the file changes its stamp."""

    path: Path
    size: int
    modified: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        status = path.stat()
        # Copying and unpacking restore the time of modification, but not that of the last change.
        return cls(path, status.st_size, status.st_mtime_ns + status.st_ctime_ns)


class Reader(Protocol):
    """An open file that remembers its place, so that reading on is cheap."""

    def read(self, position: int) -> Picture: ...

    def close(self) -> None: ...


class ClipFault(Exception):
    """What is wrong with a file of pictures, worded to follow the file's name."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Clip(ABC):
    """The pictures of one camera in one episode."""

    path: Path
    episode: int
    camera: str

    @abstractmethod
    def selection(self) -> bytes:
        """Everything besides the file that decides which pictures these are."""

    @abstractmethod
    def read(self, steps: slice) -> Iterator[Picture]:
        """The pictures of consecutive steps."""

    def check(self) -> str | None:
        """Raise if pictures are missing, without decoding any. Return what is odd but readable."""
        self.stamp()
        return None

    def stamp(self) -> Stamp:
        with self._naming_faults():
            return Stamp.of(self.path)

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except (ClipFault, OSError) as error:
            require_downloaded(self.path)
            if isinstance(error, OSError):
                fault = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error})"
            else:
                fault = str(error)
            raise UserError(
                f"Episode {self.episode}, camera {self.camera!r}: {self.path} {fault}. "
                f"Restore the file, or leave it out: --skip-episodes {self.episode}"
            ) from error


class StreamedClip(Clip):
    """One whose file is costly to open and to seek in, so that a reader is kept for it."""

    @abstractmethod
    def _positions(self, stamp: Stamp) -> NDArray[np.int64]:
        """For each step, the number of its picture in the file."""

    @abstractmethod
    def _reader(self, stamp: Stamp) -> Reader: ...

    def _stream(self) -> str:
        """Tells apart the cameras that share a file."""
        return ""

    def read(self, steps: slice) -> Iterator[Picture]:
        stamp = self.stamp()
        with self._naming_faults():
            positions = self._positions(stamp)[steps].tolist()
            with _pool.borrow((stamp, self._stream()), lambda: self._reader(stamp)) as reader:
                yield from map(reader.read, positions)


class _ReaderPool:
    """Keeps the readers used last. A borrowed one is out of the pool, so threads never share it."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._idle: deque[tuple[Hashable, Reader]] = deque()
        self._lock = threading.RLock()  # An abandoned generator may be collected while this is held.

    @contextmanager
    def borrow(self, key: Hashable, open_reader: Callable[[], Reader]) -> Iterator[Reader]:
        with self._lock:
            entry = next((entry for entry in self._idle if entry[0] == key), None)
            if entry:
                self._idle.remove(entry)
        reader = entry[1] if entry else open_reader()
        try:
            yield reader
        except BaseException:
            reader.close()
            raise
        with self._lock:
            self._idle.appendleft((key, reader))
            if len(self._idle) > MAX_IDLE_READERS:
                self._idle.pop()[1].close()


_pool = _ReaderPool()
if os.name == "posix":
    # A forked child would share each file's offset with its parent.
    os.register_at_fork(after_in_child=_pool.reset)
