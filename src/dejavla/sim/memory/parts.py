"""Loose parts, the spots where they belong, and the picks and placements that they undergo."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dejavla.sim.memory.rig import Pose, Rig
from dejavla.sim.memory.rules import Pick, Place
from dejavla.sim.memory.scenery import TABLE

NEAR = 0.025  # A part is on a spot within this distance, and picked once dragged as far.
LIFT = 0.01
_SCATTER, _YAW_SCATTER = 0.004, 0.04
_REST_STEPS = 3
_REST_SPEED = 0.01


def scatter(random: np.random.Generator) -> Pose:
    """The expert's error in aim. Parts start with the same, so that being neat does not mark them."""
    radius, angle = _SCATTER * np.sqrt(random.random()), random.uniform(0, 2 * np.pi)
    return np.array([radius * np.cos(angle), radius * np.sin(angle), 0, random.uniform(-1, 1) * _YAW_SCATTER])


def wrap(angle: float, period: float = 2 * np.pi) -> float:
    """The angle nearest to zero that differs by whole periods."""
    return (angle + period / 2) % period - period / 2


@dataclass(frozen=True)
class Spot:
    x: float
    y: float
    yaw: float = 0.0
    radius: float = NEAR
    yaw_tolerance: float = np.pi

    def errors(self, pose: Pose) -> tuple[float, float]:
        """The distance and the angle by which `pose` misses."""
        return float(np.hypot(pose[0] - self.x, pose[1] - self.y)), abs(wrap(pose[3] - self.yaw))

    def holds(self, pose: Pose) -> bool:
        distance, angle = self.errors(pose)
        return distance <= self.radius and angle <= self.yaw_tolerance


class Part:
    """Follows one part through an episode."""

    def __init__(self, rig: Rig, name: str, symmetry: float | None) -> None:
        self.name = name
        self.symmetry = symmetry  # The least turn that leaves it looking the same; None if it is round.
        self.spot: str | None = None  # Where it last came to rest.
        self.in_hand = False  # From a pick until it has come to rest again.
        self._rig = rig
        self._seat = np.zeros(4)
        self._steps_at_rest = 0

    @property
    def pose(self) -> Pose:
        return self._rig.part_pose(self.name)

    @property
    def height(self) -> float:
        """How far it is off the table."""
        return float(self.pose[2]) - self._rig.resting_height(self.name)

    @property
    def on_table(self) -> bool:
        return bool((np.abs(self.pose[:2]) <= TABLE).all())

    def seat(self, name: str, spot: Spot, offset: Pose) -> None:
        self._rig.put(self.name, spot.x + offset[0], spot.y + offset[1], spot.yaw + offset[3])
        self.spot, self.in_hand, self._seat = name, False, self.pose

    def watch(self, locate: Callable[["Part"], str | None]) -> Pick | Place | None:
        """Call once per control step. `locate` names the spot that a part at rest lies on."""
        if not self.in_hand:
            moved = self.pose - self._seat
            self.in_hand = moved[2] >= LIFT or np.hypot(*moved[:2]) >= NEAR
            self._steps_at_rest = 0
            return Pick(self.name) if self.in_hand else None
        resting = not self._rig.fingers_on(self.name) and self._rig.part_speed(self.name) < _REST_SPEED
        self._steps_at_rest = self._steps_at_rest + 1 if resting else 0
        if self._steps_at_rest < _REST_STEPS:
            return None
        self.spot, self.in_hand, self._seat = locate(self), False, self.pose
        return Place(self.name, self.spot)
