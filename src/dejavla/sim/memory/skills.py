"""The expert's motions.

Each is a loop that reads the simulator and yields one action per control step, so it recovers from
whatever was executed instead. Its phase shows in the gripper's pose and opening, where a policy can see it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from dejavla.schema import Floats
from dejavla.sim.memory.parts import Part, scatter, wrap
from dejavla.sim.memory.rig import CLOSED, OPEN, Pose
from dejavla.sim.memory.scenery import BUTTON_TOP, BUTTON_TRAVEL, FINGER_TRAVEL

if TYPE_CHECKING:
    from dejavla.sim.memory.env import MemoryEnv

Motion = Iterator[Floats]

_SPEED, _YAW_SPEED = 0.017, 0.18  # Per step.
_GAIN = 0.5  # The share of the remaining way that one step covers.
_CLEARANCE = 0.055  # Above the grip height, for travel.
_FUNNEL = (0.005, 0.03)  # The misses at which the descent is complete and at which it begins.
_LEVER = 0.04  # Converts a miss in yaw to a distance.


class Hand:
    """Steers the gripper through one segment, with that segment's pace and errors in aim."""

    def __init__(self, env: "MemoryEnv[Any]", random: np.random.Generator) -> None:
        self.env = env
        self.rig = env.rig
        self.aim = scatter(random)
        self.park = env.park_pose(random)
        self._pace = random.uniform(0.8, 1.2)

    def miss(self, goal: Pose) -> float:
        """How far the gripper is from being straight above `goal`."""
        error = goal - self.rig.pose
        return max(float(np.hypot(*error[:2])), _LEVER * abs(error[3]))

    def at(self, goal: Pose, tolerance: float) -> bool:
        return max(self.miss(goal), abs(goal[2] - self.rig.pose[2])) < tolerance

    def towards(self, goal: Pose, fingers: float) -> Floats:
        """One step along the straight line to `goal`."""
        return self._action(goal - self.rig.pose, fingers)

    def over(self, goal: Pose, fingers: float) -> Floats:
        """One step along an arch to `goal`: up clear of the props, across, and down a funnel."""
        error = goal - self.rig.pose
        travel_height = self.env.grip_height + _CLEARANCE
        floor = np.interp(self.miss(goal), _FUNNEL, (min(goal[2], travel_height), travel_height))
        error[2] = max(floor, goal[2]) - self.rig.pose[2]
        freedom = np.interp(floor - self.rig.pose[2], (0.012, 0.035), (1, 0))
        return self._action(error, fingers, float(freedom))

    def onto(self, goal: Pose, fingers: float) -> Floats:
        """The whole of a short way in one step. Closing in by shares would betray where it came from."""
        return self._action((goal - self.rig.pose) / _GAIN, fingers)

    def still(self, fingers: float) -> Floats:
        return self._action(np.zeros(4), fingers)

    def grasp(self, grip: Pose) -> Floats:
        """One step towards closing the fingers at `grip`."""
        closing = self.rig.opening < 1.8 * FINGER_TRAVEL
        return self.over(grip, CLOSED if self.at(grip, 0.012 if closing else 0.005) else OPEN)

    def release(self) -> Motion:
        while self.rig.opening < 1.6 * FINGER_TRAVEL:
            yield self.still(OPEN)

    def _action(self, error: Pose, fingers: float, freedom: float = 1.0) -> Floats:
        move = _GAIN * error
        speed, yaw_speed = self._pace * _SPEED, self._pace * _YAW_SPEED
        move[:2] *= freedom * speed / max(speed, np.hypot(*move[:2]))
        move[2] = np.clip(move[2], -speed, speed)
        move[3] = freedom * np.clip(move[3], -yaw_speed, yaw_speed)
        # Rounded so that a joint which has nothing to do gets zeros, not the solver's noise.
        return np.array([*move[:3].round(5), move[3].round(4), fingers], np.float32)


@dataclass(frozen=True)
class Skill:
    """One segment of a demonstration."""

    motion: Callable[[Hand], Motion]
    full: str
    coarse: str = ""  # If it differs from the full label.
    recalls: bool = False  # Choosing it takes memory, so the expert parks first in either mode.
    moves: bool = True

    def label(self, level: str) -> str:
        return self.coarse if level == "coarse" and self.coarse else self.full


def transfer(part: str, spot: str, full: str, coarse: str = "", *, recalls: bool = False) -> Skill:
    return Skill(partial(_carry, name=part, spot=spot), full, coarse, recalls)


def press(button: str, full: str, coarse: str = "", *, recalls: bool = False) -> Skill:
    return Skill(partial(_press, button=button), full, coarse, recalls)


def wait(until: int, label: str) -> Skill:
    def motion(hand: Hand) -> Motion:
        while hand.env.steps < until:
            yield hand.still(OPEN)

    return Skill(motion, label, moves=False)


def _carry(hand: Hand, name: str, spot: str) -> Motion:
    part, target = hand.env.parts[name], hand.env.spots[spot]
    goal = np.array([target.x, target.y, hand.rig.resting_height(name), target.yaw]) + hand.aim
    while True:
        if hand.rig.fingers_on(name) < 2:
            yield hand.grasp(_grip_on(part, hand.env.grip_height))
            continue
        way = goal - part.pose
        way[3] = -hand.rig.pose[3] if part.symmetry is None else wrap(way[3], part.symmetry)
        end = hand.rig.pose + way
        if hand.at(end, 0.004):
            break
        yield hand.over(end, CLOSED)
    yield hand.onto(end, CLOSED)
    yield from hand.release()


def _grip_on(part: Part, height: float) -> Pose:
    x, y, _, yaw = part.pose
    return np.array([x, y, height + part.height, wrap(yaw, part.symmetry) if part.symmetry else 0.0])


def _press(hand: Hand, button: str) -> Motion:
    """Closed on the way down and open on the way up, so that the opening tells which way to go."""
    # Aimed past the button's stop, so that an imitator who falls short still presses it.
    goal = np.array([*hand.rig.place_of(button) + hand.aim[:2], BUTTON_TOP - BUTTON_TRAVEL - 0.005, 0])
    while (depth := hand.rig.joint(button)) < 0.8 * BUTTON_TRAVEL:
        # Once on the button, rising to correct the aim would press it twice.
        yield hand.towards(goal, CLOSED) if depth > 0.001 else hand.over(goal, CLOSED)
