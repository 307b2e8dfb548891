"""Remember the identity of a thing that was seen once."""

from collections.abc import Iterable, Sequence
from itertools import product

import numpy as np

from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.parts import Spot
from dejavla.sim.memory.rules import Event, Place, Procedure
from dejavla.sim.memory.scenery import CUBE
from dejavla.sim.memory.skills import Skill, transfer, wait

_COLOURS = {**scenery.PRIMARIES, "yellow": scenery.YELLOW}
_SHAPES = {"cube": (CUBE, CUBE, CUBE), "bar": (0.013, 0.036, CUBE), "disc": (0.026, CUBE)}
OBJECTS = tuple(product(_COLOURS, _SHAPES))
_SLOTS = {f"slot{index}": x for index, x in enumerate((-0.144, -0.048, 0.048, 0.144))}
_SHELF_HEIGHT = 0.01
_SHUTTER_STEPS, _SHUTTER_TRAVEL = 3, 0.1
_LID_TRAVEL = 0.14
_BIN = 0.06  # Wide enough for open fingers.


def rules_for(slot: int) -> Procedure:
    return Procedure([Place(f"slot{slot}", "bin")], [Place(slot, slot) for slot in _SLOTS])


def _shapes(body: str, contact: str, height: float = 0) -> list[str]:
    """Every shape in one place. An episode shows one of them."""
    return [
        scenery.geom(size, scenery.WHITE, (0, 0, height), contact=contact, name=f"{body}_{shape}")
        for shape, size in _SHAPES.items()
    ]


class MatchSample(MemoryEnv[Procedure]):
    """The secret is the slot, counted from the left, whose candidate the sample matches."""

    name = "match_sample"
    sentence = "put the object that matches the sample in the bin"
    limit = 200
    secrets = tuple(range(len(_SLOTS)))
    ceiling = 1 / 4
    guess = 1 / 4
    symmetries = dict.fromkeys(_SLOTS, np.pi)

    def props(self) -> Iterable[str]:
        # The shutter and the lid touch nothing: they only move while the gripper is locked.
        yield scenery.fixture(
            "shelf",
            (-0.125, 0.065),
            scenery.geom((0.04, 0.04, _SHELF_HEIGHT / 2), scenery.BLACK, (0, 0, _SHELF_HEIGHT / 2)),
            scenery.geom((0.042, 0.042, 0.025), scenery.GREY, (0, 0, 0.025), contact="decal", name="shutter"),
            *_shapes("sample", "decal", _SHELF_HEIGHT + CUBE),
        )
        lid = scenery.geom((0.19, 0.056, 0.02), scenery.GREY, (0, 0, 0.02), contact="decal", name="lid")
        yield scenery.fixture("row", (0, -0.065), lid)
        walls = scenery.walls(_BIN, 0.01, scenery.PURPLE, centre=0.01)
        yield scenery.fixture("bin", (0.115, 0.08), scenery.decal((_BIN, _BIN), scenery.WHITE), *walls)
        yield scenery.countdown((0, 0.165), 0.36)
        for slot in _SLOTS:
            yield scenery.part(slot, *_shapes(slot, "shell"), scenery.square_foot())

    def arrange(self, layout: np.random.Generator) -> Procedure:
        self.candidates = [
            OBJECTS[index] for index in layout.choice(len(OBJECTS), len(_SLOTS), replace=False)
        ]
        self._shut_at = int(layout.integers(20, 30, endpoint=True))
        self.locked_until = self._shut_at + int(layout.integers(35, 50, endpoint=True))
        for slot, candidate in zip(_SLOTS, self.candidates, strict=True):
            self._dress(slot, *candidate)
        self._dress("sample", *self.candidates[self.secret])
        x, y = self.rig.place_of("row")
        self.spots = {slot: Spot(x + offset, y) for slot, offset in _SLOTS.items()}
        x, y = self.rig.place_of("bin")
        self.spots["bin"] = Spot(x, y, radius=_BIN)
        self.seat({slot: slot for slot in _SLOTS}, layout)
        return rules_for(self.secret)

    def _dress(self, body: str, colour: str, shape: str) -> None:
        for each in _SHAPES:
            self.rig.paint(f"{body}_{each}", _COLOURS[colour])
            self.rig.show(f"{body}_{each}", each == shape)

    def operate(self, events: list[Event]) -> list[Event]:
        shutter = np.interp(self.steps, (self._shut_at - _SHUTTER_STEPS, self._shut_at), (_SHUTTER_TRAVEL, 0))
        self.rig.slide("shutter", (shutter, 0, 0))
        lid = np.interp(self.steps, (self._shut_at, self.locked_until), (0, _LID_TRAVEL))
        self.rig.slide("lid", (0, -lid, 0))
        return events

    def right_skills(self) -> Sequence[Skill]:
        if self.steps < self._shut_at:
            return [wait(self._shut_at, "look at the sample")]
        if self.steps < self.locked_until:
            return [wait(self.locked_until, "wait for the lid to open")]
        full = "put the {} {} in the bin".format(*self.candidates[self.secret])
        return [transfer(f"slot{self.secret}", "bin", full, "put the match in the bin", recalls=True)]
