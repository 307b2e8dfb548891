"""A zarr folder or archive. Nothing in it is unpickled, and a lost chunk is never taken for zeros."""

import itertools
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from io import BytesIO
from math import prod
from pathlib import Path
from typing import Any

import numcodecs
import numpy as np
import zarr
from numcodecs.abc import Codec
from numpy.typing import NDArray
from PIL import Image
from zarr.storage import LocalStore, ZipStore

from dejavla.data.arrays import ArrayClip
from dejavla.data.clips import ClipFault, Stamp
from dejavla.data.limits import MAX_NUMBERS
from dejavla.data.tables import decode_text, reading
from dejavla.errors import UserError

_ARRAY_FILES = (".zarray", "zarr.json")
_ENDS = "meta/episode_ends"


class _Jpeg2000(Codec):
    """Decodes what Diffusion Policy's own codec wrote. Its settings matter only for encoding."""

    codec_id = "imagecodecs_jpeg2k"

    def __init__(self, **_: Any) -> None: ...

    def encode(self, buf: Any) -> bytes:
        raise NotImplementedError

    def decode(self, buf: Any, out: Any = None) -> NDArray[Any]:
        with Image.open(BytesIO(bytes(buf)), formats=["JPEG2000"]) as image:
            return np.array(image)


numcodecs.registry.codec_registry.setdefault(_Jpeg2000.codec_id, _Jpeg2000)


class Store:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), _reporting_damage():
            self.files = _list_files(path)  # Each with numbers that change when it does.
        roots = [name.rpartition(_ENDS)[0] for name in self.files if f"{_ENDS}/" in name]
        if not roots:
            raise UserError(f"{path} has no {_ENDS}, so it is no replay buffer. Restore it.")
        self.root = min(roots, key=len)  # An archive may hold the folder itself.

    def names(self, group: str) -> list[str]:
        """The arrays below a group."""
        prefix = f"{self.root}{group}/"
        folders = {
            it.rpartition("/")[0] for it in self.files if it.startswith(prefix) and it.endswith(_ARRAY_FILES)
        }
        leaves = (it for it in folders if not any(other.startswith(f"{it}/") for other in folders))
        return sorted(it.removeprefix(prefix) for it in leaves if it.startswith(prefix))

    @contextmanager
    def array(self, name: str) -> Iterator[Any]:
        with reading(self.path / name), _reporting_damage():
            self._check_codecs(self.root + name)
            with open_array(self.path, self.root + name) as array:
                odd = 0 in array.chunks or any(type(it) is not int for it in (*array.shape, *array.chunks))
                if odd or max(prod(array.chunks), prod(array.shape[1:])) > MAX_NUMBERS:
                    raise ValueError(f"it declares the shape {array.shape}, in chunks of {array.chunks}")
                yield array

    def chunks(self, name: str, array: Any, rows: range) -> list[tuple[int, int] | None]:
        """The state of each file that holds some of these rows. None for a missing one."""
        size = array.shards or array.chunks
        counts = [-(-length // side) for length, side in zip(array.shape[1:], size[1:], strict=True)]
        first = range(rows.start // size[0], (rows.stop - 1) // size[0] + 1)
        if len(first) * prod(counts) > len(self.files):
            return [None]
        places = itertools.product(first, *map(range, counts))
        return [self.files.get(f"{self.root}{name}/{array.metadata.encode_chunk_key(it)}") for it in places]

    def _check_codecs(self, name: str) -> None:
        for file in (f"{name}/{it}" for it in _ARRAY_FILES if f"{name}/{it}" in self.files):
            if self.path.is_dir():
                content = (self.path / file).read_bytes()
            else:
                with zipfile.ZipFile(self.path) as archive, archive.open(file) as member:
                    content = member.read(1 << 20)
            declared = json.loads(decode_text(content, self.path / file))
            codecs = json.dumps([declared.get(it) for it in ("filters", "compressor", "codecs")])
            if "pickle" in codecs.lower():
                raise UserError(
                    f"{self.path / name} holds pickles, which are never loaded. Store plain arrays."
                )
            compressor = (declared.get("compressor") or {}).get("id", "")
            if compressor.startswith("imagecodecs_") and compressor not in _available_codecs():
                raise UserError(f"{self.path / name} needs {compressor}: pip install imagecodecs-numcodecs")


@contextmanager
def open_array(path: Path, name: str) -> Iterator[Any]:
    store = LocalStore(path, read_only=True) if path.is_dir() else ZipStore(path, mode="r")
    with closing(store):
        yield zarr.open_array(store, path=name, mode="r")


@dataclass(frozen=True, kw_only=True, eq=False)
class ZarrClip(ArrayClip):
    chunks: tuple[tuple[int, int] | None, ...]  # A folder's own stamp does not change with its files.

    def selection(self) -> bytes:
        return super().selection() + repr(self.chunks).encode()

    def check(self) -> None:
        with self._naming_faults():
            self._require_chunks()

    def _require_chunks(self) -> None:
        if None in self.chunks:
            raise ClipFault(f"lacks chunks of {self.array}")

    def _load(self, rows: slice) -> NDArray[Any]:
        self._require_chunks()
        with _reporting_damage(), open_array(self.path, self.array) as array:
            return array[rows]


def _available_codecs() -> set[str]:
    return {*numcodecs.registry.codec_registry, *numcodecs.registry.entries}


def _list_files(path: Path) -> dict[str, tuple[int, int]]:
    if not path.is_dir():
        with zipfile.ZipFile(path) as archive:
            return {it.filename: (it.file_size, it.CRC) for it in archive.infolist()}
    files = {}
    for folder, _, names in os.walk(path):
        inside = Path(folder).relative_to(path).as_posix()
        for name in names:
            files[f"{inside}/{name}".removeprefix("./")] = Stamp.of(Path(folder, name))[1:]
    return files


@contextmanager
def _reporting_damage() -> Iterator[None]:
    try:
        yield
    except (
        *(ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, EOFError),
        *(zipfile.BadZipFile, zlib.error),
    ) as error:  # zarr passes on whatever its parsers and codecs raise.
        raise ValueError(str(error) or type(error).__name__) from error
