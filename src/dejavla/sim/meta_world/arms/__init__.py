"""Other robots on Meta-World's tasks, between which transfer can be measured."""

from functools import partial

from dejavla.sim.meta_world import MT10
from dejavla.sim.meta_world.arms.env import CAMERAS, ArmEnv, Embodiment
from dejavla.sim.suite import Suite

ELBOW = Embodiment(
    name="elbow", kind="absolute", fps=40, cameras="left,wrist", gripper_open=1, gripper_closed=0
)
SCARA = Embodiment(
    name="scara", kind="velocity", fps=40, cameras="right,wrist", gripper_open=0, gripper_closed=100
)

ELBOW_MT10 = Suite(tasks=MT10.tasks, make=partial(ArmEnv, ELBOW), cameras=CAMERAS)
SCARA_MT10 = Suite(tasks=MT10.tasks, make=partial(ArmEnv, SCARA), cameras=CAMERAS)
