"""The frame cache's files.

A pack holds the decoded pictures of many clips, so that a large dataset needs few open files. It starts with
one line of JSON that lists its clips, and never changes once it has its name. Deleting one is always safe:
a run that has it mapped keeps its pages, and any other decodes it again.
"""

import hashlib
import json
import mmap
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
from filelock import FileLock
from platformdirs import user_cache_path

from dejavla.errors import UserError
from dejavla.files import replacing
from dejavla.schema import Picture

DEFAULT_CAP_GB = 50
PAGE = 4096


def cache_folder() -> Path:
    """Where dejavla keeps what it can make again: `DEJAVLA_CACHE`, or the user's cache folder."""
    return Path(os.environ.get("DEJAVLA_CACHE") or user_cache_path("dejavla")).expanduser()


_in_use: WeakKeyDictionary[mmap.mmap, Path] = WeakKeyDictionary()  # What this process has mapped.


@dataclass(frozen=True)
class Pack:
    size: int  # The side of its pictures.
    lengths: Mapping[str, int]  # Pictures in each clip, by the clip's key, in the order stored.

    @property
    def header(self) -> bytes:
        text = json.dumps([self.size, self.lengths]).encode()
        return text + b" " * (-(len(text) + 1) % PAGE) + b"\n"

    @property
    def path(self) -> Path:
        return _folder() / f"{hashlib.sha256(self.header).hexdigest()[:24]}.{self.size}px"

    def offsets(self) -> tuple[dict[str, int], int]:
        """The byte at which each clip starts, and the size of the file."""
        bounds = len(self.header) + 3 * self.size**2 * np.cumsum([0, *self.lengths.values()])
        return dict(zip(self.lengths, bounds[:-1].tolist(), strict=True)), int(bounds[-1])

    def map(self) -> dict[str, Picture]:
        """Each clip as [T, size, size, 3], read-only. Empty if the file is gone or cut short."""
        (offsets, total), path = self.offsets(), self.path
        try:
            with path.open("rb") as file:
                if os.fstat(file.fileno()).st_size != total:
                    return {}
                pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except FileNotFoundError:
            return {}
        with suppress(OSError):  # A cache that we may only read still serves.
            os.utime(path)  # Marks it as recently used.
        _in_use[pages] = path
        shape = (self.size, self.size, 3)
        return {
            key: np.ndarray((n, *shape), np.uint8, pages, offsets[key]) for key, n in self.lengths.items()
        }

    def create(self, fill: Callable[[Path, Mapping[str, int]], None]) -> dict[str, Picture]:
        """Have `fill` write each clip at its offset, unless another run does so first. Then map it."""
        with _lock(self.path):
            if clips := self.map():
                return clips
            with replacing(self.path) as draft:
                draft.write_bytes(self.header)
                fill(draft, self.offsets()[0])
            return self.map()


def write_clip(draft: Path, offset: int, pictures: Iterable[Picture]) -> None:
    # Plain writes report a full disk as an error. Writes to mapped pages would end the process.
    with draft.open("r+b", buffering=1 << 20) as file:
        file.seek(offset)
        for picture in pictures:
            file.write(picture.tobytes())


def stored_packs(size: int) -> Iterator[Pack]:
    for path in _folder().glob(f"[!.]*.{size}px"):
        with suppress(FileNotFoundError, ValueError, TypeError), path.open("rb") as file:
            pack = Pack(*json.loads(file.readline()))
            if pack.path == path:  # The name is a checksum of the header.
                yield pack


def make_room(needed: int, keep: Collection[Path]) -> None:
    """Delete what killed runs left, and then the packs used longest ago until `needed` more bytes fit."""
    folder = _folder()
    folder.mkdir(parents=True, exist_ok=True)
    for draft in folder.glob(".*px"):
        _delete_if_idle(draft)
    files = {}
    for path in folder.glob("[!.]*px"):
        with suppress(FileNotFoundError):
            files[path] = path.stat()
    spare = {path: status for path, status in files.items() if path not in {*keep, *_in_use.values()}}
    free = shutil.disk_usage(folder).free
    if needed > free + sum(status.st_size for status in spare.values()):
        raise OSError(f"the frames need {needed / 1e9:.2f} GB, and {free / 1e9:.2f} GB are free")
    excess = max(needed + sum(status.st_size for status in files.values()) - _cap(), needed - free)
    for path in sorted(spare, key=lambda path: spare[path].st_mtime_ns):
        if excess > 0 and _delete_if_idle(path):
            excess -= spare[path].st_size


@contextmanager
def reporting_disk_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot keep decoded frames in {cache_folder()} ({error}). "
            "Free some space, lower --image-size, "
            "or set DEJAVLA_CACHE to a writable folder on another disk."
        ) from error


def _folder() -> Path:
    return cache_folder() / "frames"


def _cap() -> float:
    text = os.environ.get("DEJAVLA_CACHE_GB") or DEFAULT_CAP_GB
    try:
        return float(text) * 1e9
    except ValueError:
        raise UserError(f"DEJAVLA_CACHE_GB is {text!r}. Set it to a number of gigabytes.") from None


def _lock(path: Path) -> FileLock:
    """The lock of a pack or of its draft. Packs share 256, since a lock's file cannot safely be deleted."""
    digest = path.name.split(".")[-2]
    return FileLock(_folder() / "locks" / digest[:2])


def _delete_if_idle(path: Path) -> bool:
    with suppress(OSError), _lock(path).acquire(timeout=0):
        path.unlink()
        return True
    return False
