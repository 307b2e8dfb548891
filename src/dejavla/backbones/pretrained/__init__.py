"""SmolVLA and pi0.5: a vision-language model and an action expert, as two streams of the trunk."""

from dejavla.backbones.pretrained.architecture import Architecture
from dejavla.backbones.pretrained.base import VisionLanguage
from dejavla.backbones.pretrained.pi05 import Pi05
from dejavla.backbones.pretrained.smolvla import SmolVLA

__all__ = ["Architecture", "Pi05", "SmolVLA", "VisionLanguage"]
