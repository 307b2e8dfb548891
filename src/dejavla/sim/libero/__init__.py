"""LIBERO's five suites, by the conventions of its published scores. A task is named by its number."""

from functools import partial

from dejavla.sim.libero.env import CAMERAS, LiberoEnv
from dejavla.sim.suite import Suite


def _suite(name: str, tasks: int, step_limit: int) -> Suite:
    make = partial(LiberoEnv, name, step_limit=step_limit)
    return Suite(tasks=tuple(map(str, range(tasks))), make=make, cameras=tuple(CAMERAS))


# The step limits are those of openpi and vla-eval.
SPATIAL = _suite("libero_spatial", tasks=10, step_limit=220)
OBJECT = _suite("libero_object", tasks=10, step_limit=280)
GOAL = _suite("libero_goal", tasks=10, step_limit=300)
LONG = _suite("libero_10", tasks=10, step_limit=520)
NINETY = _suite("libero_90", tasks=90, step_limit=400)
