"""Simulated suites. Importing this package needs no simulator; using it needs the `sim` extra."""

import os
import sys

from dejavla.sim.catalog import make_env

__all__ = ["make_env"]

# Both are read when the libraries load, which no module imported above makes them do.
if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")  # Needs no display, and uses a GPU if there is one.
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa draws on the calling thread: one process per core.
