"""Demonstrations as the planners learn them: the records of an episode, and what was done after each.

Axes: B batch, K records, N = 8 frames, D a frame's width.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dejavla.methods.base import Figures
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.frames import FrameEncoder
from dejavla.methods.glimpses import Sight, thin
from dejavla.methods.mapwam.planners import LanguagePlanner, Records, VisualPlanner, dropped_records
from dejavla.methods.mapwam.segments import Segments, record_steps
from dejavla.methods.mapwam.settings import MaPWAMSettings
from dejavla.nn import flow
from dejavla.nn.layers import masked_mean

_PURE_NOISE = 0.6  # Share of the plans that are learned from it.
_SMOOTHING = 0.01  # Of the labels, or a planner that knows them by heart grows its logits for ever.


class Stories(NamedTuple):
    records: Records  # Their sights are empty, as `Sight` runs on the training thread.
    labels: Tensor  # int64 [B, K]: the label of the segment after each record, or the blank one for done.
    plans: Tensor  # [B, K, N, D]: that segment's frames.
    recorded: Tensor  # bool [B, K, N]: which of them the demonstration holds.
    counted: Tensor  # bool [B, K]: a live episode would hold just these records at this slot.
    slot: Tensor  # int64 [B]: the one that was asked for.

    def with_sights(self, sight: Sight) -> "Stories":
        return self._replace(records=self.records._replace(sights=sight(self.records.keyframes)))


def cut_stories(
    corpus: Corpus,
    segments: Segments,
    frames: FrameEncoder,
    settings: MaPWAMSettings,
    blank: int,
    moments: tuple[Rows, Rows],
    random: np.random.Generator | None = None,
) -> Stories:
    """The memory at `moments`, each an episode and a number of finished segments, and its later growth."""
    episodes, finished = moments
    dropped_at = np.vectorize(dropped_records)
    dropped, counts = dropped_at(finished, settings.capacity), segments.counts[episodes]
    slots = np.arange((counts - dropped).clip(max=settings.capacity).max() + 1)
    places = dropped[:, None] + slots  # [B, K]: how many segments are finished at each slot.
    counted = (places <= counts[:, None]) & (dropped_at(places, settings.capacity) == dropped[:, None])
    last = counts[:, None] - 1
    before, after = (segments.firsts[episodes, None] + at.clip(0, last) for at in (places - 1, places))

    start, end, phase = segments.start[before], segments.end[before], np.zeros((len(episodes), 1), np.int64)
    if random is not None:
        start, end = segments.jittered(random, before)
        phase = random.integers(settings.stride, size=phase.shape)  # As if the clock had started earlier.
    steps = (record_steps(start + phase, end + phase, settings.stride) - phase[..., None]).clip(min=0)
    labels = segments.label[before]
    steps[:, 0], labels[:, 0] = 0, blank

    rows = corpus.starts[episodes, None, None] + steps
    seen = frames.read(corpus, rows, random)
    keyframes = np.ascontiguousarray(thin(corpus.frames(rows[..., -1])[:, :, frames.view]))
    veiled = np.zeros(len(episodes), bool) if random is None else random.random(len(episodes)) < settings.veil
    rest = (
        np.where(places <= last, segments.label[after], blank),
        frames.read(corpus, segments.plan_rows(after)),
        segments.is_recorded(after) & (places <= last)[..., None],
        counted,
        finished - dropped,
    )
    records = Records(
        *map(
            torch.from_numpy,
            (seen, labels, corpus.tasks[episodes], keyframes, np.empty(0, np.float32), veiled),
        )
    )
    return Stories(records, *map(torch.from_numpy, rest))


def language_figures(planner: LanguagePlanner, stories: Stories) -> Figures:
    logits, _ = planner(stories.records)
    surprise = torch.nn.functional.cross_entropy(
        logits.mT, stories.labels, reduction="none", label_smoothing=_SMOOTHING
    )
    return {
        "loss_language": masked_mean(surprise, stories.counted),
        "language_accuracy": masked_mean((logits.argmax(dim=-1) == stories.labels).float(), stories.counted),
    }


def visual_figures(planner: VisualPlanner, stories: Stories) -> Figures:
    changes = stories.plans - stories.records.frames[:, :, -1:]
    # Even a faint plan gives its goal away, so memory is learned only from pure noise.
    time = torch.rand(stories.labels.shape, device=changes.device)
    time = torch.where(torch.rand_like(time) < _PURE_NOISE, 1, time)
    noisy = flow.interpolate(changes, torch.randn_like(changes), time[..., None, None])
    error = (planner(stories.records, stories.labels, noisy, time) - changes).square().mean(dim=-1)
    return {"loss_plan": masked_mean(error, stories.counted[..., None] & stories.recorded)}
