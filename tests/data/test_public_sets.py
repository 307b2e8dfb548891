"""Public datasets, faults and all, against values computed without dejavla."""

import dataclasses
import json

import numpy as np
import pytest

from dejavla import UserError
from dejavla.data import idle_starts, infer_robot, inspect, open_dataset, statistics
from dejavla.data.clips import Stamp
from dejavla.data.decoding import timeline_of
from dejavla.data.mp4 import indexed_seconds

SETS = ["dobot_v21", "gr00t_v20", "pusht_images_v3", "koch_no_videos", "metaworld_v3"]
SETS += ["internvla_partial", "franka_stack_hdf5"]


@pytest.mark.parametrize("name", SETS)
def test_matches_the_reference_values(shared_data, name):
    expected = json.loads((shared_data / "expected.json").read_text())["sets"][name]
    data, summary = open_dataset(shared_data / name), inspect(shared_data / name)
    short = {key: key.split(".")[-1] for key in expected["cameras"]}

    assert [it.index for it in data] == expected["episodes"]
    complete = [it.index for it in data if all(it.clip(camera).path.exists() for camera in data.cameras)]
    assert complete == expected["complete_episodes"]
    assert [len(it) for it in data] == expected["episode_lengths"]
    for key in ("format", "frames", "fps"):
        assert summary[key] == expected[key]
    assert summary["cameras"] == list(short.values())
    assert sorted(summary["instructions"]) == sorted(expected["tasks"])
    assert summary["state_dim"] == data[0].states.shape[1] == expected["state"]["width"]
    assert summary["action_dim"] == expected["action"]["width"]
    assert data[0].states.dtype == data[0].actions.dtype == np.float32

    about_cameras = [problem for problem in summary["problems"] if "has no files" in problem]
    assert len(about_cameras) == len(expected["missing_cameras"])
    assert all(
        key in problem for key, problem in zip(expected["missing_cameras"], about_cameras, strict=True)
    )
    for key, camera in expected["cameras"].items():
        assert summary["picture_sizes"][short[key]] == [[camera["height"], camera["width"]]]

    actions = statistics(np.concatenate([it.actions for it in data]))
    np.testing.assert_allclose(actions.q01, expected["action"]["q01"], rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(actions.q99, expected["action"]["q99"], rtol=1e-6, atol=1e-7)
    assert np.flatnonzero(actions.min == actions.max).tolist() == expected["action"]["constant_dims"]

    for probe in expected["probes"]:
        episode = data[expected["episodes"].index(probe["episode"])]
        np.testing.assert_allclose(episode.actions[probe["frame"]], probe["action"], rtol=1e-6)
        for key, colour in probe["mean_rgb"].items():
            np.testing.assert_allclose(episode.frame(short[key], probe["frame"]).mean((0, 1)), colour, atol=1)


@pytest.mark.parametrize("name", ["gr00t_v20", "pusht_images_v3", "metaworld_v3"])
def test_random_access_equals_reading_in_order(shared_data, name):
    episode = open_dataset(shared_data / name)[1]
    camera = episode.cameras[-1]
    in_order = list(episode.frames(camera))
    assert len(in_order) == len(episode)
    for step in [-1, 0, 33, 34, 34, 2, 47, 40]:
        np.testing.assert_array_equal(episode.frame(camera, step), in_order[step])


def test_the_quick_index_of_a_video_agrees_with_ffmpeg(shared_data):
    for name in ("dobot_v21", "gr00t_v20", "metaworld_v3"):
        stamp = Stamp.of(min((shared_data / name).rglob("*.mp4")))
        np.testing.assert_allclose(indexed_seconds(stamp), timeline_of(stamp).seconds, atol=1e-6)


def test_oddities_are_reported(shared_data):
    dobot = " ".join(inspect(shared_data / "dobot_v21")["problems"])
    assert "drift" in dobot
    assert "Nearly constant action dimension: 4 (joint_4_vel)" in dobot
    gr00t = " ".join(inspect(shared_data / "gr00t_v20")["problems"])
    assert "total_videos as 2" in gr00t
    assert "Constant action dimensions: 7 (left_hand_0)" in gr00t
    assert "drift" not in gr00t
    assert inspect(shared_data / "metaworld_v3")["problems"] == []


def test_asking_for_pictures_that_were_never_copied_names_the_file(shared_data):
    with pytest.raises(UserError, match=r"top/episode_000000\.mp4 is missing"):
        open_dataset(shared_data / "koch_no_videos")[0].frame("top", 0)


def test_a_set_without_the_usual_columns_lists_its_candidates_and_its_missing_videos(shared_data):
    path = shared_data / "internvla_partial"
    state, action, *videos, remedy = inspect(path)["faults"]
    assert "state.joints (7)" in state
    assert "action.delta_joints (7)" in action
    assert [it.partition(", as at")[0] for it in videos] == [
        f"The video of camera {camera!r} is missing for episodes {episodes}"
        for camera, episodes in (("base_view", "0, 1, 3"), ("base_view_2", "0, 1, 3"), ("ego_view", "0, 1"))
    ]
    assert remedy.endswith("--skip-episodes 0-1 3")
    chosen = {"state": "state.joints", "action": ["action.delta_joints", "action.gripper_close"]}
    summary = inspect(path, only_episodes="2-3", cameras="ego_view", **chosen)
    assert (summary["faults"], summary["state_dim"], summary["action_dim"]) == ([], 7, 8)


def test_isaac_lab_rows_are_counted_and_the_previous_action_is_left_out(shared_data):
    path = shared_data / "franka_stack_hdf5"
    data = open_dataset(path / "dataset.hdf5")
    assert "total as 3901" in data.problems[0]
    assert not any("actions" in name for name in data.state_names)
    assert open_dataset(path, state=["obs/eef_*", "obs/gripper_pos[0]"])[0].states.shape == (236, 8)


def meanings(data):
    """The anchor of each dimension that has one, and otherwise its kind."""
    return [it.kind if it.anchor is None else it.anchor for it in infer_robot(data).actions]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("dobot_v21", ["velocity"] * 6 + ["gripper"]),
        ("metaworld_v3", ["delta"] * 3 + ["gripper"]),
        ("pusht_images_v3", [0, 1]),
        ("gr00t_v20", [*range(7), *["absolute"] * 15, *range(22, 29), *["gripper"] * 5, *["absolute"] * 10]),
    ],
)
def test_action_kinds_are_found_with_or_without_names(shared_data, name, expected):
    data = open_dataset(shared_data / name)
    assert meanings(data) == expected
    blank = {"state_names": ("",) * len(data.state_names), "action_names": ("",) * len(data.action_names)}
    assert meanings(dataclasses.replace(data, **blank)) == expected


def test_a_velocity_that_the_state_measures_is_no_target(shared_data):
    assert meanings(open_dataset(shared_data / "koch_no_videos")) == [0, 1, 2, 3, 4, "velocity"]


def test_idle_starts_of_a_person_and_of_a_script(shared_data):
    dobot, scripted = open_dataset(shared_data / "dobot_v21"), open_dataset(shared_data / "metaworld_v3")
    starts = idle_starts(dobot, infer_robot(dobot))
    assert np.median(starts) > 5
    for episode, start in zip(dobot, starts, strict=True):
        # Some episodes begin with a few rows left over from the one before.
        assert np.abs(episode.states[start] - episode.states[3]).max() < 0.02
    assert idle_starts(scripted, infer_robot(scripted)) == [0] * 6
