"""Remember the stage of a procedure that ends as it began."""

from collections.abc import Iterable, Sequence

import numpy as np

from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.rules import Event, Pick, Place, Rules
from dejavla.sim.memory.skills import Skill, press, transfer

_TRAYS = {"left": (-0.12, 0.02), "middle": (0, 0.02), "right": (0.12, 0.02)}
_MOVES = 3


class Swap(Rules):
    """Any three moves that trade the cubes' trays will do."""

    def __init__(self, empty: str) -> None:
        super().__init__()
        first, second = (tray for tray in _TRAYS if tray != empty)
        self.trays = {"first": first, "second": second}  # By cube.
        self._goal = {"first": second, "second": first}

    def _judge(self, event: Event) -> None:
        match event:
            case Pick():
                if self.progress == _MOVES:
                    self.fail("wrong_count")
            case Place(cube, tray):
                if tray is None:
                    self.fail("dropped")
                elif tray not in self.trays.values():
                    self.trays[cube] = tray
                    self.progress += 1
                elif tray != self.trays[cube]:
                    self.fail("wrong_choice")
            case _ if self.progress < _MOVES:
                self.fail("wrong_count")
            case _:
                self.outcome = "success" if self.trays == self._goal else "wrong_choice"


class SwapCubes(MemoryEnv[Swap]):
    """The secret is the tray that starts empty."""

    name = "swap_cubes"
    sentence = "swap the two cubes using the empty tray, then press the button"
    limit = 280
    secrets = tuple(_TRAYS)
    ceiling = 27 / 256
    guess = 1 / 3
    symmetries = {"first": np.pi / 2, "second": np.pi / 2}  # noqa: RUF012

    def props(self) -> Iterable[str]:
        rim, floor = (
            scenery.decal((0.04, 0.04), scenery.CYAN),
            scenery.decal((0.033, 0.033), scenery.BLUE, layer=2),
        )
        for tray, at in _TRAYS.items():
            yield scenery.fixture(tray, at, rim, floor)
        yield scenery.button("button", (0, -0.11))
        for cube in self.symmetries:
            yield scenery.cube(cube, scenery.RED)

    def arrange(self, layout: np.random.Generator) -> Swap:
        rules = Swap(self.secret)
        self.mark_spots(*_TRAYS)
        self.seat(rules.trays, layout)
        return rules

    def right_skills(self) -> Sequence[Skill]:
        rules = self.rules
        if rules.progress == _MOVES:
            return [press("button", "press the button", recalls=True)]
        cube = "second" if rules.progress == 1 else "first"
        (empty,) = set(_TRAYS) - set(rules.trays.values())
        full = f"move the cube from the {rules.trays[cube]} tray to the {empty} tray"
        return [transfer(cube, empty, full, "move a cube to the empty tray", recalls=True)]
