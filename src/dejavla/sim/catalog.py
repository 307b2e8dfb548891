"""From names such as `metaworld-mt10/push` to environments. A suite is imported when it is first named."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from dejavla.errors import UserError
from dejavla.sim.requirements import require_simulator

if TYPE_CHECKING:
    from dejavla.sim.suite import RobotEnv, Suite

SUITES = {
    "metaworld-mt10": "dejavla.sim.meta_world:MT10",
    "metaworld-mt50": "dejavla.sim.meta_world:MT50",
    "elbow-mt10": "dejavla.sim.meta_world.arms:ELBOW_MT10",
    "scara-mt10": "dejavla.sim.meta_world.arms:SCARA_MT10",
    "memory": "dejavla.sim.memory:SUITE",
    "libero-spatial": "dejavla.sim.libero:SPATIAL",
    "libero-object": "dejavla.sim.libero:OBJECT",
    "libero-goal": "dejavla.sim.libero:GOAL",
    "libero-10": "dejavla.sim.libero:LONG",
    "libero-90": "dejavla.sim.libero:NINETY",
}


@dataclass(frozen=True)
class Task:
    """One task of a suite. Unlike an environment, it can be sent to another process."""

    suite: str
    name: str
    factory: Callable[..., "RobotEnv"] = field(compare=False)  # A copy of a partial differs from it.
    cameras: tuple[str, ...] = ()  # All that the option `cameras` may name.
    group: str | None = None

    def __str__(self) -> str:
        return f"{self.suite}/{self.name}"

    @property
    def option_names(self) -> list[str]:
        return list(inspect.signature(self.factory).parameters)[1:]

    def make(self, options: Mapping[str, Any]) -> "RobotEnv":
        """The option `perturb` serves every suite."""
        if "perturb" in options:
            from dejavla.sim.perturbations import PerturbedEnv

            plain = self.make({name: value for name, value in options.items() if name != "perturb"})
            return PerturbedEnv(plain, options["perturb"])
        try:
            inspect.signature(self.factory).bind(self.name, **options)
        except TypeError as error:
            raise UserError(
                f"{self.suite} {error}. Its options are: {', '.join(self.option_names)}."
            ) from None
        return self.factory(self.name, **options)


def make_env(name: str, **options: Any) -> "RobotEnv":
    """A Gymnasium environment for one task, named `SUITE/TASK`."""
    tasks = find_tasks(name)
    if len(tasks) > 1:
        raise UserError(f"An environment holds one task. Choose from: {', '.join(map(str, tasks))}.")
    return tasks[0].make(options)


def find_tasks(names: str) -> list[Task]:
    """The tasks meant by `SUITE`, `SUITE/TASK` or a comma-separated list of those, each once."""
    return list(dict.fromkeys(task for name in names.split(",") for task in _tasks_named(name.strip())))


def _tasks_named(name: str) -> list[Task]:
    suite_name, _, task = name.partition("/")
    if suite_name not in SUITES:
        raise UserError(f"There is no suite {suite_name!r}. Choose from: {', '.join(SUITES)}.")
    require_simulator()
    suite: Suite = resolve_name(SUITES[suite_name])
    chosen = (task.removesuffix("-v3"),) if task else suite.tasks  # Meta-World's own names end in -v3.
    if chosen[0] not in suite.tasks:
        raise UserError(f"{suite_name} has no task {task!r}. Choose from: {', '.join(suite.tasks)}.")
    return [Task(suite_name, each, suite.make, suite.cameras, suite.groups.get(each)) for each in chosen]
