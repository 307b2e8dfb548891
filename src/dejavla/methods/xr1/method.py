"""XR-1's parts, as contributions to a policy.

Axes: B batch, V cameras, M codes in a stream, D a code's width, Q = M queries for each stream: the motion's,
then each camera's.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Backbone, Inputs, Layout
from dejavla.backbones.scaling import Scaling
from dejavla.console import say
from dejavla.errors import UserError
from dejavla.methods.base import Contribution, Figures, Look, Method, Sample, Stage
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.queries import Queries
from dejavla.methods.xr1 import exhibits
from dejavla.methods.xr1.borrowing import action_side, overwrite, weights_of
from dejavla.methods.xr1.probes import probe, survey
from dejavla.methods.xr1.settings import XR1Settings, codes_in
from dejavla.methods.xr1.teaching import CODES, Lesson, VideoLessons, add_codes
from dejavla.methods.xr1.tokenizer import Tokenizer, draw_transitions
from dejavla.nn.layers import masked_mean
from dejavla.nn.trunk import Block
from dejavla.schema import Exhibit

QUERIES, _VIDEO_QUERIES = "codes", "codes of video"
_POST_SHARE = 0.15
_PRETRAINED_RATE = 0.2  # A rate that suits fresh weights would wipe the borrowed ones.
_SCORED = 128


class Targets(NamedTuple):
    indices: Tensor  # int64 [B, streams, M]
    lesson: Lesson | None


class Predictor(nn.Module):
    """The query tokens, and the head that reads codes from them."""

    def __init__(self, settings: XR1Settings, layout: Layout, backbone: Backbone, streams: int) -> None:
        super().__init__()
        self.count = codes_in(layout.chunk)
        self.queries = Queries(QUERIES, streams * self.count, settings.width, backbone.expert.geometry)
        self.offsets = nn.Parameter(torch.zeros(streams * self.count, settings.width))
        self.head = nn.Linear(settings.width, settings.code_dim)

    def forward(self, hidden: Tensor) -> Tensor:
        """The queries' output [B, 1, Q, W] to codes, float32 [B, streams, M, D]."""
        return self.head(hidden[:, 0]).float().unflatten(1, (-1, self.count))


