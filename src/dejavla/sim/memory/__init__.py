"""Nine MuJoCo tasks that cannot be solved without memory. Importing this registers them with Gymnasium."""

from typing import Any

import gymnasium

from dejavla.errors import UserError
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.options import Options
from dejavla.sim.memory.tasks import TASKS
from dejavla.sim.suite import Suite

__all__ = ["QUICK_SET", "SUITE", "TASKS", "MemoryEnv", "make"]

QUICK_SET = ("put_back", "swap_poses", "press_count")  # A discrete secret, a continuous one and a count.


def make(
    task: str,
    *,
    image_size: int = Options.image_size,
    labels: str = Options.labels,
    park: str = Options.park,
    strict: bool = Options.strict,
    hide_cards: bool = Options.hide_cards,
    expert_noise: float = Options.expert_noise,
    render_mode: str | None = "rgb_array",
) -> MemoryEnv[Any]:
    """One task's environment. `Options` describes the options; Gymnasium passes `render_mode`."""
    if task not in TASKS:
        raise UserError(f"memory has no task {task!r}. Choose from: {', '.join(TASKS)}.")
    if render_mode not in ("rgb_array", None):
        raise UserError(f"Memory tasks cannot render as {render_mode!r}. Use render_mode='rgb_array'.")
    options = Options(
        image_size=image_size,
        labels=labels,
        park=park,
        strict=strict,
        hide_cards=hide_cards,
        expert_noise=expert_noise,
    )
    return TASKS[task](options)


SUITE = Suite(tasks=tuple(TASKS), make=make)

for _task in TASKS:
    gymnasium.register(f"dejavla/{_task}-v0", entry_point=f"{__name__}:make", kwargs={"task": _task})
