import math
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from late import Delayed
from shrunken import shrunken_checkpoint
from small import ARM, CHUNK, TASKS, act, labelled_episodes, make_rig
from wires import EPISODE, EVERY_METHOD, at, eventually, policy_with, vla_eval

import dejavla
from dejavla import Controller, Policy, UserError
from dejavla.backbones import BACKBONES
from dejavla.control import Forecast, Overlap, Profile
from dejavla.control.holding import hold_still
from dejavla.methods import METHODS
from dejavla.methods.mapwam.progress import Progress
from dejavla.methods.mapwam.recall import PlanRecall
from dejavla.policy.guidance import Guide, guided_velocity, overlap_weights


class Counting:
    """A predictor whose action for step n is n + 1 in every dimension, and which keeps what it is told."""

    def __init__(self, chunk, limit=None):
        self.chunk, self.limit, self.reports = chunk, limit, []

    def remember(self, report):
        self.reports.append(report)

    def forecast(self, report, noise, overlap):
        self.remember(report)
        rows = np.arange(self.chunk, dtype=np.float32) + report.step + 1
        return Forecast(np.tile(rows[None, :, None], (1, 1, 4)), self.limit, {})


def counting(chunk, execute, delay, limit=None):
    sizes = {"chunk": chunk, "execute": execute, "image_size": 32, "noise_width": 4}
    profile = Profile(robot=ARM, framing="stretch", has_state=True, strides=(3,), **sizes)
    predictor = Counting(chunk, limit)
    return Delayed(Controller(profile, predictor), delay), predictor


@given(chunk=st.integers(1, 20), data=st.data())
def test_whatever_the_delays_no_action_is_skipped_or_repeated_and_memory_has_no_gap(chunk, data):
    execute, limit = data.draw(st.integers(1, chunk)), data.draw(st.none() | st.integers(1, chunk))
    controller, predictor = counting(chunk, execute, lambda _: data.draw(st.integers(1, 25)), limit)
    actions = np.stack([controller.step(at(0)) for _ in range(80)])
    moves = actions[:, 1] != 0
    assert actions[moves, 1].tolist() == list(range(1, moves.sum() + 1))
    assert controller.held == (~moves).sum()
    np.testing.assert_array_equal(actions[~moves], hold_still(ARM, actions[np.flatnonzero(~moves) - 1]))
    executed = np.concatenate([report.executed for report in predictor.reports])
    np.testing.assert_array_equal(executed, actions[moves][: predictor.reports[-1].step])
    assert {report.step for report in predictor.reports} >= set(range(0, moves.sum(), 3))


@pytest.mark.parametrize(("execute", "delay"), [(8, 1), (8, 6), (8, 8), (16, 6), (2, 6)])
def test_a_delay_of_up_to_half_a_chunk_leaves_no_tick_without_an_action(execute, delay):
    controller, _ = counting(16, execute, delay)
    assert [controller.step(at(0))[1] for _ in range(60)] == list(range(1, 61))
    report, _, overlap = controller.late.asked[-1]
    assert overlap.delay == delay and overlap.queued[0, 1] == report.step + 1


def test_a_refused_observation_changes_nothing_and_executed_actions_reach_memory():
    controller, predictor = counting(8, 4, 2)
    for step in range(13):
        for wrong in ({"state": [np.nan] * 3}, {"step": step + 1}, {"executed": np.ones((2, 4))}):
            with pytest.raises(UserError):
                controller.step(at(0) | wrong)
        assert controller.step(at(0, step=step, executed=np.full((min(step, 1), 4), -step)))[1] == step + 1
    assert np.concatenate([report.executed for report in predictor.reports])[:, 0].tolist() == list(
        range(-1, -13, -1)
    )
    with pytest.raises(UserError, match="call step"):
        controller.predict(at(0))


def test_the_weights_are_those_of_the_paper():
    falling = [c * (math.exp(c) - 1) / (math.e - 1) for c in (3 / 4, 2 / 4, 1 / 4)]
    np.testing.assert_allclose(overlap_weights(8, 5, 2), [1, 1, *falling, 0, 0, 0], rtol=1e-6)
    assert overlap_weights(4, 2, 9).tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(("time", "gain"), [(1.0, 5), (0.9, 5), (0.5, 2), (0.25, 10 / 3)])
def test_guidance_pulls_the_miss_back_through_the_denoiser(time, gain):
    """A linear denoiser's Jacobian is its matrix. The second column is a channel, which has no target."""
    matrix, noisy = torch.tensor([[0.5, 0.2], [-0.1, 0.3]]), torch.tensor([[1.0, 4.0], [-2.0, 3.0]])
    guide = Guide(torch.tensor([[[1.5], [0.5]]]), torch.tensor([[1.0, 0.25]]))
    miss = torch.tensor([[1.0 * (1.5 - 0.1), 0], [0.25 * (0.5 + 0.7), 0]])
    velocity = guided_velocity(guide, lambda point: matrix @ point, noisy[None, None], time)
    torch.testing.assert_close(velocity[0, 0], (noisy - matrix @ noisy) / time - gain * matrix.T @ miss)


@pytest.mark.parametrize("backbone", BACKBONES)
def test_on_every_backbone_a_new_chunk_leans_towards_the_running_one(backbone):
    policy = make_rig(labelled_episodes(), backbone=backbone, method=",".join(METHODS), flow_steps=5).policy

    def chunk(overlap):
        with mock.patch.object(PlanRecall, "review", return_value=None):
            return policy.start(TASKS[0]).forecast(at(0), overlap=overlap).chunks[0]

    free = chunk(None)
    queued = EPISODE.actions[:4] / 2
    assert np.square(chunk(Overlap(queued, 4))[:4] - queued).mean() < np.square(free[:4] - queued).mean()


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_realtime_is_the_same_remotely(serving, method):
    def play(policy):
        controller = Delayed(policy.start(TASKS[0]), 3)
        return np.stack([controller.step(at(step)) for step in range(20)])

    np.testing.assert_array_equal(play(dejavla.connect(serving(method).url)), play(policy_with(method)))


