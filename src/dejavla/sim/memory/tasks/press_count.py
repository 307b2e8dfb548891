"""Count events that all look the same."""

from collections.abc import Iterable, Sequence

import numpy as np

from dejavla.sim.memory import scenery
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.rules import Event, Press, Procedure
from dejavla.sim.memory.skills import Skill, press, wait

_COUNTING = {"left": (-0.115, scenery.ORANGE), "middle": (0.0, scenery.CYAN)}
_DOTS = [(0, 0), (-1, -1), (1, 1), (-1, 1), (1, -1)]
_FACES = {2: (1, 2), 3: (0, 1, 2), 4: (1, 2, 3, 4), 5: (0, 1, 2, 3, 4)}  # The dots shown, as on a die.
_COUNTS = tuple((left, middle) for left in _FACES for middle in _FACES)
_WATCH_STEPS = 20


def rules_for(counts: tuple[int, int]) -> Procedure:
    return Procedure([Press("left")] * counts[0] + [Press("middle")] * counts[1] + [Press("confirm")])


class PressCount(MemoryEnv[Procedure]):
    """The secret is the number of dots on the left card and on the middle one."""

    name = "press_count"
    sentence = "press the left and then the middle button as often as their cards show, then confirm"
    limit = 380
    secrets = _COUNTS
    ceiling = float(np.mean([a**a * b**b / (a + b + 1) ** (a + b + 1) for a, b in _COUNTS]))
    guess = float(np.mean([(count - 1) ** (count - 1) / count**count for count in _FACES])) ** 2

    def props(self) -> Iterable[str]:
        for button, (x, colour) in _COUNTING.items():
            yield scenery.button(button, (x, 0.04), colour)
            dots = [
                scenery.decal((0.017,), scenery.BLACK, (0.03 * i, 0.03 * j), layer=2, name=f"{button}{dot}")
                for dot, (i, j) in enumerate(_DOTS)
            ]
            card = scenery.decal((0.05, 0.05), scenery.WHITE, name=f"{button}_card")
            yield scenery.fixture(f"{button}_card", (x, -0.08), card, *dots)
        yield scenery.button("confirm", (0.115, 0.04), scenery.GREEN)
        if self.options.hide_cards:
            yield scenery.countdown((0, 0.15), 0.36)

    def arrange(self, layout: np.random.Generator) -> Procedure:
        self.locked_until = _WATCH_STEPS if self.options.hide_cards else 0
        return rules_for(self.secret)

    def operate(self, events: list[Event]) -> list[Event]:
        if self.steps in (0, self.locked_until):
            face_up = self.steps == 0
            for button, count in zip(_COUNTING, self.secret, strict=True):
                self.rig.paint(f"{button}_card", scenery.WHITE if face_up else scenery.GREY)
                for dot in range(len(_DOTS)):
                    self.rig.show(f"{button}{dot}", face_up and dot in _FACES[count])
        return events

    def right_skills(self) -> Sequence[Skill]:
        if self.steps < self.locked_until:
            return [wait(self.locked_until, "look at the cards")]
        due = self.rules.due
        assert isinstance(due, Press)
        return [press(due.button, f"press the {due.button} button", "press the next button", recalls=True)]
