"""Episodes written as other recorders write them, without using the package."""

import json
import shutil
import zipfile
from io import BytesIO

import h5py
import numpy as np
import pytest
from PIL import Image

from dejavla.schema import Recording


def smooth_recording(index, length=12):
    """It fits every format: 8 joints whose next values are the action, and pictures that JPEG keeps."""
    random = np.random.default_rng(index)
    states = random.standard_normal((length, 8), np.float32)
    y, x = np.mgrid[:24, :32]
    pictures = [np.stack([5 * x + 60, 4 * y, 0 * x + 15 * step + index], -1) for step in range(length)]
    return Recording(
        index=index,
        instruction="open the drawer",
        states=states,
        actions=np.concatenate([states[1:], states[-1:]]),
        pictures={"top": np.array(pictures, np.uint8)},
    )


def opencv_jpeg(picture):
    """What cv2.imencode makes of an RGB array, which it takes for BGR."""
    Image.fromarray(picture[..., ::-1]).save(encoded := BytesIO(), "JPEG", quality=95, subsampling=0)
    return encoded.getvalue()


def write_robomimic(folder, episodes):
    with h5py.File(folder / "image.hdf5", "w") as file:
        for episode in episodes:
            demo = file.create_group(f"data/demo_{episode.index}")
            demo["actions"], demo["states"] = episode.actions, np.zeros((len(episode), 30))
            demo["obs/robot0_eef_pos"], demo["obs/robot0_gripper_qpos"] = np.hsplit(episode.states, [6])
            demo["obs/object"] = np.ones((len(episode), 5))
            demo["obs/top"], demo["next_obs/top"] = episode.pictures["top"], 0 * episode.pictures["top"]
            demo["obs/top_depth"] = np.ones((len(episode), 24, 32, 1), np.float32)
        file["data"].attrs["env_args"] = json.dumps({"env_kwargs": {"control_freq": 25}})
    return folder / "image.hdf5"


def write_isaac_lab(folder, episodes):
    with h5py.File(folder / "dataset.hdf5", "w") as file:
        for episode in episodes:
            demo = file.create_group(f"data/demo_{episode.index}")
            demo["actions"], demo["obs/actions"] = episode.actions, np.roll(episode.actions, 1, axis=0)
            demo["obs/joint_pos"], demo["initial_state/robot"] = episode.states, episode.states[:1]
            opaque = np.pad(episode.pictures["top"], [(0, 0)] * 3 + [(0, 1)], constant_values=255)
            demo.create_dataset("obs/top", data=opaque / np.float32(255), compression="gzip")
            demo.attrs["success"] = True
        file["data"].attrs["env_args"] = json.dumps({"sim_args": {"dt": 0.01, "decimation": 5}})
    return folder


def write_libero(folder, episodes):
    with h5py.File(folder / "KITCHEN_SCENE1_open_the_drawer_demo.hdf5", "w") as file:
        for episode in episodes:
            demo = file.create_group(f"data/demo_{episode.index}")
            # Each row's observation is taken after its action, and its picture is upside down.
            demo["actions"] = np.concatenate([episode.actions[:1] + 99, episode.actions])
            states, pictures = (
                np.concatenate([it, it[:1]]) for it in (episode.states, episode.pictures["top"])
            )
            demo["obs/ee_states"], demo["obs/gripper_states"] = np.hsplit(states.astype(np.float64), [6])
            demo["obs/joint_states"], demo["obs/top"] = states[:, :7], pictures[:, ::-1, ::-1]
        file["data"].attrs["problem_info"] = json.dumps({"language_instruction": '"open the drawer"'})
        file["data"].attrs["macros_image_convention"] = "opengl"
    return folder


def write_aloha(folder, episodes, compress=False):
    for episode in episodes:
        with h5py.File(folder / f"episode_{episode.index}.hdf5", "w") as file:
            file.attrs["sim"], pictures = False, episode.pictures["top"]
            file["action"], file["observations/qpos"] = episode.actions, episode.states
            file["observations/qvel"] = episode.states * 0
            if compress:
                encoded = np.array([opencv_jpeg(picture) for picture in pictures])
                pictures = encoded.view(np.uint8).reshape(len(encoded), -1)
                file.attrs["compress"], file["compress_len"] = True, [[float(len(it)) for it in encoded]]
            file["observations/images/top"] = pictures
    return folder


