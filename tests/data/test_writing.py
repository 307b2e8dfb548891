"""What is written reads back, and nothing is ever half written or lost."""

import dataclasses
import json
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from synthetic import DOT_ROBOT, dot_recording, random_recording, robot_for

from dejavla import UserError
from dejavla.data import infer_robot, open_dataset, write_dataset
from dejavla.data.lerobot import encoder, writer
from dejavla.schema import ActionDimension, Segment


@st.composite
def datasets(draw):
    shared = {
        "cameras": draw(st.sampled_from([(), ("top",), ("wrist.left", "tête 2")])),
        "shape": draw(st.tuples(st.integers(1, 33), st.integers(1, 33))),
        "state_dim": draw(st.integers(1, 3)),
        "action_dim": draw(st.integers(1, 3)),
    }
    episodes = []
    for index, length in enumerate(draw(st.lists(st.integers(1, 20), min_size=1, max_size=4))):
        bounds = sorted(draw(st.sets(st.integers(0, length), max_size=5)))
        segments = tuple(Segment(*ends, draw(st.sampled_from("ab"))) for ends in pairwise(bounds))
        text = draw(st.text(max_size=6))
        episodes.append(random_recording(index, length, instruction=text, segments=segments, **shared))
        finite = st.floats(allow_nan=False, allow_infinity=False, width=32)
        episodes[-1].actions = draw(arrays(np.float32, episodes[-1].actions.shape, elements=finite))
    return episodes, robot_for(episodes[0], draw(st.sampled_from([1, 10, 50 / 3, 29.97, 80, 500])))


@given(datasets(), st.booleans())
def test_round_trip(dataset, small_files):
    episodes, robot = dataset
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        if small_files:
            patch.setattr(encoder, "MAX_FILE_MB", 0)
            patch.setattr(writer, "MAX_DATA_FILE_MB", 0.0005)
        write_dataset(Path(folder), iter(episodes), robot)
        data = open_dataset(folder)
        assert infer_robot(data) == robot
        assert all("gap" in problem for problem in data.problems)
        for read, written in zip(data, episodes, strict=True):
            for field in ("index", "instruction", "fingerprint", "segments", "cameras"):
                assert getattr(read, field) == getattr(written, field)
            for camera in robot.cameras:
                np.testing.assert_array_equal(list(read.frames(camera)), written.pictures[camera])


def test_large_pictures_lose_little(tmp_path):
    episode = dot_recording(0, length=3, size=300)
    write_dataset(tmp_path, [episode], DOT_ROBOT)
    read = np.array(list(open_dataset(tmp_path)[0].frames("top")), int)
    assert np.abs(read - episode.pictures["top"]).mean() < 0.5


def test_stored_quantiles_are_those_of_all_rows(tmp_path):
    episodes = [random_recording(0, 900, cameras=()), random_recording(1, 100, cameras=())]
    episodes[0].actions[:, 0], episodes[1].actions[:, 0] = np.linspace(0, 10, 900), np.linspace(40, 50, 100)
    write_dataset(tmp_path, episodes, robot_for(episodes[0]))
    stats = json.loads((tmp_path / "meta/stats.json").read_text())
    assert stats["action"]["q99"][0] == pytest.approx(49, abs=0.1)


def test_declared_kinds_hold_until_the_rows_are_rewritten(tmp_path):
    actions = (ActionDimension("a", "absolute", 1), ActionDimension("b", "gripper"))
    robot = dataclasses.replace(DOT_ROBOT, actions=actions)
    write_dataset(tmp_path, map(dot_recording, range(3)), robot)
    assert infer_robot(open_dataset(tmp_path)) == robot

    path = tmp_path / "data/chunk-000/file-000.parquet"
    rows = pq.read_table(path)
    pq.write_table(rows.drop_columns("action").append_column("action", rows["observation.state"]), path)
    data = open_dataset(tmp_path)
    assert [it.anchor for it in infer_robot(data).actions] == [0, 1]
    assert "rows have changed" in data.problems[0]


