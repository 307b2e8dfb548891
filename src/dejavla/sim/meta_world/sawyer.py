"""Meta-World's own robot: four numbers of state, and a hand that is steered directly."""

import numpy as np
from gymnasium import spaces

from dejavla.errors import UserError
from dejavla.schema import ActionDimension, Floats, Picture, Robot
from dejavla.sim.meta_world.env import MetaWorldEnv
from dejavla.sim.meta_world.scene import RATE
from dejavla.sim.rendering import render
from dejavla.sim.suite import chosen_cameras

# Meta-World's name for each. `image` is LeRobot's: a `corner2` that is moved to where `corner4` is.
CAMERAS = {"corner2": "corner2", "behindGripper": "behindGripper", "image": "corner4"}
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


class SawyerEnv(MetaWorldEnv):
    def __init__(
        self,
        task: str,
        *,
        step_limit: int,
        image_size: int = 96,
        control: str = "delta",
        cameras: str = "corner2,behindGripper",
        wording: str = "standard",
    ) -> None:
        if not isinstance(step_limit, int) or step_limit < 1:
            raise UserError(f"step_limit must be a positive number of steps, got {step_limit!r}.")
        if control not in CONTROLS:
            raise UserError(f"Meta-World has no control {control!r}. Choose from: {', '.join(CONTROLS)}.")
        robot = Robot(
            cameras=chosen_cameras(cameras, CAMERAS),
            state_names=("hand_x", "hand_y", "hand_z", "gripper_opening"),
            actions=CONTROLS[control],
            fps=RATE,
        )
        super().__init__(task, robot, step_limit=step_limit, image_size=image_size, wording=wording)
        self.action_space = spaces.Box(-1, 1, (4,), np.float32)  # Every workspace lies within a metre, too.
        self.control = control

    def state(self) -> Floats:
        return self.scene.state

    def execute(self, action: Floats) -> bool:
        if self.control == "absolute":
            action[:3] = self.scene.displacement_to(action[:3])
        return self.scene.step(action.clip(-1, 1))

    def scripted_action(self) -> Floats:
        action = self.scene.scripted_action()
        if self.control == "absolute":
            action[:3] = self.scene.displaced(self.scene.hand_target, action[:3])
        return action

    def picture(self, camera: str, size: int) -> Picture:
        picture = render(self.scene.model, self.scene.data, CAMERAS[camera], size)
        return picture if camera == "behindGripper" else picture[::-1, ::-1].copy()  # Mounted upside down.
