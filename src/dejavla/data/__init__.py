"""Reading, writing and describing demonstrations."""

from dejavla.data.cache import FrameCache, cache_frames
from dejavla.data.dataset import Dataset
from dejavla.data.idle import idle_starts
from dejavla.data.inspection import inspect
from dejavla.data.kinds import infer_robot
from dejavla.data.lerobot.writer import write_dataset
from dejavla.data.opening import open_dataset
from dejavla.data.packs import cache_folder
from dejavla.data.pictures import resize
from dejavla.data.statistics import Statistics, statistics

__all__ = [
    "Dataset",
    "FrameCache",
    "Statistics",
    "cache_folder",
    "cache_frames",
    "idle_starts",
    "infer_robot",
    "inspect",
    "open_dataset",
    "resize",
    "statistics",
    "write_dataset",
]
