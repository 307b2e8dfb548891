"""Meta-World's MT10 and MT50: a Sawyer arm on a table, simulated by MuJoCo."""

from metaworld.env_dict import MT10_V3, MT50_V3

from dejavla.sim.meta_world.sawyer import SawyerEnv
from dejavla.sim.suite import Suite


def make_mt10(task: str, *, image_size: int = 96, control: str = "delta") -> SawyerEnv:
    return SawyerEnv(task, step_limit=200, image_size=image_size, control=control)


def make_mt50(task: str, *, image_size: int = 96, control: str = "delta") -> SawyerEnv:
    return SawyerEnv(task, step_limit=500, image_size=image_size, control=control)


MT10 = Suite(tasks=tuple(name.removesuffix("-v3") for name in MT10_V3), make=make_mt10)
MT50 = Suite(tasks=tuple(name.removesuffix("-v3") for name in MT50_V3), make=make_mt50)
