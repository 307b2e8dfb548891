"""One task per module."""

from typing import Any

from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.tasks.press_count import PressCount
from dejavla.sim.memory.tasks.put_back import PutBack
from dejavla.sim.memory.tasks.swap_poses import SwapPoses

_ALL: list[type[MemoryEnv[Any]]] = [PutBack, SwapPoses, PressCount]
TASKS = {task.name: task for task in _ALL}
