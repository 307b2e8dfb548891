"""Run by LeRobot's own interpreter: replay EPISODES.npz to the policy at URL, and save the actions as OUT.

First `lerobot-rollout` drives a mock robot. Then the plugin gets a batch, as `lerobot-eval` would give it.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from lerobot.policies.factory import get_policy_class, make_policy_config
from lerobot.robots import Robot, RobotConfig
from lerobot.scripts import lerobot_rollout

url, episodes, out = sys.argv[1:]
pictures, states = (np.load(episodes)[name] for name in ("pictures", "states"))  # [2 episodes, T, ...]
JOINTS = ("waist.pos", "shoulder.pos", "elbow.pos", "gripper.pos")
sent = []


@RobotConfig.register_subclass("replay")
@dataclass
class ReplayConfig(RobotConfig):
    pass


class Replay(Robot):
    """It lists its joints in another order than the data did, and calls its camera otherwise."""

    name, config_class = "replay", ReplayConfig
    is_connected = is_calibrated = True
    action_features = dict.fromkeys(reversed(JOINTS), float)
    observation_features = action_features | {"front": pictures.shape[2:]}
    connect = calibrate = configure = disconnect = lambda self: None

    def get_observation(self):
        if len(sent) == states.shape[1]:
            raise KeyboardInterrupt
        return dict(zip(JOINTS, states[0, len(sent)].tolist(), strict=True)) | {
            "front": pictures[0, len(sent)]
        }

    def send_action(self, action):
        sent.append([action[joint] for joint in JOINTS])
        return action


sys.argv[1:] = [
    *("--policy.type=dejavla", f"--policy.url={url}", "--robot.type=replay", "--task=lift the cup"),
    *("--fps=100", "--play_sounds=false", "--return_to_initial_position=false"),
    '--rename_map={"observation.images.front": "observation.images.image"}',
]
lerobot_rollout.main()


def batch_at(step, key="observation.image"):
    return {
        key: torch.from_numpy(pictures[:, step]).permute(0, 3, 1, 2) / 255,
        "observation.state": torch.from_numpy(states[:, step]),
        "task": ["lift the cup", "lift the cup" if step < 6 else "push the box"],
    }


policy = get_policy_class("dejavla")(make_policy_config("dejavla", url=url))
batched = []
for _ in range(2):
    policy.reset()
    batched.append([policy.select_action(batch_at(step)).numpy() for step in range(states.shape[1])])
with ThreadPoolExecutor(1) as pool:
    side_by_side = pool.submit(policy.select_action, batch_at(0)).exception()
try:
    policy.select_action(batch_at(0, key="observation.images.front"))
except Exception as error:
    np.savez(out, sent=sent, batched=batched, side_by_side=str(side_by_side), unmapped=str(error))
