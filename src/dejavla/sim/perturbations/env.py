"""An environment under perturbation. Its layouts and success tests stay those of the plain one."""

import math
from typing import Any

import numpy as np

from dejavla.errors import UserError
from dejavla.schema import Floats, Picture
from dejavla.sim.perturbations.kinds import Background, Camera, Change, Language, Layout, Light, Noise, Start
from dejavla.sim.rendering import retouching
from dejavla.sim.seeds import episode_number
from dejavla.sim.suite import Expert, RobotEnv

KINDS: dict[str, type[Change]] = {
    "camera": Camera,
    "robot": Start,
    "language": Language,
    "light": Light,
    "background": Background,
    "noise": Noise,
    "layout": Layout,
}
_MIXED = "mixed"  # One kind in each episode, in turn.
_STRONGEST = 4


class PerturbedEnv(RobotEnv):
    def __init__(self, plain: RobotEnv, perturb: str) -> None:
        if plain.table is None:
            raise UserError(
                "Only the Meta-World and memory suites can be perturbed. "
                "For LIBERO, run LIBERO-Plus against `dejavla serve`."
            )
        super().__init__(plain.robot, plain.instruction, plain.step_limit, plain.image_size)
        self.metadata, self.action_space = plain.metadata, plain.action_space
        self.longest_chunk = plain.longest_chunk
        self.plain, self._table = plain, plain.table
        plain.render_on_demand = True
        self._strengths = _parse(perturb)
        self._changes: list[Change] = []
        self._seed = self._steps = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self._seed = int(self.np_random.integers(2**62)) if seed is None else seed
        self._steps = 0
        strengths = dict(self._strengths)
        if _MIXED in strengths:
            strengths.setdefault([*KINDS][episode_number(self._seed) % len(KINDS)], strengths.pop(_MIXED))
        self._changes = [
            kind(np.random.default_rng([number, self._seed]), strengths[name], self._table)
            for number, (name, kind) in enumerate(KINDS.items())
            if strengths.get(name)
        ]
        self.plain.start_offset = sum((change.start_offset for change in self._changes), np.zeros(3))
        observation, info = self.plain.reset(seed=self._seed, options=options)
        self.instruction = self.plain.instruction
        for change in self._changes:
            self.instruction = change.reword(self.instruction)
        self.render()  # Changes that fit themselves to the scene must see it now, whenever the policy looks.
        return self.observe(observation["state"]), info

    def step(self, action: Floats) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.plain.step(action)
        self._steps += 1
        return self.observe(observation["state"]), float(reward), terminated, truncated, info

    def picture(self, camera: str, size: int) -> Picture:
        with retouching([change.retouch for change in self._changes]):
            picture = self.plain.picture(camera, size)
        moment = np.random.default_rng([self._steps, self.robot.cameras.index(camera), self._seed])
        for change in self._changes:
            picture = change.degrade(picture, moment)
        return picture

    def expert(self) -> Expert:
        return self.plain.expert()


def _parse(perturb: str) -> dict[str, float]:
    """Strengths by kind, from text such as `camera,light=0.5`."""
    strengths = {}
    for part in str(perturb).split(","):
        name, given, number = (each.strip() for each in part.partition("="))
        if name not in (*KINDS, _MIXED):
            raise UserError(f"There is no perturbation {name!r}. Choose from: {', '.join(KINDS)}, {_MIXED}.")
        try:
            strengths[name] = float(number) if given else 1
        except ValueError:
            strengths[name] = math.nan
        if not 0 <= strengths[name] <= _STRONGEST:
            raise UserError(f"The strength of {name} is {number!r}; give a number from 0 to {_STRONGEST}.")
    return strengths
