"""The trigger gate."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from small import ARM, CHUNK, arm_recording, corpus_of

from dejavla import UserError
from dejavla.methods.unimpa.gate import Gate, change_ratio
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.schema import ActionDimension

STEPS, AT = 30, 15
HOLDING = np.float32([40, 0, 0, 1])  # A large absolute target, no motion, and a closed gripper.
CHUNKS_WITH_THE_EVENT = list(range(AT - CHUNK + 1, AT + 1))


def firing(actions, robot=ARM, **settings):
    """The steps at which position, rotation and gripper fire, with limits of a half."""
    episode = replace(arm_recording(0, STEPS), actions=actions)
    gate = Gate(UniMPASettings(**settings), robot)
    gate.motion_limits.fill_(0.5)
    events = gate.events(corpus_of([episode], robot=robot), np.arange(STEPS))
    return [np.flatnonzero(column).tolist() for column in events.T]


def holding(dimension=0, steps=slice(0), change=1):
    actions = np.tile(HOLDING, (STEPS, 1))
    actions[steps, dimension] += change
    return actions


def test_a_still_segment_fires_no_indicator_however_large_its_absolute_targets():
    assert firing(holding()) == [[], [], []]


def test_one_gripper_flip_fires_for_each_chunk_that_holds_it():
    assert firing(holding(3, slice(AT, None), -2)) == [[], [], CHUNKS_WITH_THE_EVENT]


def test_a_gripper_that_closes_over_several_steps_fires_too():
    actions = holding()
    actions[:, 3] = np.interp(range(STEPS), [AT, AT + 5], [1, -1])
    assert firing(actions)[2] == list(range(AT - CHUNK + 4, AT + 4))


def test_absolute_targets_are_differenced_and_relative_ones_are_not():
    assert firing(holding(0, slice(AT, None))) == [CHUNKS_WITH_THE_EVENT, [], []]
    assert firing(holding(1, slice(AT, None))) == [list(range(AT - CHUNK + 1, STEPS)), [], []]


@pytest.mark.parametrize(
    ("name", "turns"),
    [("yaw", True), ("ee.rx", True), ("drot_z", True), ("dz", False), ("arm_controller.z", False)],
)
def test_names_tell_rotation_from_position(name, turns):
    robot = replace(ARM, actions=(*ARM.actions[:2], ActionDimension(name, "delta"), ARM.actions[3]))
    assert firing(holding(2, AT), robot)[int(turns)] == CHUNKS_WITH_THE_EVENT


def test_the_joints_of_an_arm_share_one_indicator():
    joints = (ActionDimension(name, "delta") for name in ("shoulder_pan", "elbow", "wrist_roll"))
    robot = replace(ARM, actions=(*joints, ARM.actions[3]))
    assert firing(holding(2, AT) * np.float32([0, 1, 1, 1]), robot) == [CHUNKS_WITH_THE_EVENT, [], []]


def test_a_setting_overrules_the_names():
    assert firing(holding(1, AT), rotation_dims=(1,)) == [[], CHUNKS_WITH_THE_EVENT, []]
    with pytest.raises(UserError, match="from 0 to 3"):
        Gate(UniMPASettings(rotation_dims=(4,)), ARM)


def test_the_change_ratio_reads_the_first_view_only():
    present, future = torch.full((1, 2, 16, 4), 2.0), torch.full((1, 2, 16, 4), 3.0)
    future[:, 1] = 100
    assert change_ratio(future, present).item() == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("latent_or_action", [0, 1, 1, 1]),
        ("always", [1, 1, 1, 1]),
        ("action", [0, 0, 1, 1]),
        ("latent", [0, 1, 0, 1]),
    ],
)
def test_each_kind_of_gate_joins_the_indicators_as_named(kind, expected):
    events = torch.tensor([[0, 0, 0], [0, 0, 0], [0, 1, 0], [0, 0, 1]]).bool()
    gate = Gate(UniMPASettings(gate=kind), ARM)
    gate.latent_limit.fill_(0.5)
    assert gate(events, torch.tensor([0.1, 0.9, 0.1, 0.9]))[0].int().tolist() == expected


def test_the_random_gate_keeps_the_rate_but_not_the_choice():
    torch.manual_seed(0)
    events = (torch.arange(100) < 30)[:, None].expand(-1, 3)
    fired, _ = Gate(UniMPASettings(gate="random"), ARM)(events, torch.zeros(100))
    assert fired.sum() == 30
    assert fired[:30].sum() < 20


def test_each_indicators_rate_is_logged_and_none_is_always_on(rig):
    rates = rig.figures(rig.sample(range(len(rig.corpus))))
    wanted = 1 - rig.settings.unimpa.gate_quantile
    for name in ("position", "rotation", "latent"):
        assert 0 < rates[f"gate_{name}"] < wanted + 0.02
    assert 0 < rates["gate_gripper"] < 1


def test_the_true_future_stands_in_for_the_prediction_during_the_warm_up(rig):
    foresight, future = rig.model.unimpa.foresight, rig.sample([2, 5]).targets["unimpa"]
    wild = torch.full(future.features.shape, 100.0, requires_grad=True)
    early, late = foresight.change(wild, future, 0.0), foresight.change(wild, future, 0.9)
    assert early.equal(change_ratio(future.features, future.present_features))
    assert late.min() > 10 * early.max()
    assert not late.requires_grad
