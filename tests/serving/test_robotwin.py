"""RoboTwin's simulator is stood in for by a recording. The loop is that of its `script/eval_policy.py`."""

import numpy as np
import pytest
from small import SIZE, observation_at, train_small, write_arm_dataset
from synthetic import random_recording, robot_for

import dejavla
from dejavla.client import robotwin


def recording(index, width, cameras=("head_camera", "cam_left_wrist")):
    return random_recording(index, 12, cameras=cameras, shape=(SIZE, SIZE), state_dim=width, action_dim=width)


def trained(folder, width, zeros=()):
    episodes = [recording(index, width) for index in range(3)]
    for episode in episodes:
        episode.states[:, zeros] = episode.actions[:, zeros] = 0
    data = write_arm_dataset(folder / "data", episodes, robot_for(episodes[0]))
    return dejavla.load(train_small(data, folder / "run", method="history"))


@pytest.fixture(scope="module")
def policy(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("robotwin"), 14)


class Replay:
    def __init__(self, episode, names=("head_camera", "left_camera")):
        self.episode, self.names, self.actions = episode, names, []

    def get_instruction(self):
        return np.str_(self.episode.instruction)

    def get_obs(self):
        seen = observation_at(self.episode, len(self.actions))
        cameras = {name: {"rgb": it} for name, it in zip(self.names, seen["images"].values(), strict=True)}
        return {"observation": cameras, "joint_action": {"vector": seen["state"].astype(np.float64)}}

    def take_action(self, action, action_type):
        assert action_type == "qpos"
        self.actions.append(action)

    def run(self, model):
        robotwin.reset_model(model)
        while len(self.actions) < len(self.episode):
            robotwin.eval(self, model, self.get_obs())
        return np.array(self.actions)


def test_each_episode_gets_the_actions_of_a_new_local_controller(serving, policy):
    model = robotwin.get_model({"url": serving(policy).url, "seed": 0})
    for seed in range(2):
        episode = recording(10 + seed, 14)
        local = policy.start(episode.instruction, seed)
        expected = [local.step(observation_at(episode, step)) for step in range(len(episode))]
        np.testing.assert_allclose(Replay(episode).run(model), expected, atol=1e-5)


def test_a_policy_from_rmbenchs_converted_data_has_its_grippers_last(serving, tmp_path):
    policy, episode = trained(tmp_path, 16, zeros=(6, 13)), recording(10, 14)
    action = Replay(episode).run(robotwin.get_model({"url": serving(policy).url}))[0]
    joints = episode.states[0]
    state = [*joints[:6], 0, *joints[7:13], 0, joints[6], joints[13]]
    wide = policy.start(episode.instruction).step(observation_at(episode, 0) | {"state": state})
    np.testing.assert_allclose(action, [*wide[:6], wide[14], *wide[7:13], wide[15]], atol=1e-5)


def test_sixteen_numbers_of_another_meaning_never_reach_the_joints(serving, tmp_path):
    simulator = Replay(recording(10, 14))
    with pytest.raises(dejavla.UserError, match="takes 14 joint targets"):
        simulator.run(robotwin.get_model({"url": serving(trained(tmp_path, 16)).url, "timeout": 30}))
    assert not simulator.actions


def test_another_camera_or_embodiment_is_named(serving, policy):
    settings = {"url": serving(policy).url}
    elsewhere = Replay(recording(10, 14), names=("front_camera", "left_camera"))
    with pytest.raises(dejavla.UserError, match="needs the camera 'head_camera'"):
        elsewhere.run(robotwin.get_model(settings))
    assert (
        len(elsewhere.run(robotwin.get_model(settings | {"cameras": {"head_camera": "front_camera"}}))) == 12
    )
    with pytest.raises(dejavla.UserError, match="takes 16 joint targets"):
        Replay(recording(10, 16)).run(robotwin.get_model(settings))
