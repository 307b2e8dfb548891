"""The demonstrator of every memory task: it strings skills together and parks between them."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dejavla.schema import Floats, Segment
from dejavla.sim.memory.rig import OPEN
from dejavla.sim.memory.skills import Hand, Motion, Skill

if TYPE_CHECKING:
    from dejavla.sim.memory.env import MemoryEnv

_PARKED = 0.012
_WAITS = (2, 5)


class ScriptedExpert:
    """`choices` gives the skills to pick from at each boundary. Replace it to demonstrate a mistake."""

    def __init__(self, env: "MemoryEnv[Any]", random: np.random.Generator) -> None:
        self.choices: Callable[[], Sequence[Skill]] = env.right_skills
        self._env = env
        self._random = random
        self._begun: list[tuple[int, Skill]] = []
        self._motion = self._demonstrate()
        self._latest: tuple[int, Floats] | None = None

    def act(self) -> Floats:
        if self._latest is None or self._latest[0] != self._env.steps:
            self._latest = self._env.steps, next(self._motion)
        return self._latest[1].copy()

    def segments(self) -> tuple[Segment, ...]:
        stops = [start for start, _ in self._begun[1:]] + [self._env.steps]
        return tuple(
            Segment(start, stop, skill.label(self._env.options.labels))
            for (start, skill), stop in zip(self._begun, stops, strict=False)
            if start < stop
        )

    def _demonstrate(self) -> Motion:
        choices = self.choices()
        while True:
            skill = choices[int(self._random.random() * len(choices))]
            self._begun.append((self._env.steps, skill))
            hand = Hand(self._env, self._random)
            pause = int(self._random.integers(*_WAITS, endpoint=True))
            yield from skill.motion(hand)
            while self._env.busy:
                yield hand.over(hand.park, OPEN)
            choices = self.choices()
            if skill.moves and (self._env.options.park == "always" or choices[0].recalls):
                yield from _park(hand, pause)


def _park(hand: Hand, pause: int) -> Motion:
    while not hand.at(hand.park, _PARKED):
        yield hand.over(hand.park, OPEN)
    for _ in range(1 + pause):
        yield hand.onto(hand.park, OPEN)
