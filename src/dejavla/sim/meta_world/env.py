"""A Meta-World task as a policy meets it: two cameras, four numbers of state and an instruction."""

from typing import Any

import numpy as np
from gymnasium import spaces

from dejavla.errors import UserError
from dejavla.schema import ActionDimension, Floats, Picture, Robot, Segment
from dejavla.sim.meta_world.instructions import INSTRUCTIONS
from dejavla.sim.meta_world.scene import Scene
from dejavla.sim.rendering import render
from dejavla.sim.suite import Expert, RobotEnv

_GRIPPER = ActionDimension("gripper", "gripper")  # Effort: -1 opens and +1 closes.
CONTROLS = {
    # Centimetres per step, from -1 to 1.
    "delta": (*(ActionDimension(f"delta_{axis}", "delta") for axis in "xyz"), _GRIPPER),
    # Metres, in the frame of the state.
    "absolute": (
        *(ActionDimension(f"target_{a}", "absolute", anchor=i) for i, a in enumerate("xyz")),
        _GRIPPER,
    ),
}


class MetaWorldEnv(RobotEnv):
    metadata = {**RobotEnv.metadata, "render_fps": 80}  # noqa: RUF012

    def __init__(self, task: str, *, step_limit: int, image_size: int, control: str) -> None:
        if control not in CONTROLS:
            raise UserError(f"Meta-World has no control {control!r}. Choose from: {', '.join(CONTROLS)}.")
        robot = Robot(
            cameras=("corner2", "behindGripper"),
            state_names=("hand_x", "hand_y", "hand_z", "gripper_opening"),
            actions=CONTROLS[control],
            fps=self.metadata["render_fps"],
        )
        super().__init__(robot, INSTRUCTIONS[task], step_limit, image_size)
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)  # Every workspace lies within a metre, too.
        self.control = control
        self.scene = Scene(task)
        self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.scene.reset(int(self.np_random.integers(2**63)))
        self._steps = 0
        return self.observe(self.scene.state), {}

    def step(self, action: Floats) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        command = np.array(action, np.float32)
        if command.shape != (4,) or not np.isfinite(command).all():
            raise UserError(f"An action must be 4 finite numbers (x, y, z, gripper), got {action}.")
        if self.control == "absolute":
            command[:3] = self.scene.displacement_to(command[:3])
        success = self.scene.step(command.clip(-1, 1))
        self._steps += 1
        out_of_time = not success and self._steps >= self.step_limit
        info = {"success": success, "failure": "timeout"} if out_of_time else {"success": success}
        return self.observe(self.scene.state), float(success), success, out_of_time, info

    def picture(self, camera: str, size: int) -> Picture:
        picture = render(self.scene.model, self.scene.data, camera, size)
        return picture[::-1, ::-1].copy() if camera == "corner2" else picture  # It is mounted upside down.

    def expert(self) -> Expert:
        return _ScriptedExpert(self)


class _ScriptedExpert:
    """Meta-World's own script for the task, in the environment's control."""

    def __init__(self, env: MetaWorldEnv) -> None:
        self._env = env

    def act(self) -> Floats:
        scene = self._env.scene
        action = scene.scripted_action()
        if self._env.control == "absolute":
            action[:3] = scene.displaced(scene.hand_target, action[:3])
        return action

    def segments(self) -> tuple[Segment, ...]:
        return ()
