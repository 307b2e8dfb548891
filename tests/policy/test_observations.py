"""What a controller accepts, and what it refuses."""

from collections.abc import Mapping
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from small import ARM, EXECUTE, SIZE, TASKS, act, arm_recording, observation_at
from synthetic import random_recording

from dejavla import UserError
from dejavla.data import cache_frames

EPISODE = arm_recording(1)
PICTURE = EPISODE.frame("top", 0)


def first_chunk(policy, **changes):
    return policy.start(TASKS[0]).predict(observation_at(EPISODE, 0, **changes))


class Cameras(Mapping):
    """Renders on demand, into one buffer that every camera shares."""

    def __init__(self):
        self.step, self.reads, self.buffer = 0, [], np.empty_like(PICTURE)

    def __getitem__(self, camera):
        self.reads.append((self.step, camera))
        self.buffer[:] = EPISODE.frame(camera, self.step)
        return self.buffer

    def __iter__(self):
        return iter((*ARM.cameras, "unused"))

    def __len__(self):
        return 3


def test_pictures_are_read_only_when_needed_and_copied_during_the_call(policy):
    cameras, controller, actions = Cameras(), policy.start(TASKS[0]), []
    for cameras.step in range(10):
        actions.append(controller.step({"images": cameras, "state": EPISODE.states[cameras.step]}))
        cameras.buffer.fill(0)
    assert cameras.reads == [(step, camera) for step in range(0, 10, EXECUTE) for camera in ARM.cameras]
    assert_array_equal(actions, act(policy, EPISODE))


@pytest.mark.parametrize("shape", [(1, 1), (20, 50), (SIZE, SIZE), (240, 320)])
def test_pictures_of_any_size_reach_the_model_as_in_training(policy, shape):
    episode = random_recording(0, 1, cameras=ARM.cameras, shape=shape, action_dim=4)
    with mock.patch.object(policy.model, "sample", wraps=policy.model.sample) as sample:
        policy.start(TASKS[0]).step(observation_at(episode, 0))
    assert_array_equal(sample.call_args.args[0].images, cache_frames([episode], ARM.cameras, SIZE).read([0]))


def test_flipped_and_read_only_views_are_pictures_too(policy):
    view = np.tile(PICTURE, (2, 3, 1))[::-1, :, ::-1]
    view.flags.writeable = False
    expected = first_chunk(policy, images=dict.fromkeys(ARM.cameras, view.copy()))
    assert_array_equal(first_chunk(policy, images=dict.fromkeys(ARM.cameras, view)), expected)


def test_cameras_are_bound_by_name_and_not_by_order(policy):
    top, wrist = PICTURE, EPISODE.frame("wrist", 0)
    assert_array_equal(first_chunk(policy, images={"wrist": wrist, "top": top}), first_chunk(policy))
    assert not np.allclose(first_chunk(policy, images={"top": wrist, "wrist": top}), first_chunk(policy))


def test_a_state_may_be_given_by_name_in_any_order_or_as_a_list(policy):
    speed, x, force = EPISODE.states[0].tolist()
    by_name = {"force": force, "temperature": 20, "speed": speed, "x": x}
    assert_array_equal(first_chunk(policy, state=by_name), first_chunk(policy))
    assert_array_equal(first_chunk(policy, state=[speed, x, force]), first_chunk(policy))


def with_wrist(picture):
    return {"images": {"top": PICTURE, "wrist": picture}}


MISTAKES = {
    "wrong camera": ({"images": {"top": PICTURE, "side": PICTURE}}, r"'top', 'wrist'.*'top', 'side'.*name"),
    "pictures in a list": ({"images": [PICTURE, PICTURE]}, "must map.*'top', 'wrist'"),
    "float picture": (with_wrist(PICTURE / 255), "'wrist' is float64.*uint8"),
    "channels first": (with_wrist(PICTURE.transpose(2, 0, 1)), r"'wrist'.*\(3, 32, 32\).*height, width, 3"),
    "no picture": (with_wrist(None), "'wrist'.*uint8"),
    "empty picture": (with_wrist(PICTURE[:0]), r"'wrist'.*\(0, 32, 3\)"),
    "wide state": ({"state": np.zeros(5)}, r"state has shape \(5,\).*\(3"),
    "batched state": ({"state": np.zeros((1, 3))}, r"state has shape \(1, 3\)"),
    "nan in the state": ({"state": [0, np.nan, 0]}, r"state holds NaN.*\[1\]"),
    "state beyond float32": ({"state": [0, 0, 1e300]}, r"infinity at \[2\]"),
    "words as the state": ({"state": ["a", "b", "c"]}, "state must be numbers"),
    "wrong state name": ({"state": {"speed": 0, "y": 0, "force": 0}}, "'speed', 'x', 'force'.*'y'"),
    "step in the past": ({"step": 1}, r"from 3 on.*policy\.start"),
    "fractional step": ({"step": 4.5}, "whole number"),
    "too many executed": ({"executed": np.zeros((3, 4))}, "holds 3 actions, but 1"),
    "narrow executed": ({"executed": np.zeros((1, 2))}, r"executed.*\(1, 2\).*4"),
    "nan executed": ({"executed": [[0, 0, np.nan, 0]]}, "executed.*NaN"),
    "ragged executed": ({"executed": [[0, 0, 0, 0], [0]]}, "executed.*numbers"),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_and_changes_nothing(policy, mistake):
    change, message = MISTAKES[mistake]
    controller, actions = policy.start(TASKS[0]), []
    for step in range(9):
        if step == EXECUTE:
            with pytest.raises(UserError, match=message):
                controller.step(observation_at(EPISODE, step, **change))
        actions.append(controller.step(observation_at(EPISODE, step)))
    assert_array_equal(actions, act(policy, EPISODE, 9))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda controller, seen: controller.predict(seen, np.zeros((8, 32))), r"noise.*\(8, 32\).*\(8, 4\)"),
        (lambda controller, seen: controller.predict(seen, np.full((8, 4), np.nan)), "noise.*NaN"),
        (lambda controller, seen: controller.sample(seen, 0), "0"),
        (lambda controller, seen: controller.predict(seen["images"]), '"state"'),
    ],
    ids=["wide noise", "nan noise", "no samples", "no state"],
)
def test_a_refused_prediction_changes_nothing(policy, call, message):
    controller = policy.start(TASKS[0])
    with pytest.raises(UserError, match=message):
        call(controller, observation_at(EPISODE, 2, step=2, executed=EPISODE.actions[:2]))
    assert_array_equal(controller.predict(observation_at(EPISODE, 0)), first_chunk(policy))


def test_a_wrong_name_or_a_nan_is_refused_between_chunks_too(stateless):
    controller = stateless.start(TASKS[0])
    controller.step(observation_at(EPISODE, 0))
    for change, message in (MISTAKES["wrong camera"], MISTAKES["nan in the state"]):
        with pytest.raises(UserError, match=message):
            controller.step(observation_at(EPISODE, 1, **change))
