from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from small import CHUNK, EXECUTE, TASKS, act, make_rig
from wires import EPISODE, EVERY_METHOD, at, openpi, policy_with

from dejavla import UserError
from dejavla.client.wire import pack, revive, unpack
from dejavla.serving.cameras import match_cameras


def request(step, /, **more):
    return at(step, prompt=TASKS[0]) | more


def first_chunk(policy, instruction=TASKS[0], observation=None, seed=0):
    return policy.start(instruction, seed).predict(observation or at(0))


def test_an_array_has_the_bytes_that_openpi_writes():
    written = b"\x84\xc4\x0b__ndarray__\xc3\xc4\x04data\xc4\x08\0\0\x80?\0\0\0@"
    written += b"\xc4\x05dtype\xa3<f4\xc4\x05shape\x91\x02"
    assert pack({"a": np.float32([1, 2])}) == b"\x81\xa1a" + written
    assert revive(unpack(b"\x81\xa1a" + written))["a"].tolist() == [1, 2]


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_two_episodes_on_one_connection_each_equal_a_local_one(serving, method):
    policy = policy_with(method)
    with openpi(serving(method)) as client:
        assert client.metadata["cameras"] == list(policy.cameras)
        for seed in (5, 0):
            controller = policy.start(TASKS[0], seed)
            for step in range(0, 12, client.metadata["frame_stride"]):
                reply = client.infer(request(step, step=np.int64(step), **({"seed": seed} if seed else {})))
                np.testing.assert_array_equal(reply["actions"], controller.predict(at(step, step=step)))
                assert 1 <= reply["execute"] <= EXECUTE
                assert 0 < reply["policy_timing"]["infer_ms"] <= reply["server_timing"]["infer_ms"]


def test_a_policy_without_state_serves_clients_that_give_no_step(serving):
    with openpi(serving("flow")) as client:
        chunks = [client.infer(request(step))["actions"][:EXECUTE] for step in (0, 4, 8)]
        np.testing.assert_array_equal(np.concatenate(chunks), act(policy_with("flow"), EPISODE, 12))
        reseeded = client.infer(request(0, seed=1, prompt=np.array(TASKS[1])))["actions"]
        np.testing.assert_array_equal(reseeded, first_chunk(policy_with("flow"), TASKS[1], seed=1))


def test_memory_never_carries_over_silently(serving):
    with openpi(serving("history")) as client:
        with pytest.raises(RuntimeError, match=r'(?s)observation\["step"\] = step.*every multiple of 2'):
            client.infer(request(0))
        with pytest.raises(RuntimeError, match="no episode has begun"):
            client.infer(request(2, step=2))
        for step in (0, 2, 4):
            client.infer(request(step, step=step))
        for step, cause in [(2, "from 4 on"), (9, "pictures of step 6"), (6.0, "whole number")]:
            with pytest.raises(RuntimeError, match=cause):
                client.infer(request(0, step=step))
        with pytest.raises(RuntimeError, match="object array"):
            client.infer(request(0, step=0, state=np.array([None])))
        with pytest.raises(RuntimeError, match="no episode has begun"):
            client.infer(request(6, step=6))


@pytest.mark.parametrize("zero", [0, np.int64(0), np.array(0)])
@pytest.mark.parametrize("wrong", [{"state": np.array([None])}, {"extra": {1: 2}}, {"extra": [0] * 9000}])
def test_a_refused_first_request_ends_the_last_episode_all_the_same(serving, zero, wrong):
    with openpi(serving("history")) as client:
        client.infer(request(0, step=0))
        with pytest.raises(RuntimeError, match=r"object array|malformed"):
            client.infer(request(0) | wrong | {"step": zero})
        with pytest.raises(RuntimeError, match="no episode has begun"):
            client.infer(request(2, step=2))


