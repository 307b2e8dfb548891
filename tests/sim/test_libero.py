"""Most of these need LIBERO, which `make test-libero` installs."""

import json
import subprocess
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation
from small import train_small, write_arm_dataset
from synthetic import random_recording

import dejavla
from dejavla.evaluation.rollouts import Trial, roll_out
from dejavla.serving import Server
from dejavla.sim.catalog import find_tasks
from dejavla.sim.libero.scene import axis_angle
from dejavla.sim.seeds import Purpose, episode_number, episode_seed

needs_libero = pytest.mark.skipif(not find_spec("libero"), reason="LIBERO is not installed")


@pytest.fixture(scope="module")
def env():
    env = dejavla.make_env("libero-spatial/5", image_size=128)
    env.render_on_demand = True
    return env


@pytest.fixture(scope="module")
def run(env, tmp_path_factory):
    """A policy whose data names the cameras as openpi's does."""
    folder = tmp_path_factory.mktemp("libero")
    robot = replace(env.robot, cameras=("image", "wrist_image"))
    shapes = {"cameras": robot.cameras, "shape": (32, 32), "state_dim": 8, "action_dim": 7}
    episodes = [random_recording(n, 20, instruction=env.instruction, **shapes) for n in range(3)]
    data = write_arm_dataset(folder / "data", episodes, robot)
    return train_small(data, folder / "run", method="flow", chunk=32, execute=32)


@given(st.floats(0, 6.2), st.floats(-1, 1), st.floats(-1, 1))
def test_the_rotation_does_not_jump_at_half_a_turn(angle, y, z):
    vector = angle * np.array([1, y, z]) / np.linalg.norm([1, y, z])
    np.testing.assert_allclose(axis_angle(Rotation.from_rotvec(vector).as_quat()), vector, atol=1e-6)


def test_episodes_take_the_stored_starts_in_order_under_any_seed():
    seeds = [episode_seed(Purpose.EVALUATION, 9, "5", episode) for episode in range(50)]
    assert list(map(episode_number, seeds)) == list(range(50))


def test_without_libero_its_tasks_are_listed_and_its_source_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "libero.libero.envs", None)
    assert len(find_tasks("libero-spatial,libero-object,libero-goal,libero-10,libero-90")) == 130
    with pytest.raises(dejavla.UserError, match="Lifelong-Robot-Learning/LIBERO"):
        dejavla.make_env("libero-goal/0")


@needs_libero
def test_an_episode_equals_liberos_own_whatever_came_before(env, tmp_path):
    actions = np.random.default_rng(0).uniform(-1, 1, (10, 7)).astype(np.float32)
    env.reset(seed=0)
    for _ in range(10):
        env.step([0, 0, -1, 0, 0, 0, 1])
    env.reset(seed=3)
    for action in actions:
        observation, *_ = env.step(action)

    np.save(tmp_path / "actions.npy", actions)
    furniture = str(np.random.default_rng(3).integers(2**32))
    script = Path(__file__).with_name("libero_reference.py")
    subprocess.run(
        [sys.executable, script, "5", "3", furniture, "actions.npy", "out.npz"], cwd=tmp_path, check=True
    )
    reference = np.load(tmp_path / "out.npz")
    np.testing.assert_allclose(env.scene.data.qpos, reference["qpos"], atol=1e-9)
    np.testing.assert_allclose(observation["state"], reference["state"], atol=1e-6)
    for camera, picture in observation["images"].items():
        np.testing.assert_array_equal(picture, reference[camera])
    assert env.instruction == "pick up the black bowl on the ramekin and place it on the plate"


@needs_libero
def test_the_bowl_on_the_plate_is_a_success(env):
    env.reset(seed=0)
    assert env.step(np.zeros(7))[1:] == (0, False, False, {"success": False})
    bowl, plate = (env.scene.data.joint(f"{name}_1_joint0").qpos for name in ("akita_black_bowl", "plate"))
    bowl[:3] = plate[:3] + np.array([0, 0, 0.02])
    assert (1, True, False, {"success": True}) in [env.step(np.zeros(7))[1:] for _ in range(10)]


@needs_libero
def test_a_policy_runs_a_task_to_its_end(run):
    command = ["eval", run, "--env", "libero-spatial/5", "--episodes", "1", "--videos", "0", "--json"]
    result = json.loads(subprocess.check_output([sys.executable, "-m", "dejavla", *command]))
    assert result["tasks"]["5"]["failures"] == {"timeout": 1}


@needs_libero
def test_a_served_policy_runs_the_same_episode_to_its_end(run):
    (task,) = find_tasks("libero-spatial/5")
    trial = Trial(task=task, episode=0, seed=0, options={"image_size": 32, "cameras": "image,wrist_image"})
    with Server(run, port=0) as server:
        remote = roll_out(dejavla.connect(server.url), trial)
    assert (len(remote.actions), remote.failure) == (220, "timeout")
    np.testing.assert_allclose(remote.actions, roll_out(dejavla.load(run), trial).actions, atol=1e-4)
