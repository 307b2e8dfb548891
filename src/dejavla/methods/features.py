"""A frozen encoder's features for the rows of a corpus. Axes: B batch, V cameras."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dejavla.schema import Picture

Rows = NDArray[np.int64]
Bytes = NDArray[np.uint8]
# Runs an encoder over a corpus through the disk's cache. Gives the rows that it got to, and their reader.
FeatureCache = Callable[[Callable[[Picture], Bytes]], tuple[Rows, Callable[[Rows], Bytes]]]


class Features:
    """A run with little time has them for only some of each episode's steps, or for none."""

    def __init__(self, cache: FeatureCache, encode: Callable[[Tensor], Tensor], device: torch.device) -> None:
        """`encode` maps uint8 [B, V, size, size, 3] to [B, ...], and must treat each row alone."""

        def as_bytes(pictures: Picture) -> Bytes:
            features = encode(torch.from_numpy(pictures).to(device))
            self._dtype, self._shape = features.dtype, features.shape[1:]
            return features.flatten(1).contiguous().view(torch.uint8).cpu().numpy()

        self.rows, self._read = cache(as_bytes)

    def __getitem__(self, rows: Rows) -> Tensor:
        """[B, ...] on the CPU, for rows that it `holds`."""
        return torch.from_numpy(self._read(rows)).view(self._dtype).view(len(rows), *self._shape)

    def holds(self, rows: Rows) -> bool:
        return len(self.rows) > 0 and bool((self.around(rows)[0] == rows).all())

    def around(self, rows: Rows) -> tuple[Rows, Rows]:
        """For each row, the last one with features up to it, and the next, which may be another episode's."""
        after = self.rows.searchsorted(rows, "right")
        return self.rows[after - 1], self.rows[np.minimum(after, len(self.rows) - 1)]
