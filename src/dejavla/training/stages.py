"""A run's stages: the methods' own, then the policy's, which may end in post-training."""

import copy
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch.utils.checkpoint import set_checkpoint_early_stop

from dejavla.errors import UserError
from dejavla.methods.base import Figures, Sample, Stage
from dejavla.methods.corpus import Corpus
from dejavla.policy.hardware import computing_in
from dejavla.policy.model import Model
from dejavla.training.features import cache_backbone, caches_backbone, with_features
from dejavla.training.pieces import Piece, Split
from dejavla.training.samples import Sampler, rows_of_update
from dejavla.training.settings import TrainSettings

_SCORED_ROWS = 256
_SCORED_BATCHES = 4  # Without gradients, so many fit in the memory and time of one.
_EPOCHS = 20
_FEWEST_STEPS, _MOST_STEPS = 2_000, 200_000
_LARGEST_EARLY_SHARE = 0.9
_TARGET_SHARE = 0.15


def make_stages(
    model: Model, trained: Corpus, held_out: Corpus | None, settings: TrainSettings, pieces: Sequence[Piece]
) -> list[Stage]:
    early = [_scored(stage, held_out) for method in model.methods for stage in method.stages(trained)]
    early_share = sum(stage.share for stage in early)
    if early_share > _LARGEST_EARLY_SHARE:
        raise UserError(
            f"The stages before the policy's take {early_share:.0%} of the run. Lower their shares."
        )
    if not settings.train_policy:
        if not early:
            raise UserError(
                f"--no-train-policy leaves nothing to train: {settings.method} has no stage of its own."
            )
        return early
    sampler = Sampler(model)
    caches = caches_backbone(model, trained, settings)  # Asked now, as each stage freezes other weights.

    def begin(post_training: bool) -> None:
        if caches and trained.features is None:
            cache_backbone(model, trained, held_out)
        for method in model.methods:
            method.begin_policy(post_training=post_training)
            for corpus in filter(None, (trained, held_out)):
                method.prepare(corpus)

    def draw(random: np.random.Generator, update: int, post_training: bool = False) -> Sample | Split:
        if post_training:
            rows = trained.draw(random, settings.batch_size, trained.is_target)
        else:
            rows = rows_of_update(trained, update, settings.batch_size, settings.seed)
        for method in model.methods:
            rows = method.choose_rows(trained, rows, random)
        return sampler.split(trained, with_features(trained, rows), random, pieces)

    def figures(sample: Sample, progress: float) -> Figures:
        return model.figures(sample, settings.draws, progress)

    def score(progress: float) -> Figures:
        assert held_out is not None
        rows = held_out.spread_rows(min(_SCORED_ROWS, _SCORED_BATCHES * settings.batch_size))
        rows = with_features(held_out, rows)
        parts = np.array_split(
            rows, -(-len(rows) // (_SCORED_BATCHES * settings.batch_size // pieces[0].count))
        )
        scores = [figures(send_to_device(sampler.sample(held_out, p), model.device), progress) for p in parts]
        return {name: torch.stack([each[name] for each in scores]).float().mean() for name in scores[0]}

    post_share = settings.post_share
    if post_share is None:
        post_share = max(
            [_TARGET_SHARE * bool(settings.target), *(method.post_share for method in model.methods)]
        )
    policy = Stage(
        name="policy",
        share=(1 - early_share) * (1 - post_share),
        trains=model.policy_parts(),
        draw=draw,
        figures=figures,
        begin=partial(begin, False),
        held_out=score if held_out else None,
        is_policy=True,
    )
    post = replace(
        policy,
        name="post-training",
        share=(1 - early_share) * post_share,
        draw=partial(draw, post_training=True),
        figures=lambda sample, _: figures(sample, 1.0),  # What methods ramp up stays up.
        begin=partial(begin, True),
        held_out=(lambda _: score(1.0)) if held_out else None,
        rate=settings.post_rate,
    )
    return [*early, *(stage for stage in (policy, post) if stage.share)]


def _scored(stage: Stage, held_out: Corpus | None) -> Stage:
    score = stage.score
    return stage if score is None or held_out is None else replace(stage, held_out=lambda _: score(held_out))


def default_steps(corpus: Corpus, settings: TrainSettings) -> int:
    steps = _EPOCHS * len(corpus.drawable) // settings.batch_size
    return min(max(steps, _FEWEST_STEPS), _MOST_STEPS)


def seconds_per_update(
    model: Model, corpus: Corpus, settings: TrainSettings, piece: Piece, dtype: torch.dtype
) -> float:
    """A rough figure, from timing the backbone alone. Methods cannot run before their own stages."""
    bare = copy.copy(model)  # It shares the weights.
    bare.methods, vars(bare)["gates"] = [], {}
    sample = Sampler(bare).sample(corpus, rows_of_update(corpus, 0, len(piece), 0))
    sample = send_to_device(sample, model.device)
    for _ in range(2):
        began = time.monotonic()
        with computing_in(dtype, model.device), set_checkpoint_early_stop(False):
            loss = bare.figures(sample, settings.draws, 0.0)["loss_action"]
        if loss.requires_grad:
            loss.backward()
        loss.item()
    model.zero_grad()
    return (time.monotonic() - began) * settings.accumulate * (1.4 + 0.6 * len(settings.methods))
