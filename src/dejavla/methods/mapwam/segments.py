"""The segments of a corpus, and the frames that stand for one.

Axes: M segments, E episodes, B batch, N = 8 frames of a record or a plan.
"""

from collections.abc import Sequence

import numpy as np

from dejavla.methods.corpus import Corpus, Flags, Rows
from dejavla.schema import Floats

FRAMES = 8
_JITTER = 3  # Steps, for every
_JITTERED_LENGTH = 60  # so many of a segment: the gate cuts off up to a twentieth.


def record_steps(start: Rows, stop: Rows, stride: int) -> Rows:
    """The steps [..., N] of the frames of segments [...], for training and live episodes alike.

    They divide the segment evenly and end at `stop`, each moved back to a multiple of `stride`.
    """
    ahead = -(-np.arange(1, FRAMES + 1) * (stop - start)[..., None] // FRAMES)
    return (start[..., None] + ahead) // stride * stride


class Segments:
    """They tile the drawable steps of every episode, and are numbered in the order of the corpus."""

    def __init__(self, corpus: Corpus, boundaries: Sequence[Sequence[int]]) -> None:
        """`boundaries` holds each episode's first step, its cuts and its length."""
        self.counts: Rows = np.array([len(steps) - 1 for steps in boundaries])  # [E]
        self.firsts: Rows = self.counts.cumsum() - self.counts  # [E]
        self.episode: Rows = np.repeat(np.arange(len(boundaries)), self.counts)  # [M], as are the rest.
        self.start: Rows = np.concatenate([steps[:-1] for steps in boundaries])
        self.stop: Rows = np.concatenate([steps[1:] for steps in boundaries])
        self.task: Rows = corpus.tasks[self.episode]
        self.place: Rows = np.arange(len(self.start)) - self.firsts[self.episode]  # Within its episode.
        self.is_last: Flags = self.place == self.counts[self.episode] - 1
        self.origin: Rows = corpus.starts[self.episode]  # The row of its episode's step 0.
        self.end: Rows = self.stop - self.is_last  # The step whose frame shows its outcome.
        self._part = corpus.parts[self.episode]
        self._stop_rows = self.origin + self.stop
        shares = 1 / np.bincount(self.task)[self.task]
        self._cumulative = shares.cumsum() / shares.sum()
        self.name(np.zeros_like(self.start))

    def __len__(self) -> int:
        return len(self.start)

    def name(self, labels: Rows) -> None:
        """Give each segment its label, and the length that it would have had if the recording had gone on.

        A recording that stops at success cuts its last try short. If that try counted as whole, plans and
        progress would tell how a try turns out, which nothing can know when it begins.
        """
        self.label: Rows = labels
        self._kind = self.task * (labels.max() + 1) + labels
        self._by_kind = self._kind.argsort(kind="stable")
        self._sorted_kinds = self._kind[self._by_kind]
        recorded, kind = self.stop - self.start, np.unique(self._kind, return_inverse=True)[1]
        whole = np.bincount(kind, recorded * ~self.is_last) // np.bincount(kind, ~self.is_last).clip(min=1)
        self.length: Rows = np.maximum(recorded, whole[kind].astype(np.int64) * self.is_last)

    def at(self, rows: Rows) -> Rows:
        """The segment of each row. Rows of an idle start count towards the first."""
        return self._stop_rows.searchsorted(rows, side="right")

    def progress(self, rows: Rows, ahead: Rows) -> Floats:
        """How far the segment of each row [B] has come after `ahead` [K] more actions: [B, K], 0 to 1."""
        chosen = self.at(rows)
        done = (rows - self.origin[chosen] - self.start[chosen])[:, None] + ahead
        return (done / self.length[chosen, None]).clip(0, 1).astype(np.float32)

    def plan_rows(self, chosen: Rows) -> Rows:
        """The rows [..., N] that a true plan of the `chosen` [...] passes through, or the last recorded."""
        return self.origin[chosen][..., None] + np.minimum(
            self._plan_steps(chosen), self.end[chosen][..., None]
        )

    def is_recorded(self, chosen: Rows) -> Flags:
        """Which of those frames [..., N] the recording holds."""
        return self._plan_steps(chosen) <= self.end[chosen][..., None]

    def _plan_steps(self, chosen: Rows) -> Rows:
        start = self.start[chosen]
        return record_steps(start, start + self.length[chosen] - self.is_last[chosen], 1)

    def jittered(self, random: np.random.Generator, chosen: Rows) -> tuple[Rows, Rows]:
        """The start and end of the `chosen` [...], about as far off as a live episode has them."""
        scale = (self.length[chosen] // _JITTERED_LENGTH).clip(min=1)
        # An end moves only back: past it lie the first motions of the segment that is to be predicted.
        end = (self.end[chosen] - scale * random.integers(_JITTER + 1, size=chosen.shape)).clip(min=0)
        start = self.start[chosen] + scale * random.integers(-_JITTER, _JITTER + 1, chosen.shape)
        return start.clip(0, end), end

    def draw(self, random: np.random.Generator, count: int) -> Rows:
        """Tasks evenly, then their segments evenly, so that long segments do not starve short ones."""
        return self._cumulative.searchsorted(random.random(count)).clip(max=len(self) - 1)

    def draw_rows(self, random: np.random.Generator, count: int) -> Rows:
        return self._rows_in(random, self.draw(random, count))

    def redraw(self, random: np.random.Generator, parts: Rows) -> Rows:
        """As `draw_rows`, but from these parts [B] of the corpus, so that a mixture keeps its weights."""
        first, stop = (self._part.searchsorted(parts, side) for side in ("left", "right"))
        low, high = np.append(0, self._cumulative)[[first, stop]]
        chosen = self._cumulative.searchsorted(low + (high - low) * random.random(len(parts)))
        return self._rows_in(random, chosen.clip(first, stop - 1))

    def _rows_in(self, random: np.random.Generator, chosen: Rows) -> Rows:
        return self.origin[chosen] + random.integers(self.start[chosen], self.stop[chosen])

    def draw_peers(self, random: np.random.Generator, chosen: Rows) -> Rows:
        """For each of the `chosen`, any segment of the same task and label."""
        low, high = (self._sorted_kinds.searchsorted(self._kind[chosen], side) for side in ("left", "right"))
        return self._by_kind[random.integers(low, high)]
