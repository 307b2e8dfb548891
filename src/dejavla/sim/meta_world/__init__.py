"""Meta-World's MT10 and MT50: a Sawyer arm on a table, simulated by MuJoCo."""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from metaworld.env_dict import MT10_V3, MT50_V3

from dejavla.sim.meta_world.difficulty import difficulty
from dejavla.sim.meta_world.sawyer import CAMERAS, SawyerEnv
from dejavla.sim.suite import Suite


def _suite(names: Iterable[str], step_limit: int) -> Suite:
    tasks = tuple(name.removesuffix("-v3") for name in names)
    return Suite(tasks=tasks, make=partial(SawyerEnv, step_limit=step_limit), cameras=tuple(CAMERAS))


MT10 = _suite(MT10_V3, step_limit=200)
MT50 = _suite(MT50_V3, step_limit=500)
MT50 = replace(MT50, groups={task: difficulty(task) for task in MT50.tasks})
