"""The frame cache gives what the episodes give, and decodes each picture once."""

import errno
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from formats import smooth_recording, write_aloha
from synthetic import random_recording

from dejavla import UserError
from dejavla.data import cache, cache_folder, cache_frames, open_dataset, resize


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DEJAVLA_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def decoded(monkeypatch):
    """Grows by one for each picture that is decoded."""
    calls = []
    monkeypatch.setattr(cache, "resize", lambda *arguments: calls.append(1) or resize(*arguments))
    return calls


def pack_files():
    return set(cache_folder().rglob("*px"))


def assert_holds(frames, episodes, cameras=("top",), size=8):
    steps = [(episode, step) for episode in episodes for step in range(len(episode))]
    expected = [[resize(episode.frame(camera, step), size) for camera in cameras] for episode, step in steps]
    np.testing.assert_array_equal(frames.read(np.arange(len(frames))), expected)


def test_rows_follow_the_given_order_and_subsets_decode_nothing(either, recordings, decoded):
    data, files = open_dataset(either.path), set(either.path.rglob("*"))
    assert_holds(cache_frames(data[:3], ["top"], 8), recordings[:3])
    assert_holds(cache_frames(data, ["top"], 8), recordings)
    again = open_dataset(either.path)
    assert_holds(cache_frames([again[n] for n in (3, 1, 3)], ["top"], 8), [recordings[n] for n in (3, 1, 3)])
    assert len(decoded) == sum(map(len, recordings))
    assert set(either.path.rglob("*")) == files


def test_recordings_cameras_and_sizes(monkeypatch):
    monkeypatch.setattr(cache, "MIN_PACK_BYTES", 4000)
    episodes = [random_recording(index, cameras=("a", "b"), shape=(12, 20)) for index in range(5)]
    for cameras, size in [(("b", "a"), 8), (("a",), 8), (("a", "b"), 24)]:
        assert_holds(cache_frames(episodes, cameras, size), episodes, cameras, size)
    episodes[0].pictures["a"][3] = 0
    assert_holds(cache_frames(episodes, ["a"], 8), episodes, ["a"])
    with pytest.raises(UserError, match="no camera 'c'"):
        cache_frames(episodes, ["c"], 8)


def test_read_takes_any_shape_and_returns_a_copy(recordings):
    frames = cache_frames(recordings, ["top"], 16)
    frames.read(np.array([10]))[:] = 0
    pictures = frames.read(np.array([[0, 10, 45], [9, 9, 1]]))
    assert pictures.shape == (2, 3, 1, 16, 16, 3)
    np.testing.assert_array_equal(pictures[0, 1, 0], recordings[1].frame("top", 0))
    assert cache_frames(recordings, [], 16).read(np.array([3, 4])).shape == (2, 0, 16, 16, 3)
    for row in (-1, 46):
        with pytest.raises(IndexError):
            frames.read(np.array([row]))


def test_changed_videos_and_spans_are_noticed(v3):
    cache_frames(open_dataset(v3.path), ["top"], 8)
    v3.set_spans([1, 0, 2.1, 3.3], [2, 1.1, 3.3, 4.6])
    assert_holds(cache_frames(open_dataset(v3.path), ["top"], 8), open_dataset(v3.path))
    other = random_recording(9, 46)
    v3.write_video(v3.video, other.pictures["top"])
    frames = cache_frames(open_dataset(v3.path), ["top"], 8)
    np.testing.assert_array_equal(frames.read(45)[0], resize(other.frame("top", 45), 8))


def test_a_change_is_noticed_though_size_and_modification_time_are_restored(tmp_path):
    episode = smooth_recording(0)
    path = write_aloha(tmp_path, [episode]) / "episode_0.hdf5"
    assert_holds(cache_frames(open_dataset(path), ["top"], 8), [episode])
    before = path.stat()
    episode.pictures["top"] //= 2
    time.sleep(0.02)  # A file system's clock ticks coarsely.
    write_aloha(tmp_path, [episode])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert_holds(cache_frames(open_dataset(path), ["top"], 8), [episode])


@pytest.mark.parametrize("kept_bytes", [0, 20, 5000])
def test_a_cut_cache_file_is_made_again(recordings, kept_bytes):
    cache_frames(recordings, ["top"], 8)
    os.truncate(*pack_files(), kept_bytes)
    assert_holds(cache_frames(recordings, ["top"], 8), recordings)


def test_runs_at_once_share_the_work(v3, recordings, decoded):
    with ThreadPoolExecutor(4) as runs:
        for frames in runs.map(lambda _: cache_frames(open_dataset(v3.path), ["top"], 8), range(4)):
            assert_holds(frames, recordings)
    assert len(decoded) == sum(map(len, recordings))


def test_a_killed_run_leaves_nothing_that_passes_for_frames(v3, recordings):
    script = """
import os, sys
from dejavla.data import cache, open_dataset
cache.resize = lambda *_: os._exit(9)
cache.cache_frames(open_dataset(sys.argv[1]), ["top"], 8)
"""
    assert subprocess.run([sys.executable, "-c", script, v3.path]).returncode == 9
    (draft,) = pack_files()
    assert_holds(cache_frames(open_dataset(v3.path), ["top"], 8), recordings)
    assert not draft.exists()


def test_the_least_recently_used_goes_first(monkeypatch, decoded):
    first, second, third = ([random_recording(index)] for index in range(3))
    cache_frames(first, ["top"], 64)
    cache_frames(second, ["top"], 64)
    for path in pack_files():
        os.utime(path, (0, 0))
    monkeypatch.setenv("DEJAVLA_CACHE_GB", str(2.5 * 12 * 64 * 64 * 3 / 1e9))
    for episodes in (first, third, first, third):
        cache_frames(episodes, ["top"], 64)
    assert (len(pack_files()), len(decoded)) == (2, 36)


def test_frames_that_are_in_use_outlast_the_cap(monkeypatch):
    monkeypatch.setenv("DEJAVLA_CACHE_GB", "1e-9")
    trained, held_out = [random_recording(0)], [random_recording(1)]
    mapped = cache_frames(trained, ["top"], 64)
    cache_frames(held_out, ["top"], 64)
    assert len(pack_files()) == 2
    for path in pack_files():  # As another run might.
        path.unlink()
    assert_holds(mapped, trained, size=64)


def test_clips_cached_one_by_one_are_gathered_into_few_files(monkeypatch, decoded):
    monkeypatch.setattr(cache, "MAX_OPEN_PACKS", 4)
    monkeypatch.setattr(cache, "MAX_NEW_PACKS", 2)
    episodes = [random_recording(index, 1) for index in range(10)]
    for episode in episodes:
        cache_frames([episode], ["top"], 8)
    for _ in range(2):
        assert_holds(cache_frames(episodes, ["top"], 8), episodes)
        assert len(decoded) == 10 + 8


def test_too_little_space_is_seen_before_decoding(monkeypatch, recordings, decoded):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match=r"GB are free.*DEJAVLA_CACHE"):
        cache_frames(recordings, ["top"], 8)
    assert not decoded


def test_a_disk_that_fills_meanwhile(monkeypatch, recordings):
    def refuse(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.raises(UserError, match=r"No space left.*DEJAVLA_CACHE"):
        cache_frames(recordings, ["top"], 8)
    assert not pack_files()