def test_a_dataset_is_replaced_only_on_request(v3, recordings):
    episodes = iter(recordings[:1])
    with pytest.raises(UserError, match="already holds a dataset"):
        write_dataset(v3.path, episodes, robot_for(recordings[0]))
    write_dataset(v3.path, episodes, robot_for(recordings[0]), overwrite=True)
    assert len(open_dataset(v3.path)) == 1
    assert list(v3.path.parent.iterdir()) == [v3.path]
    assert not list(v3.path.glob(".*"))


def test_other_folders_are_never_replaced(tmp_path, recordings):
    def episodes():
        yield recordings[0]
        (tmp_path / "notes.txt").write_text("mine")

    for _ in ("the file appears while writing", "the file is already there"):
        with pytest.raises(UserError, match="is not a dataset"):
            write_dataset(tmp_path, episodes(), robot_for(recordings[0]), overwrite=True)
        assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_two_writers_cannot_share_a_name(tmp_path, recordings):
    def episodes():
        with pytest.raises(UserError, match="Another process is writing"):
            write_dataset(tmp_path / "data", recordings, robot_for(recordings[0]))
        yield recordings[0]

    write_dataset(tmp_path / "data", episodes(), robot_for(recordings[0]))
    assert len(open_dataset(tmp_path / "data")) == 1


def test_a_kill_keeps_the_old_dataset_and_the_next_write_tidies_up(v3, recordings):
    script = """
import os, sys
from dejavla.data import infer_robot, open_dataset, write_dataset
data = open_dataset(sys.argv[1])
episodes = (it if it.index < 2 else os._exit(9) for it in data)
write_dataset(sys.argv[1], episodes, infer_robot(data), overwrite=True)
"""
    assert subprocess.run([sys.executable, "-c", script, v3.path]).returncode == 9
    assert len(open_dataset(v3.path)) == 4
    write_dataset(v3.path, recordings[:1], robot_for(recordings[0]), overwrite=True)
    assert list(v3.path.parent.iterdir()) == [v3.path]
    assert not list(v3.path.glob(".*"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"states": np.zeros((12, 4), np.float32)}, "Give 3 numbers"),
        ({"actions": np.full((12, 2), np.nan, np.float32)}, "NaN in 'action'"),
        ({"pictures": {}}, "no camera 'top'"),
        ({"pictures": {"top": np.zeros((12, 8, 16, 3), np.uint8)}}, "one size"),
        ({"pictures": {"top": np.zeros((12, 16, 16, 3))}}, "float64 picture"),
        ({"segments": (Segment(0, 6, "a"), Segment(5, 12, "b"))}, "without overlap"),
    ],
)
def test_a_bad_episode_is_named_and_leaves_nothing(tmp_path, changes, message):
    episodes = [random_recording(0), dataclasses.replace(random_recording(7), **changes)]
    with pytest.raises(UserError, match=f"Episode 7 .*{message}"):
        write_dataset(tmp_path / "data", episodes, robot_for(episodes[0]))
    assert not list(tmp_path.iterdir())


def test_no_episodes(tmp_path):
    with pytest.raises(UserError, match="no episodes"):
        write_dataset(tmp_path / "data", [], DOT_ROBOT)


def test_overwriting_keeps_the_users_other_files(v3, recordings):
    (v3.path / "notes.txt").write_text("mine")
    write_dataset(v3.path, recordings[:1], robot_for(recordings[0]), overwrite=True)
    assert len(open_dataset(v3.path)) == 1
    assert (v3.path / "notes.txt").read_text() == "mine"


def test_the_working_directory_can_be_written_to(tmp_path, recordings, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_dataset(Path(), recordings, robot_for(recordings[0]))
    assert len(open_dataset(".")) == len(recordings)
    assert sorted(entry.name for entry in Path().iterdir()) == ["data", "meta", "videos"]
