"""Remember which tries failed."""

from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.rig import CLOSED
from dejavla.sim.memory.rules import Event, Place, Press, Trials, Try
from dejavla.sim.memory.skills import Hand, Motion, Skill, press

Pair = tuple[int, int]

PAIRS: tuple[Pair, ...] = ((-1, -1), (-1, 1), (1, -1), (1, 1))
_CELLS = {"left": (-0.11, 0.02), "right": (0.11, 0.02)}
_DIRECTIONS = {-1: "clockwise", 1: "anticlockwise"}
_DETENT = np.pi / 4
_SETTLED = 0.05
_LAMP_STEPS = 6


class PolarityTry(MemoryEnv[Trials[Pair]]):
    """The secret is the working pair of signs, left then right; +1 is anticlockwise."""

    name = "polarity_try"
    sentence = "turn both cells and test them until the lamp turns green"
    limit = 540
    secrets = PAIRS
    ceiling = guess = (1 + 3 / 4 + 3 / 8 + 3 / 32) / 4

    def props(self) -> Iterable[str]:
        for cell, at in _CELLS.items():
            hinge = scenery.tag("joint", name=cell, range=(-0.9, 0.9), damping=0.006, armature=0.0001)
            bar = scenery.geom((0.012, 0.045, 0.015), scenery.ORANGE, (0, 0, 0.016), contact="shell")
            turntable = scenery.decal((0.058,), scenery.BLUE)
            yield scenery.fixture(cell, at, turntable, scenery.tag("body", hinge, bar, name=f"{cell}_cell"))
        yield scenery.button("test", (0, -0.11))
        yield scenery.lamp((0.12, -0.11))

    def motors(self) -> Iterable[str]:
        return [scenery.motor(cell, stiffness=0.15, force=0.04) for cell in _CELLS]

    def arrange(self, layout: np.random.Generator) -> Trials[Pair]:
        self._signs = dict.fromkeys(_CELLS, 0)  # The detent in which each cell was last left.
        self._tested_at: int | None = None  # Set while the lamp is lit.
        return Trials(PAIRS, self.secret)

    @property
    def busy(self) -> bool:
        return self._tested_at is not None or any(self._detent(cell) != self._signs[cell] for cell in _CELLS)

    def _detent(self, cell: str) -> int:
        return round(self.rig.joint(cell) / _DETENT)

    def operate(self, events: list[Event]) -> list[Event]:
        judged: list[Event] = []
        if Press("test") in events:
            pair = tuple(map(self._detent, _CELLS))
            judged.append(Try(pair))
            self._tested_at, self._works = self.steps, self.rules.works(pair)
            self._signs = dict.fromkeys(_CELLS, 0)
        elif self._tested_at is None:
            for cell in _CELLS:
                if self._detent(cell) != self._signs[cell] and not self.rig.fingers_on(f"{cell}_cell"):
                    self._signs[cell] = self._detent(cell)
                    judged.append(Place(cell, str(self._signs[cell])))
        elif self.steps >= self._tested_at + _LAMP_STEPS and all(
            abs(self.rig.joint(cell)) < _SETTLED for cell in _CELLS
        ):
            self._tested_at = None
        lit = self._tested_at is not None
        self.rig.paint("lamp", scenery.verdict(self._works if lit else None))
        for cell in _CELLS:
            self.rig.drive(cell, 0 if lit else self._detent(cell) * _DETENT)
        return judged

    def measures(self) -> dict[str, float]:
        return {"tries": self.rules.tries}

    def right_skills(self) -> Sequence[Skill]:
        """One skill for each untried pair that the try in progress can still become."""
        signs = tuple(self._signs.values())
        if signs in self.rules.untried:
            return [press("test", "press the test button")]
        pairs = [pair for pair in self.rules.untried if pair[0] == signs[0]]
        cell, index = ("right", 1) if pairs else ("left", 0)
        return [turn(cell, pair[index]) for pair in pairs or self.rules.untried]


def turn(cell: str, sign: int) -> Skill:
    motion = partial(_turn, cell=cell, angle=sign * _DETENT)
    return Skill(motion, f"turn the {cell} cell {_DIRECTIONS[sign]}", f"turn the {cell} cell", recalls=True)


def _turn(hand: Hand, cell: str, angle: float) -> Motion:
    rig = hand.rig
    while abs(angle - rig.joint(cell)) > _SETTLED:
        grip = np.array([*rig.place_of(cell), hand.env.grip_height, rig.joint(cell)])
        if rig.fingers_on(f"{cell}_cell") < 2 or rig.opening > 0.03:
            yield hand.grasp(grip)
        else:
            # Past the detent, so that the turn does not end in a crawl.
            grip[3] = rig.pose[3] + 1.1 * angle - rig.joint(cell)
            yield hand.towards(grip, CLOSED)
    yield from hand.release()
