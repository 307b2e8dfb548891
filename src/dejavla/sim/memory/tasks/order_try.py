"""Remember which tries failed, when each try is long."""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import permutations

import numpy as np

from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.rig import CLOSED
from dejavla.sim.memory.rules import Event, Trials, Try
from dejavla.sim.memory.scenery import CUBE, PRIMARIES
from dejavla.sim.memory.skills import Hand, Motion, Skill, wait

Order = tuple[str, ...]

ORDERS: tuple[Order, ...] = tuple(permutations(PRIMARIES))
_RAILS = {"rail0": (-0.11, 0.06), "rail1": (0, 0.06), "rail2": (0.11, 0.06)}
_TRAVEL = 0.04  # Towards the camera, so that the gripper does not hide the block that it pushes.
_LATCHED, _HOME = 0.036, 0.001
_STANDOFF = CUBE + scenery.FINGER[1] + 0.014  # From a block's centre to where the fingers come down.
_SHOWN_STEPS = 20
_VERDICT_STEPS = 3


def rules_for(shown: Order, secret: int) -> Trials[Order]:
    return Trials(ORDERS, [order for order in ORDERS if order != shown][secret], ruled_out=[shown])


class OrderTry(MemoryEnv[Trials[Order]]):
    """The secret is the working order's place among those of `ORDERS` that were not displayed."""

    name = "order_try"
    sentence = "push the blocks in a new order until the lamp turns green"
    limit = 600
    secrets = tuple(range(len(ORDERS) - 1))
    ceiling = guess = (5 / 6 + 20 / 36 + 60 / 216 + 120 / 1296 + 120 / 7776) / 5

    def props(self) -> Iterable[str]:
        for rail, at in _RAILS.items():
            slide = scenery.tag(
                "joint",
                name=rail,
                type="slide",
                axis=(0, -1, 0),
                range=(0, _TRAVEL),
                damping=5,
                armature=0.05,
            )
            block = scenery.geom((0.028, CUBE, CUBE), scenery.WHITE, (0, 0, CUBE), contact="shell", name=rail)
            track = scenery.decal((0.012, CUBE + _TRAVEL / 2), scenery.WHITE, (0, -_TRAVEL / 2))
            yield scenery.fixture(rail, at, track, scenery.tag("body", slide, block))
        cells = [
            scenery.decal((0.028, 0.028), scenery.BLACK, (0.064 * (cell - 1), 0), layer=2, name=f"cell{cell}")
            for cell in range(3)
        ]
        yield scenery.fixture("display", (-0.05, -0.09), scenery.decal((0.098, 0.034), scenery.WHITE), *cells)
        yield scenery.lamp((0.115, -0.09))
        yield scenery.countdown((0, -0.155), 0.32)

    def motors(self) -> Iterable[str]:
        return [scenery.motor(rail, stiffness=200, force=1.5) for rail in _RAILS]

    def arrange(self, layout: np.random.Generator) -> Trials[Order]:
        colours, self.shown = (ORDERS[index] for index in layout.integers(len(ORDERS), size=2))
        self._rails = dict(zip(colours, _RAILS, strict=True))
        for colour, rail in self._rails.items():
            self.rig.paint(rail, PRIMARIES[colour])
        self._entered: list[str] = []
        self._judged_at: int | None = None  # Set from a verdict until the blocks are back.
        # Here and after each verdict, a chunk's worth of steps passes between a clear display and a push.
        self.locked_until = _SHOWN_STEPS + self.longest_chunk
        return rules_for(self.shown, self.secret)

    @property
    def busy(self) -> bool:
        return self._judged_at is not None

    def operate(self, events: list[Event]) -> list[Event]:
        if self._judged_at is not None:
            self._return_blocks(self.steps - self._judged_at - _VERDICT_STEPS)
            return []
        for colour, rail in self._rails.items():
            if colour not in self._entered and self.rig.joint(rail) >= _LATCHED:
                self._entered.append(colour)
            self.rig.drive(rail, _TRAVEL if colour in self._entered else self.rig.joint(rail))
        if self.steps < _SHOWN_STEPS:
            self._display(self.shown, works=False)
        elif len(self._entered) < len(_RAILS):
            self._display(self._entered, works=None)
        else:
            order = tuple(self._entered)
            self._judged_at = self.steps
            self._display(order, works=self.rules.works(order))
            return [Try(order)]
        return []

    def _return_blocks(self, step: int) -> None:
        if step >= 0:
            self._display((), works=False)
        for rail in _RAILS:
            self.rig.drive(rail, float(np.interp(step, (0, self.longest_chunk - 1), (_TRAVEL, 0))))
        if step >= self.longest_chunk and all(self.rig.joint(rail) < _HOME for rail in _RAILS):
            self._entered, self._judged_at = [], None
            self._display((), works=None)

    def _display(self, colours: Sequence[str], works: bool | None) -> None:
        for cell in range(len(_RAILS)):
            self.rig.paint(f"cell{cell}", PRIMARIES[colours[cell]] if cell < len(colours) else scenery.BLACK)
        self.rig.paint("lamp", scenery.verdict(works))

    def measures(self) -> dict[str, float]:
        return {"tries": self.rules.tries}

    def right_skills(self) -> Sequence[Skill]:
        if self.steps < self.locked_until:
            return [wait(self.locked_until, "look at the wrong order")]
        return [self.enter(order) for order in self.rules.untried]

    def enter(self, order: Order) -> Skill:
        motion = partial(_push, rails=[self._rails[colour] for colour in order])
        return Skill(motion, "push {}, {}, then {}".format(*order), "try a new order", recalls=True)


def _push(hand: Hand, rails: Sequence[str]) -> Motion:
    rig = hand.rig
    for rail in rails:
        while rig.joint(rail) < _LATCHED:
            x, y = rig.place_of(rail) + hand.aim[:2]
            behind = np.array([x, y + _STANDOFF - rig.joint(rail), hand.env.grip_height, 0])
            across, along, above, _ = rig.pose - behind
            if abs(across) < 0.012 and -0.025 < along < 0.012 and above < 0.012:
                # Aimed past the stop, so that an imitator who falls short still latches the block.
                yield hand.towards(np.array([x, y - 0.025, behind[2], 0]), CLOSED)
            else:
                yield hand.over(behind, CLOSED)
