"""Remember three pairs of colour and place."""

from collections.abc import Iterable, Sequence
from itertools import permutations

import numpy as np

from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.parts import Part
from dejavla.sim.memory.rules import Event, Pick, Place, Procedure
from dejavla.sim.memory.scenery import PRIMARIES
from dejavla.sim.memory.skills import Skill, transfer

_COLUMNS = {"left": -0.115, "middle": 0.0, "right": 0.115}
_ROW = 0.107  # From the cubes to the back row and to the discard row.
_INSIDE, _CUP_HEIGHT = 0.036, 0.021  # Half extents.
_KNOB = (0.012, 0.014, 0.014)
_FLUSH = 0.002


def _columns_by_colour(colours: Sequence[str]) -> dict[str, str]:
    return {colour: list(_COLUMNS)[colours.index(colour)] for colour in PRIMARIES}


def rules_for(colours: Sequence[str]) -> Procedure:
    covers = [Place(f"{column}_cup", f"{column}_centre") for column in _COLUMNS]
    discards = [Place(f"{column}_cup", "discard") for column in _columns_by_colour(colours).values()]
    return Procedure(covers + discards, [Place(f"{column}_cup", f"{column}_back") for column in _COLUMNS])


def _merge_discard_row(event: Event) -> Event:
    """Any place in the discard row will do."""
    if isinstance(event, Place) and event.spot and event.spot.endswith("discard"):
        return Place(event.part, "discard")
    return event


def _cup(name: str) -> str:
    outside = _INSIDE + 0.004
    return scenery.part(
        name,
        *scenery.walls(_INSIDE, _CUP_HEIGHT, scenery.ORANGE),
        scenery.geom((outside, outside, 0.002), scenery.ORANGE, (0, 0, _CUP_HEIGHT), contact="shell"),
        scenery.geom(_KNOB, scenery.PURPLE, (0, 0, _CUP_HEIGHT + _KNOB[2]), contact="shell"),
        scenery.geom((outside, outside, _CUP_HEIGHT), scenery.ORANGE, contact="foot"),
        height=_CUP_HEIGHT,
        radius=outside,
    )


class UncoverInOrder(MemoryEnv[Procedure]):
    """The secret is the cubes' colours, from left to right."""

    name = "uncover_in_order"
    sentence = "cover the cubes from left to right, then uncover red, green and blue"
    limit = 450
    secrets = tuple(permutations(PRIMARIES))
    ceiling = guess = 1 / 6
    symmetries = {f"{column}_{kind}": np.pi / 2 for kind in ("cup", "cube") for column in _COLUMNS}  # noqa: RUF012
    grip_height = 2 * _CUP_HEIGHT + 0.007

    def props(self) -> Iterable[str]:
        for column, x in _COLUMNS.items():
            yield scenery.fixture(f"{column}_back", (x, _ROW))
            yield scenery.fixture(f"{column}_centre", (x, 0))
            yield scenery.mat(f"{column}_discard", (x, -_ROW), scenery.WHITE)
            yield _cup(f"{column}_cup")
            yield scenery.cube(f"{column}_cube", scenery.WHITE)

    def arrange(self, layout: np.random.Generator) -> Procedure:
        self.mark_spots(*(f"{column}_{row}" for column in _COLUMNS for row in ("back", "centre", "discard")))
        self.seat({f"{column}_cup": f"{column}_back" for column in _COLUMNS}, layout)
        self.seat({f"{column}_cube": f"{column}_centre" for column in _COLUMNS}, layout)
        return rules_for(self.secret)

    def locate(self, part: Part) -> str | None:
        """A cup that stands on a cube, or on its side, covers nothing."""
        return super().locate(part) if abs(part.height) < _FLUSH else None

    def operate(self, events: list[Event]) -> list[Event]:
        for column, colour in zip(_COLUMNS, self.secret, strict=True):
            cup = self.parts[f"{column}_cup"]
            # In the dark it has no colour, so raising the cup by less than a pick shows nothing.
            covered = cup.spot == f"{column}_centre" and not cup.in_hand
            self.rig.paint(f"{column}_cube", scenery.BLACK if covered else PRIMARIES[colour])
            if Pick(f"{column}_cube") in events:
                self.rules.fail("dropped")
        return list(map(_merge_discard_row, events))

    def right_skills(self) -> Sequence[Skill]:
        plan = [transfer(f"{side}_cup", f"{side}_centre", f"cover the {side} cube") for side in _COLUMNS]
        for colour, column in _columns_by_colour(self.secret).items():
            full, coarse = f"take the {column} cup off the {colour} cube", f"uncover the {colour} cube"
            # Only one cup is left for blue.
            plan.append(
                transfer(f"{column}_cup", f"{column}_discard", full, coarse, recalls=colour != "blue")
            )
        return [plan[self.rules.progress]]
