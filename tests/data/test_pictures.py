"""Each step gets its own picture, or an error that names the file."""

import shutil
import subprocess
import sys
from io import BytesIO

import numpy as np
import pytest
from PIL import Image
from synthetic import random_recording, robot_for

from dejavla import UserError
from dejavla.data import cache_frames, inspect, open_dataset, resize, write_dataset


def numbered_pictures(count):
    """Each shows its own number in binary, as 16 black or white rows."""
    bits = (np.arange(count)[:, None] >> np.arange(16) & 1).astype(np.uint8) * 255
    return np.ascontiguousarray(np.broadcast_to(bits[:, :, None, None], (count, 16, 16, 3)))


def number_in(picture):
    return int((picture.mean(axis=(1, 2)) > 127) @ (1 << np.arange(16)))


def test_exact_frames_deep_in_a_long_shared_video(tmp_path, v3):
    episodes = [random_recording(index, 287, cameras=()) for index in range(50)]
    write_dataset(v3.path, episodes, robot_for(episodes[0], fps=30), overwrite=True)
    template = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
    v3.edit_info(video_path=template, features={"observation.images.top": {"dtype": "video"}})
    # Frames stored out of order, and times summed in float32.
    reordered = {"crf": "10", "x264-params": "keyint=40:bframes=3:b-adapt=0:open-gop=1:scenecut=0"}
    v3.write_video(v3.video, numbered_pictures(50 * 287), 30, codec=reordered)
    files = {f"videos/observation.images.top/{name}_index": [0] * 50 for name in ("chunk", "file")}
    v3.set_columns(files, "meta/episodes/chunk-000/file-000.parquet")
    bounds = np.cumsum([0] + [287 / 30] * 50, dtype=np.float32).tolist()
    v3.set_spans(bounds[:-1], bounds[1:])

    data = open_dataset(v3.path)
    for episode in reversed(data):
        for step in (286, 0, 1, 100):
            assert number_in(episode.frame("top", step)) == 287 * episode.index + step
    assert [number_in(it) for it in data[49].frames("top")] == list(range(49 * 287, 50 * 287))


def test_equal_counts_pair_by_index_whatever_the_times(v2):
    v2.write_video(v2.video, numbered_pictures(11), ticks=[0, 1, 2, 7, 8, 9, 15, 16, 30, 31, 32])
    v2.set_columns({"timestamp": np.arange(11) * 0.17})
    data = open_dataset(v2.path)
    assert [number_in(it) for it in data[1].frames("top")] == list(range(11))
    assert "drift" in data.problems[0]
    assert "(episode 1)" in data.problems[0]


@pytest.mark.parametrize(
    ("frames", "fps", "expected"), [(33, 30, list(range(0, 33, 3))), (10, 10, [*range(10), 9])]
)
def test_unequal_counts_pair_by_time_and_say_so(v2, frames, fps, expected):
    v2.write_video(v2.video, numbered_pictures(frames), fps)
    assert [number_in(it) for it in open_dataset(v2.path)[1].frames("top")] == expected
    assert "paired by time (episode 1)" in inspect(v2.path)["problems"][0]


def assert_named_early(folder, message):
    """Both the summary and the cache name the fault, before training could meet it."""
    assert any(folder.video.name in it and message in it for it in inspect(folder.path)["problems"])
    with pytest.raises(UserError, match=f"Episode \\d, camera 'top': .*{folder.video.name} {message}"):
        cache_frames(open_dataset(folder.path), ["top"], 8)


def test_an_episode_past_the_end_of_its_video(v3):
    v3.set_spans([0, 15, 2.1, 3.3], [1, 16.1, 3.3, 4.6])
    assert_named_early(v3, "is too short")


def test_spans_that_lost_their_offsets_in_a_merge(v3):
    v3.set_spans([0, 0, 0, 0], [1, 2.1, 3.3, 4.6])
    assert_named_early(v3, "is said to hold the episode from 0.00 s")


def test_a_short_video(v2):
    v2.write_video(v2.video, numbered_pictures(8))
    assert_named_early(v2, "is too short")


