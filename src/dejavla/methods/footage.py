"""Action-free video, laid end to end as rows. Only stages that can use it draw from it.

Axes: N rows, E videos, B batch.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dejavla.schema import Picture

Rows = NDArray[np.int64]


class Footage:
    def __init__(
        self,
        frames: Callable[[Rows], Picture],
        *,
        lengths: Sequence[int],
        gaps: Sequence[int],
        captions: Sequence[str],
        weights: Sequence[float],
        share: float,
        views: Sequence[int],
        fixed: Sequence[bool],
    ) -> None:
        """`gaps` [E] are the frames that pass in the time of a chunk. `weights` [E] say how often to draw."""
        self.frames = frames  # Rows [...] to uint8 [..., size, size, 3].
        self.captions = captions  # What is done in each video, or "".
        self.views: Rows = np.array(views)  # [E]: the camera slot that each stands in for.
        self.fixed: NDArray[np.bool_] = np.array(fixed)  # [E]: its camera does not ride on an arm.
        self.share = share  # Of the mixture, beside the demonstrations.
        self.weights = np.array(weights, np.float64)
        self.lengths: Rows = np.array(lengths)
        self.starts: Rows = self.lengths.cumsum() - self.lengths
        self.video: Rows = np.repeat(np.arange(len(lengths)), lengths)  # [N]
        self._gaps: Rows = np.array(gaps)

    def __len__(self) -> int:
        return len(self.video)

    def later(self, rows: Rows) -> Rows:
        """The rows one chunk on, or each video's last."""
        video = self.video[rows]
        return np.minimum(rows + self._gaps[video], self.starts[video] + self.lengths[video] - 1)

    def draw(self, random: np.random.Generator, count: int, among: NDArray[np.bool_] | None = None) -> Rows:
        """Rows [B], from all videos or from those that are flagged [E]."""
        weights = self.weights if among is None else self.weights * among
        video = random.choice(len(weights), count, p=weights / weights.sum())
        return self.starts[video] + random.integers(self.lengths[video])
