import gc
import http.client
import json
import signal
import socket
import subprocess
import sys
import threading
import zlib
from contextlib import suppress
from unittest import mock

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from small import TASKS, act, make_rig
from websockets.exceptions import ConnectionClosed, InvalidStatus
from wires import (
    EPISODE,
    at,
    encoded,
    eventually,
    openpi,
    openpi_frame,
    policy_with,
    read_frame,
    vla_eval,
    vla_eval_frame,
    wire,
)

import dejavla
from dejavla import Policy, UserError
from dejavla.policy.predictor import LocalPredictor
from dejavla.serving import Server, ServeSettings
from dejavla.serving.admission import Admission
from dejavla.serving.server import SESSIONS, url_for

TOP = at(0)["images"]["top"]


def get(server, path):
    connection = http.client.HTTPConnection("127.0.0.1", server.port, timeout=30)
    connection.request("GET", path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def refusal_of(url, **options):
    with pytest.raises(InvalidStatus) as refusal, wire(url, **options):
        pass
    return refusal.value.response.status_code


def test_both_health_checks_answer_without_a_key_while_the_model_is_busy(serving):
    server, busy, go_on = serving("flow", api_key="k"), threading.Event(), threading.Event()
    sample_together = Policy.sample_together

    def slowly(*given):
        busy.set()
        assert go_on.wait(30)
        return sample_together(*given)

    with mock.patch.object(Policy, "sample_together", slowly), vla_eval(server, "?key=k") as client:
        client.tell("observation", at(0, task_description=TASKS[0]))
        assert busy.wait(30)
        assert get(server, "/healthz") == (200, "OK\n")
        assert json.loads(get(server, "/health")[1]) == {"status": "ok"}
        go_on.set()
        assert client.receive()["type"] == "action"


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "robot.invalid", "localhost.invalid"])
def test_any_address_but_loopback_needs_a_key(host, monkeypatch):
    with pytest.raises(UserError, match="needs an API key"):
        dejavla.serve("no such run", host=host)
    monkeypatch.setenv("DEJAVLA_API_KEY", "secret")
    Admission(ServeSettings(host=host), SESSIONS)


def test_the_key_travels_in_a_header_or_in_the_address(serving):
    server = serving("flow", api_key="a+b/c=")
    assert ServeSettings().host == "127.0.0.1" and "a+b" not in repr(server.settings)
    for path in ("/", "/vla-eval", "/dejavla?key=a", "/?key=%ff"):
        assert refusal_of(server.url + path, additional_headers={"Authorization": "Api-Key a+b"}) == 401
    with pytest.raises(UserError, match="key is missing or wrong"):
        dejavla.connect(server.url)
    assert (
        dejavla.connect(server.url, "a+b/c=").cameras == dejavla.connect(f"{server.url}?key=a+b/c=").cameras
    )


def test_the_key_is_in_no_log_and_a_line_break_from_its_file_is_no_part_of_it(serving, caplog, monkeypatch):
    monkeypatch.setenv("DEJAVLA_API_KEY", "0123secret\n")
    with caplog.at_level("DEBUG"):
        url = serving("flow").url
        assert dejavla.connect(url).cameras == dejavla.connect(url, "0123secret").cameras
    assert "0123secret" not in caplog.text


def test_the_printed_address_is_one_that_another_computer_can_use():
    assert {url_for(host, 80) for host in ("", "0.0.0.0", "::")} == {f"ws://{socket.gethostname()}:80"}
    assert url_for("::1", 80) == "ws://[::1]:80"


def test_web_pages_and_unknown_paths_are_turned_away(serving):
    server = serving("flow")
    assert refusal_of(server.url, origin="https://page.invalid") == 403
    assert refusal_of(f"{server.url}/vla_eval") == 404
    with wire(server.url, origin="http://localhost:3000") as client:
        assert client.receive()["action_dim"] == 4


def test_the_limits_on_connections_idleness_and_messages(serving, monkeypatch):
    server = serving("flow", max_connections=2)
    with openpi(server), openpi(server), pytest.raises(UserError, match="--max-connections"):
        dejavla.connect(server.url)
    with openpi(serving("flow", idle_seconds=0.05)) as client, pytest.raises(ConnectionClosed, match="Idle"):
        client.receive()
    monkeypatch.setattr("dejavla.serving.server.MESSAGE_BYTES", 10_000)
    with openpi(serving("flow")) as client, pytest.raises(ConnectionClosed, match="too big"):
        client.infer({"state": bytes(10_000)})


def test_dropped_controllers_and_broken_connections_leave_nothing_behind(serving):
    def episodes():
        return sum(type(each) is LocalPredictor for each in gc.get_objects())

    server = serving("history")
    gc.collect()
    before, controller = episodes(), dejavla.connect(server.url).start(TASKS[0])
    controller.step(at(0))
    with openpi(server) as client:
        client.infer(at(0, step=0, prompt=TASKS[0]))
        assert episodes() == before + 2
        client.connection.send(openpi_frame(at(2, step=2)))
        client.connection.socket.shutdown(socket.SHUT_RDWR)
    del controller
    assert eventually(lambda: episodes() == before)


