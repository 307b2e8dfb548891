"""The simulated gripper and table, which know nothing of any task.

A pose is float64 [4]: x, y, z and yaw.
"""

from collections.abc import Iterable

import mujoco
import numpy as np
from mujoco.rollout import Rollout
from numpy.typing import ArrayLike, NDArray

from dejavla.schema import ActionDimension, Floats, Picture, Robot
from dejavla.sim.memory import scenery
from dejavla.sim.rendering import render

Pose = NDArray[np.float64]

ROBOT = Robot(
    cameras=("scene", "wrist"),
    state_names=("x", "y", "z", "yaw", "opening"),
    actions=(
        *(ActionDimension(name, "delta") for name in ("dx", "dy", "dz", "dyaw")),
        ActionDimension("fingers", "gripper"),
    ),
    fps=10,
)
LARGEST_MOVE = np.array([0.03, 0.03, 0.03, 0.25])
OPEN, CLOSED = 1.0, 0.0
PARK = np.array([0.0, 0.0, 0.16, 0.0])

_LOWEST = np.array([-scenery.TABLE[0], -scenery.TABLE[1], 0.002, -np.pi / 2])
_HIGHEST = np.array([*scenery.TABLE, 0.2, np.pi / 2])
_SUBSTEPS = round(1 / (ROBOT.fps * scenery.PHYSICS_STEP))
_FIXTURE_SHIFT = 0.01
_PRESSED, _REARMED = 0.005, 0.001
_BUTTON_GROUP = 1
_HIDDEN_GROUP = 3
_WHOLE_STATE = mujoco.mjtState.mjSTATE_FULLPHYSICS