@pytest.mark.parametrize("container", [{}, {"movflags": "faststart"}])
def test_a_video_cut_in_half(either, container):
    either.write_video(either.video, random_recording(0, 46).pictures["top"], container=container)
    either.video.write_bytes(either.video.read_bytes()[: either.video.stat().st_size // 2])
    assert_named_early(either, "is damaged")


def test_a_video_with_a_hole(v3):
    whole = v3.video.read_bytes()
    v3.video.write_bytes(whole[:9000] + bytes(4000) + whole[13000:])
    with pytest.raises(UserError, match=r"file-000\.mp4 is damaged"):
        cache_frames(open_dataset(v3.path), ["top"], 8)


def test_a_playlist_under_the_name_of_a_video_is_not_followed(v2):
    v2.video.write_text("ffconcat version 1.0\nfile episode_000000.mp4\n")
    assert_named_early(v2, "is damaged")


def test_one_missing_video(v2):
    v2.video.unlink()
    data = open_dataset(v2.path)
    missing, remedy = inspect(v2.path)["faults"]
    assert missing.startswith("The video of camera 'top' is missing for episode 1,")
    assert remedy.endswith("--skip-episodes 1")
    with pytest.raises(UserError, match=r"Episode 1, camera 'top': .*000001\.mp4 is missing"):
        cache_frames(data, ["top"], 8)


def test_pictures_inside_parquet(v3, recordings):
    cells = []
    for picture in np.concatenate([it.pictures["top"] for it in recordings]):
        Image.fromarray(picture).save(encoded := BytesIO(), "PNG")
        cells.append({"bytes": encoded.getvalue(), "path": "absent.png"})
    cells[3]["bytes"] = cells[3]["bytes"][:100]
    v3.set_columns({"observation.image": cells})
    v3.edit_info(features={"observation.image": {"dtype": "image"}}, video_path=None)
    data = open_dataset(v3.path)
    for index in (3, 1, 2):
        np.testing.assert_array_equal(list(data[index].frames("image")), recordings[index].pictures["top"])
    with pytest.raises(UserError, match=r"file-000\.parquet is damaged \(the picture in row 3"):
        data[0].frame("image", 3)


def test_hundreds_of_videos_need_few_open_files(write_v2):
    folder = write_v2([random_recording(index, 2) for index in range(200)])
    script = """
import random, resource, sys
from dejavla.data import cache, cache_frames, open_dataset
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
cache.cpu_count = lambda: 4
data = open_dataset(sys.argv[1])
frames = cache_frames(data, ["top"], 16)
for index in random.Random(0).sample(range(200), 200) * 2:
    assert (data[index].frame("top", 1) == frames.read(2 * index + 1)[0]).all()
"""
    subprocess.run([sys.executable, "-c", script, folder.path], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads its memory from /proc.")
def test_memory_levels_off_however_many_videos_are_read(write_v2, tmp_path):
    """A decoder that stayed open for each video would keep its pictures."""
    folder = write_v2([random_recording(index, 2) for index in range(100)])
    folder.write_video(tmp_path / "large.mp4", np.zeros((2, 480, 640, 3), np.uint8))
    for video in folder.path.rglob("*.mp4"):
        shutil.copy(tmp_path / "large.mp4", video)
    script = """
import random, re, sys
from dejavla.data import open_dataset
data, held = open_dataset(sys.argv[1]), []
for index in random.Random(0).sample(range(100), 100) * 2:
    data[index].frame("top", 1)
    held.append(int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]))
assert max(held) - held[15] < 40_000, (held[15], max(held))
"""
    subprocess.run([sys.executable, "-c", script, folder.path], check=True)


def test_resize_stretches_and_averages():
    stripes = np.zeros((480, 640, 3), np.uint8)
    stripes[:, ::2, 0], stripes[:240, :, 2] = 255, 200
    small = resize(stripes, 96)
    assert small.shape == (96, 96, 3)
    assert np.abs(small[:, :-1, 0].astype(int) - 128).max() < 24
    assert (small[:47, :, 2] == 200).all()
    assert (small[49:, :, 2] == 0).all()
    assert resize(small, 96) is small
    np.testing.assert_array_equal(resize(stripes[::-1], 96), resize(stripes[::-1].copy(), 96))
