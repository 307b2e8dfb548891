"""HDF5 and zarr give what LeRobot gives, and so does their conversion."""

import json
import pickle
import shutil

import formats
import h5py
import numpy as np
import pytest
from formats import smooth_recording

import dejavla
from dejavla import UserError
from dejavla.data import cache_frames, convert, open_dataset
from dejavla.schema import Segment


@pytest.fixture
def episodes():
    return [smooth_recording(index, 9 + index) for index in range(3)]


def assert_same(data, episodes, tolerance=0):
    assert [it.index for it in data] == [it.index for it in episodes]
    assert [it.fingerprint for it in data] == [it.fingerprint for it in episodes]
    assert {it.instruction for it in data} == {"open the drawer"}
    frames = cache_frames(data, ["top"], 16).read(np.arange(sum(map(len, episodes))))
    np.testing.assert_allclose(
        frames * 1.0, cache_frames(episodes, ["top"], 16).read(range(len(frames))), atol=tolerance
    )
    np.testing.assert_allclose(data[1].frame("top", -2) * 1.0, episodes[1].frame("top", -2), atol=tolerance)


@pytest.mark.parametrize(
    ("write", "format", "fps", "tolerance"),
    [
        (formats.write_robomimic, "robomimic_hdf5", 25, 0),
        (formats.write_isaac_lab, "robomimic_hdf5", 20, 0),
        (formats.write_libero, "libero_hdf5", 20, 0),
        (formats.write_aloha, "aloha_hdf5", 50, 0),
        (formats.write_mobile_aloha, "aloha_hdf5", 50, 4),
        (formats.write_robotwin, "robotwin_hdf5", 250 / 15, 4),
        (formats.write_xpolicylab, "robotwin_hdf5", 15, 4),
        (formats.write_zarr, "diffusion_policy_zarr", None, 0),
        (formats.write_zarr_3, "diffusion_policy_zarr", None, 0),
        (formats.write_zarr_archive, "diffusion_policy_zarr", None, 0),
    ],
)
def test_every_format_and_its_conversion_give_the_same_samples(
    tmp_path, episodes, write, format, fps, tolerance
):
    (tmp_path / "mes données").mkdir()
    source = write(tmp_path / "mes données", episodes)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    told = {} if format in ("libero_hdf5", "robotwin_hdf5") else {"instruction": "open the drawer"}
    assert_same(pickle.loads(pickle.dumps(list(open_dataset(source, **told)))), episodes, tolerance)
    summary = dejavla.inspect(source)
    assert (summary["format"], summary["fps"], summary["cameras"], summary["faults"]) == (
        format,
        fps,
        ["top"],
        [],
    )
    converted = open_dataset(convert(source, tmp_path / "converted", **told))
    assert_same(converted, episodes, tolerance)
    assert (converted.format, converted.problems) == ("lerobot_v3.0", [])
    assert before == {path: path.stat().st_mtime_ns for path in before}


def test_lerobot_v2_gives_them_too(write_v2, episodes):
    assert_same(open_dataset(write_v2(episodes).path), episodes)


def test_demos_are_sorted_by_number_and_several_files_are_numbered_in_turn(tmp_path):
    episodes = [smooth_recording(index, 3) for index in (2, 10, 1)]
    path = formats.write_robomimic(tmp_path, episodes)
    assert [it.index for it in open_dataset(path)] == [1, 2, 10]
    shutil.copy(path, tmp_path / "more.h5")
    assert [it.index for it in open_dataset(tmp_path, skip_episodes=4)] == [0, 1, 2, 3, 5]


def test_a_file_for_each_demo(tmp_path, episodes):
    for episode in episodes:
        formats.write_robomimic(tmp_path, [episode]).rename(tmp_path / f"episode_{episode.index}.hdf5")
    assert_same(open_dataset(tmp_path, instruction="open the drawer"), episodes)


def test_a_replayed_libero_file_is_not_shifted_and_is_named_by_its_task(tmp_path, episodes):
    (path,) = formats.write_libero(tmp_path, episodes).iterdir()
    with h5py.File(path, "r+") as file:
        file["data"].attrs.clear()
    episode = open_dataset(path)[0]
    assert (len(episode), episode.instruction) == (10, "open the drawer")
    np.testing.assert_array_equal(episode.actions[1:], episodes[0].actions)


def test_a_real_franka_under_liberos_names_is_not_turned_over(tmp_path, episodes):
    with h5py.File(tmp_path / "demo.hdf5", "w") as file:
        demo, episode = file.create_group("data/demo_0"), episodes[0]
        demo["actions"], demo["obs/agentview_rgb"] = episode.actions, episode.pictures["top"]
        demo["obs/ee_states"], demo["obs/gripper_states"] = np.tile(episode.states, 2), episode.states[:, :1]
    np.testing.assert_array_equal(
        open_dataset(tmp_path)[0].frame("agentview_rgb", 2), episode.frame("top", 2)
    )


