"""Simulated suites. Importing this package needs no simulator; using it needs the `sim` extra."""

import os
import sys

# Both are read when the libraries load, so they are set before any module here imports MuJoCo.
if sys.platform == "linux":
    os.environ.setdefault("MUJOCO_GL", "egl")  # Needs no display, and uses a GPU if there is one.
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa draws on the calling thread: one process per core.
