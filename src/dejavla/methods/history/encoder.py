"""The episode so far, as one token for each kept frame.

Tokens see only earlier ones. So a live episode encodes each frame once, and in training all samples of an
episode share one pass.

Axes: B batch, U sequences among them, T frames, D a frame's width, W the stream's width.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Layout
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.frames import FrameEncoder
from dejavla.methods.phrases import Phrases
from dejavla.nn.layers import sinusoids
from dejavla.nn.trunk import Block, Geometry, KeyValues, Stream, causal_mask, run_after

_TIME_FEATURES = 32
_PERIODS = (32.0, 8192.0)  # In steps.
_PACES = (0.8, 1.4)  # Timestamps are stretched in training, as a policy is seldom as quick as its teacher.


class Past(NamedTuple):
    """The histories of a batch."""

    frames: Tensor  # [U, T, D]
    steps: Tensor  # int64 [U, T]
    times: Tensor  # [U, T]: the steps, as the network is told them.
    tasks: Tensor  # int64 [U]
    sequence: Tensor  # int64 [B]: each sample's sequence.
    seen: Tensor  # int64 [B]: how many of its frames the sample has seen.
    age: Tensor  # [B]: steps since the newest of them.

    def take(self, rows: slice) -> "Past":
        """Some of the samples, with only the sequences that they read."""
        used, sequence = map(torch.from_numpy, np.unique(self.sequence[rows].numpy(), return_inverse=True))
        shared = self.frames[used], self.steps[used], self.times[used], self.tasks[used]
        return Past(*shared, sequence, self.seen[rows], self.age[rows])


class Recollection(NamedTuple):
    """Histories that have been encoded."""

    keys: KeyValues
    newest: Tensor  # [B, W]: the output at the newest frame.
    age: Tensor  # [B]


class HistoryEncoder(nn.Module):
    def __init__(
        self, frame_width: int, layout: Layout, geometry: Geometry, width: int, stride: int, capacity: int
    ) -> None:
        super().__init__()
        self.stride, self.capacity = stride, capacity
        self.frame = nn.Linear(2 * frame_width, width)
        self.time = nn.Linear(_TIME_FEATURES, width)
        self.task = Phrases(layout.instructions, width)
        self.stream = Stream(geometry, width, 3 * width)

    def spacing(self, steps: Rows) -> Rows:
        """Steps between the frames kept at `steps`. It doubles whenever they would exceed the capacity."""
        doublings = np.ceil(np.log2(steps // (self.stride * self.capacity) + 1))
        return self.stride * 2 ** doublings.astype(np.int64)

    def past(
        self, frames: FrameEncoder, corpus: Corpus, rows: Rows, random: np.random.Generator | None
    ) -> Past:
        now = corpus.step[rows]
        kinds = np.stack([corpus.episode[rows], self.spacing(now)], axis=1)
        distinct, sequence = np.unique(kinds, axis=0, return_inverse=True)
        (episodes, spacings), sequence = distinct.T, sequence.ravel()
        # As if the clock had started a little earlier: every frame of a demonstration then gets its turn.
        phases = np.zeros_like(spacings) if random is None else random.integers(spacings)
        count = ((now + phases[sequence]) // spacings[sequence] + 1).clip(max=self.capacity)
        steps = np.arange(count.max()) * spacings[:, None] - phases[:, None]
        steps = steps.clip(0, corpus.lengths[episodes, None] - 1)
        times = steps * (1 if random is None else random.uniform(*_PACES, (len(steps), 1)))
        parts = (
            frames.read(corpus, corpus.starts[episodes, None] + steps, random),
            steps,
            times.astype(np.float32),
            corpus.tasks[episodes],
            sequence,
            count,
            (now - steps[sequence, count - 1]).astype(np.float32),
        )
        return Past(*map(torch.from_numpy, parts))

    def forward(self, past: Past) -> tuple[Recollection, Tensor]:
        """What each sample reads, and the output [U, T, W] at every frame."""
        hidden, shared = self.run(self.embed(past.frames, past.times, past.tasks), None)
        keys, values = (
            [part.index_select(0, past.sequence) for part in parts] for parts in (shared.keys, shared.values)
        )
        valid = torch.arange(shared.length, device=hidden.device) < past.seen[:, None]
        newest = hidden[past.sequence, past.seen - 1]
        return Recollection(KeyValues(1, shared.length, valid, keys, values), newest, past.age), hidden

    def embed(self, frames: Tensor, times: Tensor, tasks: Tensor) -> Tensor:
        """Frames [U, T, D] at times [U, T] to tokens [U, T, W]. Each also tells what has just changed."""
        tokens = self.frame(torch.cat([frames, frames.diff(dim=1, prepend=frames[:, :1])], dim=-1))
        tokens = tokens + self.time(sinusoids(times, _TIME_FEATURES, *_PERIODS))
        return tokens + self.task(tasks)[:, None].to(tokens.dtype)

    def run(self, tokens: Tensor, earlier: KeyValues | None) -> tuple[Tensor, KeyValues]:
        mask = causal_mask(tokens.shape[1], 1, tokens.device)
        return run_after(Block("frames", self.stream, tokens[:, None], mask=mask), earlier)


class LiveHistory:
    """The frames of a running episode, and their cached keys and values."""

    def __init__(self, encoder: HistoryEncoder, task: int, *, cached: bool = True) -> None:
        self.frames: dict[int, Tensor] = {}  # [D] each, by step.
        self._encoder, self._task, self._cached = encoder, task, cached
        self._spacing = encoder.stride
        self._encoded: tuple[KeyValues, Tensor] | None = None

    def add(self, step: int, frame: Tensor) -> None:
        """Offer it the frame at a multiple of the encoder's stride."""
        spacing = int(self._encoder.spacing(np.array(step)))
        if spacing != self._spacing:
            self.frames = {at: kept for at, kept in self.frames.items() if at % spacing == 0}
            self._spacing, self._encoded = spacing, None
        if step % spacing == 0:
            self.frames[step] = frame

    def retask(self, task: int) -> None:
        """Every token tells the task, so the frames are encoded again."""
        self._task, self._encoded = task, None

    def recollect(self, now: int) -> Recollection:
        steps = list(self.frames)
        device = self.frames[0].device
        earlier = self._encoded[0] if self._encoded and self._cached else None
        known = earlier.length if earlier else 0
        if self._encoded is None or known < len(steps):
            stretch = steps[max(known - 1, 0) :]  # A token needs the frame before its own.
            tokens = self._encoder.embed(
                torch.stack([self.frames[step] for step in stretch])[None],
                torch.tensor([stretch], dtype=torch.float32, device=device),
                torch.tensor([self._task], device=device),
            )
            hidden, keys = self._encoder.run(tokens[:, known - len(steps) :], earlier)
            self._encoded = keys, hidden[:, -1]
        return Recollection(*self._encoded, torch.tensor([float(now - steps[-1])], device=device))