def test_an_offset_to_an_object_is_no_sense_of_the_robots(tmp_path, episodes):
    with h5py.File(formats.write_robomimic(tmp_path, episodes), "r+") as file:
        for demo in file["data"].values():
            demo["obs/gripper_to_cube_pos"] = demo["obs/object"][:, :3]
    assert_same(open_dataset(tmp_path, instruction="open the drawer"), episodes)


def test_failed_demonstrations_are_left_out_unless_they_are_named(tmp_path, episodes):
    with h5py.File(formats.write_isaac_lab(tmp_path, episodes) / "dataset.hdf5", "r+") as file:
        file["data/demo_1"].attrs["success"] = False
    data = open_dataset(tmp_path)
    assert data.indices == [0, 2]
    assert "Marked as failed" in data.problems[0]
    assert open_dataset(tmp_path, only_episodes="0-2").indices == [0, 1, 2]


def test_one_recording_with_two_kinds_of_action_is_not_mixed(tmp_path, episodes):
    path = formats.write_robomimic(tmp_path, episodes)
    with h5py.File(shutil.copy(path, tmp_path / "image_abs.hdf5"), "r+") as file:
        file["data/demo_0/actions"][:] += 1
    with pytest.raises(UserError, match=r"image\.hdf5 and .*image_abs\.hdf5 hold one recording"):
        open_dataset(tmp_path)


def test_files_of_different_timing_are_not_read_as_the_first(tmp_path, episodes):
    (path,) = formats.write_libero(tmp_path, episodes).iterdir()
    with h5py.File(shutil.copy(path, tmp_path / "replayed_demo.hdf5"), "r+") as file:
        file["data"].attrs.clear()
    with pytest.raises(UserError, match="differ in their cameras, rate or timing"):
        open_dataset(tmp_path)


def test_colours_in_doubt_are_reported_and_a_flag_exchanges_them(tmp_path, episodes):
    formats.write_aloha(tmp_path, episodes, compress=True)
    plain = open_dataset(tmp_path)
    assert "--swap-colours" in plain.problems[0]
    before = cache_frames(plain, ["top"], 8).read(range(30))
    for name in ("all", "top", "high"):
        data = open_dataset(tmp_path, rename_cameras={"top": "high"}, swap_colours=name)
        np.testing.assert_array_equal(cache_frames(data, ["high"], 8).read(range(30)), before[..., ::-1])
    with pytest.raises(UserError, match="no camera 'side'"):
        open_dataset(tmp_path, swap_colours="side")


def test_a_real_robots_replay_buffer_has_the_videos_beside_it(tmp_path, episodes, v2):
    (root := tmp_path / "real").mkdir()
    path = formats.write_zarr(root, episodes).rename(root / "replay_buffer.zarr")
    shutil.rmtree(path / "data/top")
    (path / "data/state").rename(path / "data/robot_eef_pose")
    shutil.copytree(path / "data/action", path / "data/robot0_demo_end_pose")
    group = pytest.importorskip("zarr").open_group(path)
    group.create_array("data/timestamp", data=1.7e9 + np.arange(30) / 5)
    for episode in episodes:
        v2.write_video(root / f"videos/{episode.index}/0.mp4", episode.pictures["top"].repeat(3, axis=0), 15)
    for source in (root, path):
        data = open_dataset(source, rename_cameras={"camera_0": "top"}, instruction="open the drawer")
        assert_same(data, episodes)
        assert (data.fps, data.fps_assumed) == (5, False)


@pytest.mark.parametrize("write", [formats.write_robotwin, formats.write_xpolicylab])
def test_rmbench_segments_are_durations(tmp_path, episodes, write):
    root = next(write(tmp_path, episodes).rglob("data")).parent
    labels = {"episode_1": [["reach", 3], ["reach", 2], ["pull", 50]]}
    (root / "language_annotation.json").write_text(json.dumps(labels), encoding="utf-8-sig")
    expected = (Segment(0, 3, "reach"), Segment(3, 5, "reach"), Segment(5, 10, "pull"))
    assert [it.segments for it in open_dataset(root)] == [(), expected, ()]


def test_push_t_hides_the_pose_of_the_block(tmp_path, episodes):
    for episode in episodes:
        episode.states = episode.states[:, :5]
    path = formats.write_zarr(tmp_path, episodes)
    shutil.copytree(path / "data/action", path / "data/n_contacts")
    np.testing.assert_array_equal(open_dataset(path)[2].states, episodes[2].states[:, :2])


