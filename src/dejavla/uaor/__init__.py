"""UAOR: when a layer is uncertain, the next one looks the observation up again. It trains nothing."""

from dejavla.uaor.hugging_face import attach
from dejavla.uaor.settings import UAORSettings

__all__ = ["UAORSettings", "attach"]
