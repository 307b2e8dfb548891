"""The gate and the calibration, with the executor replaced by forecasts that the tests choose."""

import json

import numpy as np
import pytest
import torch
from small import ARM, CHUNK, EXECUTE, TASKS, arm_recording, labelled_episodes, make_rig, observation_at

from dejavla.files import PNG_ADDRESS
from dejavla.methods.mapwam.alignment import Alignment, Matches, calibrate_by_distance, calibrate_by_scores
from dejavla.methods.mapwam.progress import Progress
from dejavla.methods.mapwam.segments import record_steps
from dejavla.methods.mapwam.settings import MaPWAMSettings

AHEAD = np.arange(1, CHUNK + 1, dtype=np.float32)
EPISODE = arm_recording(0, 20)


def along(progress):
    """A frame that moves in a straight line as a segment goes on."""
    return torch.as_tensor(progress, dtype=torch.float32)[..., None] * torch.ones(6)


def follow(length, calibrate=lambda step, estimate: estimate):
    """A segment's estimates until the gate fires. Its executor adds the true pace to what it is told."""
    progress, step, estimates = Progress(MaPWAMSettings(), 0, length), 0, {}
    while step < 3 * length:
        step += min(progress.expect((progress.estimate + AHEAD / length).clip(max=1)) or EXECUTE, EXECUTE)
        ended = progress.advance(step, lambda estimate, step=step: calibrate(step, estimate))
        estimates[step] = progress.estimate
        if ended:
            return estimates
    raise AssertionError("The gate never fired.")


def test_true_forecasts_end_each_segment_near_its_end():
    for length in range(10, 101):
        estimates = follow(length)
        assert estimates[EXECUTE] == pytest.approx(EXECUTE / length)
        assert 0.95 * length < max(estimates) <= length + 2 * EXECUTE


@pytest.mark.parametrize("length", [12, 37, 100])
def test_replaying_a_true_plan_keeps_the_estimate_within_half_a_frame(length):
    anchors = along(np.append(0, record_steps(np.array(0), np.array(length), 1)) / length)
    estimates = follow(
        length, lambda step, p: calibrate_by_distance(p, along(min(step / length, 1)), anchors)
    )
    assert max(abs(estimate - min(step / length, 1)) for step, estimate in estimates.items()) < 1 / 12


def test_calibration_halves_an_error():
    assert calibrate_by_distance(0.65, along(0.5), along(torch.linspace(0, 1, 9))) == pytest.approx(0.575)


def test_a_still_scene_does_not_pin_the_progress():
    noise = torch.Generator().manual_seed(0)
    anchors = 0.01 * torch.randn(9, 6, generator=noise)
    assert follow(
        60, lambda _, p: calibrate_by_distance(p, 0.01 * torch.randn(6, generator=noise), anchors)
    ) == follow(60)


def test_a_pause_within_a_plan_does_not_pull_the_progress_back():
    anchors = along([0, 0.2, 0.4, 0.6, 0.8, 0.9, 1, 1, 1])
    assert calibrate_by_distance(0.8, along(1.0), anchors) == pytest.approx(0.8)


def test_the_way_back_is_not_taken_for_the_way_out():
    there_and_back = along([0, 1, 2, 3, 4, 3, 2.2, 1, 0])
    assert calibrate_by_distance(0.7, along(2.0), there_and_back) == pytest.approx(0.725)


def test_flat_scores_leave_the_estimate_alone():
    assert calibrate_by_scores(0.3, torch.full((9,), 2.0)) == pytest.approx(0.3, abs=1e-6)


def test_a_learned_metric_shrinks_an_offset():
    torch.manual_seed(0)
    alignment, anchors = Alignment(6), along(torch.linspace(-2, 2, 9))
    optimizer = torch.optim.Adam(alignment.parameters(), 3e-3)
    for progress in torch.rand(60, 32):
        optimizer.zero_grad()
        alignment.figures(Matches(along(4 * progress - 2), anchors.expand(32, -1, -1), progress))[
            "loss_alignment"
        ].backward()
        optimizer.step()
    with torch.no_grad():
        for offset in (-0.15, 0.15):
            assert abs(calibrate_by_scores(0.5 + offset, alignment(along(0.0), anchors)) - 0.5) < 0.12


