"""Folders of ordinary videos."""

import shutil
from fractions import Fraction

import av
import numpy as np
import pytest

import dejavla
from dejavla.data import cache_frames, idle_starts, infer_robot
from dejavla.errors import UserError


def film(path, milliseconds, *, codec="libx264", shape=(32, 48), rotation=0, mirrored=False, rate=25):
    """Frame n is grey level 4 n, but for a red corner at the top left."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate, {"qmin": "1", "qmax": "1", "crf": "1"})
        stream.height, stream.width = shape
        stream.pix_fmt, stream.thread_count = "yuvj420p" if codec == "mjpeg" else "yuv420p", 1
        stream.codec_context.gop_size = 8
        if path.suffix.lower() in (".mov", ".mp4", ".mkv"):
            stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation, hflip=mirrored)
        for number, time in enumerate(milliseconds):
            picture = np.full((*shape, 3), 4 * number % 256, np.uint8)
            picture[:8, :8] = 255, 0, 0
            frame = av.VideoFrame.from_ndarray(picture, format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            file.mux(stream.encode(frame))
        file.mux(stream.encode(None))
    return path


def number_of(picture):
    return round(picture[16:, 16:].mean() / 4)


STEADY = range(0, 1200, 40)


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("IMG_1.MOV", "libx264"),
        ("a: é.mp4", "mpeg4"),
        ("a.mkv", "libx264"),
        ("a.webm", "libvpx-vp9"),
        ("a.avi", "mjpeg"),
        ("b.avi", "libx264"),
        ("00001.MTS", "libx264"),
        ("a.flv", "libx264"),
    ],
)
def test_each_container_gives_its_frames_in_any_order(tmp_path, name, codec):
    (episode,) = data = dejavla.open_dataset(film(tmp_path / name, STEADY, codec=codec))
    assert (data.fps, episode.states.shape, episode.actions.shape) == (25, (30, 0), (30, 0))
    assert [number_of(it) for it in episode.frames("video")] == list(range(30))
    assert [number_of(episode.frame("video", step)) for step in (17, 3, 29, 0)] == [17, 3, 29, 0]


@pytest.mark.parametrize(("rotation", "mirrored"), [(90, False), (-90, False), (180, False), (90, True)])
def test_a_turned_video_is_upright(tmp_path, rotation, mirrored):
    plain = dejavla.open_dataset(film(tmp_path / "plain.mp4", STEADY[:2]))[0].frame("video", 0)
    turned = film(tmp_path / "turned.mp4", STEADY[:2], rotation=rotation, mirrored=mirrored)
    expected = np.rot90(plain, rotation // 90)[:, :: -1 if mirrored else 1]
    np.testing.assert_array_equal(dejavla.open_dataset(turned)[0].frame("video", 0), expected)


def test_a_mixed_folder_runs_at_one_steady_rate(tmp_path):
    film(tmp_path / "clip 2.mp4", STEADY)
    film(tmp_path / "clip 10.mov", [0, 10, 20, 30, 40, 150, 160, 170, 180, 190, 200, 240], shape=(64, 32))
    film(tmp_path / "more/clip.mkv", STEADY[:20])
    (tmp_path / "clip 2.txt").write_text("\ufeffpour the café\r\n")
    (tmp_path / "._clip 2.mp4").write_bytes(b"left by a Mac")
    data = dejavla.open_dataset(tmp_path)
    assert [(len(it), it.instruction) for it in data] == [(30, "pour the café"), (7, ""), (20, "")]
    assert [number_of(it) for it in data[1].frames("video")] == [0, 4, 4, 5, 6, 10, 11]
    assert len({episode.fingerprint for episode in data}) == 3
    assert cache_frames(list(data), ["video"], 16).read([56]).shape == (1, 1, 16, 16, 3)
    assert idle_starts(data, infer_robot(data)) == [0, 0, 0]
    assert dejavla.inspect(tmp_path)["action_dim"] == 0


def test_a_copy_has_the_same_fingerprint(tmp_path):
    shutil.copy(film(tmp_path / "a.mp4", STEADY), tmp_path / "b.mp4")
    first, second = dejavla.open_dataset(tmp_path)
    assert first.fingerprint == second.fingerprint


@pytest.mark.parametrize(("name", "codec"), [("b.mp4", "libx264"), ("b.mkv", "mpeg4"), ("b.avi", "mjpeg")])
def test_a_cut_video_is_named(tmp_path, name, codec):
    film(tmp_path / "a.mp4", STEADY)
    cut = film(tmp_path / name, range(0, 6000, 40), codec=codec)
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size // 2])
    with pytest.raises(UserError, match=f"{name} is damaged"):
        list(dejavla.open_dataset(tmp_path))
