"""LeRobot's own commands drive a served policy with memory, through the plugin that `install.sh` installs."""

import json
import os
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from small import SIZE, TASKS, observation_at, train_small, write_arm_dataset
from synthetic import random_recording, robot_for

import dejavla
from dejavla.schema import ActionDimension
from dejavla.serving import Server

PEER_PYTHON = os.environ.get("DEJAVLA_PEER_PYTHON", "")
pytestmark = pytest.mark.skipif(
    not PEER_PYTHON, reason="DEJAVLA_PEER_PYTHON does not name an interpreter with LeRobot"
)

JOINTS = ("waist.pos", "shoulder.pos", "elbow.pos", "gripper.pos")
EPISODES = [
    random_recording(
        n, 12, cameras=("image",), shape=(SIZE, SIZE), state_dim=4, action_dim=4, instruction=TASKS[n % 2]
    )
    for n in range(4)
]


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    actions = tuple(ActionDimension(joint, "absolute") for joint in JOINTS)
    robot = replace(robot_for(EPISODES[0]), state_names=JOINTS, actions=actions)
    data = write_arm_dataset(folder / "data", EPISODES, robot)
    return dejavla.load(train_small(data, folder / "run", method="history"))


@pytest.fixture(scope="module")
def url(policy):
    with Server(policy, port=0) as server:
        yield server.url


def run_peer(folder, *arguments):
    variables = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub"), "MUJOCO_GL": "egl", "PYTHONPATH": ""}
    subprocess.run([PEER_PYTHON, *arguments], env=os.environ | variables, cwd=folder, check=True)


@pytest.fixture(scope="module")
def driven(url, tmp_path_factory):
    folder = tmp_path_factory.mktemp("driven")
    pictures, states = zip(*[(it.pictures["image"], it.states) for it in EPISODES[:2]], strict=True)
    np.savez(folder / "episodes.npz", pictures=pictures, states=states)
    run_peer(folder, Path(__file__).with_name("drive_with_lerobot.py"), url, "episodes.npz", "out.npz")
    return np.load(folder / "out.npz")


def alone(policy, episode, seed, change_at=None):
    controller, actions = policy.start(TASKS[0], seed), []
    for step in range(len(episode)):
        if step == change_at:
            controller.instruct(TASKS[1])
        actions.append(controller.step(observation_at(episode, step)))
    return actions


def test_lerobot_rollout_sends_each_joint_the_action_of_a_local_controller(driven, policy):
    np.testing.assert_allclose(driven["sent"], alone(policy, EPISODES[0], seed=0), atol=1e-5)


def test_each_row_of_each_batch_is_an_episode_of_its_own(driven, policy):
    for number, actions in enumerate(driven["batched"]):
        expected = (
            alone(policy, EPISODES[0], 2 * number),
            alone(policy, EPISODES[1], 2 * number + 1, change_at=6),
        )
        np.testing.assert_allclose(actions.swapaxes(0, 1), expected, atol=1e-5)


def test_mistakes_get_lerobots_own_flags_as_remedies(driven):
    assert '{"observation.images.front": "observation.images.image"}' in str(driven["unmapped"])
    assert "--env.max_parallel_tasks=1" in str(driven["side_by_side"])


def test_lerobot_eval_completes_meta_world_episodes(url, tmp_path):
    with mock.patch.object(dejavla.Policy, "start", autospec=True, side_effect=dejavla.Policy.start) as start:
        run_peer(
            tmp_path,
            *("-m", "lerobot.scripts.lerobot_eval", "--policy.type=dejavla", f"--policy.url={url}"),
            *("--env.type=metaworld", "--env.task=reach-v3", "--output_dir=out"),
            *("--eval.n_episodes=2", "--eval.batch_size=2", "--eval.use_async_envs=false"),
            "--eval.max_episode_steps=6",  # LeRobot renders 480 px with shadows at every step.
            f"--policy.instruction={TASKS[1]}",
        )
    assert json.loads((tmp_path / "out/eval_info.json").read_text())["overall"]["n_episodes"] == 2
    assert [call.args[1:3] for call in start.call_args_list] == [(TASKS[1], 0), (TASKS[1], 1)]
