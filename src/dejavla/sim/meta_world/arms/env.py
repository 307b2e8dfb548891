"""An arm, commanded by its joints, that carries Meta-World's hand in the Sawyer's place."""

from dataclasses import dataclass
from typing import Literal

import mujoco
import numpy as np
from gymnasium import spaces

from dejavla.schema import ActionDimension, Floats, Picture, Robot
from dejavla.sim.meta_world.arms.arm import Arm, Joints
from dejavla.sim.meta_world.env import MetaWorldEnv
from dejavla.sim.meta_world.scene import RATE
from dejavla.sim.rendering import render
from dejavla.sim.suite import chosen_cameras

CAMERAS = ("left", "front", "right", "corner2", "wrist")
_SECONDS = 2.5  # As long as MT10 gives the Sawyer.


@dataclass(frozen=True, kw_only=True)
class Embodiment:
    name: str  # Of its model's file.
    kind: Literal["absolute", "velocity"]  # Of its joint commands.
    fps: int  # Divides Meta-World's rate.
    cameras: str  # By default.
    gripper_open: float
    gripper_closed: float


class ArmEnv(MetaWorldEnv):
    def __init__(
        self, embodiment: Embodiment, task: str, *, image_size: int = 96, cameras: str | None = None
    ) -> None:
        self.arm = arm = Arm(embodiment.name)
        self._absolute = embodiment.kind == "absolute"
        commands = [
            ActionDimension(f"{name}_target", "absolute", anchor=joint)
            if self._absolute
            else ActionDimension(f"{name}_velocity", "velocity")
            for joint, name in enumerate(arm.joint_names)
        ]
        robot = Robot(
            cameras=chosen_cameras(cameras or embodiment.cameras, CAMERAS),
            state_names=(*arm.joint_names, "gripper_opening"),
            actions=(*commands, ActionDimension("gripper", "gripper")),
            fps=embodiment.fps,
        )
        super().__init__(task, robot, step_limit=round(_SECONDS * robot.fps), image_size=image_size)
        self._gripper = embodiment.gripper_open, embodiment.gripper_closed
        low, high = (arm.low, arm.high) if self._absolute else (-arm.top_speed, arm.top_speed)
        self._low = np.array([*low, min(self._gripper)], np.float32)
        self._high = np.array([*high, max(self._gripper)], np.float32)
        self.action_space = spaces.Box(self._low, self._high)
        self._substeps = RATE // embodiment.fps
        self._setpoint = arm.home  # Where the servos aim. The hand lags behind, and objects can hold it back.
        _redecorate(self.scene.model, arm.model)

    def lay_out(self, seed: int) -> None:
        super().lay_out(seed)
        self._setpoint = self.arm.joints_for(self.scene.hand_target, near=self.arm.home)

    def state(self) -> Floats:
        return np.array([*self._joints(), self.scene.state[3]], np.float32)

    def execute(self, action: Floats) -> bool:
        action = action.clip(self._low, self._high)
        motion = action[:-1] - self._setpoint if self._absolute else action[:-1] / self.robot.fps
        furthest = self.arm.top_speed / self.robot.fps
        goal = (self._setpoint + motion.clip(-furthest, furthest)).clip(self.arm.low, self.arm.high)
        opened, closed = self._gripper
        effort = 2 * (action[-1] - opened) / (closed - opened) - 1
        done = False
        for point in np.linspace(self.scene.hand_target, self.arm.hand_at(goal), self._substeps + 1)[1:]:
            done = done or self.scene.step(np.append(self.scene.displacement_to(point), effort))
        self._setpoint = self.arm.joints_for(self.scene.hand_target, near=goal)
        return done

    def scripted_action(self) -> Floats:
        scripted = self.scene.scripted_action()
        target = self.scene.displaced(self.scene.hand_target, self._substeps * scripted[:3])
        goal = self.arm.joints_for(target, near=self._setpoint)
        command = goal if self._absolute else (goal - self._setpoint) * self.robot.fps
        gripper = np.interp(scripted[3], (-1, 1), self._gripper)
        return np.array([*command, gripper], np.float32).clip(self._low, self._high)

    def picture(self, camera: str, size: int) -> Picture:
        self.arm.pose(self._joints())
        return render(self.scene.model, self.scene.data, camera, size, rig=(self.arm.model, self.arm.data))

    def _joints(self) -> Joints:
        return self.arm.joints_for(self.scene.state[:3].astype(np.float64), near=self._setpoint)


def _redecorate(scene: mujoco.MjModel, arm: mujoco.MjModel) -> None:
    """Hide the Sawyer but for its fingers, and paint those and the room in the arm's colours."""
    sawyer = scene.body_rootid == scene.body("base").id
    scene.site_rgba[sawyer[scene.site_bodyid], 3] = 0
    bodies = np.array([scene.body(body).name for body in scene.geom_bodyid])
    for part, colour in (
        (sawyer[scene.geom_bodyid], (0, 0, 0, 0)),
        (np.isin(bodies, ("leftclaw", "leftpad", "rightclaw", "rightpad")), arm.material("fingers").rgba),
        (bodies == "tablelink", arm.material("table").rgba),
        (bodies == "RetainingWall", arm.material("rim").rgba),
        (scene.geom("floor").id, arm.material("floor").rgba),
    ):
        scene.geom_matid[part], scene.geom_rgba[part] = -1, colour
