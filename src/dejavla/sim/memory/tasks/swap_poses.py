"""Remember two continuous poses, which no label can carry."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from dejavla.errors import UserError
from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.parts import Part, Spot
from dejavla.sim.memory.rules import Event, Place, Procedure
from dejavla.sim.memory.skills import Skill, transfer

_SIDES = {"left": -0.13, "right": 0.13}
RANGES = np.array([0.05, np.radians(60)] * 2)  # Of red's y and yaw, then blue's.
_STEM, _BAR, _BAR_AT = (0.011, 0.04), (0.032, 0.011), (0, 0.029)
_SLAB = 0.006  # Half height.
_SIDE_WIDTH = 0.05


def start_spot(side: str, y: float, yaw: float) -> Spot:
    return Spot(_SIDES[side], y, yaw, yaw_tolerance=np.radians(15))


def _piece(name: str, colour: scenery.Colour) -> str:
    return scenery.part(
        name,
        scenery.geom((*_STEM, _SLAB), colour, contact="shell"),
        scenery.geom((*_BAR, _SLAB), colour, (*_BAR_AT, 0), contact="shell"),
        scenery.geom((_STEM[0], 0.018, 0.012), colour, (0, 0, _SLAB + 0.012), contact="shell"),
        scenery.geom((_BAR[0], _STEM[1], _SLAB), colour, contact="foot"),
        height=_SLAB,
        radius=0.03,
    )


class SwapPoses(MemoryEnv[Procedure]):
    """The secret is four numbers: the red piece's starting y and yaw, then the blue piece's."""

    name = "swap_poses"
    sentence = "swap the poses of the red and blue pieces, using the jig"
    limit = 300
    secrets = ()
    ceiling = 1 / 64
    guess = 1 / 64
    symmetries = {"red": 2 * np.pi, "blue": 2 * np.pi}  # noqa: RUF012
    grip_height = 0.015

    def props(self) -> Iterable[str]:
        # Midway between the pieces, the jig is about equally far from every starting pose.
        stem, bar = np.add(_STEM, 0.007).tolist(), np.add(_BAR, 0.007).tolist()
        outline = scenery.decal(stem, scenery.YELLOW), scenery.decal(bar, scenery.YELLOW, _BAR_AT)
        yield scenery.fixture("jig", (0, 0), *outline)
        yield _piece("red", scenery.RED)
        yield _piece("blue", scenery.BLUE)

    def draw_secret(self, seed: int, random: np.random.Generator) -> tuple[float, ...]:
        """Sixteen consecutive seeds give every combination of signs."""
        signs = [1 if seed >> bit & 1 else -1 for bit in range(4)]
        return tuple((signs * random.uniform(0, RANGES)).tolist())

    def check_secret(self, secret: Any) -> tuple[float, ...]:
        try:
            if np.shape(secret) == (4,) and (np.abs(secret) <= RANGES).all():
                return tuple(map(float, secret))
        except (TypeError, ValueError):
            pass
        raise UserError(
            f"{self.name} has no secret {secret!r}. Give the red piece's y and yaw, then the blue piece's: "
            f"y within ±{RANGES[0]} m and yaw within ±{RANGES[1]:.3f} rad."
        )

    def arrange(self, layout: np.random.Generator) -> Procedure:
        x, y = self.rig.place_of("jig")
        self.spots = {
            "jig": Spot(x, y, yaw_tolerance=np.radians(10)),
            "left": start_spot("left", *self.secret[:2]),
            "right": start_spot("right", *self.secret[2:]),
        }
        for piece, side in ("red", "left"), ("blue", "right"):
            self.parts[piece].seat(side, self.spots[side], np.zeros(4))
        return Procedure([Place("red", "jig"), Place("blue", "left"), Place("red", "right")], loose="dropped")

    def locate(self, part: Part) -> str | None:
        """A piece set down on the side where it belongs, but in another pose, was misremembered."""
        spot, due = super().locate(part), self.rules.due
        assert isinstance(due, Place)
        if spot == due.spot:
            return spot
        misremembered = due.spot in _SIDES and abs(part.pose[0] - _SIDES[due.spot]) < _SIDE_WIDTH
        return "another pose" if misremembered else None

    def operate(self, events: list[Event]) -> list[Event]:
        # A nudge too small to be a pick may have spoilt the blue piece's pose since it was judged.
        if Place("red", "right") in events and not self.spots["left"].holds(self.parts["blue"].pose):
            self.rules.fail("dropped")
        return events

    def measures(self) -> dict[str, float]:
        """The larger errors of the pieces that were set down on the far side."""
        errors = [
            self.spots[side].errors(self.parts[piece].pose)
            for piece, side in (("blue", "left"), ("red", "right"))
            if self.parts[piece].spot in (side, "another pose")
        ]
        if not errors:
            return {}
        position, yaw = np.max(errors, axis=0).tolist()
        return {"position_error": position, "yaw_error": yaw}

    def right_skills(self) -> Sequence[Skill]:
        plan = [
            transfer("red", "jig", "put the red piece in the jig"),
            transfer("blue", "left", "put the blue piece where the red one was", recalls=True),
            transfer("red", "right", "put the red piece where the blue one was", recalls=True),
        ]
        return [plan[self.rules.progress]]
