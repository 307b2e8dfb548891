"""`dejavla.connect` against the policy that it stands for."""

import socket
import threading
from collections import Counter, UserDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from late import Delayed
from robots import ROBOTS, episodes_of, write_robots
from small import (
    ARM,
    CHUNK,
    TASKS,
    act,
    labelled_episodes,
    labelled_recording,
    make_rig,
    train_small,
    unit_noise,
)
from websockets.sync.server import serve
from wires import EPISODE, EVERY_METHOD, at, eventually, openpi, policy_with, vla_eval

import dejavla
from dejavla import Policy, UserError
from dejavla.backbones import BACKBONES
from dejavla.client import remote
from dejavla.client.link import Link
from dejavla.client.wire import NATIVE_VERSION, pack
from dejavla.methods import METHODS
from dejavla.serving import Server
from dejavla.serving.batching import Batcher
from dejavla.training.calibrating import calibrate_on


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_a_remote_episode_equals_a_local_one(serving, method):
    def play(policy):
        controller, actions, traces = policy.start(TASKS[0], seed=3), [], []
        for step in range(30):
            if step == 21:
                controller.instruct(TASKS[1])
            changed = {"executed": EPISODE.actions[step - 1]} if step % 7 == 6 else {}
            actions.append(controller.step(at(step, **changed)))
            traces.append(controller.trace)
        return np.stack(actions), traces

    actions, traces = play(dejavla.connect(serving(method).url))
    expected, expected_traces = play(policy_with(method))
    np.testing.assert_array_equal(actions, expected)
    assert traces == expected_traces
    assert np.ptp(actions, axis=0).all()


def test_it_describes_itself_and_predicts_as_the_local_policy_does(serving):
    local, policy = policy_with("unimpa"), dejavla.connect(serving("unimpa").url)
    names = "robot cameras state_dim action_dim fps instructions image_size chunk has_state frame_stride"
    for name in names.split():
        assert getattr(policy, name) == getattr(local, name)

    def play(policy):
        controller = policy.start(TASKS[1], np.uint64(2**63), execute=np.int64(3))
        large = {camera: picture.repeat(3, 0).repeat(2, 1) for camera, picture in at(0)["images"].items()}
        first = controller.predict(at(0) | {"images": large}, unit_noise().numpy())
        controller.observe(at(2, step=2))
        return np.concatenate([first[None], controller.sample(at(5, step=5), 3)])

    np.testing.assert_array_equal(play(policy), play(local))


@pytest.mark.parametrize(("method", "every"), [("flow", 4), ("history", 2)])
def test_only_needed_frames_are_read_and_a_chunk_takes_one_round_trip(serving, method, every):
    reads = Counter()

    class Rendered(UserDict):
        def __getitem__(self, camera):
            reads[step] += 1
            return super().__getitem__(camera)

    controller = dejavla.connect(serving(method).url).start(TASKS[0])
    with mock.patch.object(Link, "call", autospec=True, side_effect=Link.call) as call:
        for step in range(13):
            controller.step(at(step) | {"images": Rendered(at(step)["images"])})
    assert reads == dict.fromkeys(range(0, 13, every), len(ARM.cameras))
    assert call.call_count == 4


def test_frames_go_ahead_when_many_are_waiting(serving, monkeypatch):
    monkeypatch.setattr(remote, "_UNSENT_BYTES", 0)
    policy = dejavla.connect(serving("history").url)
    np.testing.assert_array_equal(act(policy, EPISODE), act(policy_with("history"), EPISODE))


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_eight_clients_share_passes_and_each_acts_as_it_would_alone(serving, method):
    """Client n starts n chunks ahead, so that the memories in one batch differ in length."""
    episodes = [labelled_recording(n, (44,), TASKS[n % 2] + " cup" * (n % 3)) for n in range(8)]
    server = serving(method)
    policy = dejavla.connect(server.url)
    controllers = [policy.start(episode.instruction, seed=n) for n, episode in enumerate(episodes)]

    def play(n, steps):
        return [controllers[n].step(at(step, episodes[n])) for step in steps]

    actions = [play(n, range(4 * n)) for n in range(8)]
    server._batcher._worker.submit(
        eventually, lambda: len(server._batcher._waiting) == 8
    )  # The model is busy.
    spy = mock.patch.object(Policy, "sample_together", autospec=True, side_effect=Policy.sample_together)
    with spy as passes, ThreadPoolExecutor(8) as pool:
        shared = list(pool.map(lambda n: play_to_a_chunk(controllers[n], episodes[n], 4 * n), range(8)))
    assert [len(call.args[1]) for call in passes.call_args_list] == [8]
    with ThreadPoolExecutor(8) as pool:
        rest = list(pool.map(lambda n: play(n, range(4 * n + len(shared[n]), 4 * n + 12)), range(8)))
    for n, episode in enumerate(episodes):
        alone = act(policy_with(method), episode, 4 * n + 12, seed=n)
        np.testing.assert_allclose(actions[n] + shared[n] + rest[n], alone, atol=1e-4)


