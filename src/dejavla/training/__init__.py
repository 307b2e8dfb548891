"""From demonstrations to a run's folder."""

from dejavla.training.job import train
from dejavla.training.recalibrating import calibrate
from dejavla.training.settings import TrainSettings

__all__ = ["TrainSettings", "calibrate", "train"]
