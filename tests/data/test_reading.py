"""Opening datasets: clean ones, untidy ones and broken ones."""

import json
import pickle
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from synthetic import random_recording

from dejavla import UserError
from dejavla.data import open_dataset


def assert_same(data, recordings):
    assert [it.index for it in data] == [it.index for it in recordings]
    for read, recorded in zip(data, recordings, strict=True):
        assert (read.instruction, read.fingerprint) == (recorded.instruction, recorded.fingerprint)
        np.testing.assert_array_equal(list(read.frames("top")), recorded.pictures["top"])


def test_every_version_gives_the_same_episodes(either, recordings):
    data = open_dataset(either.path)
    assert_same(data, recordings)
    assert_same(data[1::2], recordings[1::2])
    assert_same(pickle.loads(pickle.dumps(data[-2:])), recordings[-2:])
    assert (data.source, data.fps, data.cameras, data.problems) == (str(either.path), 10, ("top",), [])


def test_episodes_keep_their_numbers_and_missing_names_are_made_up(write_v2):
    recordings = [random_recording(index) for index in (1, 4, 11)]
    data = open_dataset(write_v2(recordings).path)
    assert_same(data, recordings)
    assert (data.state_names, data.action_names) == (
        ("state_0", "state_1", "state_2"),
        ("action_0", "action_1"),
    )


@pytest.mark.parametrize("column", ["task", "__index_level_0__"])
def test_tasks_are_a_column_or_an_unnamed_index(v3, recordings, column):
    tasks = pa.table({"task_index": [1, 0], column: ["task 1", "task 0"]})
    pq.write_table(tasks, v3.path / "meta/tasks.parquet")
    assert_same(open_dataset(v3.path), recordings)


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8-sig", "\r\n \r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_meta_files_as_editors_save_them(v2, recordings, encoding, end):
    for path in (v2.path / "meta").iterdir():
        path.write_bytes(path.read_text().replace("task ", "tâche ").replace("\n", end).encode(encoding))
    for recording in recordings:
        recording.instruction = recording.instruction.replace("task", "tâche")
    assert_same(open_dataset(v2.path), recordings)


def test_an_old_code_page_is_not_guessed(v2):
    (v2.path / "meta/tasks.jsonl").write_text('{"task_index": 0, "task": "tâche"}', encoding="cp1252")
    with pytest.raises(UserError, match=r"tasks\.jsonl is not UTF-8"):
        open_dataset(v2.path)


def test_shuffled_rows_are_put_in_order(v3, recordings):
    table = pq.read_table(v3.rows)
    pq.write_table(table.take(np.random.default_rng(0).permutation(len(table))), v3.rows)
    assert_same(open_dataset(v3.path), recordings)


def test_rows_outrank_declarations(v2, recordings):
    v2.edit_info(total_episodes=9, total_frames=10**6)
    (v2.path / "meta/episodes.jsonl").write_text('{"episode_index": 1, "length": 3, "tasks": ["task 1"]}')
    v2.set_columns(dict.fromkeys(["timestamp", "frame_index", "episode_index", "task_index"]))
    data = open_dataset(v2.path)
    assert_same(data, recordings)
    for words in ("total_episodes as 9", "total_frames", "same: episodes 0, 2, 3", "of rows (episode 1)"):
        assert words in " ".join(data.problems)


def test_rows_of_an_interrupted_recording_are_left_out(v3, recordings):
    path = v3.path / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path).slice(0, 3), path)
    data = open_dataset(v3.path)
    assert_same(data, recordings[:3])
    assert "left out: episode 3" in data.problems[0]


@pytest.mark.parametrize(
    ("name", "signs"), [("top", {"info": {"is_depth_map": True}}), ("top_depth", {"shape": [16, 16, 1]})]
)
def test_depth_is_not_read_as_colour(v2, name, signs):
    v2.edit_info(features={f"observation.images.{name}": {"dtype": "video", **signs}})
    data = open_dataset(v2.path)
    assert data.cameras == ()
    assert "depth" in data.problems[0]


