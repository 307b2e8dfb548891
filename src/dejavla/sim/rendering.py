"""Headless MuJoCo rendering, tuned for small pictures on a CPU. Call it from one thread per process."""

import atexit
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from typing import Any

import mujoco
import numpy as np

from dejavla.schema import Picture
from dejavla.sim.requirements import starting_opengl

Rig = tuple[mujoco.MjModel, mujoco.MjData]
Retouch = Callable[[mujoco.MjvScene, bool], None]  # The flag tells a camera that is fixed to the world.
_retouches: ContextVar[Sequence[Retouch]] = ContextVar("retouches", default=())
_SPARE_GEOMS = 256  # Room in a scene for what is drawn beside geoms and sites, such as tendons.


def render(
    model: mujoco.MjModel,
    data: mujoco.MjData,
    camera: str,
    size: int,
    rig: Rig | None = None,
    as_robosuite: bool = False,
) -> Picture:
    """What `camera` sees, [size, size, 3], with the poses that MuJoCo last computed in `data`.

    Poses and colours may change between calls. Meshes and textures are uploaded once for each model.
    A `rig` is a second model of plain shapes, which joins the picture and supplies its camera and lights.
    `as_robosuite` pays for shadows, reflections and multisampling, and hides geom group 0, for collisions.
    """
    _opengl().make_current()
    return _painter(model, as_robosuite).paint(model, data, camera, size, rig)


@contextmanager
def retouching(retouches: Sequence[Retouch]) -> Iterator[None]:
    """Let these alter each scene before it is drawn. Models stay as they are, and so does physics."""
    token = _retouches.set(retouches)
    try:
        yield
    finally:
        _retouches.reset(token)


class _Painter:
    """One model's meshes, textures and frame buffer."""

    def __init__(self, model: mujoco.MjModel, as_robosuite: bool) -> None:
        if not as_robosuite:
            # By default MuJoCo allocates a shadow map and a large multisampled buffer, and pays for both.
            model.vis.quality.shadowsize = model.vis.quality.offsamples = 0
        model.vis.global_.offwidth = model.vis.global_.offheight = 1
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._scene = mujoco.MjvScene(model, maxgeom=model.ngeom + model.nsite + _SPARE_GEOMS)
        self._scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = as_robosuite
        self._scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = as_robosuite
        self._options = mujoco.MjvOption()
        self._options.geomgroup[0] = not as_robosuite
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED

    def paint(
        self, model: mujoco.MjModel, data: mujoco.MjData, camera: str, size: int, rig: Rig | None
    ) -> Picture:
        if self._context.offWidth != size:
            mujoco.mjr_resizeOffscreen(size, size, self._context)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        viewer = rig or (model, data)
        self._camera.fixedcamid = viewer[0].camera(camera).id
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(*viewer, self._options, None, self._camera, everything, self._scene)
        if rig:
            mujoco.mjv_addGeoms(model, data, self._options, mujoco.MjvPerturb(), everything, self._scene)
        for retouch in _retouches.get():
            retouch(self._scene, not viewer[0].camera(camera).bodyid[0])
        viewport = mujoco.MjrRect(0, 0, size, size)
        mujoco.mjr_render(viewport, self._scene, self._context)
        bottom_up = np.empty((size, size, 3), np.uint8)
        mujoco.mjr_readPixels(bottom_up, None, viewport, self._context)
        return bottom_up[::-1].copy()


_painters: dict[weakref.ref[mujoco.MjModel], _Painter] = {}


def _painter(model: mujoco.MjModel, as_robosuite: bool) -> _Painter:
    key = weakref.ref(model)
    if key not in _painters:
        # Textures are large. Those of discarded models go here, where their OpenGL context is current.
        for discarded in [other for other in _painters if other() is None]:
            del _painters[discarded]
        _painters[key] = _Painter(model, as_robosuite)
    return _painters[key]


@cache
def _opengl() -> Any:
    """The one OpenGL context that all models of this process share."""
    with starting_opengl():
        # `mujoco.GLContext` needs a display if the user's program imported MuJoCo before dejavla.
        backend = import_module("mujoco.egl") if os.environ.get("MUJOCO_GL") == "egl" else mujoco
        context = backend.GLContext(1, 1)
        context.make_current()
    atexit.register(_release, context)
    return context


def _release(context: Any) -> None:
    """Free everything while the display is still open; later, the destructors would print errors."""
    context.make_current()
    _painters.clear()
    context.free()
