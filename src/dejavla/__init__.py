"""Vision-language-action robot policies that remember and predict."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from dejavla.errors import UserError

if TYPE_CHECKING:
    from dejavla.client import connect
    from dejavla.collecting import collect
    from dejavla.data import convert, inspect, open_dataset
    from dejavla.evaluation import compare, evaluate, report
    from dejavla.policy import Controller, Policy, load
    from dejavla.recording import record
    from dejavla.serving import serve
    from dejavla.sim import make_env
    from dejavla.training import calibrate, train

__all__ = [
    "Controller",
    "Policy",
    "UserError",
    "calibrate",
    "collect",
    "compare",
    "connect",
    "convert",
    "evaluate",
    "inspect",
    "load",
    "make_env",
    "open_dataset",
    "record",
    "report",
    "serve",
    "train",
]

# PyTorch's idle threads otherwise spin for milliseconds, and on a busy machine keep the very thread that they
# wait for off its core. OpenMP reads this once, when PyTorch is imported.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")

# Imported on first use, so that the command line starts without PyTorch.
_HOMES = {
    "Controller": "policy",
    "Policy": "policy",
    "calibrate": "training",
    "collect": "collecting",
    "compare": "evaluation",
    "connect": "client",
    "convert": "data",
    "evaluate": "evaluation",
    "inspect": "data",
    "load": "policy",
    "make_env": "sim",
    "open_dataset": "data",
    "record": "recording",
    "report": "evaluation",
    "serve": "serving",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dejavla' has no attribute {name!r}")
    return getattr(import_module(f"dejavla.{_HOMES[name]}"), name)