def png_that_claims(side):
    data = bytearray(encoded(TOP)["data"])
    data[16:24] = 2 * side.to_bytes(4, "big")
    data[29:33] = zlib.crc32(data[12:29]).to_bytes(4, "big")
    return encoded(TOP) | {"data": bytes(data)}


def with_top(picture):
    return {"images": at(0)["images"] | {"top": picture}}


MISTAKES = {
    "object array": {"state": np.array([None, 1, 2])},
    r"NaN or infinity at \[1\]": {"state": np.array([0, np.nan, 0])},
    r"shape \(2,\); the policy expects \(3\)": {"state": [1, 2]},
    "must be numbers": {"state": ["x" * 100_000] + ["y"] * 8000},
    "camera 'top' is missing": {"images": {"wrist": TOP}},
    "float32 of shape": with_top(TOP.astype(np.float32)),
    "of type list": with_top([[1]]),
    "limit is 4096": with_top(np.zeros((1, 5000, 3), np.uint8)),
    r"\(9000, 9000\), and the limit": with_top(png_that_claims(9000)),
    "cannot be decoded": with_top(encoded(TOP, "bmp")),
    "does not fit its shape": with_top({"__ndarray__": True, "data": b"1", "dtype": "|u1", "shape": [9, 9]}),
    "at most 2000 characters": {"prompt": "cup " * 600, "task_description": "cup " * 600},
}
MALFORMED = {
    "text frame": "{}",
    "malformed": b"\xc1",
    "extra data": b"\x80\x04}\x94\x8c\x04step\x94K\x00s.",  # The pickle of {"step": 0}.
    "of type int": b"\x01",
    "incomplete": openpi_frame(at(0))[:-9],
    "200,000 values": msgpack.packb({"state": [[{}] * 1000] * 1000}),
    "extension": msgpack.packb({"state": msgpack.ExtType(1, b"")}),
    "StackError": b"\x91" * 5000,
}


@pytest.mark.parametrize("protocol", ["openpi", "vla-eval"])
def test_each_mistake_is_named_and_the_episode_and_other_clients_carry_on(serving, protocol, capfd):
    server = serving("history")
    other = dejavla.connect(server.url).start(TASKS[0])

    def send(step, changes):
        if protocol == "openpi":
            return client.infer(at(step, step=step, prompt=TASKS[0]) | changes)["actions"][0]
        return client.ask("observation", at(step, task_description=TASKS[0]) | changes)["actions"]

    with openpi(server) if protocol == "openpi" else vla_eval(server) as client:
        if protocol == "vla-eval":
            client.tell("episode_start", {})
        local, steps = policy_with("history").start(TASKS[0]), (0, 2) if protocol == "openpi" else (0, 1, 2)
        for step in steps:
            for cause, changes in MISTAKES.items() if step == 2 else ():
                with pytest.raises(RuntimeError, match=cause) as error:
                    send(step, changes)
                assert "Traceback" not in str(error.value)
            for cause, frame in MALFORMED.items() if step == 2 else ():
                client.connection.send(frame)
                with pytest.raises(RuntimeError, match=cause):
                    client.receive()
            expected = local.predict(at(step, step=step))[0] if protocol == "openpi" else local.step(at(step))
            np.testing.assert_array_equal(send(step, {}), expected)
    np.testing.assert_array_equal(other.step(at(0)), act(policy_with("history"), EPISODE, 1)[0])
    assert "Traceback" not in capfd.readouterr().err


def test_a_fault_or_a_non_finite_action_stays_on_the_server(serving):
    rig = make_rig(method="flow")
    server = serving(rig.policy)
    with openpi(server) as client:
        with (
            mock.patch.object(rig.model, "sample", side_effect=KeyError("/private/path")),
            pytest.raises(RuntimeError, match=r"^The server failed \(KeyError\)[^/]*$"),
        ):
            client.infer(at(0, prompt=TASKS[0]))
        rig.model.backbone.action_out.bias.data[0] = np.inf
        with pytest.raises(RuntimeError, match="not finite"):
            client.infer(at(0, prompt=TASKS[0]))
    for realtime in (False, True):
        with pytest.raises(UserError, match="not finite"):
            dejavla.connect(server.url).start(TASKS[0], realtime=realtime).step(at(0))


def plain(frame):
    return msgpack.unpackb(frame)