def write_mobile_aloha(folder, episodes):
    write_aloha(folder, episodes, compress=True)
    for episode in episodes:
        with h5py.File(folder / f"episode_{episode.index}.hdf5", "r+") as file:
            del file["action"]
            file["action"], file["base_action"] = np.hsplit(episode.actions, [6])
    return folder


def write_robotwin(folder, episodes):
    root = folder / "open_drawer/demo_clean"
    for part in ("data", "instructions", "video"):
        (root / part).mkdir(parents=True)
    for episode in episodes:
        with h5py.File(root / f"data/episode{episode.index}.hdf5", "w") as file:
            file["joint_action/vector"], file["joint_action/left_gripper"] = (
                episode.states,
                episode.states[:, 6],
            )
            file["observation/top/rgb"] = np.array([opencv_jpeg(it) for it in episode.pictures["top"]])
            file["observation/top/intrinsic_cv"] = np.ones((len(episode), 3, 3))
            file["pointcloud"] = np.empty((len(episode), 0))
        phrasings = {"seen": [episode.instruction, "pull it"], "unseen": ["kept for evaluation"]}
        (root / f"instructions/episode{episode.index}.json").write_text(json.dumps(phrasings))
        (root / f"video/episode{episode.index}.mp4").touch()
    return folder


def write_xpolicylab(folder, episodes):
    """RoboTwin's newer layout. Odd episodes hold true colours, and say so in each picture."""

    def marked_jpeg(picture):
        Image.fromarray(picture).save(
            encoded := BytesIO(), "JPEG", quality=95, subsampling=0, comment=b"XPL-RGB1"
        )
        return encoded.getvalue()

    (folder / "data").mkdir()
    parts = ["left_arm", "left_ee", "right_arm", "right_ee"]
    for episode in episodes:
        with h5py.File(folder / f"data/episode_{episode.index:07d}.hdf5", "w") as file:
            file["instructions"] = json.dumps([episode.instruction, "pull it"])
            file["additional_info/frequency"] = np.int32(15)
            for role, rows in (("state", episode.states), ("action", episode.actions)):
                file[f"{role}/left_ee_poses"] = np.ones((len(episode), 7))
                for part, values in zip(parts, np.hsplit(rows, [3, 4, 7]), strict=True):
                    file[f"{role}/{part}_joint_states"] = values
            encode = marked_jpeg if episode.index % 2 else opencv_jpeg
            file["vision/top/colors"] = np.array([encode(it) for it in episode.pictures["top"]])
            file["vision/top/shape"] = [24, 32, 3]
    return folder


def write_zarr(folder, episodes, version=2, channels_first=False):
    zarr = pytest.importorskip("zarr")
    group = zarr.open_group(folder / "replay.zarr", mode="w", zarr_format=version)
    pictures = np.concatenate([it.pictures["top"] for it in episodes])
    arrays = {
        "data/top": pictures.transpose(0, 3, 1, 2) if channels_first else pictures.astype(np.float32),
        "data/state": np.concatenate([it.states for it in episodes]),
        "data/action": np.concatenate([it.actions for it in episodes]),
        "meta/episode_ends": np.cumsum([len(it) for it in episodes]),
    }
    for name, values in arrays.items():
        group.create_array(name, data=values, chunks=(10, *values.shape[1:]))
    return folder / "replay.zarr"


def write_zarr_3(folder, episodes):
    return write_zarr(folder, episodes, version=3, channels_first=True)


def write_zarr_archive(folder, episodes):
    """With a JPEG 2000 file for each picture."""
    root = write_zarr(folder, episodes)
    shutil.rmtree(root / "data/top")
    pictures = np.concatenate([it.pictures["top"] for it in episodes])
    declared = {"zarr_format": 2, "shape": pictures.shape, "chunks": [1, *pictures.shape[1:]], "dtype": "|u1"}
    declared |= {"compressor": {"id": "imagecodecs_jpeg2k", "level": 50}, "filters": None}
    with zipfile.ZipFile(folder / "replay.zarr.zip", "w") as archive:
        for path in root.rglob("*"):
            archive.write(path, path.relative_to(root))
        archive.writestr("data/top/.zarray", json.dumps(declared | {"fill_value": 0, "order": "C"}))
        for row, picture in enumerate(pictures):
            Image.fromarray(picture).save(encoded := BytesIO(), "JPEG2000")
            archive.writestr(f"data/top/{row}.0.0.0", encoded.getvalue())
    return folder / "replay.zarr.zip"
