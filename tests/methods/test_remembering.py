"""Trained in closed loop on the cue task, the memory methods remember and `flow` cannot."""

import json

import numpy as np
import pytest
from cue import GOALS, INSTRUCTION, play_cue, write_cue_dataset
from small import (
    act,
    arm_recording,
    interrupted,
    labelled_episodes,
    make_rig,
    metrics_of,
    observation_at,
    settings_with,
    train_small,
    write_arm_dataset,
)

import dejavla
from dejavla.policy import Run

TRAINING = {"steps": 120, "batch_size": 16, "learning_rate": 8e-3, "holdout": 0}
GROUPS = {
    "history": {"history": {"stride": 8, "frames_share": 0.2}},
    "mapwam": {"mapwam": {"frames_share": 0.15, "planners_share": 0.5}},
    "flow": {},
}
TRIES = 4


def goals_reached(folder, method, labelled=False):
    """For each cue, where twin episodes end. They share their start and their noise."""
    data = write_cue_dataset(folder / "data", labelled=labelled)
    policy = dejavla.load(
        train_small(data, folder / "run", method=method, **TRAINING, **GROUPS[method]), "cpu"
    )
    return {
        side: [play_cue(policy.start(INSTRUCTION, seed), side, seed) for seed in range(TRIES)]
        for side in GOALS
    }


# The labels do not name the side, so with them only the visual plan can carry it.
@pytest.mark.parametrize(("method", "labelled"), [("history", False), ("mapwam", False), ("mapwam", True)])
def test_the_hand_goes_where_the_cue_was(tmp_path, method, labelled):
    assert goals_reached(tmp_path, method, labelled) == {side: [side] * TRIES for side in GOALS}


def test_flow_reaches_goals_but_does_the_same_whatever_the_cue(tmp_path):
    reached = goals_reached(tmp_path, "flow")
    assert any(reached["left"])
    assert reached["left"] == reached["right"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Some episodes have labels and some have none."""
    episodes = [*labelled_episodes(), arm_recording(0, 30), arm_recording(1, 9)]
    return write_arm_dataset(tmp_path_factory.mktemp("remembering") / "data", episodes)


def test_all_methods_train_together_and_are_scored_and_shown(data, tmp_path):
    settings = settings_with(method="unimpa,mapwam,history", steps=2, holdout=0.3, dtype="bfloat16")
    run = dejavla.train(data, tmp_path, device="cpu", **settings)
    last = {row["stage"]: row for row in metrics_of(run)}
    losses = {f"loss_{name}" for name in ("action", "progress", "video", "label", "latent", "prior")}
    assert losses <= last["policy"]["train"].keys()
    assert {"language_accuracy", "loss_plan"} <= last["planners"]["held_out"].keys()
    titles = {exhibit["title"] for exhibit in json.loads(Run(run).exhibits.read_text())}
    assert {"What history keeps", "Plans and what was demonstrated", "Retrieved moments"} <= titles
    assert np.isfinite(act(dejavla.load(run, "cpu", "bfloat16"), arm_recording(7, 30), steps=30)).all()


def test_a_resumed_run_ends_with_the_same_weights(data, tmp_path):
    settings = {"method": "mapwam,history", "mapwam": {"planners_share": 0.4}}
    whole = train_small(data, tmp_path / "whole", **settings)
    for stage in ("planners", "policy"):
        with interrupted(stage, 0):
            train_small(data, tmp_path / "pieces", resume=True, **settings)
    pieces = train_small(data, tmp_path / "pieces", resume=True, **settings)
    assert Run(pieces).weights.read_bytes() == Run(whole).weights.read_bytes()


@pytest.mark.parametrize("method", ["history", "mapwam"])
def test_episodes_that_run_side_by_side_do_not_touch_each_other(method):
    policy, episodes = make_rig(labelled_episodes(), method=method).policy, labelled_episodes()[:2]
    alone = [act(policy, episode, steps=20) for episode in episodes]
    controllers = [policy.start(episode.instruction) for episode in episodes]
    for step in range(20):
        for controller, episode, actions in zip(controllers, episodes, alone, strict=True):
            assert np.array_equal(controller.step(observation_at(episode, step)), actions[step])


@pytest.mark.parametrize("method", ["history", "mapwam"])
def test_memory_watches_a_fixed_camera_unless_told_otherwise(method):
    def cameras_remembered(**group):
        policy, found = make_rig(method=method, **{method: group}).policy, []
        for camera in policy.cameras:
            changed = arm_recording(3)
            changed.pictures[camera][0] = 0
            chunks = []
            for episode in (arm_recording(3), changed):
                controller = policy.start(episode.instruction)
                for step in range(4):
                    controller.observe(
                        observation_at(episode, step, step=step, executed=episode.actions[:step][-1:])
                    )
                chunks.append(
                    controller.predict(observation_at(episode, 4, step=4, executed=episode.actions[3]))
                )
            found += [] if np.array_equal(*chunks) else [camera]
        return found

    assert cameras_remembered() == ["top"]
    assert cameras_remembered(camera="wrist") == ["wrist"]
    with pytest.raises(dejavla.UserError, match=f"--{method}.camera is 'side'. Choose from top, wrist"):
        make_rig(method=method, **{method: {"camera": "side"}})