_FILM = {"video_history": [encoded(TOP)], "wrist_video_history": [encoded(TOP, "jpeg")]}
_DROID = {"observation/joint_position": np.ones(2), "observation/gripper_position": np.float32(1)}
_LATER = at(2, step=2, executed=EPISODE.actions[:2])
CONVERSATIONS = {
    "/": [
        openpi_frame(
            {
                "observation/image": TOP,
                "observation/wrist": TOP,
                "step": 0,
                "seed": 1,
                "prompt": TASKS[0],
                **_DROID,
            }
        ),
        openpi_frame(_LATER | {"prompt": np.array(TASKS[1])}),
    ],
    "/vla-eval": [
        vla_eval_frame("hello", {"protocol_version": 1, "benchmark": "libero"}),
        vla_eval_frame("episode_start", {"mode": "sync"}),
        vla_eval_frame("observation", at(0, task_description=TASKS[0]) | with_top(encoded(TOP)) | _FILM),
        vla_eval_frame("observation", at(1) | with_top(encoded(TOP, "jpeg"))),
    ],
    "/dejavla": [
        openpi_frame({"type": "describe", "robot": None}),
        openpi_frame({"type": "start", "instruction": TASKS[0], "seed": 0, "execute": 2}),
        openpi_frame({"type": "instruct", "seen": [at(0, step=0)], "instruction": TASKS[1]}),
        openpi_frame(
            {
                "type": "forecast",
                "observation": _LATER,
                "count": 1,
                "noise": None,
                "queued": EPISODE.actions[:3],
                "delay": 1,
            }
        ),
    ],
}
_WORDS = st.sampled_from(
    ["__ndarray__", b"__ndarray__", b"__npgeneric__", "__image__", "raw", "live", "|O", "<U1", "<f2", "top"]
)
_ARRAYS = st.sampled_from(
    [
        np.zeros(0),
        np.zeros((0, 0, 3), "u1"),
        np.ones((3, 1, 1), "u1"),
        np.full(3, 3e38),
        np.ones((2, 2), bool),
    ]
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**64 - 1)
    | st.floats()
    | st.text(max_size=4)
    | st.binary(max_size=8)
    | _WORDS
    | _ARRAYS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=4,
)


def places(value):
    """Every container within `value`, with each of its keys."""
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        yield value, key
        yield from places(value[key])


@st.composite
def damaged(draw, frame):
    if draw(st.integers(0, 3)) == 0:
        start = draw(st.integers(0, len(frame)))
        return frame[:start] + draw(st.binary(max_size=6)) + frame[start + draw(st.integers(0, 6)) :]
    message = plain(frame)
    container, key = draw(st.sampled_from(list(places(message))))
    if draw(st.integers(0, 5)):
        container[key] = draw(VALUES)
    else:
        del container[key]
    return openpi_frame(message)


def converse(path, frames):
    session, errors = SESSIONS[path](policy_with("history"), ServeSettings(), {}), []
    for frame in frames:
        try:
            reply = session.answer(frame)
            answer = {} if reply is None else read_frame(reply)
        except RuntimeError as error:
            errors.append(str(error))
        else:
            assert np.isfinite(answer.get("payload", answer).get("actions", answer.get("chunks", 0))).all()
    session.end()
    return errors


@pytest.mark.parametrize("path", CONVERSATIONS)
def test_the_conversations_to_fuzz_are_sound(path):
    assert converse(path, CONVERSATIONS[path]) == []


@pytest.mark.parametrize("path", CONVERSATIONS)
@settings(max_examples=150)
@given(data=st.data())
def test_a_damaged_message_gets_an_answer_or_a_reason(path, data):
    frames = list(CONVERSATIONS[path])
    place = data.draw(st.integers(0, len(frames) - 1))
    frames[place] = data.draw(damaged(frames[place]))
    for error in converse(path, frames):
        assert "The server failed" not in error and len(error) < 2100


def test_wrong_settings_are_refused_before_listening(serving):
    with pytest.raises(UserError, match=r"Cannot listen on 127.0.0.1.*--port"):
        Server(policy_with("flow"), port=serving("flow").port)
    for wrong, cause in [
        ({"cameras": {"side": "top"}}, "--cameras"),
        ({"prompt": "fly"}, "no word"),
        ({"execute": 99}, "execute"),
    ]:
        with pytest.raises(UserError, match=cause):
            serving("flow", **wrong)


def test_the_command_serves_until_it_is_told_to_stop(tmp_path):
    run = make_rig(method="flow").save(tmp_path / "run")
    command = [
        sys.executable,
        "-m",
        "dejavla",
        "serve",
        run,
        "--port",
        "0",
        "--cameras",
        "top",
        "side",
        "--execute",
        "2",
    ]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(word for line in process.stderr for word in line.split() if word.startswith("ws://"))
            controller = dejavla.connect(url).start(TASKS[0])
            np.testing.assert_allclose(
                controller.step(at(0)), act(dejavla.load(run), EPISODE, 1)[0], atol=1e-5
            )
            assert controller.remaining == 2
            process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 130 and "Traceback" not in process.stderr.read()
        finally:
            with suppress(ProcessLookupError):
                process.kill()
