"""The three functions through which the evaluators of RoboTwin and RMBench drive a served policy."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..control import Controller
from ..errors import UserError
from .remote import TIMEOUT, RemotePolicy, connect

# Where RMBench's LeRobot converter puts the simulator's 14 numbers among its 16.
_PADDED = [0, 1, 2, 3, 4, 5, 14, 7, 8, 9, 10, 11, 12, 15]
# The names that RoboTwin's newer files, and its conversions to ALOHA's format, give its cameras.
_SIMULATED = {
    "cam_head": "head_camera",
    "cam_high": "head_camera",
    "cam_left_wrist": "left_camera",
    "cam_right_wrist": "right_camera",
}


@dataclass
class Model:
    policy: RemotePolicy
    cameras: Mapping[str, str]  # The simulator's name for each of the policy's.
    execute: int | None
    seed: int  # Of the next episode's noise.
    controller: Controller | None = None


def get_model(usr_args: Mapping[str, Any]) -> Model:
    """Reads `url`, `timeout`, `robot`, `cameras`, `execute` and `seed` from the evaluator's settings."""
    url, timeout = usr_args.get("url") or "ws://localhost:8000", usr_args.get("timeout") or TIMEOUT
    policy = connect(url, robot=usr_args.get("robot"), timeout=timeout)
    names = {**_SIMULATED, **(usr_args.get("cameras") or {})}
    cameras = {camera: names.get(camera, camera) for camera in policy.cameras}
    return Model(policy, cameras, usr_args.get("execute"), seed=100_000 * int(usr_args.get("seed") or 0))


def reset_model(model: Model) -> None:
    if model.controller is not None:
        model.controller.close()
    model.controller = None


def eval(task_env: Any, model: Model, observation: Mapping[str, Any]) -> None:
    """Run one action. The evaluator then looks again, so memory meets every step exactly once."""
    seen = observation["observation"]
    if missing := [camera for camera, name in model.cameras.items() if name not in seen]:
        raise UserError(
            f"The policy needs the camera {missing[0]!r}, and the simulator has {list(seen)}. "
            f"Map it in the settings, as in `cameras: {{{missing[0]}: head_camera}}`."
        )
    if model.controller is None:
        model.controller = model.policy.start(
            str(task_env.get_instruction()), model.seed, execute=model.execute
        )
        model.seed += 1
    joints = np.asarray(observation["joint_action"]["vector"])
    padded = (len(joints), model.policy.state_dim, model.policy.action_dim) == (14, 16, 16)
    state = joints
    if padded:
        state = np.zeros(16)
        state[_PADDED] = joints
    elif model.policy.action_dim != len(joints):
        raise _another_robot(model, joints)
    images = {camera: seen[name]["rgb"] for camera, name in model.cameras.items()}
    action = model.controller.step({"images": images, "state": state})
    # Two poses, or two arms of 7 joints, also make 16 numbers. Those have no zeros between the arms.
    if padded and not np.allclose(np.delete(action, _PADDED), 0, atol=1e-3):
        raise _another_robot(model, joints)
    task_env.take_action(action[_PADDED] if padded else action, action_type="qpos")


def _another_robot(model: Model, joints: np.ndarray) -> UserError:
    return UserError(
        f"The policy gives {model.policy.action_dim} numbers, and this robot takes {len(joints)} joint "
        "targets. Train on recordings of the same embodiment."
    )