class Rig:
    def __init__(self, bodies: Iterable[str], motors: Iterable[str] = ()) -> None:
        self.model = model = mujoco.MjModel.from_xml_string(scenery.world(bodies, motors))
        self.data = mujoco.MjData(model)
        # MuJoCo would ignore `slide` for a geom that was built at its body's origin.
        model.geom_sameframe[:] = 0
        self._fixtures = np.flatnonzero(model.body_user[:, 0])
        self._body_pos = model.body_pos.copy()
        self._geom_pos = model.geom_pos.copy()
        self._geom_size = model.geom_size.copy()
        self._contact_bits = np.stack([model.geom_contype, model.geom_conaffinity], axis=1)
        self._fingers = [model.body(name).id for name in ("left_finger", "right_finger")]
        joints = [model.joint(index) for index in np.flatnonzero(model.jnt_group == _BUTTON_GROUP)]
        self._buttons = {joint.name: 1 + int(joint.qposadr[0]) for joint in joints}  # Columns of `_trace`.
        self._down: set[str] = set()
        self._trace = np.empty((1, _SUBSTEPS, mujoco.mj_stateSize(model, _WHOLE_STATE)))

    def reset(self, random: np.random.Generator) -> None:
        """Zero the physics, shift the fixtures, and vary the light and the table's tint."""
        mujoco.mj_resetData(self.model, self.data)
        self._down.clear()
        shifts = random.uniform(-_FIXTURE_SHIFT, _FIXTURE_SHIFT, (len(self._fixtures), 2))
        self.model.body_pos[self._fixtures, :2] = self._body_pos[self._fixtures, :2] + shifts
        self.model.light_diffuse[0] = random.uniform(0.45, 0.55)
        self.model.geom("table").rgba[:3] = 0.3 + random.uniform(-0.03, 0.03, 3)

    @property
    def pose(self) -> Pose:
        return self.data.qpos[:4].copy()

    @property
    def opening(self) -> float:
        return float(self.data.qpos[4] + self.data.qpos[5])

    def state(self) -> Floats:
        """What the robot senses, [5], at the resolution of an encoder."""
        return np.array([*self.pose[:3].round(4), self.pose[3].round(3), round(self.opening, 4)], np.float32)

    def teleport(self, pose: Pose) -> None:
        """Put the gripper at `pose`, open and still."""
        self.data.qpos[:6] = self.data.ctrl[:6] = (*pose, scenery.FINGER_TRAVEL, scenery.FINGER_TRAVEL)
        self.data.qvel[:6] = 0

    def command(self, move: NDArray[np.float64], fingers: float) -> None:
        """Aim the gripper at its present pose plus `move`, [4]."""
        self.data.ctrl[:4] = (self.pose + move.clip(-LARGEST_MOVE, LARGEST_MOVE)).clip(_LOWEST, _HIGHEST)
        self.data.ctrl[4:6] = scenery.FINGER_TRAVEL if fingers > (OPEN + CLOSED) / 2 else 0

    def advance(self) -> list[str]:
        """Simulate one control step, and name the buttons pressed in it."""
        start = np.empty((1, self._trace.shape[-1]))
        mujoco.mj_getState(self.model, self.data, start[0], _WHOLE_STATE)
        # Unlike `mj_step`, a rollout keeps every physics step's state, without returning to Python.
        Rollout().rollout(
            [self.model],
            [self.data],
            start,
            np.tile(self.data.ctrl, (1, _SUBSTEPS, 1)),
            nstep=_SUBSTEPS,
            state=self._trace,
            skip_checks=True,
        )
        return [name for name in self._buttons for _ in range(self._count_presses(name))]

    def _count_presses(self, button: str) -> int:
        presses = 0
        for depth in self._trace[0, :, self._buttons[button]].tolist():
            if depth < _REARMED:
                self._down.discard(button)
            elif depth >= _PRESSED and button not in self._down:
                self._down.add(button)
                presses += 1
        return presses

    def fingers_on(self, body: str) -> int:
        """How many fingers touch a body: 0, 1 or 2."""
        pairs = self.model.geom_bodyid[self.data.contact.geom].tolist()
        index = self.model.body(body).id
        return sum([finger, index] in pairs or [index, finger] in pairs for finger in self._fingers)

    def joint(self, name: str) -> float:
        return float(self.data.joint(name).qpos[0])

    def drive(self, joint: str, target: float) -> None:
        self.data.actuator(joint).ctrl = target

    def place_of(self, fixture: str) -> NDArray[np.float64]:
        """Where a fixture is in this episode, [2]."""
        return self.model.body(fixture).pos[:2].copy()

    def part_pose(self, part: str) -> Pose:
        x, y, z, w, i, j, k = self.data.joint(part).qpos
        return np.array([x, y, z, np.arctan2(2 * (w * k + i * j), 1 - 2 * (j * j + k * k))])

    def part_speed(self, part: str) -> float:
        """A bound on the speed of a cube-sized part's surface."""
        velocity = self.data.joint(part).qvel
        return float(np.linalg.norm(velocity[:3]) + scenery.CUBE * np.linalg.norm(velocity[3:]))

    def resting_height(self, part: str) -> float:
        return float(self.model.body(part).pos[2])

    def put(self, part: str, x: float, y: float, yaw: float) -> None:
        """Stand a part on the table, still."""
        joint = self.data.joint(part)
        joint.qpos = (x, y, self.resting_height(part), np.cos(yaw / 2), 0, 0, np.sin(yaw / 2))
        joint.qvel = 0

    def paint(self, geom: str, colour: scenery.Colour) -> None:
        self.model.geom(geom).rgba[:3] = colour

    def show(self, geom: str, shown: bool) -> None:
        """A hidden geom is neither seen nor touched."""
        view = self.model.geom(geom)
        view.group = 0 if shown else _HIDDEN_GROUP
        view.contype, view.conaffinity = self._contact_bits[view.id] * shown

    def slide(self, geom: str, offset: ArrayLike) -> None:
        """Draw a geom that touches nothing at `offset`, [3], from where it was built."""
        view = self.model.geom(geom)
        view.pos = self._geom_pos[view.id] + offset

    def stretch(self, geom: str, share: float) -> None:
        """Draw a box that touches nothing at a share of its built length along x."""
        view = self.model.geom(geom)
        view.size[0] = share * self._geom_size[view.id, 0]
        self.show(geom, share > 0)

    def picture(self, camera: str, size: int) -> Picture:
        # Not `mj_forward`: that runs the solver, so looking would change the episode.
        mujoco.mj_kinematics(self.model, self.data)
        mujoco.mj_camlight(self.model, self.data)
        return render(self.model, self.data, camera, size)
