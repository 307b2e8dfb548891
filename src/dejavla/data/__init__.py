"""Reading, writing and describing demonstrations."""

from dejavla.data.cache import FrameCache, cache_frames
from dejavla.data.converting import convert
from dejavla.data.dataset import Dataset
from dejavla.data.doctor import require_sound
from dejavla.data.idle import idle_starts, idle_steps
from dejavla.data.inspection import inspect
from dejavla.data.kinds import infer_robot
from dejavla.data.lerobot.writer import write_dataset
from dejavla.data.opening import open_dataset, open_datasets, open_selected
from dejavla.data.packs import cache_folder
from dejavla.data.pictures import resize
from dejavla.data.selection import Selection
from dejavla.data.statistics import Statistics, statistics

__all__ = [
    "Dataset",
    "FrameCache",
    "Selection",
    "Statistics",
    "cache_folder",
    "cache_frames",
    "convert",
    "idle_starts",
    "idle_steps",
    "infer_robot",
    "inspect",
    "open_dataset",
    "open_datasets",
    "open_selected",
    "require_sound",
    "resize",
    "statistics",
    "write_dataset",
]
