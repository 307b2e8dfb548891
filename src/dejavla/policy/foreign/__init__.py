"""Weights that were saved by others: LeRobot's checkpoints, and bare vision-language models."""

from dejavla.policy.foreign.checkpoint import Checkpoint, LanguageModel

__all__ = ["Checkpoint", "LanguageModel"]