@pytest.mark.parametrize("number", [0, 1])
def test_a_cut_file_is_named_and_can_be_left_out(tmp_path, episodes, number):
    path = formats.write_aloha(tmp_path, episodes) / f"episode_{number}.hdf5"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{path.name} is damaged"):
        list(open_dataset(tmp_path))
    assert dejavla.inspect(tmp_path)["faults"][-1].endswith(f"--skip-episodes {number}")
    assert dejavla.inspect(tmp_path, skip_episodes=number)["faults"] == []


@pytest.mark.parametrize(("chunk", "spoilt"), [("top/1.0.0.0", "1-2"), ("action/2.0", "2")])
def test_a_lost_chunk_is_not_taken_for_zeros(tmp_path, episodes, chunk, spoilt):
    path = formats.write_zarr(tmp_path, episodes)
    (path / "data" / chunk).unlink()
    assert dejavla.inspect(path)["faults"][-1].endswith(f"--skip-episodes {spoilt}")
    with pytest.raises(UserError, match="lacks"):
        cache_frames(open_dataset(path), ["top"], 8)


def test_the_cache_notices_a_rewritten_chunk(tmp_path, episodes):
    path = formats.write_zarr(tmp_path, episodes)
    before = cache_frames(open_dataset(path), ["top"], 8).read(range(30))
    shutil.copy2(path / "data/top/0.0.0.0", path / "data/top/1.0.0.0")
    np.testing.assert_array_equal(
        cache_frames(open_dataset(path), ["top"], 8).read(range(10, 20)), before[:10]
    )


def test_pickles_in_zarr_are_never_loaded(tmp_path, episodes):
    declaration = formats.write_zarr(tmp_path, episodes) / "data/state/.zarray"
    declaration.write_text(json.dumps(json.loads(declaration.read_text()) | {"filters": [{"id": "pickle"}]}))
    with pytest.raises(UserError, match="pickles, which are never loaded"):
        open_dataset(tmp_path / "replay.zarr")


@pytest.mark.parametrize("way", ["link", "virtual", "external"])
def test_hdf5_cannot_lead_to_other_files(tmp_path, episodes, way):
    (tmp_path / "set").mkdir()
    formats.write_aloha(tmp_path, episodes)
    elsewhere, shape = str(tmp_path / "episode_1.hdf5"), episodes[1].actions.shape
    with h5py.File(formats.write_aloha(tmp_path / "set", episodes) / "episode_1.hdf5", "r+") as file:
        del file["action"]
        if way == "link":
            file["action"] = h5py.ExternalLink(elsewhere, "action")
        elif way == "virtual":
            layout = h5py.VirtualLayout(shape, "f4")
            layout[:] = h5py.VirtualSource(elsewhere, "action", shape)
            file.create_virtual_dataset("action", layout)
        else:
            file.create_dataset("action", shape, "u1", external=[(elsewhere, 0, 1000)])
    with pytest.raises(UserError, match=r"of the dataset|outside the dataset"):
        open_dataset(tmp_path / "set")[1]


@pytest.mark.parametrize(
    "shapes",
    [
        {"action": (10**12, 8), "observations/qpos": (10**12, 8)},
        {"action": (9, 10**12), "observations/qpos": (9, 8)},
        {"action": (9, 8), "observations/qpos": (9, 8), "observations/images/top": (9, 10**6, 10**6, 3)},
    ],
)
def test_an_absurd_size_is_refused_before_it_is_read(tmp_path, shapes):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        for name, shape in shapes.items():
            file.create_dataset(name, shape, "u1", chunks=True)
    with pytest.raises(UserError, match="limit"):
        dejavla.inspect(tmp_path)


def test_an_unknown_layout_is_read_once_its_arrays_are_chosen(tmp_path, episodes):
    with h5py.File(tmp_path / "trajectory.h5", "w") as file:
        file["puppet/joints"], file["master/joints"] = episodes[0].states, episodes[0].actions
    with pytest.raises(UserError, match=r"--state among master/joints \(8\), puppet/joints \(8\)"):
        open_dataset(tmp_path)
    (episode,) = open_dataset(tmp_path, state="puppet/joints", action="master/joints")
    assert episode.fingerprint == episodes[0].fingerprint


def test_convert_resizes_and_never_touches_its_source_or_other_data_unasked(tmp_path, v3):
    for out in (v3.path, v3.path / "inside"):
        with pytest.raises(UserError, match="which is being read"):
            convert(v3.path, out, overwrite=True)
    out = convert(v3.path, tmp_path / "out", image_size=32)
    assert open_dataset(out)[3].frame("top", 0).shape == (32, 32, 3)
    with pytest.raises(UserError, match="--overwrite"):
        convert(v3.path, out)
    assert len(open_dataset(convert(v3.path, out, only_episodes=[1, 3], overwrite=True))) == 2
