"""One Meta-World task made repeatable. All use of that package's private names is here."""

import warnings

import mujoco
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS
from metaworld.policies import ENV_POLICY_MAP
from numpy.typing import NDArray

from dejavla.schema import Floats

RATE = 80  # Control steps a second.
Position = NDArray[np.float64]  # [3], in metres.
_DIVERGENCE = (
    mujoco.mjtWarning.mjWARN_BADQPOS,
    mujoco.mjtWarning.mjWARN_BADQVEL,
    mujoco.mjtWarning.mjWARN_BADQACC,
)


class Scene:
    """The arm follows a target point, MuJoCo's mocap body, which each action displaces."""

    def __init__(self, task: str) -> None:
        self._env = env = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
        self._script = ENV_POLICY_MAP[f"{task}-v3"]()  # type: ignore[abstract]
        self.model, self.data = env.model, env.data
        # `set_task` would freeze one layout. These switches draw each from the seed instead.
        env._set_task_called, env._freeze_rand_vec, env.seeded_rand_vec = True, False, True
        # The scripted experts need the goal, which the cached observation space would clip to zero.
        env._partially_observable = False
        del env.sawyer_observation_space
        self._usual_start = np.array(env.hand_init_pos)
        self._physics_steps = env.frame_skip  # In one control step.
        self._readings = np.zeros(39)  # Hand, gripper, objects and goal. Policies get the first four.

    @property
    def state(self) -> Floats:
        """The hand's position and the gripper's opening, [4]."""
        return self._readings[:4].astype(np.float32)

    @property
    def hand_target(self) -> Position:
        return self.data.mocap_pos[0].copy()

    def reset(self, seed: int, hand_offset: Position) -> None:
        """Reach the state of Meta-World's own reset, in half the time and whatever came before.

        That reset lays the scene out twice, so that the arm settles among furniture which is already in
        place. The first pass needs no physics.
        """
        start = self._usual_start
        if hand_offset.any():
            start = np.clip(start + hand_offset, self._env.mocap_low, self._env.mocap_high)
        self._env.hand_init_pos = start
        self._lay_out(seed, physics_steps=0)
        mujoco.mj_resetData(self.model, self.data)
        self._lay_out(seed, physics_steps=self._physics_steps)
        self._env.curr_path_length = 0
        # Meta-World moves goals and furniture last, and leaves their poses stale until the first step.
        mujoco.mj_forward(self.model, self.data)
        self._readings = self._env._get_obs()
        self._place_markers()

    def step(self, action: Floats) -> bool:
        """Displace the target and drive the gripper, [4] in -1 to 1. Tells whether the task is done."""
        self._readings, _, _, _, info = self._env.step(action)
        if any(self.data.warning[kind].number for kind in _DIVERGENCE):
            # MuJoCo has put everything back at its origin, and would carry on from there.
            raise RuntimeError("MuJoCo's simulation became unstable.")
        self._place_markers()
        return bool(info["success"])

    def scripted_action(self) -> Floats:
        with warnings.catch_warnings(action="ignore"):  # The scripts warn whenever they exceed -1 to 1.
            action = self._script.get_action(self._readings.copy())  # Some write into their input.
        return np.clip(action, -1, 1).astype(np.float32)

    def displacement_to(self, target: Floats | Position) -> Floats:
        """The displacement [3] towards `target`, no faster than Meta-World allows."""
        return np.clip((target - self.hand_target) / self._env.action_scale, -1, 1).astype(np.float32)

    def displaced(self, target: Position, displacement: Floats) -> Position:
        """Where a displacement [3] takes `target`, within the task's workspace."""
        moved = target + displacement * self._env.action_scale
        return np.clip(moved, self._env.mocap_low, self._env.mocap_high)

    def _lay_out(self, seed: int, physics_steps: int) -> None:
        self._env.frame_skip = physics_steps
        self._env.np_random = np.random.default_rng(seed)
        self._env.reset_model()

    def _place_markers(self) -> None:
        """Meta-World places them too, but then recomputes all poses, which leaves some far from the goal."""
        for name, position in self._env._target_site_config:
            # pick-out-of-hole lists the puck's start as its goal.
            self.data.site(name).xpos = self._env._target_pos if name == "goal" else position