def play_to_a_chunk(controller, episode, step):
    """The actions from `step` up to the first of a new chunk."""
    actions = [controller.step(at(step, episode))]
    while controller.trace["step"] < step:
        actions.append(controller.step(at(step + len(actions), episode)))
    return actions


def test_a_query_that_fails_does_not_fail_those_beside_it():
    batcher, began, go_on = Batcher(16), threading.Event(), threading.Event()

    def sample_together(queries):
        began.set()
        go_on.wait(30)
        return [1 / query.value for query in queries]

    policy = mock.Mock(sample_together=sample_together)
    with ThreadPoolExecutor(5) as pool:
        answers = [pool.submit(batcher, policy, mock.Mock(form="one", value=1))]
        began.wait(30)
        answers += [pool.submit(batcher, policy, mock.Mock(form="one", value=n)) for n in (2, 0, 4, 8)]
        assert eventually(lambda: len(batcher._waiting) == 4)
        go_on.set()
    assert isinstance(answers.pop(2).exception(), ZeroDivisionError)
    assert [answer.result() for answer in answers] == [1, 0.5, 0.25, 0.125]
    batcher.close()


def test_mistakes_raise_the_local_errors_and_the_episode_goes_on(serving):
    policy = dejavla.connect(serving("history").url)
    with pytest.raises(UserError, match="knows no word"):
        policy.start("fly")
    with pytest.raises(UserError, match=f"from 1 to the chunk's length, {CHUNK}"):
        policy.start(TASKS[0], execute=99)
    controller, actions = policy.start(TASKS[0]), []
    for step in range(10):
        with pytest.raises(UserError, match="NaN"):
            controller.step(at(step) | {"state": [0, np.nan, 0]})
        with pytest.raises(UserError, match="knows no word"):
            controller.instruct("fly")
        actions.append(controller.step(at(step)))
    np.testing.assert_array_equal(actions, act(policy_with("history"), EPISODE))


def test_an_episode_goes_on_after_asking_for_too_many_samples(serving):
    controller, local = (
        dejavla.connect(serving("unimpa").url).start(TASKS[0]),
        policy_with("unimpa").start(TASKS[0]),
    )
    np.testing.assert_array_equal(controller.predict(at(0)), local.predict(at(0)))
    with pytest.raises(UserError, match="at most 64"):
        controller.sample(at(2, step=2), 65)
    np.testing.assert_array_equal(controller.sample(at(2, step=2), 2), local.sample(at(2, step=2), 2))


def test_the_timeout_also_covers_a_request_that_the_server_does_not_read():
    go_on = threading.Event()

    def greet_and_freeze(connection):
        connection.send(pack({"dejavla": NATIVE_VERSION}))
        go_on.wait(30)

    # Without a queue, the first message stops it from reading the second.
    with serve(greet_and_freeze, "127.0.0.1", 0, max_size=None, max_queue=0, close_timeout=0) as frozen:
        threading.Thread(target=frozen.serve_forever, daemon=True).start()
        link = Link(f"127.0.0.1:{frozen.socket.getsockname()[1]}", None, 30)
        link._connection.send(b"")
        link._timeout = 0.3
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(link.call, {"pictures": bytes(40 << 20)})
            try:
                assert "did not answer" in str(waiting.exception(20))
            finally:
                go_on.set()


@pytest.mark.parametrize(
    "wrong", [{"timeout": None}, {"timeout": 0}, {"api_key": "two words"}, {"url": 8000}]
)
def test_wrong_arguments_are_named_before_connecting(serving, wrong):
    with pytest.raises(UserError, match=r"timeout is|API key travels|must be text"):
        dejavla.connect(**{"url": serving("flow").url} | wrong)


