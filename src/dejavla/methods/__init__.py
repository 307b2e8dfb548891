"""Methods. Each folder here that exports `METHOD` is one, under the folder's name."""

import pkgutil
from importlib import import_module

from dejavla.methods.base import Method

BASELINE = "flow"  # The backbone with nothing added.

METHODS: dict[str, type[Method]] = {
    module.name: import_module(f"{__name__}.{module.name}").METHOD
    for module in pkgutil.iter_modules(__path__)
    if module.ispkg
}

__all__ = ["BASELINE", "METHODS", "Method"]
