"""Remember a former place."""

from collections.abc import Iterable, Sequence

import numpy as np

from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.rules import Event, Place, Press, Procedure
from dejavla.sim.memory.skills import Skill, press, transfer

# All are equally far from park and from the centre, so the first transfer's length does not tell them apart.
_MATS = {"left": (-0.115, 0), "right": (0.115, 0), "front": (0, -0.115), "back": (0, 0.115)}
_TOUCHING_HEIGHT = 0.001


def rules_for(mat: str) -> Procedure:
    return Procedure([Place("puck", "centre"), Press("button"), Place("puck", mat)], [Place("puck", mat)])


class PutBack(MemoryEnv[Procedure]):
    """The secret is the mat on which the puck starts."""

    name = "put_back"
    sentence = "move the puck to the centre, press the button, then put the puck back"
    limit = 200
    secrets = tuple(_MATS)
    ceiling = 1 / 16
    guess = 1 / 4
    symmetries = {"puck": None}  # noqa: RUF012

    def props(self) -> Iterable[str]:
        for mat, at in _MATS.items():
            yield scenery.mat(mat, at)
        yield scenery.mat("centre", (0, 0), scenery.GREEN)
        yield scenery.button("button", (0.125, -0.11))
        yield scenery.puck("puck")

    def arrange(self, layout: np.random.Generator) -> Procedure:
        self.mark_spots("centre", *_MATS)
        self.seat({"puck": self.secret}, layout)
        return rules_for(self.secret)

    def operate(self, events: list[Event]) -> list[Event]:
        puck = self.parts["puck"]
        if puck.in_hand and puck.height < _TOUCHING_HEIGHT:
            distances = [self.spots[mat].errors(puck.pose)[0] for mat in _MATS if mat != self.secret]
            if min(distances) < scenery.MAT_RADIUS + scenery.PUCK[0]:
                self.rules.fail("wrong_choice")
        return events

    def right_skills(self) -> Sequence[Skill]:
        mat = self.secret
        plan = [
            transfer("puck", "centre", "move the puck to the centre"),
            press("button", "press the button"),
            transfer("puck", mat, f"put the puck on the {mat} mat", "put the puck back", recalls=True),
        ]
        return [plan[self.rules.progress]]
