"""Remember one's own past action."""

from collections.abc import Iterable, Sequence

import numpy as np

from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.rules import Place, Press, Procedure
from dejavla.sim.memory.skills import Skill, press, transfer

_MATS = {"left": (-0.12, 0), "right": (0.12, 0)}
_OTHER = {"left": "right", "right": "left"}


def rules_for(occupied: str) -> Procedure:
    steps = Place("first", _OTHER[occupied]), Press("button"), Place("second", "centre")
    return Procedure(steps, [Place("first", "centre"), Place("second", occupied)])


class WhichMoved(MemoryEnv[Procedure]):
    """The secret is the mat that holds a puck at the start."""

    name = "which_moved"
    sentence = "move the centre puck to the empty mat, press the button, then move the other to the centre"
    limit = 200
    secrets = tuple(_MATS)
    ceiling = 1 / 8
    guess = 1 / 2
    symmetries = {"first": None, "second": None}  # noqa: RUF012

    def props(self) -> Iterable[str]:
        for mat, at in _MATS.items():
            yield scenery.mat(mat, at)
        yield scenery.mat("centre", (0, 0), scenery.GREEN)
        yield scenery.button("button", (0, -0.11))
        yield from map(scenery.puck, self.symmetries)

    def arrange(self, layout: np.random.Generator) -> Procedure:
        self.mark_spots("centre", *_MATS)
        self.seat({"first": "centre", "second": self.secret}, layout)
        return rules_for(self.secret)

    def right_skills(self) -> Sequence[Skill]:
        occupied, empty = self.secret, _OTHER[self.secret]
        plan = [
            transfer("first", empty, f"put the puck on the {empty} mat", "put the puck on the empty mat"),
            press("button", "press the button"),
            transfer(
                "second",
                "centre",
                f"move the {occupied} puck to the centre",
                "move the other puck to the centre",
                recalls=True,
            ),
        ]
        return [plan[self.rules.progress]]
