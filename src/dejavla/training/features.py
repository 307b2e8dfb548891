"""Passes over the data, such as those that cache frozen features, within a run's time."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from dejavla.console import say
from dejavla.data.features import cache_features
from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.features import Features
from dejavla.policy.model import Model
from dejavla.training.settings import TrainSettings

_SHARE = 1 / 3  # Of the time that a run has left, for one encoder.
_PASS_SHARE = 1 / 4  # And for any other pass.
FEWEST_ROWS = 20_000  # A pass always covers so many, so that a first dataset is used whole.


def limit_feature_caches(
    trained: Corpus, held_out: Corpus | None, settings: TrainSettings, clock: Callable[[], float]
) -> None:
    """Keep encoding in proportion to the run's length. `clock` gives the run's seconds so far."""
    corpora = list(filter(None, (trained, held_out)))

    def cache(corpus: Corpus, encode: Callable) -> tuple[Rows, Callable]:
        left = 60 * settings.minutes - clock() if settings.minutes else math.inf
        seen = 2 * settings.steps * settings.batch_size if settings.steps else math.inf  # With their futures.
        seconds = _SHARE * left * len(corpus) / sum(map(len, corpora))
        enough = seen * len(corpus) / len(trained)
        return cache_features(
            corpus.lengths.tolist(), corpus.frames, encode, seconds, enough, int(corpus is held_out)
        )

    for corpus in corpora:
        corpus.feature_cache = partial(cache, corpus)


def limit_passes(
    trained: Corpus, held_out: Corpus | None, minutes: float, clock: Callable[[], float]
) -> None:
    """A pass that outlasts its share of the time leaves the episodes that it did not reach out of the run."""
    corpora = list(filter(None, (trained, held_out)))

    def time_pass(corpus: Corpus) -> Callable[[int], bool]:
        share = len(corpus) / sum(map(len, corpora))
        end = clock() + _PASS_SHARE * share * (60 * minutes - clock())
        return lambda rows: rows >= share * FEWEST_ROWS and clock() > end

    for corpus in corpora:
        corpus.time_pass = partial(time_pass, corpus)


def caches_backbone(model: Model, trained: Corpus, settings: TrainSettings) -> bool:
    """Not for a run that sees most pictures never."""
    is_short = settings.steps is not None and settings.steps * settings.batch_size < len(trained)
    return model.backbone.sees_frozen and not is_short


def cache_backbone(model: Model, trained: Corpus, held_out: Corpus | None) -> None:
    for corpus in filter(None, (trained, held_out)):
        features = Features(corpus.feature_cache, model.backbone.frozen_features, model.device)
        if not len(features.rows):
            say("Time or disk is too short to cache the pictures' features, so each update makes its own.")
            return
        corpus.features = features
        if corpus is trained and len(features.rows) < len(corpus):
            say(
                f"There was time to encode {len(features.rows):,} of {len(corpus):,} frames, spread over all "
                "episodes, and the policy trains on those. The next run adds to them."
            )


def with_features(corpus: Corpus, rows: Rows) -> Rows:
    """In place of each row that has no cached features, a near one of its episode that has."""
    if corpus.features is None:
        return rows
    before, after = corpus.features.around(rows)
    first_drawn = corpus.drawable[corpus.drawable.searchsorted(before).clip(max=len(corpus.drawable) - 1)]
    is_idle = (first_drawn != before) & (before != rows)
    return np.where(is_idle & (corpus.episode[after] == corpus.episode[rows]), after, before)
