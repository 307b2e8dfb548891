"""A LIBERO task as a policy meets it: two cameras, eight numbers of state and an instruction."""

from typing import Any

import numpy as np
from gymnasium import spaces

from dejavla.errors import UserError
from dejavla.schema import ActionDimension, Floats, Picture, Robot
from dejavla.sim.libero.scene import RATE, Scene
from dejavla.sim.rendering import render
from dejavla.sim.seeds import episode_number
from dejavla.sim.suite import Expert, RobotEnv, chosen_cameras

# The two cameras, under the names that LIBERO's files and their conversions give them.
CAMERAS = {
    **dict.fromkeys(("image", "agentview", "agentview_image", "agentview_rgb"), "agentview"),
    **dict.fromkeys(
        ("image2", "wrist", "wrist_image", "eye_in_hand", "eye_in_hand_rgb", "robot0_eye_in_hand_image"),
        "robot0_eye_in_hand",
    ),
}
_AXES = ("x", "y", "z", "rx", "ry", "rz")


class LiberoEnv(RobotEnv):
    metadata = {**RobotEnv.metadata, "render_fps": RATE}  # noqa: RUF012

    def __init__(
        self, suite: str, task: str, *, step_limit: int, image_size: int = 256, cameras: str = "image,image2"
    ) -> None:
        if not isinstance(step_limit, int) or step_limit < 1:
            raise UserError(f"step_limit must be a positive number of steps, got {step_limit!r}.")
        robot = Robot(
            cameras=chosen_cameras(cameras, CAMERAS),
            state_names=(*(f"hand_{axis}" for axis in _AXES), "finger_1", "finger_2"),
            actions=(
                *(ActionDimension(f"delta_{axis}", "delta") for axis in _AXES),
                ActionDimension("gripper", "gripper"),  # -1 opens and +1 closes.
            ),
            fps=RATE,
        )
        self.scene = Scene(suite, int(task))
        super().__init__(robot, self.scene.instruction, step_limit, image_size)
        self.action_space = spaces.Box(-1, 1, (robot.action_dim,), np.float32)
        self._episode, self._steps = -1, 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._episode = self._episode + 1 if seed is None else episode_number(seed)
        self.scene.reset(self._episode, int(self.np_random.integers(2**32)))
        self._steps = 0
        return self.observe(self.scene.state), {}

    def step(self, action: Floats) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        success = self.scene.step(self.checked(action))
        self._steps += 1
        return self.outcome(self.scene.state, success, self._steps)

    def picture(self, camera: str, size: int) -> Picture:
        upright = render(self.scene.model, self.scene.data, CAMERAS[camera], size, as_robosuite=True)
        return upright[:, ::-1].copy()  # Mirrored, as in the datasets that VLAs are trained on.

    def expert(self) -> Expert:
        raise UserError("LIBERO has no scripted expert. Train on its published demonstrations.")