class XR1(Method):
    settings_type = XR1Settings
    name = "xr1"
    post_share = _POST_SHARE
    digest: Tensor  # Of the statistics that the tokenizer finished training with.
    has_policy: Tensor  # Policy training has begun, here or in the run that this one started from.
    queries_kept: Tensor

    def __init__(self, settings: XR1Settings, layout: Layout, backbone: Backbone) -> None:
        super().__init__(settings, layout, backbone)
        self.settings = settings
        self._borrowed = (backbone,)  # In a tuple, or its weights would be saved twice.
        self._learns_codes = False  # In the present stage.
        self._expert_trains = True
        self._lessons: VideoLessons | None = None
        self.register_buffer("digest", torch.zeros(32, dtype=torch.uint8))
        self.register_buffer("has_policy", torch.tensor(False))
        self.register_buffer("queries_kept", torch.tensor(settings.uvmc))
        self._has_queries = settings.uvmc  # The same, without a wait for the GPU at each pass.
        if not settings.uvmc:
            return
        self.register_load_state_dict_post_hook(XR1._note_queries)
        self.tokenizer = tokenizer = Tokenizer(settings, layout, backbone)
        self.uses_video = settings.action_free_video != "none" and tokenizer.vision is not None
        self._branches = ["motion"] * (tokenizer.motion is not None)
        self._branches += ["vision"] * (0 if tokenizer.vision is None else len(layout.robot.cameras))
        if not self._branches:
            raise UserError(f"The data has nothing for --xr1.branches {settings.branches}. Leave that out.")
        self.predictor = Predictor(settings, layout, backbone, len(self._branches))

    def _note_queries(self, _: object = None) -> None:
        self._has_queries = bool(self.queries_kept)

    @property
    def _backbone(self) -> Backbone:
        return self._borrowed[0]

    def stages(self, corpus: Corpus) -> Sequence[Stage]:
        if not self.settings.uvmc:
            return ()
        tokenizer, digest = self.tokenizer, _digest(corpus.scaling)
        self._expert_trains = all(weight.requires_grad for weight in action_side(self._backbone).parameters())
        if not self.settings.tokenizer_share:
            return ()

        def score(held_out: Corpus) -> Figures:
            batch = survey(tokenizer, held_out, _SCORED)
            return tokenizer.figures(batch, 1.0) | probe(tokenizer, batch)

        stage = Stage(
            name="tokenizer",
            share=self.settings.tokenizer_share,
            trains=[tokenizer],
            draw=lambda random, _: draw_transitions(corpus, self.settings, random),
            figures=tokenizer.figures,
            begin=lambda: tokenizer.start_from(self._backbone),
            finish=lambda: self._set_digest(digest),
            score=score,
            rate=1.0 if self._backbone.picture_encoder() is None else _PRETRAINED_RATE,
            needed=lambda: not self.digest.cpu().equal(digest),
        )
        return [stage]

    def _set_digest(self, digest: Tensor) -> None:
        self.digest.copy_(digest)

    def policy_parts(self) -> Sequence[nn.Module]:
        return [self.predictor] if self.settings.uvmc else []

    def begin_policy(self, *, post_training: bool) -> None:
        settings = self.settings
        has_loss = settings.code_loss_weight > 0 and (settings.stage3_code_loss or not post_training)
        self._learns_codes = settings.uvmc and has_loss
        self.queries_kept.fill_(settings.uvmc and (settings.stage3_queries == "keep" or not post_training))
        self._note_queries()
        motion = self.tokenizer.motion if settings.uvmc else None
        if motion is not None and motion.started and settings.warm_start and not self.has_policy:
            if self._expert_trains:
                overwrite(weights_of(action_side(self._backbone)), weights_of(motion.decoder))
            else:
                say("Some of the action expert is frozen, so it does not start from the motion decoder.")
        self.has_policy.fill_(True)

    def prepare(self, corpus: Corpus) -> None:
        if not self._learns_codes:
            return
        if not self.digest.cpu().equal(_digest(corpus.scaling)):
            raise UserError(
                "XR-1 has no tokenizer that was trained with this data's statistics. "
                "Give --from a run on the same data, or leave --xr1.tokenizer-share 0 out."
            )
        add_codes(self.tokenizer, corpus)
        teaches = self.uses_video and self.settings.action_free_video == "both"
        if teaches and corpus.footage is not None and self._lessons is None:
            self._lessons = VideoLessons(self.tokenizer, corpus.footage, corpus.layout)

    def choose_rows(self, corpus: Corpus, rows: Rows, random: np.random.Generator) -> Rows:
        if self.settings.stage2_data == "all":
            return rows
        return np.where(
            corpus.is_target[corpus.episode[rows]], rows, corpus.draw(random, len(rows), corpus.is_target)
        )

    def targets(self, corpus: Corpus, rows: Rows) -> Targets | None:
        if not self._learns_codes:
            return None
        lesson = None
        if self._lessons and corpus.footage is not None:
            count = min(math.ceil(len(rows) * corpus.footage.share), len(rows))
            lesson = self._lessons.draw(corpus, self._backbone, np.random.default_rng(rows), count)
        return Targets(torch.from_numpy(corpus.columns[CODES][rows].astype(np.int64)), lesson)

    def contribute(self, inputs: Inputs, backbone: Backbone) -> Contribution:
        if not self._has_queries:
            return Contribution()
        if self.settings.queries_see_state:
            return Contribution(blocks=[self._queries(inputs)])
        return Contribution(
            blocks=self._apart(inputs._replace(state=torch.zeros_like(inputs.state)), QUERIES)
        )

    def _present(self, inputs: Inputs) -> Tensor | None:
        """bool [B, streams], or None if every sample has every camera."""
        if inputs.cameras is None or "vision" not in self._branches:
            return None
        return nn.functional.pad(inputs.cameras, (self._branches.index("vision"), 0), value=True)

    def _queries(self, inputs: Inputs) -> Block:
        block = self.predictor.queries.block(len(inputs.state), self.predictor.offsets[None])
        present = self._present(inputs)
        return (
            block
            if present is None
            else replace(block, valid=present.repeat_interleave(self.predictor.count, dim=1))
        )

    def _apart(self, inputs: Inputs, name: str) -> list[Block]:
        """Queries of this name, on a pass of their own over the inputs."""
        context = replace(self._backbone.context(inputs), name=f"context for {name}")
        return [context, replace(self._queries(inputs), name=name, reads=(context.name,))]

    def training_blocks(self, sample: Sample, contribution: Contribution) -> Sequence[Block]:
        targets: Targets | None = sample.targets[self.name]
        if targets is None or targets.lesson is None:
            return ()
        inputs = targets.lesson.inputs
        return self._apart(
            inputs._replace(state=inputs.state * self.settings.queries_see_state), _VIDEO_QUERIES
        )

    def figures(
        self, sample: Sample, contribution: Contribution, outputs: Mapping[str, Tensor], progress: float
    ) -> Figures:
        targets: Targets | None = sample.targets[self.name]
        if targets is None:
            return {}
        weight, predicted = self.settings.code_loss_weight, self.predictor(outputs[QUERIES])
        present = self._present(sample.inputs)
        figures = {}
        for branch in dict.fromkeys(self._branches):
            own = slice(first := self._branches.index(branch), first + self._branches.count(branch))
            errors = (predicted[:, own] - self.tokenizer.book(branch).rows[targets.indices[:, own]]).square()
            error = errors.mean() if present is None else masked_mean(errors, present[:, own, None, None])
            figures[f"loss_{branch}_codes"] = weight * error
        if targets.lesson is not None:
            streams = self._branches.index("vision") + targets.lesson.views
            predicted = self.predictor(outputs[_VIDEO_QUERIES]).take_along_dim(
                streams[:, None, None, None], 1
            )[:, 0]
            wanted = self.tokenizer.book("vision").rows[targets.lesson.indices]
            figures["loss_video_codes"] = weight * (predicted - wanted).square().mean()
        return figures

    def exhibits(self, shown: Corpus, trained: Corpus, look: Look) -> Sequence[Exhibit]:
        if not self.settings.uvmc or not self.digest.cpu().equal(_digest(shown.scaling)):
            return ()

        def predict(rows: Rows) -> Tensor:
            stream = self._branches.index("vision") + shown.layout.fleet.main_view
            return self.predictor(look(shown, rows)[1][QUERIES])[:, stream]

        predicts = self._has_queries and bool(self.has_policy)
        futures = exhibits.futures(self.tokenizer, shown, predict if predicts else None)
        return [exhibits.code_use(self.tokenizer, shown), *futures]


def _digest(scaling: Scaling) -> Tensor:
    """A hash of the statistics that the motion branch's inputs depend on."""
    saved = scaling.to_json()
    text = json.dumps([saved[part] for part in ("state", "chunk", "anchors")])
    return torch.tensor(list(hashlib.sha256(text.encode()).digest()), dtype=torch.uint8)
