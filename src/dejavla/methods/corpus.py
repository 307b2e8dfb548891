"""Episodes laid end to end as rows, from which training samples are cut.

Axes: N rows, E episodes, V cameras, H chunk length, S state width, A action width. With several robots, these
are the joint robot's (see `backbones/fleet.py`). It works in NumPy, because batches are drawn on a second
thread, where PyTorch would start a rival pool of workers.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dejavla.backbones.base import Layout
from dejavla.backbones.scaling import Scaling
from dejavla.methods.features import FeatureCache, Features
from dejavla.methods.footage import Footage
from dejavla.schema import Episode, Floats, Picture

Rows = NDArray[np.int64]
Flags = NDArray[np.bool_]


@dataclass(frozen=True, kw_only=True)
class Part:
    """Consecutive episodes of one robot, which are drawn from as one."""

    episodes: int
    robot: int = 0
    weight: float = 1.0  # How often, beside the other parts.
    is_target: bool = True  # Post-training draws from it.


class Corpus:
    feature_cache: FeatureCache  # Set by the training job.
    features: Features | None = None  # The backbone's, if they are cached.
    held_out_from: "Corpus | None" = None  # The one that is trained on, if this is not.

    def __init__(
        self,
        episodes: Sequence[Episode],
        layout: Layout,
        scaling: Scaling,
        frames: Callable[[Rows], Picture],
        *,
        identities: Sequence[int],
        skipped: Sequence[int],
        scratch: Path,
        parts: Sequence[Part] = (),
    ) -> None:
        """`identities` tell episodes apart across corpora; their first `skipped` steps are never drawn."""
        self.episodes = episodes
        self.layout = layout
        self.scaling = scaling
        self.frames = frames  # Rows [...] to uint8 [..., V, size, size, 3].
        self.footage: Footage | None = None  # Set on the corpus that is trained on, if a method can use it.
        self._scratch = scratch

        fleet, parts = layout.fleet, parts or [Part(episodes=len(episodes))]
        self.parts: Rows = np.repeat(np.arange(len(parts)), [part.episodes for part in parts])  # [E]
        self.robots: Rows = np.array([part.robot for part in parts])[self.parts]  # [E]
        self.is_target: Flags = np.array([part.is_target for part in parts])[self.parts]  # [E]
        asked = list(zip((episode.instruction for episode in episodes), self.robots.tolist(), strict=True))
        task_of = {each: fleet.task(*each) for each in set(asked)}
        self.identities: Rows = np.array(identities)  # [E]
        self.tasks: Rows = np.array([task_of[each] for each in asked])  # [E]
        self.lengths: Rows = np.array([len(episode) for episode in episodes])  # [E]
        self.starts: Rows = self.lengths.cumsum() - self.lengths  # [E]

        self.states: Floats = np.tile(scaling.state.centre, (self.lengths.sum(), 1))  # [N, S]
        self.actions: Floats = np.tile(scaling.action.centre, (self.lengths.sum(), 1))  # [N, A]
        for episode, start, robot in zip(episodes, self.starts, self.robots, strict=True):
            self.states[start : start + len(episode), fleet.states[robot]] = episode.states
            self.actions[start : start + len(episode), fleet.actions[robot]] = episode.actions
        self.episode: Rows = np.repeat(np.arange(len(episodes)), self.lengths)  # [N]
        self.step: Rows = np.arange(len(self.actions)) - self.starts[self.episode]  # [N]
        self.drawable: Rows = np.flatnonzero(self.step >= np.array(skipped)[self.episode])
        self.columns: dict[str, NDArray[Any]] = {}  # [N, ...] each: what methods work out once for each row.

        # Starts a pass's clock. The result tells, from the rows done so far, whether its time is up.
        self.time_pass: Callable[[], Callable[[int], bool]] = lambda: lambda _: False
        self._part_weights = np.array([part.weight for part in parts])[self.parts]  # [E]
        self._keep(np.arange(len(episodes)))

    def _keep(self, episodes: Rows) -> None:
        self.kept: Rows = np.sort(episodes)  # The episodes that are drawn from, and that have all columns.
        self.drawable = self.drawable[np.isin(self.episode[self.drawable], episodes)]
        self._counts = np.bincount(self.episode[self.drawable], minlength=len(self.episodes))  # [E]
        totals = np.bincount(self.parts, self._counts)[self.parts]
        self.weights = self._part_weights * self._counts / np.maximum(totals, 1)  # [E]

    def __len__(self) -> int:
        return len(self.actions)

    def draw(self, random: np.random.Generator, count: int, among: Flags | None = None) -> Rows:
        """Drawable rows by their parts' weights, from all episodes or from those that are flagged [E]."""
        weights = self.weights if among is None else self.weights * among
        episodes = random.choice(len(weights), count, p=weights / weights.sum())
        return self.starts[episodes] + self.lengths[episodes] - 1 - random.integers(self._counts[episodes])

    def robots_at(self, rows: Rows) -> Rows:
        return self.robots[self.episode[rows]]

    def folded_states(self, rows: Rows) -> Floats:
        """The scaled states at rows [B], as the backbone reads them."""
        return self.layout.fleet.fold_states(
            self.scaling.state.apply(self.states[rows]), self.robots_at(rows)
        )

    def window(self, rows: Rows, offsets: Rows | Sequence[int]) -> tuple[Rows, Flags]:
        """Rows [..., K] at `offsets` [K] from `rows` [...], held inside the episode, and which were in it."""
        first = self.starts[self.episode[rows]][..., None]
        last = first + self.lengths[self.episode[rows]][..., None] - 1
        wanted = rows[..., None] + np.asarray(offsets)
        held = wanted.clip(first, last)
        return held, held == wanted

    def later(self, rows: Rows, steps: int) -> Rows:
        """The rows so many steps on, or each episode's last."""
        return self.window(rows, [steps])[0][..., 0]

    def chunk(self, rows: Rows) -> tuple[Floats, Flags]:
        """The scaled actions from each row on, [..., H, A], and which lie inside the episode, [..., H]."""
        coming, valid = self.window(rows, range(self.layout.chunk))
        return self.scaling.scale_chunk(self.actions[coming], self.states[rows]), valid

    def past(self, rows: Rows) -> Floats:
        """The scaled actions before each row, [..., H, A], with zeros before the episode's start."""
        earlier, valid = self.window(rows, range(-self.layout.chunk, 0))
        return self.scaling.scale_past(self.actions[earlier], valid, self.states[rows])

    def spread_rows(self, count: int) -> Rows:
        """At most `count` of the drawable rows, evenly spaced."""
        return self.drawable[np.unique(np.linspace(0, len(self.drawable) - 1, count).astype(np.int64))]

    def episode_rows(self, episode: int) -> Rows:
        return self.starts[episode] + np.arange(self.lengths[episode])

    def in_time(self, group: int) -> Iterator[Rows]:
        """A pass over the kept episodes, so many at a time. Those that it has no time for are not kept.

        Each task of each part gives episodes in proportion, so any beginning of the pass is like the whole.
        """
        shuffled = np.random.default_rng(0).permutation(self.kept)
        kinds = self.parts[shuffled] * (self.tasks.max() + 1) + self.tasks[shuffled]
        shuffled, kinds = shuffled[kinds.argsort(kind="stable")], np.sort(kinds)
        first, stop = kinds.searchsorted(kinds), kinds.searchsorted(kinds, "right")
        turns = (np.arange(len(kinds)) - first) / (stop - first)
        order, is_late, rows = shuffled[turns.argsort(kind="stable")], self.time_pass(), 0
        for start in range(0, len(order), group):
            if start and is_late(rows):
                self._keep(order[:start])
                return
            episodes = np.sort(order[start : start + group])
            yield episodes
            rows += int(self.lengths[episodes].sum())

    def compute(self, name: str, column: Callable[[Rows], NDArray[Any]], batch: int = 256) -> None:
        """Fill `columns[name]` in a pass, a batch at a time. It is kept on disk, so it may outgrow memory."""
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            for (episode,) in self.in_time(1):
                rows = self.episode_rows(episode)
                for some in np.array_split(rows, -(-len(rows) // batch)):
                    values = column(some)
                    file.seek(some[0] * values[:1].nbytes)
                    file.write(values.tobytes())
            file.truncate(len(self) * values[:1].nbytes)
            file.flush()
            self.columns[name] = np.memmap(file, values.dtype, "r", shape=(len(self), *values.shape[1:]))