def test_a_damaged_or_missing_file_of_rows_is_named(either):
    either.rows.write_bytes(either.rows.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{either.rows.name} is damaged"):
        open_dataset(either.path)
    either.rows.unlink()
    with pytest.raises(UserError, match=f"{either.rows.name} is missing"):
        open_dataset(either.path)


def test_an_absurd_length_is_refused(v2):
    (v2.path / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 1, "length": 10**12}))
    with pytest.raises(UserError, match="length of episode 1, and the limit"):
        open_dataset(v2.path)


def test_a_clone_without_its_large_files_is_told_to_fetch_them(v2):
    for path in (v2.video, v2.rows):
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9000\n")
        with pytest.raises(UserError, match=f"{path.name} is only a Git LFS pointer"):
            open_dataset(v2.path)[1].frame("top", 0)


def test_every_damaged_meta_file_is_named(either):
    for path in (either.path / "meta").rglob("*.*"):
        if path.name != "stats.json":
            whole = path.read_bytes()
            path.write_bytes(whole[:-9])
            with pytest.raises(UserError, match=f"{path.name} is damaged"):
                open_dataset(either.path)
            path.write_bytes(whole)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (
            {"action": [[0.0, 0.0]] * 10 + [[0.0, np.nan]]},
            "Episode 1 .* NaN in 'action' at step 10, dimension 1",
        ),
        (
            {"observation.state": [[1e300, 0.0, 0.0]] * 11},
            "Episode 1 .* infinite value in 'observation.state'",
        ),
        ({"action": [[0.0, None]] * 11}, "NaN in 'action'"),
        ({"action": [[0.0] * 3] * 11}, "3 numbers in 'action', where 2 were expected"),
        ({"action": [[0.0] * 2] * 9 + [[0.0], [0.0] * 3]}, "rows of 'action' differ in length"),
        ({"action": ["left"] * 11}, "'action' holds no numbers"),
        ({"action": None}, "no column 'action'"),
        ({"task_index": [7] * 11}, "Episode 1 .* uses task 7"),
    ],
)
def test_bad_rows_are_refused_when_their_episode_is_read(v2, columns, message):
    v2.set_columns(columns)
    data = open_dataset(v2.path)
    assert len(data[0]) == 10
    with pytest.raises(UserError, match=message):
        data[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codebase_version": "v4.0"}, r"'v4\.0', and dejavla reads v2\.0"),
        ({"storage_format": "lance"}, "lance"),
        ({"total_frames": 10**15}, "as total_frames, and the limit"),
        ({"total_episodes": 10**12}, "as total_episodes, and the limit"),
        ({"features": {"top": {"dtype": "video", "shape": [10**6, 10**6, 3]}}}, "of 'top', and the limit"),
        ({"features": {"action": {"dtype": "float32", "shape": [10**12]}}}, "of 'action', and the limit"),
        ({"data_path": "../v3/data/chunk-000/file-000.parquet"}, "inside the dataset's folder"),
        ({"video_path": "/videos/{video_key}.mp4"}, "inside the dataset's folder"),
        ({"video_path": "..\\{video_key}.mp4"}, "inside the dataset's folder"),
        ({"features": {"../../../top": {"dtype": "video"}}}, "inside the dataset's folder"),
    ],
)
def test_bad_declarations_are_refused(either, changes, message):
    either.edit_info(**changes)
    with pytest.raises(UserError, match=message):
        open_dataset(either.path)


@pytest.mark.parametrize(
    ("changes", "oddity"),
    [
        ({"fps": 0}, "no usable fps, and the timestamps make it 10. 10 is used"),
        ({"fps": 30}, "fps as 30, and the timestamps make it 10. 10 is used"),
        ({"video_path": "videos/{camera}.mp4"}, "gives video_path as"),
        ({"video_path": None}, "gives video_path as None"),
        ({"data_path": "data/train-{episode_index:05d}.parquet"}, "gives data_path as"),
        ({"codebase_version": "v2.0", "chunks_size": 1}, ""),
        ({"codebase_version": "v3.0"}, ""),
        ({"features": {"observation.images.top": {"dtype": "image", "shape": [480, 1]}}}, ""),
    ],
)
def test_wrong_declarations_with_one_sensible_reading(either, recordings, changes, oddity):
    either.edit_info(**changes)
    data = open_dataset(either.path)
    assert_same(data, recordings)
    assert data.fps == 10
    assert oddity in " ".join(data.problems)


