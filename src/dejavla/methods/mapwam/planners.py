"""Memory, and the two planners that read it.

Memory is a list of records. Record 0 is the episode's first frame, repeated, with a blank label; each later
one is a finished segment. Slot k is the moment after record k, and its plan sees records 0 to k.

Axes: B batch, K records, N = 8 frames, D a frame's width, n tokens of a record, W the width, L labels,
P cells of a picture, C their features.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dejavla.methods.frames import FrameEncoder
from dejavla.methods.glimpses import Moments, Outlines, Pointing, Reading
from dejavla.methods.mapwam.clips import FRAMES_PER_TOKEN, ClipDenoiser, ClipEncoder
from dejavla.methods.mapwam.segments import FRAMES
from dejavla.methods.mapwam.settings import MaPWAMSettings
from dejavla.methods.phrases import Phrases, PhraseScores
from dejavla.nn import flow
from dejavla.nn.layers import sinusoids, zero_linear
from dejavla.nn.trunk import Block, Geometry, KeyValues, Stream, causal_mask, run_after

TOKENS = FRAMES // FRAMES_PER_TOKEN
_HEADS = 4


class Records(NamedTuple):
    frames: Tensor  # [B, K, N, D]
    labels: Tensor  # int64 [B, K]
    task: Tensor  # int64 [B]
    keyframes: Tensor  # uint8 [B, K, side, side, 3]: each record's last picture, thinned.
    sights: Tensor  # [B, K, P, C]: what `Sight` makes of them.
    veiled: Tensor | None = None  # bool [B]: the planners get glimpses and words, and no whole frames.

    def shown(self, frames: Tensor) -> Tensor:
        """Some of its frames [B, ..., D], or zeros where they are veiled."""
        return frames if self.veiled is None else frames * ~self.veiled.view(-1, *[1] * (frames.ndim - 1))


def dropped_records(finished: int, capacity: int) -> int:
    """How many of so many finished segments are forgotten.

    Half the capacity goes at once, so memory is seldom encoded afresh, and training sees the same windows.
    """
    half = capacity // 2
    return -(-max(finished - capacity, 0) // half) * half


class _Planner(nn.Module, ABC):
    def __init__(
        self, settings: MaPWAMSettings, frames: FrameEncoder, labels: Sequence[str], tasks: Sequence[str]
    ) -> None:
        super().__init__()
        self.settings, width = settings, settings.planner_width
        self.clips = ClipEncoder(frames.width, TOKENS, width)
        self.label, self.task = Phrases(labels, width), Phrases(tasks, width)
        self.counts = nn.Linear(2 * width, width)
        self.stream = Stream(Geometry(settings.planner_layers, _HEADS, width // _HEADS), width, 3 * width)

    def embed_counts(self, records: Records) -> Tensor:
        """[B, K, W]: each record's place, and how often its label has come so far.

        Attention takes a mean, in which three equal records look like four.
        """
        repeats = (records.labels[:, :, None] == records.labels[:, None]).tril().sum(dim=2)
        places = torch.arange(repeats.shape[1], device=repeats.device).expand_as(repeats)
        both = torch.stack([places, repeats], dim=-1).float()
        return self.counts(sinusoids(both, self.stream.width, 2.5, 200.0).flatten(-2))

    def embed_words(self, labels: Tensor, task: Tensor) -> Tensor:
        """[B, K, W], at about the size of a clip's token."""
        return (self.label(labels) + self.task(task)[:, None]) / 3

    @abstractmethod
    def notice(self, records: Records, words: Tensor) -> Tensor:
        """What its glimpses take from each record, given that record's words: [B, K, W]."""

    def embed_records(self, records: Records) -> Tensor:
        """[B, K, n, W]."""
        tokens = self.clips(records.shown(records.frames))
        words = self.embed_words(records.labels, records.task)
        told = words + self.embed_counts(records) + self.notice(records, words)
        return tokens + told[:, :, None].to(tokens.dtype)

    def remember(self, records: Records, earlier: KeyValues | None = None) -> tuple[Tensor, KeyValues]:
        """Encode the records that `earlier` lacks: their outputs [B, K, n, W], and the keys of all."""
        tokens = self.embed_records(records)[:, earlier.length // TOKENS if earlier else 0 :]
        mask = causal_mask(tokens.shape[1], TOKENS, tokens.device)
        hidden, keys = run_after(
            Block("memory", self.stream, tokens.flatten(1, 2)[:, None], mask=mask), earlier
        )
        return hidden.view(tokens.shape), keys


class LanguagePlanner(_Planner):
    """Names the next segment. The blank label stands for done."""

    def __init__(
        self, settings: MaPWAMSettings, frames: FrameEncoder, labels: Sequence[str], tasks: Sequence[str]
    ) -> None:
        super().__init__(settings, frames, labels, tasks)
        self.scores = PhraseScores(labels, settings.planner_width)
        self.habits = zero_linear(settings.planner_width, 2)
        self.latest, self.first = Reading(settings.planner_width), Reading(settings.planner_width)

    def notice(self, records: Records, words: Tensor) -> Tensor:
        # The first picture is as near as the latest, or the latest would be learned by heart instead.
        return self.latest(records.sights, words) + self.first(records.sights[:, :1], words)

    def forward(self, records: Records, earlier: KeyValues | None = None) -> tuple[Tensor, KeyValues]:
        """Logits [B, K, L + 1] at the slots that `earlier` lacks, and the keys of all records."""
        if self.settings.keyframes == "last":
            records = records._replace(frames=records.frames[:, :, -1:].expand_as(records.frames))
        hidden, keys = self.remember(records, earlier)
        logits = self.scores(hidden[:, :, -1])
        counts = count_labels(records.labels, logits.shape[-1])[:, -logits.shape[1] :]
        return logits + 4 * (counts * self.habits(hidden[:, :, -1]).float()[:, :, None]).sum(dim=-1), keys


def count_labels(labels: Tensor, kinds: int) -> Tensor:
    """[B, K, kinds, 2]: how often each label has come by each slot, and how often after the latest one.

    "Try what has not been tried" is then one weight, and need not be shown for every order of tries.
    """
    came = nn.functional.one_hot(labels, kinds).float()
    came[:, 0] = 0
    led_by_latest = (labels[:, :, None] == labels[:, None, :-1]).tril(-1).float()
    return torch.stack([came.cumsum(dim=1), led_by_latest @ came[:, 1:]], dim=-1)


class VisualPlanner(_Planner):
    """Draws the frames that the next segment should pass through."""

    def __init__(
        self, settings: MaPWAMSettings, frames: FrameEncoder, labels: Sequence[str], tasks: Sequence[str]
    ) -> None:
        super().__init__(settings, frames, labels, tasks)
        self.ends = ClipDenoiser(frames, TOKENS, 2 if settings.visual_memory else 1, settings.planner_width)
        self.targets, self.outlines = Pointing(settings.planner_width), Outlines(settings.planner_width)
        self.moments = Moments(frames.state_width, settings.planner_width)
        self.picture_width, self.state_gain = frames.picture_width, frames.state_gain

    def notice(self, records: Records, words: Tensor) -> Tensor:
        return self.moments(records.frames[..., self.picture_width :] / self.state_gain)

    def forward(self, records: Records, labels: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """Estimate the clean changes [B, K, N, D] at every slot in one pass, given its label and time [B, K].

        The sequence holds all records, then all noisy plans. A plan sees itself and the records so far.
        """
        tokens = self._embed_plans(records, labels, noisy, time).flatten(1, 2)
        length = tokens.shape[1]
        earlier = causal_mask(labels.shape[1], TOKENS, labels.device)
        mask = earlier & earlier.T
        if self.settings.visual_memory:
            tokens = torch.cat([self.embed_records(records).flatten(1, 2), tokens], dim=1)
            mask = torch.cat([earlier.repeat(2, 1), torch.cat([torch.zeros_like(mask), mask])], dim=1)
        hidden, _ = run_after(Block("plans", self.stream, tokens[:, None], mask=mask), None)
        return self.ends.read(hidden[:, -length:].unflatten(1, (-1, TOKENS)), self._guides(records))

    def plan_all(self, records: Records, labels: Tensor, noise: Tensor) -> Tensor:
        """Plans [B, K, N, D] for every slot, from noise of that shape."""
        changes = self._integrate(lambda noisy, time: self(records, labels, noisy, time), noise)
        return records.frames[:, :, -1:] + changes

    def plan_next(self, records: Records, keys: KeyValues | None, label: Tensor, noise: Tensor) -> Tensor:
        """The plan [B, N, D] for the last slot, given its label [B] and the keys from `remember`."""
        guides = self._guides(records)[:, -1:]

        def estimate(noisy: Tensor, time: Tensor) -> Tensor:
            tokens = self._embed_plans(records, label[:, None], noisy, time)
            hidden, _ = run_after(Block("plan", self.stream, tokens), keys)
            return self.ends.read(hidden[:, None], guides)

        return records.frames[:, -1, -1:] + self._integrate(estimate, noise[:, None])[:, 0]

    def _integrate(self, estimate: Callable[[Tensor, Tensor], Tensor], noise: Tensor) -> Tensor:
        def velocity(noisy: Tensor, time: float) -> Tensor:
            return flow.velocity_towards(estimate(noisy, noisy.new_full(noisy.shape[:2], time)), noisy, time)

        return flow.integrate(velocity, noise, self.settings.plan_steps)

    def _embed_plans(self, records: Records, labels: Tensor, noisy: Tensor, time: Tensor) -> Tensor:
        """Tokens [B, slots, n, W] for the last so many slots."""
        slots = labels.shape[1]
        tokens = self.ends.embed(noisy, time, records.shown(records.frames[:, -slots:, -1]))
        words = self.embed_words(labels, records.task)
        told = words + self.targets(records.sights[:, -slots:], words)
        told = told + self.outlines(records.keyframes[:, -slots:], words)
        if self.settings.visual_memory:
            told = told + self.embed_counts(records)[:, -slots:]
        return tokens + told[:, :, None].to(tokens.dtype)

    def _guides(self, records: Records) -> Tensor:
        """[B, K, guides, D]: the present frame at each slot and, with memory, the episode's first."""
        present = records.frames[:, :, -1:]
        if not self.settings.visual_memory:
            return present
        return torch.cat([present, present[:, :1].expand_as(present)], dim=2)
