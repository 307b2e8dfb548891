"""Backbones: how observations and noisy actions become tokens of the trunk."""

from dejavla.backbones.base import Backbone, Inputs, Layout
from dejavla.backbones.pretrained import Pi05, SmolVLA
from dejavla.backbones.small import Small
from dejavla.backbones.tiny import Tiny

BACKBONES: dict[str, type[Backbone]] = {"tiny": Tiny, "small": Small, "smolvla": SmolVLA, "pi05": Pi05}

__all__ = ["BACKBONES", "Backbone", "Inputs", "Layout"]
