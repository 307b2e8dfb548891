"""One robot's place in a model that may serve several. A lone robot's values pass through as they are.

Axes: V cameras, S state width, A action width.
"""

import numpy as np

from dejavla.backbones import Inputs
from dejavla.backbones.fleet import Fleet, Nearest
from dejavla.backbones.scaling import Scaling
from dejavla.schema import Floats


class Seat:
    def __init__(self, fleet: Fleet, number: int, joint: Scaling) -> None:
        self._fleet, self._number, self._joint = fleet, number, joint
        self.robot = fleet.robots[number]
        self.scaling = joint.part(fleet.states[number], fleet.actions[number])

    def task(self, instruction: str, nearest: Nearest) -> int:
        return self._fleet.task(instruction, self._number, nearest)

    def joint_state(self, state: Floats) -> Floats:
        """[S], as methods see it."""
        return _placed(state, self._joint.state.centre, self._fleet.states[self._number])

    def joint_actions(self, actions: Floats) -> Floats:
        """[steps, A], as methods see them."""
        return _placed(actions, self._joint.action.centre, self._fleet.actions[self._number])

    def joint_pictures(self, pictures: np.ndarray) -> np.ndarray:
        """[V, ...] in their slots, with black in the others."""
        if len(self._fleet) == 1:
            return pictures
        slots = np.zeros((len(self._fleet.slots), *pictures.shape[1:]), pictures.dtype)
        slots[self._fleet.views[self._number]] = pictures
        return slots

    def folded_state(self, state: Floats) -> Floats:
        """[1, S], scaled, as the backbone reads it."""
        scaled = self._joint.state.apply(self.joint_state(state))
        return self._fleet.fold_states(scaled[None], np.array([self._number]))

    def mark(self, inputs: Inputs) -> Inputs:
        """A batch of one, with its robot's number and cameras."""
        return inputs.of_robots(self._fleet, np.array([self._number]))


def _placed(own: Floats, rest: Floats, places: slice) -> Floats:
    joint = np.tile(rest, (*own.shape[:-1], 1))
    joint[..., places] = own
    return joint