def test_a_server_that_is_gone_or_silent_is_named(serving):
    server = serving("flow")
    controller = dejavla.connect(f"127.0.0.1:{server.port}", timeout=30).start(TASKS[0])
    hasty = dejavla.connect(server.url).start(TASKS[0])
    hasty._predictor._link._timeout, go_on = 0.01, threading.Event()
    with mock.patch.object(Policy, "sample_together", lambda *_: [go_on.wait(30)]):
        with pytest.raises(UserError, match="did not answer"):
            hasty.predict(at(0))
        go_on.set()
        hasty._predictor._link._timeout = 30
        with pytest.raises(UserError, match="is closed"):  # And not the first call's late reply.
            hasty.predict(at(0))
    server.close()
    with pytest.raises(UserError, match=r"is closed.*ends the episode"):
        controller.step(at(0))
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match=r"no answer from 127.0.0.1.*dejavla serve") as refusal:
            dejavla.connect(f"ws://127.0.0.1:{unused.getsockname()[1]}?key=hidden")
    assert "hidden" not in str(refusal.value)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_every_backbone_serves_camera_sized_pictures_and_batches_unequal_instructions(serving, backbone):
    policy = make_rig(labelled_episodes(), backbone=backbone, method=",".join(METHODS)).policy
    server, texts = serving(policy), [TASKS[0], "push the box, push the box"]
    observation = at(0) | {"images": {name: each.repeat(2, 1) for name, each in at(0)["images"].items()}}
    server._batcher._worker.submit(eventually, lambda: len(server._batcher._waiting) == 2)
    with ThreadPoolExecutor(2) as pool:
        chunks = list(
            pool.map(lambda text: dejavla.connect(server.url).start(text).predict(observation), texts)
        )
    np.testing.assert_allclose(chunks, [policy.start(text).predict(observation) for text in texts], atol=1e-4)


@pytest.mark.parametrize("method", EVERY_METHOD[1:])
def test_a_new_instruction_reaches_each_method(method):
    """Given before the first step, it must act as if it had been the first."""
    controller = policy_with(method).start(TASKS[0])
    controller.instruct(TASKS[1])
    actions = [controller.step(at(step)) for step in range(10)]
    np.testing.assert_array_equal(actions, act(policy_with(method), replace(EPISODE, instruction=TASKS[1])))


def test_each_client_chooses_its_robot(serving, tmp_path):
    local = dejavla.load(train_small(write_robots(tmp_path), tmp_path / "run", method="flow", steps=1))
    server = serving(local)
    policy = dejavla.connect(server.url)
    assert policy.robots == local.robots and policy.for_robot("cart").robot == local.for_robot("cart").robot
    with pytest.raises(UserError, match="several robots"):
        policy.start(TASKS[0])
    with pytest.raises(UserError, match="several robots"):
        _ = policy.cameras
    with openpi(server) as client:
        assert client.metadata["robots"] == list(ROBOTS)
        for name in ROBOTS:
            observation = at(0, episodes_of(name)[0])
            expected = local.start(TASKS[0], robot=name).predict(observation)
            np.testing.assert_array_equal(policy.start(TASKS[0], robot=name).predict(observation), expected)
            reply = client.infer(observation | {"prompt": TASKS[0], "robot": name})
            np.testing.assert_array_equal(reply["actions"], expected)
            with vla_eval(server, f"?robot={name}") as harness:
                np.testing.assert_array_equal(harness.act(observation), expected[0])


def test_uaor_runs_in_the_server_and_its_trace_reaches_the_client(tmp_path):
    rig = make_rig(method="flow")
    calibrate_on(rig.model, run := rig.save(tmp_path / "run"), rig.corpus, None)
    uaor = {"gamma": 0, "alpha": 0.5}
    plain, local = dejavla.load(run), dejavla.load(run, uaor=uaor)
    with Server(run, port=0, uaor=uaor) as server:
        remote_policy = dejavla.connect(server.url)
        np.testing.assert_array_equal(act(remote_policy, EPISODE), act(local, EPISODE))
        assert not np.array_equal(act(remote_policy, EPISODE), act(plain, EPISODE))
        server._batcher._worker.submit(eventually, lambda: len(server._batcher._waiting) == 2)
        with ThreadPoolExecutor(2) as pool:
            batched = list(pool.map(lambda seed: act(remote_policy, EPISODE, 4, seed), (1, 2)))
        np.testing.assert_allclose(batched, [act(local, EPISODE, 4, seed) for seed in (1, 2)], atol=1e-4)
        controllers = [Delayed(policy.start(TASKS[0]), 2) for policy in (remote_policy, local)]
        for step in range(8):
            np.testing.assert_array_equal(*(each.step(at(step)) for each in controllers))
        assert controllers[0].trace == controllers[1].trace and "uaor" in controllers[0].trace
