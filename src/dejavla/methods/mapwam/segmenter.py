"""Gives every episode its segments, from its labels or by discovery, and keeps what they were like.

Axes: K skills, F numbers that describe a segment, L labels.
"""

from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Layout
from dejavla.errors import UserError
from dejavla.methods.corpus import Corpus
from dejavla.methods.frames import FrameEncoder
from dejavla.methods.mapwam import skills
from dejavla.methods.mapwam.discovery import beat_steps, best_cuts, cut_scores
from dejavla.methods.mapwam.segments import Segments
from dejavla.methods.mapwam.settings import MaPWAMSettings

_UNNAMED = -1


class Segmenter(nn.Module):
    centres: Tensor  # [K, F]
    skill_count: Tensor  # How many of the centres are in use.
    allowed: Tensor  # bool [tasks, L]: the labels that each task's demonstrations hold.
    usual_steps: Tensor  # [L]: the mean length of a segment with each label.
    timeout: Tensor  # Steps after which a segment ends, whatever its progress.

    def __init__(self, settings: MaPWAMSettings, layout: Layout) -> None:
        super().__init__()
        self.settings = settings
        self.given = layout.labels if settings.segments in ("auto", "labelled") else ()
        self.labels = (*self.given, *(f"skill {number + 1}" for number in range(settings.skills)))
        self.register_buffer("centres", torch.zeros(settings.skills, skills.description_width(layout.robot)))
        self.register_buffer("skill_count", torch.tensor(1))
        self.register_buffer(
            "allowed", torch.ones(len(layout.instructions), len(self.labels), dtype=torch.bool)
        )
        self.register_buffer("usual_steps", torch.full((len(self.labels),), float(settings.fixed_length)))
        self.register_buffer("timeout", torch.tensor(2 * settings.longest))
        self._found: WeakKeyDictionary[Corpus, Segments] = WeakKeyDictionary()

    def check(self, corpus: Corpus) -> None:
        unlabelled = [episode.index for episode in corpus.episodes if not episode.segments]
        if self.settings.segments == "labelled" and unlabelled:
            raise UserError(
                f"--mapwam.segments is labelled, but episode {unlabelled[0]} has no segment labels. "
                "Label it, or leave the setting out so that its segments are discovered."
            )

    def segments(self, corpus: Corpus) -> Segments:
        """Those of a corpus that `prepare` has been given."""
        return self._found[corpus]

    def prepare(self, corpus: Corpus, frames: FrameEncoder, *, learn: bool = False) -> None:
        """Cut and name the segments. With `learn`, this corpus defines the skills and the statistics."""
        if corpus in self._found and not learn:
            return
        boundaries, labels = self._cut(corpus, frames)
        segments = Segments(corpus, boundaries)
        numbers = np.concatenate(labels)
        if len(unnamed := np.flatnonzero(numbers == _UNNAMED)):
            descriptions = skills.describe(corpus, segments, unnamed)
            if learn:
                found = torch.from_numpy(skills.find_skills(descriptions, self.settings.skills))
                self.centres[: len(found)] = found
                self.skill_count.fill_(len(found))
            centres = self.centres[: int(self.skill_count)].cpu().numpy()
            numbers[unnamed] = len(self.given) + skills.nearest_skills(descriptions, centres)
        segments.name(numbers)
        self._found[corpus] = segments
        if learn:
            self._keep_statistics(segments)

    def _cut(self, corpus: Corpus, frames: FrameEncoder) -> tuple[list[list[int]], list[list[int]]]:
        """Each episode's boundaries, and the labels between them."""
        settings, taught = self.settings, corpus.held_out_from or corpus
        beats = {robot: beat_steps(taught, robot) for robot in set(corpus.robots.tolist())}
        # One label for each whole episode marks no boundary, and memory would never be read.
        has_boundaries = any(len(episode.segments) > 1 for episode in taught.episodes)
        reads_labels = self.given and (has_boundaries or settings.segments == "labelled")
        numbers = {label: number for number, label in enumerate(self.given)}
        firsts = corpus.step[corpus.drawable[corpus.drawable.searchsorted(corpus.starts)]].tolist()
        boundaries, labels = {}, {}
        for number, (episode, first) in enumerate(zip(corpus.episodes, firsts, strict=True)):
            if given := [segment for segment in episode.segments if reads_labels and segment.stop > first]:
                # Steps without a label join the segment before them, or the first.
                boundaries[number] = [first, *(segment.start for segment in given[1:]), len(episode)]
                labels[number] = [numbers[segment.label] for segment in given]
            elif settings.segments == "fixed":
                length = settings.fixed_length * beats[corpus.robots[number]]
                boundaries[number] = [*range(first, len(episode), length), len(episode)]

        everyone = np.arange(len(firsts))
        uncut = np.setdiff1d(everyone, list(boundaries))
        for task in np.unique(corpus.tasks[uncut]):
            episodes = uncut[corpus.tasks[uncut] == task]
            beat = beats[corpus.robots[episodes[0]]]
            frames.prepare(taught)
            scores = cut_scores(corpus, episodes, taught, frames.read, beat)
            limits = beat * settings.shortest, beat * settings.longest
            for number, gains in zip(episodes.tolist(), scores, strict=True):
                boundaries[number] = best_cuts(gains, firsts[number], *limits)
        ordered = [boundaries[number] for number in everyone.tolist()]
        return ordered, [
            labels.get(number, [_UNNAMED] * (len(cuts) - 1)) for number, cuts in enumerate(ordered)
        ]

    def _keep_statistics(self, segments: Segments) -> None:
        lengths = segments.length
        counts = np.bincount(segments.label, minlength=len(self.labels))
        totals = np.bincount(segments.label, lengths, minlength=len(self.labels))
        allowed = np.zeros(tuple(self.allowed.shape), bool)
        allowed[segments.task, segments.label] = True
        allowed[~allowed.any(axis=1)] = counts > 0  # A task whose episodes were all held out.
        self.allowed.copy_(torch.from_numpy(allowed))
        self.usual_steps.copy_(torch.tensor((totals / counts.clip(min=1)).tolist()).clamp(min=1))
        self.timeout.fill_(2 * int(lengths.max()))
