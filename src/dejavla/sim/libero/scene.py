"""One LIBERO task made repeatable. All use of that package and of robosuite is here."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dejavla.errors import UserError
from dejavla.schema import Floats

RATE = 20  # Control steps a second.
_SETTLING_STEPS = 10  # Objects start in the air.
_REST = (0, 0, 0, 0, 0, 0, -1)


class Scene:
    def __init__(self, suite: str, task: int) -> None:
        benchmark = _benchmark(suite)
        self.instruction: str = benchmark.get_task(task).language
        with torch.serialization.safe_globals(_array_parts()):
            self._starts = benchmark.get_task_init_states(task)
        with _seeded_numpy(0):
            self._env = import_module("libero.libero.envs.env_wrapper").ControlEnv(
                bddl_file_name=benchmark.get_task_bddl_file_path(task),
                use_camera_obs=False,
                has_offscreen_renderer=False,
                hard_reset=False,  # It would compile the model anew for each episode.
                ignore_done=True,
                control_freq=RATE,
            )
        self.model, self.data = self._env.sim.model._model, self._env.sim.data._data
        self._readings: dict[str, Any] = {}

    @property
    def state(self) -> Floats:
        """The hand's position, its rotation as axis and angle, and the two fingers' positions, [8]."""
        position, quaternion, fingers = (
            self._readings[f"robot0_{name}"] for name in ("eef_pos", "eef_quat", "gripper_qpos")
        )
        return np.array([*position, *axis_angle(quaternion), *fingers], np.float32)

    def reset(self, episode: int, seed: int) -> None:
        """`episode` picks one of the stored starts. They leave out the furniture, which `seed` places."""
        with _seeded_numpy(seed):
            self._env.reset()
        gripper = self._env.robots[0].gripper
        gripper.current_action = np.zeros(gripper.dof)  # Without a hard reset it outlives the episode.
        self._env.set_init_state(self._starts[episode % len(self._starts)])
        for _ in range(_SETTLING_STEPS):
            self.step(np.array(_REST, np.float32))

    def step(self, action: Floats) -> bool:
        """Run one action [7]. Tells whether the task is done."""
        self._readings, _, done, _ = self._env.step(action.astype(np.float64))
        return bool(done)


def axis_angle(quaternion: NDArray[np.float64]) -> NDArray[np.float64]:
    """From x, y, z, w. As in LIBERO's data, the angle runs to 2 pi: a hand that points down has no jump."""
    angle = 2 * np.arccos(np.clip(quaternion[3], -1, 1))
    return 2 * quaternion[:3] / np.sinc(angle / (2 * np.pi)) if angle < 2 * np.pi else np.zeros(3)


@cache
def _benchmark(suite: str) -> Any:
    with redirect_stdout(sys.stderr):  # LIBERO prints as it loads, which would spoil --json.
        try:
            import_module("libero.libero.envs")
            return import_module("libero.libero.benchmark").get_benchmark(suite)()
        except ImportError as error:
            raise UserError(
                f"LIBERO cannot be imported: {error}. Install it from "
                "https://github.com/Lifelong-Robot-Learning/LIBERO, as docs/simulators.md shows."
            ) from None
        except EOFError:
            raise UserError(
                "LIBERO asks for its folders when first imported. Run once: "
                "echo N | python -c 'import libero.libero'"
            ) from None


def _array_parts() -> list[Any]:
    """What PyTorch's restricted loader needs for LIBERO's stored starts: a plain array, saved by NumPy 1."""
    rebuild = np.empty(0).__reduce__()[0]
    return [(rebuild, "numpy.core.multiarray._reconstruct"), np.ndarray, np.dtype, np.dtypes.Float64DType]


@contextmanager
def _seeded_numpy(seed: int) -> Iterator[None]:
    """LIBERO draws from NumPy's global generator, which belongs to the caller."""
    state = np.random.get_state()
    np.random.seed(seed)
    try:
        yield
    finally:
        np.random.set_state(state)
