"""Scores of a run, in simulators and on recordings, and the report that shows them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dejavla.evaluation.comparing import compare
    from dejavla.evaluation.evaluating import evaluate
    from dejavla.evaluation.html import report

__all__ = ["compare", "evaluate", "report"]

# Imported on first use: every rollout worker imports this package, and needs no plotting library.
_HOMES = {"compare": "comparing", "evaluate": "evaluating", "report": "html"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
