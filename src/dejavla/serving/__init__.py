"""A policy behind one port, for openpi's clients, vla-eval and `dejavla.connect`."""

import dejavla.client  # noqa: F401  It says so if the extra is missing.
from dejavla.serving.server import Server, serve
from dejavla.serving.settings import ServeSettings

__all__ = ["ServeSettings", "Server", "serve"]
