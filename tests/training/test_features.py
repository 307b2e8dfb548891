"""The cache of frozen encoders' features."""

import itertools
import shutil
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from small import arm_recording, corpus_of, train_small, write_arm_dataset

from dejavla.backbones.small import Small
from dejavla.data import features as stored
from dejavla.methods.features import Features
from dejavla.policy.run import read_tensors
from dejavla.training import stages
from dejavla.training.features import with_features

EPISODES = [arm_recording(number, length) for number, length in enumerate((40, 3, 21))]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEJAVLA_CACHE", str(tmp_path / "cache"))


class Encoder:
    """It takes a second for each row, by its own clock."""

    def __init__(self, gain=1.0):
        self.gain, self.rows = gain, 0

    def __call__(self, pictures):
        self.rows += len(pictures)
        return (self.gain * pictures[:, :, 0, :5]).bfloat16()

    def features(self, corpus, **limits):
        def cache(encode):
            return stored.cache_features(corpus.lengths.tolist(), corpus.frames, encode, **limits)

        with mock.patch.object(stored, "time", SimpleNamespace(monotonic=lambda: self.rows)):
            return Features(cache, self, torch.device("cpu"))


def test_features_come_back_bit_for_bit_and_are_made_once_for_each_encoder_and_picture():
    corpus, rows = corpus_of(EPISODES), np.array([63, 0, 41, 17, 17])
    assert Encoder().features(corpus)[rows].equal(Encoder()(torch.from_numpy(corpus.frames(rows))))
    for encoder, episodes, made in [
        (Encoder(), EPISODES[::-2], 0),
        (Encoder(), [EPISODES[0], arm_recording(9, 7)], 7),
        (Encoder(gain=0.5), EPISODES, 64),
    ]:
        other = corpus_of(episodes)
        features = encoder.features(other)
        assert encoder.rows == made + 1  # One picture tells which encoder it is.
        assert features[features.rows].equal(encoder(torch.from_numpy(other.frames(np.arange(len(other))))))


def test_short_of_time_it_covers_all_episodes_evenly_and_the_next_run_goes_on():
    corpus, encoder = corpus_of(EPISODES), Encoder()
    first = encoder.features(corpus, seconds=20)
    assert encoder.rows <= 20
    assert first.rows.tolist() == np.flatnonzero(corpus.step % 4 == 0).tolist()
    assert len(Encoder().features(corpus, seconds=20).rows) > 30
    assert len(Encoder(gain=2).features(corpus, seconds=3).rows) == 0
    assert len(Encoder(gain=2).features(corpus, seconds=3, sweeps_at_least=1).rows) == 6
    assert len(Encoder().features(corpus, enough=7).rows) == 9


def test_a_disk_that_cannot_hold_all_gets_none():
    with mock.patch.object(shutil, "disk_usage", return_value=SimpleNamespace(free=3000)):
        assert len(Encoder().features(corpus_of(EPISODES)).rows) == 0


def test_a_row_without_features_gives_way_to_a_near_one_of_its_episode_that_is_not_idle():
    corpus = corpus_of(EPISODES, skipped=[3, 0, 0])
    corpus.features = Encoder().features(corpus, enough=7)
    rows = with_features(corpus, corpus.drawable)
    assert corpus.features.holds(rows)
    assert not corpus.features.holds(corpus.drawable)
    assert np.array_equal(corpus.episode[rows], corpus.episode[corpus.drawable])
    assert abs(rows - corpus.drawable).max() < 8
    assert set(rows) <= set(corpus.drawable)


def test_training_on_cached_features_gives_the_weights_of_training_without(tmp_path):
    data, seen, encode = write_arm_dataset(tmp_path / "data"), [], Small.frozen_features
    names = itertools.count()

    def weights():
        seen.clear()
        with mock.patch.object(
            Small, "frozen_features", lambda self, images: seen.append(len(images)) or encode(self, images)
        ):
            run = train_small(data, tmp_path / f"run{next(names)}", method="flow", backbone="small", steps=7)
        return read_tensors(run / "model.safetensors")[0]

    cached = weights()
    assert sum(seen) == 55 + 2  # Each frame once, and a test picture for each corpus.
    torch.testing.assert_close(weights(), cached, atol=0, rtol=0)
    assert sum(seen) == 2
    with mock.patch.object(stages, "caches_backbone", return_value=False):
        torch.testing.assert_close(weights(), cached, atol=1e-3, rtol=0)
    assert sum(seen) > 55 + 2