def test_a_slow_recorder_keeps_the_rate_of_its_videos_and_is_reported(v3):
    v3.set_columns({"timestamp": pq.read_table(v3.rows)["timestamp"].to_numpy() * 2})
    data = open_dataset(v3.path)
    assert data.fps == 10
    assert "timestamps make it 5. 10 is used; --fps" in data.problems[0]


@pytest.mark.parametrize("name", ["tasks.jsonl", "episodes.jsonl"])
def test_one_lost_table_is_made_up_for_by_the_other(v2, recordings, name):
    (v2.path / "meta" / name).unlink()
    data = open_dataset(v2.path)
    assert_same(data, recordings)
    assert len(data.problems) == 1


def test_modality_names_slices_and_renames_cameras(v2, recordings):
    slices = {"arm": {"start": 0, "end": 2}, "grip": {"start": 2, "end": 3}}
    modality = {
        "state": slices,
        "action": {"move": {"start": 0, "end": 2, "absolute": False}, "lost": {"start": 2, "end": 9}},
        "video": {"front": {"original_key": "observation.images.top"}},
    }
    (v2.path / "meta/modality.json").write_text(json.dumps(modality), encoding="utf-16")
    data = open_dataset(v2.path, state=["state.grip", "state.arm[1]"])
    assert (data.cameras, data.state_names, data.relative_actions) == (("front",), ("grip", "arm_1"), {0, 1})
    np.testing.assert_array_equal(data[1].states, recordings[1].states[:, [2, 1]])
    assert "action.lost" in data.problems[0]


def test_odd_values_in_info_give_an_error_or_the_right_rows(either, recordings):
    whole = json.loads((either.path / "meta/info.json").read_text())
    for key in whole:
        for value in (None, -1, 1e400, "", "**/[", "{x.y}", [], {"a": 1}):
            either.edit_info(**whole | {key: value})
            try:
                fingerprints = [it.fingerprint for it in open_dataset(either.path)]
            except UserError:
                continue
            assert fingerprints == [it.fingerprint for it in recordings]


def test_wrong_cameras_and_steps(v3):
    episode = open_dataset(v3.path)[1]
    with pytest.raises(UserError, match=r"no camera 'side'\. Its cameras: 'top'"):
        episode.frame("side", 0)
    with pytest.raises(IndexError):
        episode.frame("top", len(episode))


class TestSources:
    @pytest.fixture(autouse=True)
    def hub(self, v2, tmp_path, monkeypatch):
        """Holds `lab/cups`, as links to files elsewhere, which is how the hub's cache keeps it."""

        def download(repo_id, repo_type):
            if (repo_id, repo_type) != ("lab/cups", "dataset"):
                raise OSError("404 Client Error\nRequest ID: 1")
            return shutil.copytree(
                v2.path, tmp_path / "snapshot", copy_function=lambda a, b: Path(b).symlink_to(a)
            )

        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.chdir(tmp_path)

    def test_a_hub_id(self, recordings):
        data = open_dataset("lab/cups")
        assert data.source == "lab/cups"
        assert_same(data, recordings)

    def test_a_hub_failure_is_one_message(self):
        with pytest.raises(UserError, match=r"lab/mugs is not a folder here.*\(404 Client Error\)"):
            open_dataset("lab/mugs")

    @pytest.mark.parametrize("path", ["cups", "./lab/cups", "/lab/cups", "a/lab/cups", "local/cups"])
    def test_a_mistyped_path_never_reaches_the_hub(self, tmp_path, path):
        (tmp_path / "local").mkdir()
        with pytest.raises(UserError, match="does not exist"):
            open_dataset(path)

    def test_a_folder_above_a_dataset_points_to_it(self, v2, tmp_path):
        with pytest.raises(UserError, match=f"inside it: {v2.path}"):
            open_dataset(tmp_path)


def test_a_bad_episode_that_is_taken_out_of_the_table_no_longer_stops_the_others(v3, recordings):
    actions = np.concatenate([recording.actions for recording in recordings])
    actions[-1] = np.nan
    v3.set_columns({"action": actions.tolist()})
    table = v3.path / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(table).slice(0, len(recordings) - 1), table)
    assert [episode.index for episode in open_dataset(v3.path)] == list(range(len(recordings) - 1))
