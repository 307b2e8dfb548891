"""Trials on a real robot: recorded, read back, and shown in the report."""

import json
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from small import TASKS, act, contents, make_rig, write_arm_dataset
from wires import EPISODE, at, policy_with

import dejavla
from dejavla import UserError
from dejavla.data.lerobot import writer
from dejavla.serving import Server


def play(policy, folder, steps, instruction=TASKS[0], outcome=(True,), **options):
    with dejavla.record(policy, folder, instruction, **options) as trial:
        actions = [trial.step(at(step)) for step in range(steps)]
        if outcome:
            trial.finish(*outcome)
    return np.array(actions)


def test_trials_are_a_dataset_of_what_was_seen_and_done(tmp_path):
    policy = policy_with("history")
    first = play(policy, tmp_path, 9, seed=2)
    np.testing.assert_array_equal(first, act(policy, EPISODE, 9, seed=2))
    with Server(policy, port=0) as server:
        second = play(
            dejavla.connect(server.url), tmp_path, 5, TASKS[1], (np.False_, "dropped it"), realtime=True
        )
    play(policy, tmp_path, 0)
    with dejavla.record(policy, tmp_path, TASKS[0]) as trial:
        trial.step(at(0))
        last = trial.step(at(1, executed=[1, 2, 3, 4]))

    data = dejavla.open_dataset(tmp_path)
    assert [episode.instruction for episode in data] == [TASKS[0], TASKS[1], TASKS[0]]
    for episode, actions in zip(data, [first, second, [[1, 2, 3, 4], last]], strict=True):
        np.testing.assert_array_equal(episode.actions, actions)
        np.testing.assert_array_equal(episode.states, EPISODE.states[: len(actions)])
        np.testing.assert_array_equal(
            list(episode.frames("wrist")), EPISODE.pictures["wrist"][: len(actions)]
        )
    outcomes = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("outcomes/*.json"))]
    assert [(each["success"], each["note"]) for each in outcomes] == [
        (True, ""),
        (False, "dropped it"),
        (None, ""),
    ]
    assert [note["step"] for note in outcomes[0]["trace"]] == [0, 4, 8]
    stats = json.loads((tmp_path / "meta/stats.json").read_text())
    assert stats["next.success"]["mean"] == [1 / 16]


def test_a_crash_keeps_earlier_trials_and_the_next_takes_its_place(tmp_path):
    policy = policy_with("flow")
    play(policy, tmp_path, 3)
    with mock.patch.object(writer, "write_summaries", side_effect=OSError), pytest.raises(OSError):
        play(policy, tmp_path, 7, TASKS[1])
    assert len(dejavla.open_dataset(tmp_path)[0]) == 3
    play(policy, tmp_path, 4)
    assert [len(episode) for episode in dejavla.open_dataset(tmp_path)] == [3, 4]


def test_mistakes_are_refused_and_cost_no_data(tmp_path):
    policy, demos, trials = policy_with("flow"), write_arm_dataset(tmp_path / "demos"), tmp_path / "trials"
    before = contents(demos)
    with pytest.raises(UserError, match="other than trials"):
        dejavla.record(policy, demos, TASKS[0])
    assert contents(demos) == before
    with pytest.raises(UserError, match="Cannot record in"):
        dejavla.record(policy, demos / "meta/info.json/trials", TASKS[0])
    play(policy, trials, 2)
    with dejavla.record(policy, trials, TASKS[0]) as trial:
        with pytest.raises(UserError, match="Another trial"):
            dejavla.record(policy, trials, TASKS[0])
        with pytest.raises(UserError, match="one size"):
            trial.step(at(0) | {"images": at(0)["images"] | {"top": np.zeros((8, 8, 3), np.uint8)}})
        trial.step(at(0))
        with pytest.raises(UserError, match="True, False or None"):
            trial.finish("no")
        trial.finish(False)
        with pytest.raises(UserError, match="has ended"):
            trial.step(at(1))
    faster = replace(policy, config=policy.config.model_copy(update={"robot": replace(policy.robot, fps=50)}))
    with pytest.raises(UserError, match="another robot"):
        dejavla.record(faster, trials, TASKS[0])
    assert [len(episode) for episode in dejavla.open_dataset(trials)] == [2, 1]


def test_the_report_shows_rates_intervals_and_reasons(tmp_path):
    run = make_rig(method="flow").save(tmp_path / "run")
    folder = run / "trials" / "monday"
    for outcome in [(True,), (True,), (True,), (False, "<b>slipped"), ()]:
        play(policy_with("flow"), folder, 3, outcome=outcome)
    (folder / "outcomes/000009.json").write_text("{")
    page = " ".join(dejavla.report(run).read_text().split())
    # Wilson's interval for 3 of 4, from its closed form.
    for words in (
        "Trials: monday",
        "75.0%",
        "30.1% to 95.4%",
        "1 more without an outcome",
        "&lt;b&gt;slipped 1",
    ):
        assert words in page
    assert page.count("<video") == 5 and "trials/monday/outcomes/000009.json" in page
