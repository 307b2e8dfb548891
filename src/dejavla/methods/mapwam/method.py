"""MaP-WAM's parts, as contributions to a policy.

Axes: B batch, M segments, N = 8 frames, D a frame's width, H chunk length, A action width.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Backbone, Inputs, Layout
from dejavla.backbones.scaling import Scaling
from dejavla.control.holding import hold_still
from dejavla.methods.base import Contribution, Figures, Look, Method, Recall, Sample, Stage
from dejavla.methods.corpus import Corpus, Flags, Rows
from dejavla.methods.history.encoder import HistoryEncoder, LiveHistory, Past
from dejavla.methods.mapwam import exhibits
from dejavla.methods.mapwam.clips import FRAMES_PER_TOKEN
from dejavla.methods.mapwam.executor import (
    PLAN,
    VIDEO,
    PlanExpert,
    ProgressExpert,
    VideoExpert,
    progress_features,
)
from dejavla.methods.mapwam.planning import Planning
from dejavla.methods.mapwam.recall import Brief, PlanRecall
from dejavla.methods.mapwam.settings import MaPWAMSettings
from dejavla.nn.trunk import Block
from dejavla.schema import Exhibit, Floats

_UNBOUNDED = 2**40  # Frames.
_FORETOLD_AT_ONCE = 64
_STATES_ALONE = 0.5  # Share of the executor's plans without their pictures.


class Outcome(NamedTuple):
    progress: Tensor  # [B, H]: after each action.
    frames: Tensor | None  # [B, 5, D]: the present, and four more that are spread over the chunk.


class MaPWAM(Method):
    settings_type = MaPWAMSettings
    name = "mapwam"
    defaults: ClassVar[Mapping[str, Any]] = {"flow_steps": 3}
    has_state = True
    needs_all_episodes = True
    channel_width = 1
    channel_name = "progress"

    def __init__(self, settings: MaPWAMSettings, layout: Layout, backbone: Backbone) -> None:
        super().__init__(settings, layout, backbone)
        self.settings = settings
        self.frame_stride = settings.stride
        self.planning = Planning(self.name, settings, layout, pretrained=backbone.pretrained)
        frames, geometry = self.planning.frames, backbone.expert.geometry
        self.plan = PlanExpert(settings, frames, self.planning.segmenter.labels, geometry)
        self.progress = ProgressExpert(settings, layout.chunk, backbone)
        self.video = VideoExpert(settings, frames, geometry) if settings.video_loss_weight else None
        self.history: HistoryEncoder | None = None
        if settings.context == "full_history":
            sizes = settings.plan_width, settings.stride, _UNBOUNDED
            self.history = HistoryEncoder(frames.width, layout, geometry, *sizes)
        # The planners' own labels [M] and plans [M, N, D], where the executor is to learn from those.
        self._foretold: WeakKeyDictionary[Corpus, tuple[Rows, Floats | None]] = WeakKeyDictionary()

    def stages(self, corpus: Corpus) -> Sequence[Stage]:
        return self.planning.stages(corpus)

    def save_files(self, folder: Path) -> None:
        if self.planning.writer is not None:
            self.planning.writer.save_files(folder)

    def policy_parts(self) -> Sequence[nn.Module]:
        return [part for part in (self.plan, self.progress, self.video, self.history) if part is not None]

    def prepare(self, corpus: Corpus) -> None:
        self.planning.prepare(corpus)
        own_labels, own_plans = (
            self.settings.label_source == "predicted",
            self.settings.plan_source == "generated",
        )
        if own_labels or own_plans:
            count = len(self.planning.segmenter.segments(corpus))
            pieces = np.array_split(np.arange(count), -(-count // _FORETOLD_AT_ONCE))
            labels, plans = zip(
                *(self.planning.foretell(corpus, piece, own_labels=own_labels) for piece in pieces),
                strict=True,
            )
            keeps_plans = own_plans and self.settings.visual_plan
            self._foretold[corpus] = np.concatenate(labels), np.concatenate(plans) if keeps_plans else None

    def choose_rows(self, corpus: Corpus, rows: Rows, random: np.random.Generator) -> Rows:
        return self.planning.segmenter.segments(corpus).redraw(random, corpus.parts[corpus.episode[rows]])

    def rewrite(self, corpus: Corpus, rows: Rows, chunk: Floats, valid: Flags) -> tuple[Floats, Flags]:
        """Past a boundary the robot holds still: the real actions would teach it to guess the next plan."""
        segments = self.planning.segmenter.segments(corpus)
        chosen = segments.at(rows)
        stop = segments.origin[chosen] + segments.stop[chosen]
        past_boundary = (rows[:, None] + np.arange(chunk.shape[1]) >= stop[:, None]) & ~segments.is_last[
            chosen, None
        ]
        holding = hold_still(corpus.layout.robot, corpus.actions[stop - 1])[:, None]
        held = corpus.scaling.scale_chunk(holding, corpus.states[rows])
        return np.where(past_boundary[..., None], held, chunk), valid | past_boundary

    def recall(self, corpus: Corpus, rows: Rows, random: np.random.Generator | None) -> Brief:
        settings, segments = self.settings, self.planning.segmenter.segments(corpus)
        chosen = segments.at(rows)
        all_labels, all_plans = self._foretold.get(corpus, (segments.label, None))
        labels, plans = all_labels[chosen], None
        if settings.visual_plan:
            plans = (
                self.planning.true_plans(corpus, chosen, random) if all_plans is None else all_plans[chosen]
            )
        progress = segments.progress(rows, np.array([0]))[:, 0]
        if random is not None:
            jitter = random.uniform(-settings.progress_jitter, settings.progress_jitter, len(rows))
            progress = (progress + jitter).clip(0, 1).astype(np.float32)
            if plans is not None:
                lot = random.random(len(rows))
                labels[lot < settings.label_dropout] = self.planning.done
                plans[lot >= 1 - settings.plan_dropout] = 0
                if settings.states:  # A generated plan's states are more exact than its pictures.
                    alone = random.random(len(rows)) < _STATES_ALONE
                    plans[alone, :, : self.planning.frames.picture_width] = 0
        return Brief(
            torch.from_numpy(labels),
            None if plans is None else torch.from_numpy(plans),
            torch.from_numpy(progress),
            history=None
            if self.history is None
            else self.history.past(self.planning.frames, corpus, rows, random),
        )

    def targets(self, corpus: Corpus, rows: Rows) -> Outcome:
        segments, chunk = self.planning.segmenter.segments(corpus), corpus.layout.chunk
        progress = torch.from_numpy(segments.progress(rows, np.arange(1, chunk + 1)))
        if self.video is None:
            return Outcome(progress, None)
        chosen = segments.at(rows)
        ahead = np.ceil(np.linspace(0, chunk, FRAMES_PER_TOKEN + 1)).astype(np.int64)
        coming = np.minimum(rows[:, None] + ahead, (segments.origin[chosen] + segments.end[chosen])[:, None])
        return Outcome(progress, torch.from_numpy(self.planning.frames.read(corpus, coming)))

    def instruct(self, recalled: Brief, instructions: Sequence[str]) -> Sequence[str]:
        """The step joins the task, if it has words of its own. A discovered one has only a number."""
        given = self.planning.segmenter.given
        steps = [
            recalled.words or given[label] if label < len(given) else None
            for label in recalled.label.tolist()
        ]
        return [
            task if step in (None, task) else f"{task}. Now: {step}"
            for task, step in zip(instructions, steps, strict=True)
        ]

    def contribute(self, inputs: Inputs, backbone: Backbone) -> Contribution:
        brief: Brief = inputs.recalled[self.name]
        prefix = {PLAN: brief.plan_keys or self.plan(brief.label, brief.plan)}
        if self.history is not None:
            history = brief.history
            prefix["full history"] = self.history(history)[0].keys if isinstance(history, Past) else history
        told = progress_features(brief.progress * self.settings.is_told_progress)
        return Contribution(
            prefix=prefix, action_bias=self.progress.for_actions(told)[:, None], kept={"told": told}
        )

    def channel_targets(self, sample: Sample) -> Tensor:
        progress = sample.targets[self.name].progress[..., None]
        return 2 * (progress if self.settings.progress == "continuous" else progress.floor()) - 1

    def embed_channel(self, contribution: Contribution, noisy: Tensor, time: Tensor) -> Block:
        return self.progress.block(noisy, time, contribution.kept["told"])

    def read_channel(self, hidden: Tensor) -> Tensor:
        return self.progress.read(hidden)

    def training_blocks(self, sample: Sample, contribution: Contribution) -> Sequence[Block]:
        if self.video is None:
            return ()
        return [self.video.block(sample.targets[self.name].frames, contribution.kept["told"])]

    def figures(
        self, sample: Sample, contribution: Contribution, outputs: Mapping[str, Tensor], progress: float
    ) -> Figures:
        if self.video is None:
            return {}
        loss = self.video.loss(outputs[VIDEO], sample.targets[self.name].frames)
        return {"loss_video": self.settings.video_loss_weight * loss}

    def start(self, task: int, scaling: Scaling, generator: torch.Generator) -> Recall:
        history = (
            None if self.history is None else LiveHistory(self.history, task, cached=self.settings.kv_cache)
        )
        return PlanRecall(self.planning, self.plan, history, task, scaling, generator)

    def exhibits(self, shown: Corpus, trained: Corpus, look: Look) -> Sequence[Exhibit]:
        return exhibits.of_episodes(self.planning, shown)
