"""Sampled history, as contributions to a policy.

Axes: B batch, U sequences among them, T frames, L steps, W the stream's width.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Backbone, Inputs, Layout
from dejavla.backbones.scaling import Scaling
from dejavla.methods.base import Contribution, Figures, Look, Method, Moment, Recall, Sample, Stage
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.frames import FrameEncoder
from dejavla.methods.glimpses import Outlines, thin
from dejavla.methods.history.encoder import HistoryEncoder, LiveHistory, Past, Recollection
from dejavla.methods.history.settings import HistorySettings
from dejavla.methods.phrases import PhraseScores
from dejavla.nn.images import shrink, to_pictures
from dejavla.nn.layers import masked_mean, zero_linear
from dejavla.schema import Exhibit, Gallery

_LABELS = "history labels"
_UNLABELLED = -1
_PICTURED = 8
_FRAMES_PER_PICTURE = 4  # A picture for every chunk would make the trace larger than the video.


class Drawn(NamedTuple):
    past: Past
    given: Tensor  # bool [B]: the policy gets its history. Training withholds some.


class History(Method):
    settings_type = HistorySettings
    name = "history"
    defaults: ClassVar[Mapping[str, Any]] = {"flow_steps": 3}
    has_state = True

    def __init__(self, settings: HistorySettings, layout: Layout, backbone: Backbone) -> None:
        super().__init__(settings, layout, backbone)
        self.settings, self.labels = settings, layout.labels
        self.frame_stride = settings.stride
        self.frames = FrameEncoder(self.name, settings, layout)
        self.encoder = HistoryEncoder(
            self.frames.width,
            layout,
            backbone.expert.geometry,
            settings.width,
            settings.stride,
            settings.capacity,
        )
        self.summary = zero_linear(settings.width + 1, backbone.expert.width)
        self.outlines = Outlines(settings.width) if settings.outlines else None
        has_labels = layout.labels and settings.label_weight
        self.naming = PhraseScores(layout.labels, settings.width) if has_labels else None

    def stages(self, corpus: Corpus) -> Sequence[Stage]:
        return [self.frames.stage(corpus)]

    def policy_parts(self) -> Sequence[nn.Module]:
        return [part for part in (self.encoder, self.summary, self.outlines, self.naming) if part is not None]

    def prepare(self, corpus: Corpus) -> None:
        self.frames.prepare(corpus)
        numbers = {label: number for number, label in enumerate(self.labels)}
        labels = corpus.columns[_LABELS] = np.full(len(corpus), _UNLABELLED)
        for first, episode in zip(corpus.starts, corpus.episodes, strict=True):
            for segment in episode.segments:
                labels[first + segment.start : first + segment.stop] = numbers[segment.label]

    def choose_rows(self, corpus: Corpus, rows: Rows, random: np.random.Generator) -> Rows:
        """Every few rows, one is kept and the others are drawn again from its episode."""
        leaders = (
            np.arange(len(rows)) // self.settings.samples_per_episode * self.settings.samples_per_episode
        )
        episodes = corpus.episode[rows[leaders]]
        first = corpus.starts[episodes]
        low, high = corpus.drawable.searchsorted([first, first + corpus.lengths[episodes]])
        return np.where(leaders == np.arange(len(rows)), rows, corpus.drawable[random.integers(low, high)])

    def recall(self, corpus: Corpus, rows: Rows, random: np.random.Generator | None) -> Drawn:
        given = (
            np.ones(len(rows), bool) if random is None else random.random(len(rows)) >= self.settings.dropout
        )
        return Drawn(self.encoder.past(self.frames, corpus, rows, random), torch.from_numpy(given))

    def targets(self, corpus: Corpus, rows: Rows) -> Tensor | None:
        """The label at each step of each sample's episode, int64 [B, L]."""
        if self.naming is None:
            return None
        steps = corpus.step[rows]
        return torch.from_numpy(
            corpus.columns[_LABELS][corpus.window(rows - steps, range(steps.max() + 1))[0]]
        )

    def contribute(self, inputs: Inputs, backbone: Backbone) -> Contribution:
        recalled: Drawn | Recollection = inputs.recalled[self.name]
        if isinstance(recalled, Recollection):
            return Contribution(prefix={self.name: recalled.keys}, action_bias=self._bias(recalled, inputs))
        recollection, hidden = self.encoder(recalled.past)
        keys = replace(recollection.keys, valid=recollection.keys.valid & recalled.given[:, None])
        bias = self._bias(recollection, inputs) * recalled.given[:, None, None]
        return Contribution(prefix={self.name: keys}, action_bias=bias, kept={"hidden": hidden})

    def _bias(self, recollection: Recollection, inputs: Inputs) -> Tensor:
        """The newest token has read all the others. This hands it to the actions without a search."""
        age = (recollection.age / self.settings.stride).clamp(max=2)[:, None].to(recollection.newest.dtype)
        newest = recollection.newest
        if self.outlines is not None:
            newest = newest + self.outlines(thin(inputs.images[:, self.frames.view]), newest)
        return self.summary(torch.cat([newest, age], dim=1))[:, None]

    def figures(
        self, sample: Sample, contribution: Contribution, outputs: Mapping[str, Tensor], progress: float
    ) -> Figures:
        if self.naming is None:
            return {}
        past: Past = sample.inputs.recalled[self.name].past
        by_step: Tensor = sample.targets[self.name]
        labels = by_step.gather(1, past.steps[past.sequence].clamp(max=by_step.shape[1] - 1))  # [B, T]
        seen = torch.arange(labels.shape[1], device=labels.device) < past.seen[:, None]
        counted = seen & (labels != _UNLABELLED)
        scores = self.naming(contribution.kept["hidden"]).log_softmax(dim=-1)[past.sequence]
        surprise = -scores.gather(2, labels.clamp(min=0)[..., None])[..., 0]
        return {
            "loss_label": self.settings.label_weight * masked_mean(surprise, counted),
            "label_accuracy": masked_mean((scores.argmax(dim=-1) == labels).float(), counted),
        }

    def start(self, task: int, scaling: Scaling, generator: torch.Generator) -> Recall:
        return HistoryRecall(self, task, scaling)

    def exhibits(self, shown: Corpus, trained: Corpus, look: Look) -> Sequence[Exhibit]:
        episode = int(shown.kept[0])
        kept = shown.episode_rows(episode)[:: self.settings.stride]
        rows = kept[_spread(len(kept))]
        seen = torch.from_numpy(shown.frames(rows)[:, self.frames.view])
        frames = torch.from_numpy(self.frames.read(shown, rows)).to(self.device)
        gallery = Gallery(
            title="What history keeps",
            caption=f"Frames of episode {shown.episodes[episode].index}, drawn again from the features "
            "that are remembered. What is lost here cannot be recalled.",
            columns=[f"step {step}" for step in shown.step[rows]],
            rows={
                "seen": list(to_pictures(shrink(seen, self.settings.pixel_size)).numpy()),
                "kept": list(self.frames.draw(frames)),
            },
        )
        return [gallery]


def _spread(count: int) -> Rows:
    """A few of so many places, from the first to the last."""
    return np.unique(np.linspace(0, count - 1, _PICTURED).astype(np.int64))


class HistoryRecall(Recall):
    def __init__(self, method: History, task: int, scaling: Scaling) -> None:
        self._method, self._scaling = method, scaling
        self._history = LiveHistory(method.encoder, task)
        self._picture_at = 0

    def see(self, moment: Moment) -> None:
        self._history.add(moment.step, self._method.frames.of_moment(moment, self._scaling))

    def retask(self, task: int) -> None:
        self._history.retask(task)

    def recall(self, moment: Moment) -> tuple[Recollection, dict[str, Any]]:
        method, frames = self._method, list(self._history.frames.values())
        recollection = self._history.recollect(moment.step)
        trace: dict[str, Any] = {"history_frames": len(frames)}
        if method.naming is not None:
            trace["history_label"] = method.labels[int(method.naming(recollection.newest)[0, :-1].argmax())]
        if moment.step >= self._picture_at:
            trace["history"] = method.frames.strip(torch.stack([frames[at] for at in _spread(len(frames))]))
            self._picture_at = moment.step + _FRAMES_PER_PICTURE * method.settings.stride
        return recollection, trace
