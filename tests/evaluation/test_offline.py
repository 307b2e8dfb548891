"""Scores on recordings."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small import ARM, CHUNK, TASKS, arm_episodes, arm_recording, make_rig, observation_at, write_arm_dataset

from dejavla import Controller, UserError
from dejavla.evaluation import offline
from dejavla.evaluation.offline import describe_score, score_episodes, score_on_data


@pytest.fixture(scope="module")
def policy():
    return make_rig().policy


@pytest.fixture(scope="module")
def stateless():
    return make_rig(method="flow").policy


def level(index, targets, positions):
    """Only the absolute target moves."""
    episode = arm_recording(index, len(targets))
    episode.actions[:], episode.states[:, 1] = 0, positions
    episode.actions[:, 0] = targets
    return episode


def test_the_score_equals_one_worked_out_by_hand():
    policy = make_rig([level(0, [0, 4], [0, 0])], method="flow").policy  # The mean target is 2.
    samples = np.zeros((2, CHUNK, 4), np.float32)
    samples[1, :, 0] = 6  # The samples' mean is 3.
    with mock.patch.object(Controller, "sample", return_value=samples):
        score = score_episodes(policy, [level(1, [1, 2, 4], [2, 0, 5])], seed=0)
    # The three moments are judged on the targets (1, 2, 4), (2, 4) and (4): six actions of four numbers.
    assert score["mse"] == pytest.approx((4 + 1 + 1 + 1 + 1 + 1) / 24)
    assert score["baselines"] == pytest.approx(
        {
            "mean_action": (1 + 0 + 4 + 0 + 4 + 4) / 24,
            "last_action": (0 + 1 + 9 + 1 + 9 + 4) / 24,  # At the start, the first action stands in.
            "current_state": (1 + 0 + 4 + 4 + 16 + 1) / 24,
        }
    )
    assert (score["baseline"], score["baseline_mse"]) == ("mean_action", score["baselines"]["mean_action"])
    assert (score["episodes"], score["moments"]) == (1, 3)
    assert "0.69 times" in describe_score(score)


def test_the_last_action_is_not_charged_for_having_none_at_the_start(stateless):
    resting = level(1, [50] * 6, [50] * 6)
    assert score_episodes(stateless, [resting], seed=0)["baselines"]["last_action"] < 0.1


def test_the_horizon_is_sixteen_steps_of_a_longer_chunk(stateless):
    config = stateless.config.model_copy(
        update={"policy": stateless.config.policy.model_copy(update={"chunk": 20})}
    )
    samples = np.zeros((1, 20, 4), np.float32)
    samples[:, 16:] = 100
    with mock.patch.object(Controller, "sample", return_value=samples):
        score = score_episodes(replace(stateless, config=config), [level(1, [0] * 25, 0)], seed=0)
    assert (score["horizon"], score["mse"]) == (16, 0)


def test_the_policy_is_told_the_recorded_past_and_nothing_later(policy, monkeypatch):
    episode, squares = arm_recording(1, 20), []
    monkeypatch.setattr(offline, "_choose_moments", lambda *_: [(episode, [0, 7, 14])])
    controller = policy.start(episode.instruction, seed=5)
    for step in (0, 7, 14):
        seen = observation_at(episode, step, step=step, executed=episode.actions[max(step - 7, 0) : step])
        truth = episode.actions[step : step + CHUNK]
        squares.append(np.square(controller.sample(seen, offline.SAMPLES).mean(axis=0)[: len(truth)] - truth))
    assert score_episodes(policy, [episode], seed=5)["mse"] == pytest.approx(np.concatenate(squares).mean())


def test_a_control_differs_only_where_the_policy_reads_what_it_takes_away(policy, stateless):
    episode = arm_recording(1, 6)
    score = score_episodes(policy, [episode], seed=0)
    assert score["mse"] not in score["controls"].values()
    for pictures in episode.pictures.values():
        pictures[:] = pictures[0]
    score = score_episodes(stateless, [episode], seed=0)
    assert_array_equal(list(score["controls"].values()), score["mse"])


def test_trained_episodes_are_recognised_by_content(stateless, tmp_path):
    new = [arm_recording(0, 3), arm_recording(1, 4), arm_recording(2, 6, TASKS[1])]
    trained = arm_episodes()
    data = write_arm_dataset(tmp_path / "mixed", [trained[3], *new, trained[1]])
    every, capped = (score_on_data(stateless, data, episodes, 0) for episodes in (None, 1))
    assert (every["episodes"], every["moments"]) == (3, 3 + 4 + 6)
    assert (capped["episodes"], capped["moments"]) == (2, 3 + 6)


def test_data_that_was_all_trained_on_is_refused(stateless, tmp_path):
    data = write_arm_dataset(tmp_path / "data", arm_episodes()[3:4])
    with pytest.raises(UserError, match="trained on every episode"):
        score_on_data(stateless, data, None, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cameras": ("top",)}, "cameras.*'wrist'"),
        ({"state_names": ("force", "x", "speed")}, "state.*'speed', 'x', 'force'.*'force', 'x', 'speed'"),
        ({"fps": 30}, "10 fps.*30"),
        ({"actions": ARM.actions[::-1]}, "action.*'x', 'dy'.*'grip', 'yaw'"),
    ],
)
def test_data_of_another_robot_is_refused(stateless, tmp_path, change, message):
    robot, episode = replace(ARM, **change), arm_recording(0, 3)
    episode = replace(episode, pictures={camera: episode.pictures[camera] for camera in robot.cameras})
    with pytest.raises(UserError, match=message):
        score_on_data(stateless, write_arm_dataset(tmp_path / "data", [episode], robot), None, 0)


def test_moments_cover_all_steps_of_many_equal_episodes():
    moments = offline._choose_moments([arm_recording(0, 20)] * 900, np.random.default_rng(0))
    assert {step for _, steps in moments for step in steps} == set(range(20))
    assert len(moments) == 300
