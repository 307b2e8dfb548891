"""Play the actions in ACTIONS.npy with LIBERO's own environment and renderer, and save the end in OUT.npz."""

import os
import sys

import numpy as np
from libero.libero.benchmark import get_benchmark
from libero.libero.envs import OffScreenRenderEnv
from robosuite.utils.transform_utils import quat2axisangle

task, episode, seed = map(int, sys.argv[1:4])
actions, out = sys.argv[4:]
suite = get_benchmark("libero_spatial")()
env = OffScreenRenderEnv(bddl_file_name=suite.get_task_bddl_file_path(task), use_camera_obs=False)
env.seed(seed)
env.reset()
env.set_init_state(suite.get_task_init_states(task)[episode])
for action in [[0, 0, 0, 0, 0, 0, -1]] * 10 + np.load(actions).tolist():
    seen, *_ = env.step(action)
np.savez(
    out,
    qpos=env.sim.data.qpos,
    state=[*seen["robot0_eef_pos"], *quat2axisangle(seen["robot0_eef_quat"]), *seen["robot0_gripper_qpos"]],
    image=env.sim.render(128, 128, camera_name="agentview")[::-1, ::-1],
    image2=env.sim.render(128, 128, camera_name="robot0_eye_in_hand")[::-1, ::-1],
)
os._exit(0)  # robosuite's destructors print errors.