def test_a_new_prompt_keeps_the_memory(serving):
    controller = policy_with("history").start(TASKS[0])
    controller.predict(at(0))
    controller.instruct(TASKS[1])
    with openpi(serving("history")) as client:
        client.infer(request(0, step=0))
        actions = client.infer(request(2, step=2, prompt=TASKS[1]))["actions"]
    np.testing.assert_array_equal(actions, controller.predict(at(2, step=2)))
    assert controller.trace["history_frames"] == 2


def test_the_keys_of_the_stock_clients(serving):
    policy = make_rig(method="flow").policy
    (top, wrist), state = at(0)["images"].values(), at(0)["state"]
    libero = {"observation/image": top, "observation/wrist_image": wrist, "observation/state": state}
    droid = {
        "observation/exterior_image_1_left": top,
        "observation/wrist_image_left": wrist,
        "observation/joint_position": state[:2],
        "observation/gripper_position": state[2:],
    }
    planes = {"cam_high": top, "cam_low": 0 * top, "cam_right_wrist": wrist}
    aloha = {"images": {name: picture.transpose(2, 0, 1) for name, picture in planes.items()}, "state": state}
    server = serving(policy, prompt=TASKS[1])
    for message, rows in [(libero, CHUNK), (aloha, CHUNK), (droid, 5)]:
        with openpi(server) as client, mock.patch("dejavla.serving.openpi._DROID_ROWS", 5):
            np.testing.assert_array_equal(
                client.infer(message)["actions"], first_chunk(policy, TASKS[1])[:rows]
            )
    with openpi(serving(policy)) as client, pytest.raises(RuntimeError, match="--prompt"):
        client.infer(aloha)


@pytest.mark.parametrize(
    ("cameras", "sent", "chosen", "expected"),
    [
        (["image", "image2"], ["agentview", "wrist"], {}, ["agentview", "wrist"]),
        (["eye_in_hand_rgb", "agentview_rgb"], ["image", "wrist_image"], {}, ["wrist_image", "image"]),
        (
            ["cam_right_wrist", "cam_high"],
            ["head_camera", "left_camera", "right_camera"],
            {},
            ["right_camera", "head_camera"],
        ),
        (
            ["base_0_rgb", "left_wrist_0_rgb"],
            ["rgb_gripper", "rgb_static"],
            {},
            ["rgb_static", "rgb_gripper"],
        ),
        (["a", "b"], ["a", "b"], {"a": "b", "b": "a"}, ["b", "a"]),
        (["front", "side"], ["primary", "mine"], {"side": "mine"}, ["primary", "mine"]),
        (["front", "side"], ["primary"], {}, None),
        (["wrist"], ["cam_left_wrist", "cam_right_wrist"], {}, None),
        (["cam_high", "cam_low"], ["cam_high", "primary"], {}, None),
        (["top"], ["side"], {}, None),
        (["top"], ["wrist"], {}, None),
    ],
)
def test_cameras_are_matched_only_where_there_is_no_doubt(cameras, sent, chosen, expected):
    if expected is None:
        with pytest.raises(UserError, match=r"is missing.*--cameras"):
            match_cameras(cameras, sent, chosen)
    else:
        assert match_cameras(cameras, sent, chosen) == dict(zip(cameras, expected, strict=True))


def test_the_black_bars_of_stock_clients_are_taken_off(serving):
    plain = policy_with("flow")
    policy = replace(plain, config=plain.config.model_copy(update={"recorded_shapes": {"top": (480, 640)}}))
    content = np.array(Image.fromarray(at(0)["images"]["top"]).resize((224, 168)))
    padded = np.pad(content, ((28, 28), (0, 0), (0, 0)))
    server = serving(policy)
    for sent, meant in [(padded, content), (padded | 1, padded | 1)]:
        with openpi(server) as client:
            actions = client.infer(request(0, images=at(0)["images"] | {"top": sent}))["actions"]
        observation = at(0) | {"images": at(0)["images"] | {"top": meant}}
        np.testing.assert_array_equal(actions, first_chunk(policy, observation=observation))
