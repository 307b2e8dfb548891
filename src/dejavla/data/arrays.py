"""Pictures that lie in arrays, raw or as one encoded image a row, as HDF5 and zarr hold them."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dejavla.data.clips import Clip, ClipFault
from dejavla.data.limits import MAX_NUMBERS, MAX_SIDE, require_within
from dejavla.errors import UserError
from dejavla.schema import Picture

_BLOCK_BYTES = 16 << 20
_MAGIC = (b"\xff\xd8\xff", b"\x89PNG")
_TRUE_COLOURS = (
    b"\xff\xfe\x00\x0aXPL-RGB1"  # The JPEG comment by which RoboTwin marks those that need no swap.
)


@dataclass(frozen=True, kw_only=True)
class Look:
    """How a row of an array becomes an upright RGB picture."""

    encoded: bool = False
    channels_first: bool = False
    gain: int = 1  # 255 for floats from 0 to 1.
    flip_rows: bool = False
    flip_columns: bool = False
    swap_colours: bool = False  # Of encoded pictures whose RGB went into an encoder that expects BGR.
    row_bytes: int = 1 << 18

    def picture(self, row: Any) -> Picture:
        if self.encoded:
            encoded = bytes(row)
            swapped = self.swap_colours and _TRUE_COLOURS not in encoded[:1024]
            values = decode_picture(encoded)[..., :: -1 if swapped else 1]
        else:
            values = np.moveaxis(row, 0, -1) if self.channels_first else row
            if values.ndim != 3:
                raise ValueError(f"a picture has the shape {values.shape}")
            values = values.repeat(3, axis=-1) if values.shape[-1] == 1 else values[..., :3]
            if values.dtype != np.uint8:
                values = np.nan_to_num(values * self.gain).round().clip(0, 255).astype(np.uint8)
        return values[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1].copy()


def is_picture_array(name: str, array: Any) -> bool:
    """Whether an array [T, ...] holds a colour or grey camera's frames."""
    if "depth" in name.lower() or not array.shape or not array.shape[0]:
        return False
    if len(array.shape) == 4:
        channels = min(array.shape[1], array.shape[3])
        grey = channels == 1 and array.dtype == np.uint8
        return array.dtype.kind in "uif" and (channels in (3, 4) or grey) and sorted(array.shape[1:])[1] > 4
    text = len(array.shape) == 1 and array.dtype.kind in "SO"
    padded = len(array.shape) == 2 and array.dtype == np.uint8 and 64 < array.shape[1] < MAX_NUMBERS
    first = array[0] if text or padded else None
    return isinstance(first, bytes | np.ndarray) and bytes(first).startswith(_MAGIC)


def look_of(name: str, array: Any, place: object) -> Look:
    if len(array.shape) < 4:
        return Look(encoded=True)
    require_within(MAX_SIDE, max(array.shape[1:]), f"a side of the pictures in {name!r}", place)
    gain = 1
    if array.dtype.kind == "f":
        sample = np.stack([array[row] for row in (0, array.shape[0] // 2, array.shape[0] - 1)])
        if sample.min() < 0:
            raise UserError(
                f"{name!r} in {place} holds negative values, so its colours cannot be restored. Record the "
                "pictures without normalising them, or leave that camera out with --skip-cameras."
            )
        gain = 255 if sample.max() <= 1 else 1
    size = prod(array.shape[1:]) * array.dtype.itemsize
    return Look(channels_first=array.shape[3] > 4, gain=gain, row_bytes=size)


def numeric_width(array: Any) -> int:
    """The numbers in each row of an array [T, ...], or 0 if it holds something else."""
    return prod(array.shape[1:]) if array.shape and array.dtype.kind in "biuf" else 0


def decode_picture(encoded: bytes) -> Picture:
    """Raises ValueError if it is no whole picture."""
    try:
        with Image.open(BytesIO(encoded), formats=["PNG", "JPEG", "WEBP", "TIFF", "BMP"]) as image:
            return np.array(image.convert("RGB"))
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError("a picture does not decode") from error


@dataclass(frozen=True, kw_only=True, eq=False)
class ArrayClip(Clip):
    array: str  # Its name in the file.
    rows: range
    look: Look

    def selection(self) -> bytes:
        return repr((self.array, self.rows, self.look)).encode()

    @abstractmethod
    def _load(self, rows: slice) -> NDArray[Any]:
        """Opens the file anew, so that none stays open between reads."""

    def read(self, steps: slice) -> Iterator[Picture]:
        self.stamp()
        rows, block = self.rows[steps], max(_BLOCK_BYTES // self.look.row_bytes, 1)
        with self._naming_faults():
            for start in range(rows.start, rows.stop, block):
                stop = min(start + block, rows.stop)
                try:
                    loaded = self._load(slice(start, stop))
                    if len(loaded) < stop - start:
                        raise ValueError("it ends early")
                    yield from map(self.look.picture, loaded)
                except (ValueError, KeyError, RuntimeError) as error:
                    raise ClipFault(
                        f"is damaged (rows {start} to {stop} of {self.array}: {error})"
                    ) from error
