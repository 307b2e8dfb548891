"""A suite that takes no time: a point must move along a line to its goal."""

import numpy as np
from gymnasium import spaces

from dejavla.schema import ActionDimension, Robot, Segment
from dejavla.sim.catalog import SUITES
from dejavla.sim.suite import RobotEnv, Suite

ROBOT = Robot(
    cameras=("top", "side"), state_names=("x",), actions=(ActionDimension("move", "delta"),), fps=10
)


class Line(RobotEnv):
    """`slips` is the share of episodes that the expert fails. `crash_in` names a method that raises
    in one of every `crash_every` consecutive seeds."""

    def __init__(self, task, *, image_size=16, slips=0.0, crash_in=None, crash_every=5):
        super().__init__(ROBOT, f"go {task}", step_limit=12, image_size=image_size)
        self.action_space = spaces.Box(-1, 1, (1,), np.float32)
        self.goal = {"near": 5, "far": 10}[task]
        self.slips, self.crash_in, self.crash_every = slips, crash_in, crash_every

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.random(1, np.float32), 0
        self.slipping = self.np_random.random() < self.slips
        self.doomed = seed % self.crash_every == 0
        self.crash_if_due("reset")
        return self.observe(self.position), {}

    def step(self, action):
        self.crash_if_due("step")
        self.position, self.steps = self.position + action, self.steps + 1
        success, fell = bool(self.position[0] >= self.goal), bool(self.position[0] < 0)
        out_of_time = self.steps == self.step_limit
        info = {"success": success, "failure": "fell" if fell else "timeout"}
        return self.observe(self.position), float(success), success or fell, out_of_time, info

    def picture(self, camera, size):
        self.crash_if_due("picture")
        return np.full((size, size, 3), np.clip(10 * self.position[0], 0, 255), np.uint8)

    def crash_if_due(self, method):
        if self.doomed and method == self.crash_in:
            raise OSError(f"broken {method}")

    def expert(self):
        return self

    def act(self):
        return np.float32([-1 if self.slipping else 1])

    def segments(self):
        return (Segment(0, self.steps, "walk"),)


SUITE = Suite(tasks=("near", "far"), make=Line)


def register_toy_suite(monkeypatch):
    monkeypatch.setitem(SUITES, "toy", f"{__name__}:SUITE")
