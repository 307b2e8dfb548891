"""Reading JSON and parquet files, with errors that name the file."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError

from dejavla.errors import UserError

Model = TypeVar("Model", bound=BaseModel)

MAX_TEXT_BYTES = 10**9
_POINTER = b"version https://git-lfs"


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Blame `path` for any failure to read or to parse inside the block."""
    remedy = "Restore it, or copy or download the dataset again."
    try:
        yield
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{path} is missing. {remedy}") from error
    except ValidationError as error:
        require_downloaded(path)
        first = error.errors()[0]
        cause = ": ".join(filter(None, [".".join(map(str, first["loc"])), first["msg"]]))
        raise UserError(f"{path} is damaged ({cause}). {remedy}") from error
    except (OSError, ValueError, pa.ArrowException) as error:
        require_downloaded(path)
        raise UserError(f"{path} is damaged or unreadable ({error}). {remedy}") from error


def require_downloaded(path: Path) -> None:
    """A clone made without Git LFS holds a few lines of text in place of each large file."""
    with suppress(OSError):
        if path.is_file() and path.stat().st_size < 1024 and path.read_bytes().startswith(_POINTER):
            raise UserError(f"{path} is only a Git LFS pointer. Run `git lfs pull` in the dataset's folder.")


def read_text(path: Path) -> str:
    with reading(path):
        if not path.is_file() and path.exists():
            raise ValueError("it is no plain file")
        if (size := path.stat().st_size) > MAX_TEXT_BYTES:
            raise ValueError(f"it holds {size / 1e9:.1f} GB, and the limit is {MAX_TEXT_BYTES / 1e9:.0f}")
        return decode_text(path.read_bytes(), path)


def decode_text(content: bytes, path: Path) -> str:
    """As editors save it: in UTF-8 or UTF-16, with or without a byte-order mark, and any line ends."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        # Which of the old code pages it is in cannot be told.
        raise UserError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, model: type[Model]) -> Model:
    with reading(path):
        return model.model_validate_json(read_text(path))


def read_json_lines(path: Path, model: type[Model]) -> list[Model]:
    with reading(path):
        return [model.model_validate_json(line) for line in read_text(path).split("\n") if line.strip()]


def read_parquet(path: Path, wanted: Callable[[str], bool]) -> pa.Table:
    """The columns whose names are wanted. The others may hold pictures, and are not touched."""
    with reading(path), pq.ParquetFile(path, pre_buffer=False) as file:
        return file.read([name for name in file.schema_arrow.names if wanted(name)], use_threads=False)


def numbers(table: pa.Table, name: str) -> NDArray[Any]:
    """A numeric column as [rows, width], from scalars or from lists nested to any depth. Nulls become NaN."""
    if name not in table.column_names:
        raise ValueError(f"it has no column {name!r}")
    column = table[name]
    values = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    while isinstance(values, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        lengths = [0] if pa.types.is_fixed_size_list(values.type) else np.diff(values.offsets.to_numpy())
        if values.null_count or np.ptp(lengths):
            raise ValueError(f"the rows of {name!r} differ in length")
        values = values.flatten()
    flat = values.to_numpy(zero_copy_only=False)
    if flat.dtype.kind not in "biuf" or not flat.size:
        raise ValueError(f"{name!r} holds no numbers")
    return flat.reshape(table.num_rows, -1)


def integers(table: pa.Table, name: str) -> NDArray[np.int64]:
    """A column of one whole number a row, [rows]."""
    return whole_numbers(numbers(table, name), name)


def whole_numbers(column: NDArray[Any], name: str) -> NDArray[np.int64]:
    """[rows, width] to [rows]."""
    if not (np.abs(column[:, 0]) < 2**62).all():
        raise ValueError(f"{name!r} has empty cells")
    return column[:, 0].astype(np.int64)
