"""Which episodes and steps are trained on."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small import (
    ARM,
    CHUNK,
    SIZE,
    arm_recording,
    metrics_of,
    train_small,
    write_arm_dataset,
)
from synthetic import DOT_INSTRUCTION, DOT_ROBOT, dot_recording, random_recording

import dejavla
from dejavla import UserError
from dejavla.backbones import Layout
from dejavla.backbones.scaling import Scaling
from dejavla.methods.unimpa.banks import RETRIEVED_ENTRY
from dejavla.training import job
from dejavla.training.demonstrations import choose_held_out, make_corpus
from dejavla.training.sources import Demonstrations, Mixture, Source

REST = 40


def episodes_of(**counts):
    tasks = [task for task, count in counts.items() for _ in range(count)]
    return [random_recording(index, 2, shape=(1, 1), instruction=task) for index, task in enumerate(tasks)]


@given(st.integers(0, 99))
def test_tasks_are_held_out_in_proportion_whatever_the_order_of_episodes(seed):
    episodes = episodes_of(many=30, some=10, single=1)
    held_out = choose_held_out(episodes, 0.2, seed)
    assert Counter(e.instruction for e in episodes if e.fingerprint in held_out) == {"many": 6, "some": 2}
    assert choose_held_out(episodes[::-1], 0.2, seed) == held_out
    assert choose_held_out(episodes, 0.2, seed + 1) != held_out


@pytest.mark.parametrize(("count", "share", "expected"), [(5, 0, 0), (5, 0.01, 1), (5, 0.99, 4), (1, 0.5, 0)])
def test_any_share_holds_out_an_episode_and_leaves_one(count, share, expected):
    assert len(choose_held_out(episodes_of(task=count), share, 0)) == expected


def test_held_out_episodes_reach_neither_the_banks_nor_the_statistics(data, tmp_path):
    policy = dejavla.load(train_small(data, tmp_path, holdout=0.4))
    episodes, config = list(dejavla.open_dataset(data)), policy.config
    trained = [episode for episode in episodes if episode.fingerprint in config.trained]
    assert (len(trained), len(config.held_out)) == (3, 2)
    assert set(config.trained) | set(config.held_out) == {episode.fingerprint for episode in episodes}
    assert set(policy.model.unimpa.banks.origins[4].tolist()) == {episode.index for episode in trained}
    mean = np.concatenate([episode.states for episode in trained]).mean(axis=0)
    assert policy.scaling.state.centre == pytest.approx(mean, abs=1e-6)
    assert np.isfinite(metrics_of(tmp_path)[-1]["held_out"]["loss_action"])


def test_held_out_episodes_do_not_change_the_weights(data, tmp_path):
    whole = train_small(data, tmp_path / "whole", method="flow", holdout=0.2)
    config = dejavla.load(whole).config
    episodes = [arm_recording(e.index, len(e), e.instruction) for e in dejavla.open_dataset(data)]
    for episode in episodes:
        if episode.fingerprint in config.held_out:
            episode.pictures["top"][:] = 0
    other = train_small(
        write_arm_dataset(tmp_path / "data", episodes), tmp_path / "other", method="flow", holdout=0.2
    )
    assert (other / "model.safetensors").read_bytes() == (whole / "model.safetensors").read_bytes()
    assert metrics_of(other)[-1]["held_out"] != metrics_of(whole)[-1]["held_out"]


def test_copies_of_an_episode_fall_on_one_side_and_never_retrieve_each_other(data, tmp_path, monkeypatch):
    corpora, make_stages = [], job.make_stages

    def note_corpus(model, trained, *rest):
        corpora.append(trained)
        return make_stages(model, trained, *rest)

    monkeypatch.setattr(job, "make_stages", note_corpus)
    policy = dejavla.load(train_small([data, data], tmp_path, holdout=0.2))
    (corpus,) = corpora
    assert not set(policy.config.trained) & set(policy.config.held_out)
    own = np.array([episode.index for episode in corpus.episodes])[corpus.episode]
    retrieved = policy.model.unimpa.banks.origins[4].numpy()[corpus.columns[RETRIEVED_ENTRY]]
    assert (retrieved != own).all()


@pytest.mark.parametrize(
    ("change", "message"), [({"fps": 30}, "fps"), ({"state_names": ("force", "x", "speed")}, "state names")]
)
def test_datasets_of_different_robots_cannot_share_a_name(data, tmp_path, change, message):
    other = write_arm_dataset(tmp_path / "other", [arm_recording(7, 4)], replace(ARM, **change))
    with pytest.raises(UserError, match=f"differ in their {message}"):
        train_small([data, other], tmp_path / "run", robots=("arm", "arm"))


def resting_first(index):
    episode, noise = dot_recording(index), np.random.default_rng(index)
    steps = np.concatenate([np.zeros(REST, int), np.arange(len(episode))])
    actions = np.concatenate([np.zeros((REST, 2), np.float32), episode.actions])
    pictures = episode.pictures["top"][steps] // 2
    pictures += noise.integers(0, 10, pictures.shape, np.uint8)
    return replace(episode, states=episode.states[steps], actions=actions, pictures={"top": pictures})


def first_drawn(episodes, trim_idle=True):
    layout = Layout(robot=DOT_ROBOT, instructions=(DOT_INSTRUCTION,), image_size=SIZE, chunk=CHUNK)
    scaling = Scaling.fit(DOT_ROBOT, [e.states for e in episodes], [e.actions for e in episodes], CHUNK)
    shown = Demonstrations(name="dot", robot=DOT_ROBOT, sources=[Source(episodes=episodes)])
    mixture = Mixture(addresses=("memory",), robots=[shown])
    corpus = make_corpus(mixture, {each.fingerprint for each in episodes}, layout, scaling, trim_idle)
    drawn = corpus.drawable
    return [int(corpus.step[drawn[corpus.episode[drawn] == n]].min()) for n in range(len(episodes))]


def test_rest_at_the_start_is_skipped_despite_camera_noise_unless_it_is_to_be_kept():
    episodes = [resting_first(0), dot_recording(1), resting_first(2)]
    first, moving, last = first_drawn(episodes)
    assert moving == 0
    assert REST - 2 <= min(first, last) <= max(first, last) <= REST
    assert first_drawn(episodes, trim_idle=False) == [0, 0, 0]


@pytest.mark.parametrize(
    "lit", [slice(20, None), slice(10, 13), slice(REST - 1, None)], ids=["stays on", "flashes", "says go"]
)
def test_rest_is_kept_when_a_lamp_lights_meanwhile(lit):
    episodes = [resting_first(0), resting_first(2)]
    episodes[1].pictures["top"][lit, :4, :4, 2] = 255
    skipped, kept = first_drawn(episodes)
    assert skipped >= REST - 2
    assert kept == 0
