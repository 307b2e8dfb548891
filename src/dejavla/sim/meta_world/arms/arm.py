"""An arm's kinematics, from a MuJoCo model that is posed and drawn but never simulated.

Its file names a site `tip`, a mocap body `tool` that hangs level from the tip, the cameras, the colours of
the room as materials, and each joint's top speed as its user value.
"""

from pathlib import Path

import mujoco
import numpy as np
from numpy.typing import NDArray

from dejavla.sim.meta_world.scene import Position

Joints = NDArray[np.float64]  # [J], in radians or metres.
_TIP_ABOVE_HAND = np.array([0, 0, 0.15])
_NEWTON_STEPS = 30
_PRECISION = 1e-6  # Metres.


class Arm:
    def __init__(self, name: str) -> None:
        self.model = model = mujoco.MjModel.from_xml_path(str(Path(__file__).with_name(f"{name}.xml")))
        self.data = mujoco.MjData(model)
        self.joint_names = tuple(model.joint(joint).name for joint in range(model.njnt))
        self.low, self.high = model.jnt_range.T
        self.top_speed: Joints = model.jnt_user[:, 0]  # For each second.
        self.home: Joints = model.key("home").qpos
        self._tip = model.site("tip").id

    def hand_at(self, joints: Joints) -> Position:
        self.data.qpos = joints
        mujoco.mj_kinematics(self.model, self.data)
        return self.data.site_xpos[self._tip] - _TIP_ABOVE_HAND

    def joints_for(self, hand: Position, near: Joints) -> Joints:
        """The pose that puts the hand there with the least motion from `near`."""
        joints, jacobian = near, np.empty((3, self.model.nv))
        for _ in range(_NEWTON_STEPS):
            error = hand - self.hand_at(joints)
            if np.abs(error).max() < _PRECISION:
                break
            mujoco.mj_comPos(self.model, self.data)
            mujoco.mj_jacSite(self.model, self.data, jacobian, None, self._tip)
            damped = jacobian @ jacobian.T + 1e-4 * np.eye(3)  # A stretched arm would fling itself about.
            joints = (joints + jacobian.T @ np.linalg.solve(damped, error)).clip(self.low, self.high)
        return joints

    def pose(self, joints: Joints) -> None:
        """Get links, tool, cameras and lights ready to be drawn."""
        self.data.mocap_pos[0] = self.hand_at(joints)
        mujoco.mj_fwdPosition(self.model, self.data)