def scripted(monkeypatch, length, labels, usual_steps=None, **switches):
    """A controller whose segments take `length` steps, and whose planner says `labels` and then done."""
    rig = make_rig(labelled_episodes(), method="mapwam", mapwam={"calibration": "none"} | switches)
    planning, said = rig.model.mapwam.planning, iter(labels)
    if usual_steps:
        planning.segmenter.usual_steps.fill_(usual_steps)
        planning.segmenter.timeout.fill_(2 * usual_steps)

    def sample(inputs, noise, **_):
        progress = (inputs.recalled["mapwam"].progress + torch.from_numpy(AHEAD) / length).clamp(max=1)
        chunks = torch.full_like(noise, 0.5)
        chunks[..., -1] = 2 * progress - 1
        return chunks

    monkeypatch.setattr(rig.model, "sample", sample)
    monkeypatch.setattr(planning, "choose_labels", lambda *_, **__: torch.tensor([next(said, planning.done)]))
    return rig.policy.start(EPISODE.instruction, execute=CHUNK)


def play(controller, steps):
    actions, traces = [], {}
    for step in range(steps):
        actions.append(controller.step(observation_at(EPISODE, step % len(EPISODE))))
        traces[controller.trace["step"]] = controller.trace
    return np.array(actions), traces


def test_an_episode_goes_through_its_segments_lingers_and_then_holds_still(monkeypatch):
    actions, traces = play(scripted(monkeypatch, 10, [0, 2], linger=6), 50)
    assert [(step, trace["doing"], trace["progress"]) for step, trace in traces.items()][:6] == [
        (0, "reach out", 0),
        (8, "reach out", 0.8),
        (12, "go home", 0),  # The chunk ended early.
        (20, "go home", 0.8),
        (24, "done", 1),
        (30, "done", 1),
    ]
    assert actions[:30].all()
    assert (actions[30:] == actions[29] * [1, 0, 0, 1]).all()
    assert [step for step, trace in traces.items() if "plan" in trace] == [0, 12, 24]
    assert all(
        json.loads(json.dumps(traces[12]))[name].startswith(PNG_ADDRESS) for name in ("memory", "plan")
    )


def test_a_long_last_segment_is_followed_to_its_end_though_the_gate_cuts_off_more(monkeypatch):
    actions, traces = play(scripted(monkeypatch, 210, [0], usual_steps=210, linger=2), 240)
    assert traces[204]["doing"] == "done"
    assert actions[:210].all()
    assert not actions[230:, 1].any()


def test_a_new_instruction_is_begun_though_the_records_of_the_last_say_done(monkeypatch):
    rig = make_rig(labelled_episodes(), method="mapwam")
    monkeypatch.setattr(Progress, "_passes", lambda _, trail: len(trail) >= 4)
    last_is_best = torch.arange(rig.model.mapwam.planning.done + 1.0)[None, None]
    monkeypatch.setattr(rig.model.mapwam.planning.language, "forward", lambda *_: (last_is_best, None))
    controller = rig.policy.start(TASKS[0])
    play(controller, 6)
    assert controller.trace["doing"] == "done"
    controller.instruct(TASKS[1])
    controller.step(observation_at(EPISODE, 6))
    assert controller.trace["doing"] == "go home"


def test_a_whole_chunk_holds_still_after_the_segments_end(monkeypatch):
    controller = scripted(monkeypatch, 1, [0, 1])
    chunk = controller.predict(observation_at(EPISODE, 0))
    assert chunk[:4].all()
    assert (chunk[4:] == chunk[3] * [1, 0, 0, 1]).all()
    controller.observe(observation_at(EPISODE, 4, step=4))
    controller.predict(observation_at(EPISODE, 8, step=8))
    assert (controller.trace["doing"], controller.trace["progress"]) == ("press down", 0)


def test_a_segment_that_stalls_for_twice_the_longest_demonstrated_is_tried_once_more(monkeypatch):
    _, traces = play(scripted(monkeypatch, 1e9, [0, 1]), 81)
    assert [(traces[step]["doing"], traces[step]["timeouts"]) for step in (32, 40, 72, 80)] == [
        ("reach out", 0),
        ("reach out", 1),
        ("reach out", 1),
        ("press down", 2),
    ]


def test_a_forecast_that_settles_below_the_threshold_over_two_steps_still_ends_the_segment():
    progress = Progress(MaPWAMSettings(), 0, 20.0)
    ended = []
    for step in (2, 4):
        progress.expect(np.array([0.93, 0.94, 0.98, 1, 1, 1, 1, 1], np.float32))
        ended.append(progress.advance(step, lambda estimate: estimate))
    assert ended == [False, True]


def test_a_recording_that_is_only_watched_is_followed_at_the_usual_pace(monkeypatch):
    controller = scripted(monkeypatch, 10, [2, 2, 2, 2])  # This label's segments took 8 steps on average.
    for step in range(0, 28, 4):
        executed = np.zeros((min(step, 4), ARM.action_dim))
        controller.observe(observation_at(EPISODE, step % 20, step=step, executed=executed))
    controller.predict(observation_at(EPISODE, 8, step=28, executed=executed))
    assert (controller.trace["segments_finished"], controller.trace["progress"]) == (2, 0.5)
