"""Sampled history sees the same frames in training and in use, and never the future."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from small import arm_recording, labelled_episodes, make_rig, observation_at, unit_noise
from torch.testing import assert_close

from dejavla.files import PNG_ADDRESS
from dejavla.methods.history.encoder import LiveHistory

CAPACITY = 4  # With a frame every 2 steps, the spacing doubles at steps 8, 16 and 32.


@pytest.fixture(scope="module")
def rig():
    return make_rig(labelled_episodes(), method="history", history={"capacity": CAPACITY})


def test_a_live_episode_acts_as_the_samples_of_its_recording_do(rig):
    episode, noise = rig.corpus.episodes[0], unit_noise(1, 1)
    steps = range(len(episode))
    with torch.no_grad():
        scaled = rig.model.sample(rig.sample(steps).inputs, noise.expand(len(steps), -1, -1, -1))[:, 0]
    expected = rig.corpus.scaling.restore_chunk(scaled.numpy(), episode.states)
    controller = rig.policy.start(episode.instruction)
    for step in steps:
        chunk = controller.predict(observation_at(episode, step, step=step), noise[0, 0].numpy())
        assert_close(chunk, expected[step], atol=5e-3, rtol=0)  # Stored frames are in half precision.


def test_past_its_capacity_it_keeps_frames_evenly_over_the_whole_episode(rig):
    history = LiveHistory(rig.model.history.encoder, task=0)
    for step in range(0, 5001, 2):
        history.add(step, torch.zeros(rig.model.history.frames.width))
        assert min(step // 2 + 1, CAPACITY // 2 + 1) <= len(history.frames) <= CAPACITY
    assert list(history.frames) == [0, 2048, 4096]


def test_each_frame_is_encoded_once():
    rig = make_rig(method="history")
    episode, lengths = arm_recording(0, 40), []
    layer = rig.model.history.encoder.stream.layer(0).project
    layer.register_forward_hook(lambda _, given, __: lengths.append(given[0].shape[1]))
    controller = rig.policy.start(episode.instruction)
    for step in range(37):
        controller.step(observation_at(episode, step))
    assert lengths == [1] + [2] * 9


@pytest.mark.parametrize("seed", [None, 0, 1, 2])
def test_a_sample_reads_no_later_frame_though_it_shares_them_with_another(rig, seed):
    method, rows = rig.model.history, np.array([3, 7])
    drawn = method.recall(rig.corpus, rows, None if seed is None else np.random.default_rng(seed))
    frames = drawn.past.frames.requires_grad_()
    inputs = rig.sample(rows).inputs._replace(
        recalled={"history": drawn._replace(given=torch.ones(2, dtype=bool))}
    )
    (gradient,) = torch.autograd.grad(rig.model.sample(inputs, unit_noise(2, 1))[0].sum(), frames)
    assert len(frames) == 1
    assert gradient[0].any(dim=1).tolist() == (drawn.past.steps[0] <= 3).tolist()


def test_a_withheld_history_has_no_effect(rig):
    inputs = rig.sample([20, 20]).inputs
    drawn = inputs.recalled["history"]._replace(given=torch.tensor([False, True]))
    other = drawn._replace(past=drawn.past._replace(frames=drawn.past.frames.flip(1)))
    one, two = (
        rig.model.sample(inputs._replace(recalled={"history": each}), unit_noise(2, 1))
        for each in (drawn, other)
    )
    assert one[0].equal(two[0])
    assert not one[1].allclose(two[1])


def test_a_batch_draws_several_samples_from_each_episode_and_none_from_an_idle_start(rig):
    corpus = rig.prepared(labelled_episodes())
    corpus.drawable = corpus.drawable[corpus.step >= 3]
    random = np.random.default_rng(0)
    rows = random.choice(corpus.drawable, 64)
    chosen = rig.model.history.choose_rows(corpus, rows, random)
    assert np.array_equal(corpus.episode[chosen], corpus.episode[rows[::4]].repeat(4))
    assert corpus.step[chosen].min() >= 3
    assert len(set(chosen.tolist())) > 32


def test_the_label_loss_counts_the_labelled_frames_seen_so_far(rig):
    episode = labelled_episodes()[0]
    first, second, third = episode.segments

    def loss(*segments):
        corpus = rig.prepared([replace(episode, segments=segments)])
        return rig.figures(rig.sample([second.stop - 1], corpus))["loss_label"]

    assert loss(first, second, third) == loss(first, second, replace(third, label=first.label))
    assert loss(first, second, third) != loss(first, replace(second, label=first.label), third)
    assert loss(third) == 0


@pytest.mark.parametrize(("episodes", "weight"), [(None, 0.5), (labelled_episodes(), 0)])
def test_without_labels_or_a_weight_there_is_no_label_loss(episodes, weight):
    rig = make_rig(episodes, method="history", history={"label_weight": weight})
    assert list(rig.figures(rig.sample([5]))) == ["loss_action"]


def test_the_trace_tells_what_is_kept(rig):
    episode = rig.corpus.episodes[0]
    controller, traces = rig.policy.start(episode.instruction), []
    for step in range(9):
        controller.step(observation_at(episode, step))
        traces.append(controller.trace)
    assert [trace["history_frames"] for trace in traces[::4]] == [1, 3, 3]
    assert [trace.get("history", "").startswith(PNG_ADDRESS) for trace in traces[::4]] == [True, False, True]
    assert traces[0]["history_label"] in rig.corpus.layout.labels