@pytest.mark.parametrize("where", ["local", "remote"])
def test_the_robot_holds_still_while_mapwam_plans_and_then_goes_on_as_if_it_had_waited(serving, where):
    policy, may_plan, plan = policy_with("mapwam"), threading.Event(), PlanRecall._plan

    def slowly(recall):
        assert recall._now == 0 or may_plan.wait(30)
        plan(recall)

    with (
        mock.patch.object(Progress, "_passes", lambda _, trail: len(trail) >= 4),
        mock.patch.object(PlanRecall, "_plan", slowly),
    ):
        served = dejavla.connect(serving(policy).url) if where == "remote" else policy
        with served.start(TASKS[0], realtime=True) as controller:
            actions = [controller.step(at(step)) for step in range(4)]
            held = [controller.step(at(4)) for _ in range(3 * CHUNK)]
            np.testing.assert_array_equal(held, [hold_still(ARM, actions[-1])] * 3 * CHUNK)
            may_plan.set()
            assert eventually(controller._request.answer.done)
            actions += [controller.step(at(step)) for step in range(4, 8)]
            assert controller.trace["segments_finished"] == 1 and controller.held == 3 * CHUNK
        np.testing.assert_array_equal(actions, act(policy, EPISODE, 8))


def test_a_new_instruction_drops_the_queue_and_a_refused_one_is_raised_once():
    controller = Delayed(policy_with("unimpa").start(TASKS[0]), 2)
    first = controller.step(at(0))
    controller.instruct(TASKS[1])
    np.testing.assert_array_equal([controller.step(at(1)) for _ in range(2)], [hold_still(ARM, first)] * 2)
    assert controller.step(at(1))[1] != 0 and controller.trace["step"] == 1
    controller.instruct("fly")
    with pytest.raises(UserError, match="knows no word"):
        controller.step(at(2))
    assert [controller.step(at(2))[1] != 0 for _ in range(3)] == [False, False, True]


def test_a_checkpoint_runs_in_real_time_only_once_it_is_known_how_to_hold_still(serving):
    def load(kinds):
        return dejavla.load(shrunken_checkpoint("smolvla"), "cpu", options={"action_kinds": kinds})

    unknown = load(None)
    server = serving(unknown)
    for policy in (unknown, dejavla.connect(server.url)):
        with pytest.raises(UserError, match="action_kinds"):
            policy.start(TASKS[0], realtime=True)
    with vla_eval(server) as client:
        client.tell("episode_start", {"mode": "live"})
        np.testing.assert_array_equal(client.act(at(0)), unknown.start(TASKS[0]).step(at(0)))
    with pytest.raises(UserError, match="Give one, or all 4"):
        load(["delta", "gripper"])
    for kinds, kept in [
        ("absolute", [1, 1, 1, 1]),
        (["delta", "velocity", "delta", "gripper"], [0, 0, 0, 1]),
    ]:
        controller = Delayed(load(kinds).start(TASKS[0]), 5)
        first = controller.step(at(0))
        controller.instruct(TASKS[1])
        np.testing.assert_array_equal(controller.step(at(1)), first * kept)


def test_a_closed_controller_gives_no_more_actions():
    with policy_with("flow").start(TASKS[0], realtime=True) as controller:
        controller.step(at(0))
    for call, given_to_it in [(controller.step, at(1)), (controller.instruct, TASKS[1])]:
        with pytest.raises(UserError, match="is closed"):
            call(given_to_it)


def test_a_lost_server_is_raised_in_the_control_loop(serving):
    server = serving("flow")
    controller = dejavla.connect(server.url).start(TASKS[0], realtime=True)
    controller.step(at(0))
    server.close()
    with pytest.raises(UserError, match="is closed"):
        eventually(lambda: controller.step(at(1)) is None)


def test_live_observations_of_vla_eval_do_not_wait_for_a_chunk(serving):
    go_on, sample_together = threading.Event(), Policy.sample_together
    with vla_eval(serving("flow")) as client:
        client.tell("episode_start", {"mode": "live"})
        actions = [client.act(at(0))]
        with mock.patch.object(
            Policy, "sample_together", lambda *given: go_on.wait(30) and sample_together(*given)
        ):
            actions += [client.act(at(step)) for step in range(1, CHUNK + 1)]
            go_on.set()
    chunk = policy_with("flow").start(TASKS[0]).predict(at(0))
    np.testing.assert_array_equal(actions, [*chunk, hold_still(ARM, chunk[-1])])


def test_mapwam_keeps_its_records_and_plans_again_for_an_instruction_that_comes_after_it_is_done():
    policy = policy_with("mapwam")
    planning, controller = policy.model.mapwam.planning, policy.start(TASKS[0])
    controller.step(at(0))
    with mock.patch.object(Progress, "_passes", lambda _, trail: len(trail) >= 4):
        with mock.patch.object(planning, "choose_labels", return_value=torch.tensor([planning.done])):
            for step in range(1, 14):
                controller.step(at(step))
        assert (controller.trace["doing"], controller.trace["segments_finished"]) == ("done", 1)
        controller.instruct(TASKS[1])
        with mock.patch.object(planning, "choose_labels", return_value=torch.tensor([0])) as choose:
            for step in range(14, 22):
                controller.step(at(step))
    assert controller.trace["doing"] != "done" and controller.trace["segments_finished"] == 2
    assert choose.call_args.args[1].tolist() == [1]
