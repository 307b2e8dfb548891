"""LeRobot itself reads what dejavla writes. `install.sh` builds the environment that it runs in."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from small import TASKS
from synthetic import random_recording, robot_for
from wires import EPISODE, at, policy_with

import dejavla
from dejavla.data import write_dataset
from dejavla.data.lerobot import encoder, writer
from dejavla.schema import Segment

PEER_PYTHON = os.environ.get("DEJAVLA_PEER_PYTHON", "")


@pytest.mark.skipif(not PEER_PYTHON, reason="DEJAVLA_PEER_PYTHON does not name an interpreter with LeRobot")
def test_lerobot_reads_the_same_rows_pictures_and_tasks(tmp_path, monkeypatch):
    # Small limits, so that episodes both share files and spread over several.
    monkeypatch.setattr(encoder, "MAX_FILE_SECONDS", 1)
    monkeypatch.setattr(writer, "MAX_DATA_FILE_MB", 0.001)
    tasks = ["push the café's cup", "open the drawer", "push the café's cup", "wipe"]
    segments = (Segment(0, 4, "reach"), Segment(4, 20, "push"))
    episodes = [
        random_recording(
            n,
            20 + n,
            cameras=("top", "wrist"),
            shape=(24, 32),
            state_dim=1,
            instruction=task,
            segments=segments,
        )
        for n, task in enumerate(tasks)
    ]
    write_dataset(tmp_path / "data", episodes, robot_for(episodes[0], fps=30))

    script = Path(__file__).with_name("read_with_lerobot.py")
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    command = [PEER_PYTHON, script, tmp_path / "data", tmp_path / "read.npz"]
    subprocess.run(command, env=os.environ | offline, check=True)

    read = np.load(tmp_path / "read.npz")
    actions = np.concatenate([it.actions for it in episodes])
    np.testing.assert_array_equal(read["action"], actions)
    np.testing.assert_array_equal(
        read["observation.state"], np.concatenate([it.states[:, 0] for it in episodes])
    )
    assert read["task"].tolist() == [it.instruction for it in episodes for _ in range(len(it))]
    assert read["episode_index"].tolist() == [it.index for it in episodes for _ in range(len(it))]
    assert read["subtask"][3:5].tolist() == ["reach", "push"]
    for camera in ("top", "wrist"):
        pictures = np.concatenate([it.pictures[camera] for it in episodes])
        np.testing.assert_array_equal(read[f"observation.images.{camera}"], pictures.transpose(0, 3, 1, 2))
        np.testing.assert_allclose(
            read[f"observation.images.{camera}/mean"], np.full((3, 1, 1), 0.5), atol=0.02
        )
    np.testing.assert_array_equal(read["chunks"][18], actions[[18, 19, 19, 19]])
    np.testing.assert_allclose(read["action/q99"], np.quantile(actions, 0.99, axis=0), rtol=1e-5)


@pytest.mark.skipif(not PEER_PYTHON, reason="DEJAVLA_PEER_PYTHON does not name an interpreter with LeRobot")
def test_lerobot_reads_recorded_trials(tmp_path):
    actions = []
    for instruction, steps, success in [(TASKS[0], 5, False), (TASKS[1], 6, True)]:
        with dejavla.record(policy_with("flow"), tmp_path / "trials", instruction) as trial:
            actions += [trial.step(at(step)) for step in range(steps)]
            trial.finish(success)
    script = Path(__file__).with_name("read_with_lerobot.py")
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    subprocess.run([PEER_PYTHON, script, tmp_path / "trials", tmp_path / "read.npz"], check=True, env=offline)
    read = np.load(tmp_path / "read.npz")
    np.testing.assert_array_equal(read["action"], actions)
    np.testing.assert_array_equal(
        read["observation.images.top"][5:].transpose(0, 2, 3, 1), EPISODE.pictures["top"][:6]
    )
    assert read["task"].tolist() == [TASKS[0]] * 5 + [TASKS[1]] * 6
    assert read["next.success"].tolist() == [False] * 10 + [True]
