"""Turn a missing simulator or OpenGL library into a message that says what to install."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec

from dejavla.errors import UserError


def require_simulator() -> None:
    """Call this before importing a module that imports MuJoCo or Gymnasium."""
    missing = [package for package in ("gymnasium", "mujoco", "metaworld") if find_spec(package) is None]
    if missing:
        raise UserError(
            f"Simulation needs the 'sim' extra, and {', '.join(missing)} cannot be found. "
            "In a clone of dejavla, run: pip install '.[sim]'"
        )
    with starting_opengl():
        import_module("mujoco")  # Loads the library that MUJOCO_GL names.


@contextmanager
def starting_opengl() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # PyOpenGL reports a missing library through many types, even AttributeError.
        raise UserError(
            f"MuJoCo cannot start OpenGL with MUJOCO_GL={os.environ.get('MUJOCO_GL', '')} "
            f"({type(error).__name__}: {error}). "
            "On Debian or Ubuntu, run: apt install libegl1 libgl1 libgl1-mesa-dri. "
            "On Fedora: dnf install mesa-libEGL mesa-libGL mesa-dri-drivers. "
            "Or install libosmesa6 and set MUJOCO_GL=osmesa."
        ) from error
