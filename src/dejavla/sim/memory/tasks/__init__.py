"""One task per module."""

from typing import Any

from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.tasks.match_sample import MatchSample
from dejavla.sim.memory.tasks.order_try import OrderTry
from dejavla.sim.memory.tasks.polarity_try import PolarityTry
from dejavla.sim.memory.tasks.press_count import PressCount
from dejavla.sim.memory.tasks.put_back import PutBack
from dejavla.sim.memory.tasks.swap_cubes import SwapCubes
from dejavla.sim.memory.tasks.swap_poses import SwapPoses
from dejavla.sim.memory.tasks.uncover_in_order import UncoverInOrder
from dejavla.sim.memory.tasks.which_moved import WhichMoved

_ALL: list[type[MemoryEnv[Any]]] = [
    MatchSample,
    WhichMoved,
    PutBack,
    SwapCubes,
    SwapPoses,
    PolarityTry,
    OrderTry,
    UncoverInOrder,
    PressCount,
]
TASKS = {task.name: task for task in _ALL}
