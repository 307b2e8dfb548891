import io
from unittest import mock

import msgpack
import numpy as np
import pytest
from PIL import Image
from small import TASKS, act
from wires import EPISODE, EVERY_METHOD, at, encoded, policy_with, vla_eval, vla_eval_frame

from dejavla import Policy


def as_files(observation, kind="png"):
    return observation | {
        "images": {name: encoded(each, kind) for name, each in observation["images"].items()}
    }


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_every_episode_equals_a_local_one_even_after_one_that_never_ended(serving, method):
    with vla_eval(serving(method), "?seed=4") as client:
        for steps in (7, 10):
            client.tell("episode_start", {"task": {"name": "any"}})
            actions = [client.act(as_files(at(step))) for step in range(steps)]
            np.testing.assert_array_equal(actions, act(policy_with(method), EPISODE, steps, seed=4))


def test_hello_asks_each_adapter_for_what_it_would_leave_out(serving):
    def asked(benchmark):
        return client.ask("hello", {"protocol_version": 1, "benchmark": benchmark})["observation_params"]

    with vla_eval(serving("flow")) as client:
        libero = asked("vla_eval.benchmarks.libero_plus.benchmark:LIBEROPlusBenchmark")
        assert libero == {"send_wrist_image": True, "send_state": True, "quat_no_antipodal": True}
        assert asked("vla_eval.benchmarks.robotwin.benchmark:RoboTwinBenchmark") == {}
        with pytest.raises(RuntimeError, match="version 1"):
            client.ask("hello", {"protocol_version": 2})


def test_raw_and_jpeg_pictures(serving):
    policy, server = policy_with("flow"), serving("flow")
    raw = {"__image__": True, "format": "raw", "dtype": "|u1", "shape": [32, 32, 3]}
    raws = {name: raw | {"data": picture.tobytes()} for name, picture in at(0)["images"].items()}
    jpegs = as_files(at(0), "jpeg")["images"]
    lossy = {name: np.array(Image.open(io.BytesIO(file["data"]))) for name, file in jpegs.items()}
    for sent, meant in [(raws, at(0)["images"]), (jpegs, lossy)]:
        with vla_eval(server) as client:
            action = client.act(at(0) | {"images": sent})
        np.testing.assert_array_equal(action, policy.start(TASKS[0]).step(at(0) | {"images": meant}))


def test_a_client_that_reconnects_in_an_episode_is_told_that_memory_is_gone(serving):
    with vla_eval(serving("unimpa")) as client:
        with pytest.raises(RuntimeError, match="No episode has begun"):
            client.act(at(5))
        client.tell("episode_start", {})
        client.act(at(0))
        client.tell("episode_end", {"metrics": {"success": False}})
        with pytest.raises(RuntimeError, match="No episode has begun"):
            client.act(at(1))


def test_an_episode_does_not_go_on_with_empty_memory_after_the_server_failed(serving):
    with vla_eval(serving("history")) as client:
        client.tell("episode_start", {})
        client.act(at(0))
        with (
            mock.patch.object(Policy, "sample_together", side_effect=MemoryError),
            pytest.raises(RuntimeError, match="server failed"),
        ):
            client.act(at(1), TASKS[1])
        with pytest.raises(RuntimeError, match="memory is gone"):
            client.act(at(2))


@pytest.mark.parametrize(("payload", "cause"), [("no map", "episode_start"), ({"task": {1: 2}}, "malformed")])
def test_a_refused_start_is_the_answer_to_the_next_observation(serving, payload, cause):
    with vla_eval(serving("history")) as client:
        client.tell("episode_start", {})
        client.act(at(0))
        client.tell("episode_start", payload)
        for _ in range(2):
            with pytest.raises(RuntimeError, match=cause):
                client.act(at(0))
        client.tell("episode_start", {})
        np.testing.assert_array_equal(client.act(at(0)), act(policy_with("history"), EPISODE, 1)[0])


def test_the_error_for_an_unreadable_observation_carries_its_number(serving):
    with vla_eval(serving("flow")) as client:
        client.connection.send(vla_eval_frame("observation", {"states": [0] * 9000}, seq=41))
        reply = msgpack.unpackb(client.connection.recv(30))
    assert (reply["type"], reply["seq"]) == ("error", 41)


def test_steps_that_were_not_rendered_serve_until_a_picture_is_needed(serving):
    with vla_eval(serving("flow")) as client:
        whole = {"images": at(0)["images"], "joint_state": at(0)["state"], "task_description": TASKS[0]}
        messages = [whole] + [{"task_description": TASKS[0]}] * 3
        actions = [client.ask("observation", message)["actions"] for message in messages]
        np.testing.assert_array_equal(actions, act(policy_with("flow"), EPISODE, 4))
        with pytest.raises(RuntimeError, match="NaN"):  # A state that does come is the one that is read.
            client.ask("observation", {"joint_state": [np.nan] * 3})
        with pytest.raises(RuntimeError, match="render_every"):
            client.ask("observation", messages[-1])


def test_the_next_subtask_changes_the_instruction_and_keeps_the_memory(serving):
    controller = policy_with("history").start(TASKS[0])
    with vla_eval(serving("history")) as client:
        client.tell("episode_start", {})
        for step in range(9):
            if step == 5:
                controller.instruct(TASKS[1])
            action = client.act(at(step), TASKS[step >= 5], episode_restart=step == 5)
            np.testing.assert_array_equal(action, controller.step(at(step)))


def test_a_film_before_the_first_step_goes_into_memory(serving):
    controller, state = policy_with("history").start(TASKS[0]), at(5)["state"]
    for step in range(5):
        controller.observe(at(step, step=step, executed=EPISODE.actions[:1][:step]) | {"state": state})
    expected = [controller.step(at(5, step=5, executed=EPISODE.actions[0])), controller.step(at(6))]
    films = [[encoded(picture) for picture in EPISODE.pictures[camera][:5]] for camera in ("top", "wrist")]
    with vla_eval(serving("history")) as client:
        client.tell("episode_start", {})
        first = client.act(at(5), video_history=films[0], wrist_video_history=films[1])
        np.testing.assert_array_equal([first, client.act(at(6))], expected)
