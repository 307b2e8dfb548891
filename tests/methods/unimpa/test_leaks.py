"""Nothing that is known only in training may reach the actions."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from small import CHUNK, act, arm_episodes, arm_recording, make_rig, unit_noise
from torch.testing import assert_close

from dejavla.backbones.base import ACTIONS, CONTEXT
from dejavla.methods.unimpa.banks import FEATURES, RETRIEVED_ENTRY
from dejavla.methods.unimpa.world import WORLD
from dejavla.nn.trunk import Block, run_trunk
from dejavla.policy.model import Model
from dejavla.training import TrainSettings

TIME = torch.full((1, 1), 0.6)


def estimate(model, inputs):
    return model.denoise(model.encode(inputs), unit_noise(1, 1), TIME)


def test_a_sample_never_retrieves_its_own_episode(rig):
    corpus, index = rig.corpus, rig.model.unimpa.banks.index
    entries = corpus.columns[RETRIEVED_ENTRY]
    assert (entries >= 0).all()
    assert (index.episode[entries].numpy() != corpus.identities[corpus.episode]).all()
    assert_array_equal(index.task[entries], corpus.tasks[corpus.episode])


def test_the_pixel_head_never_gets_its_own_episode_from_the_visual_bank():
    rig = make_rig()
    method, sample = rig.model.unimpa, rig.sample(range(20))
    future, transition = sample.targets["unimpa"], rig.model.encode(sample.inputs).outputs[WORLD][:, 0]
    own = method.banks.index.episode == 0

    def drawn():
        # The true future is exactly the key of the sample's own entry.
        return method.foresight.draw(transition, future.features, future, method.banks)

    before = drawn()
    method.banks.visual_values[own] *= -1
    assert drawn().equal(before)
    method.banks.visual_values[~own] *= -1
    assert not drawn().allclose(before)


def test_a_bank_of_one_episode_gives_no_prior_and_no_nan():
    rig = make_rig([arm_recording(0)], unimpa={"gate": "always"})
    sample = rig.sample([3, 9])
    (contribution,) = rig.model.encode(sample.inputs).contributions
    figures = rig.figures(sample)
    assert not contribution.shift.any()
    assert contribution.action_bias is None or not contribution.action_bias.any()
    assert figures["loss_prior"] == 0
    assert all(value.isfinite() for value in figures.values())


@pytest.mark.parametrize("step", [0, 1, 9, 33])
def test_history_leaves_out_the_current_action(rig, step):
    changed = arm_episodes()[2]
    changed.actions[step:] *= -1
    corpus = rig.prepared([arm_episodes()[2], changed], identities=[2, 2])
    recalled = rig.sample(corpus.starts + step, corpus).inputs.recalled["unimpa"]
    following = rig.sample(corpus.starts + step + 1, corpus).inputs.recalled["unimpa"]
    for field in recalled:
        assert_close(field[0], field[1], atol=1e-6, rtol=0)
    assert not following.past[0].allclose(following.past[1])
    assert not following.value[0].allclose(following.value[1])


def test_the_world_stream_never_sees_noisy_actions_or_the_flow_time(rig):
    backbone, inputs = rig.model.backbone, rig.sample([5]).inputs
    early = [backbone.context(inputs), *rig.model.unimpa.contribute(inputs, backbone).blocks]

    def joint(seed, time):
        tokens = backbone.embed_actions(unit_noise(1, 1, seed=seed), torch.full((1, 1), time))
        return run_trunk([*early, Block(ACTIONS, backbone.expert, tokens, reads=(CONTEXT, WORLD))])

    (first, first_cache), (second, second_cache) = joint(0, 0.9), joint(1, 0.2)
    assert not first[ACTIONS].allclose(second[ACTIONS])
    assert first[WORLD].equal(second[WORLD])
    assert first[WORLD].equal(rig.model.encode(inputs).outputs[WORLD])
    assert_close(first_cache[CONTEXT].values, second_cache[CONTEXT].values, atol=0, rtol=0)


def test_future_frames_change_the_prediction_losses_but_not_the_velocity(rig):
    changed = arm_episodes()[0]
    for pictures in changed.pictures.values():
        pictures[5 + CHUNK] //= 4
    before, after = (rig.sample([5], rig.prepared([e], [0])) for e in (arm_episodes()[0], changed))
    assert estimate(rig.model, before.inputs).equal(estimate(rig.model, after.inputs))
    old, new = rig.figures(before), rig.figures(after)
    assert old["loss_action"] == new["loss_action"]
    assert old["loss_latent"] != new["loss_latent"]
    assert old["loss_pixel"] != new["loss_pixel"]


def test_with_world_keys_masked_and_no_prior_the_output_is_the_backbones():
    rig = make_rig(unimpa={"prior_scale": 0, "prior_input": False})
    plain = Model(TrainSettings(method="flow", flow_steps=2), rig.corpus.layout)
    plain.backbone = rig.model.backbone
    inputs, world = rig.sample([5]).inputs, rig.model.unimpa.world
    expected = plain.sample(inputs, unit_noise(1, 2))
    assert not rig.model.sample(inputs, unit_noise(1, 2)).allclose(expected, atol=1e-3)
    block = world.block(1)
    world.block = lambda _: replace(block, valid=torch.zeros(1, block.tokens.shape[2], dtype=torch.bool))
    assert_close(rig.model.sample(inputs, unit_noise(1, 2)), expected, atol=1e-5, rtol=1e-5)


def test_a_future_index_stops_at_the_episodes_last_frame(rig):
    episode, rows = rig.corpus.episodes[0], [11, 12, 19]
    sample = rig.sample(rows)
    future = sample.targets["unimpa"]
    for row in range(3):
        assert_array_equal(future.pictures[row, 1], episode.frame("wrist", 19))
        assert_array_equal(future.features[row], rig.corpus.columns[FEATURES][19])
    assert sample.valid.sum(dim=1).tolist() == [8, 8, 1]


def test_state_does_not_leak_between_episodes_or_batch_rows(rig):
    first, second = arm_recording(1), arm_recording(2)
    fresh = act(make_rig(unimpa={"gate": "always"}).policy, second)
    act(rig.policy, first)
    assert_array_equal(act(rig.policy, second), fresh)

    alone, together = rig.prepared([second]), rig.prepared([arm_recording(3, 7), second, first])
    recalled = rig.sample(range(20), alone).inputs.recalled
    assert_close(rig.sample(range(7, 27), together).inputs.recalled, recalled, atol=1e-5, rtol=1e-5)


def test_deleting_both_heads_and_the_visual_bank_leaves_actions_identical():
    rig, episode = make_rig(), arm_recording(1)
    before, method = act(rig.policy, episode), rig.model.unimpa
    del method.foresight, method.frames, method.banks.visual_keys, method.banks.visual_values
    assert_array_equal(act(rig.policy, episode), before)
    method.banks.action_values.neg_()
    assert not np.allclose(act(rig.policy, episode), before)
