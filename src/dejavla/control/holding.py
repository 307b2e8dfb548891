"""Holding still, which means something else for each kind of action."""

import numpy as np

from ..schema import Floats, Robot


def can_hold_still(robot: Robot) -> bool:
    return all(action.kind is not None for action in robot.actions)


def hold_still(robot: Robot, previous: Floats) -> Floats:
    """The action [..., A] that keeps the robot where the `previous` action [..., A] sent it.

    Zero would slam a position-controlled joint, and repeating a velocity would keep the joint moving.
    """
    relative = np.array([action.kind in ("delta", "velocity") for action in robot.actions])
    return np.where(relative, np.float32(0), previous)
