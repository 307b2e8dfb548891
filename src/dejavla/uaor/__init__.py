"""UAOR: when a layer is uncertain, the next one looks the observation up again. It trains nothing."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dejavla.uaor.settings import AWARE, UAORSettings

if TYPE_CHECKING:
    from dejavla.uaor.hugging_face import attach

__all__ = ["AWARE", "UAORSettings", "attach"]


def __getattr__(name: str) -> Any:
    """Imported on first use, so that the command line can list the settings without PyTorch."""
    if name != "attach":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.hugging_face").attach
