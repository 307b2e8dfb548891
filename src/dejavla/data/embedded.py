"""Pictures stored inside parquet files, as one encoded image in each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from dejavla.data.arrays import decode_picture
from dejavla.data.clips import ClipFault, Reader, Stamp, StreamedClip
from dejavla.schema import Picture


@dataclass(frozen=True, kw_only=True, eq=False)
class EmbeddedClip(StreamedClip):
    column: str
    rows: NDArray[np.int64]  # [T] row numbers in the file.

    def selection(self) -> bytes:
        return self.column.encode() + self.rows.tobytes()

    def _stream(self) -> str:
        return self.column

    def _positions(self, stamp: Stamp) -> NDArray[np.int64]:
        return self.rows

    def _reader(self, stamp: Stamp) -> Reader:
        return _ColumnReader(self.path, self.column)


class _ColumnReader:
    """Streams small batches, because one row group can hold gigabytes of pictures."""

    def __init__(self, path: Path, column: str) -> None:
        try:
            self._file = pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)
        except pa.ArrowException as error:
            raise ClipFault(f"is damaged ({error})") from error
        self._column = column
        sizes = [self._file.metadata.row_group(group).num_rows for group in range(self._file.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes])
        self._group = -1
        self._batches: Iterator[pa.RecordBatch] = iter(())
        self._first_row = 0  # Of the cells in hand.
        self._cells: list[dict[str, bytes] | bytes | None] = []

    def read(self, position: int) -> Picture:
        try:
            cell = self._cell(position)
            encoded = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(encoded, bytes):
                raise ClipFault(f"holds no picture in row {position}")
            return decode_picture(encoded)
        except (pa.ArrowException, OSError, ValueError, StopIteration) as error:
            raise ClipFault(f"is damaged (the picture in row {position} does not decode)") from error

    def _cell(self, row: int) -> dict[str, bytes] | bytes | None:
        group = int(self._group_starts.searchsorted(row, "right")) - 1
        if group != self._group or row < self._first_row:
            self._batches = self._file.iter_batches(32, [group], [self._column], use_threads=False)
            self._group, self._first_row, self._cells = group, int(self._group_starts[group]), []
        while row >= self._first_row + len(self._cells):
            self._first_row += len(self._cells)
            self._cells = next(self._batches).column(0).to_pylist()
        return self._cells[row - self._first_row]

    def close(self) -> None:
        self._file.close()
