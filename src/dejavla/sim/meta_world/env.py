"""A Meta-World task as a policy meets it, whichever robot does it."""

from abc import abstractmethod
from typing import Any

from dejavla.schema import Floats, Robot, Segment
from dejavla.sim.meta_world.instructions import wordings
from dejavla.sim.meta_world.scene import Scene
from dejavla.sim.suite import Expert, RobotEnv, Table


class MetaWorldEnv(RobotEnv):
    table = Table(centre=(0, 0.65), reach=0.35)

    def __init__(
        self, task: str, robot: Robot, *, step_limit: int, image_size: int, wording: str = "standard"
    ) -> None:
        self._wordings = wordings(task, wording)
        super().__init__(robot, self._wordings[0], step_limit, image_size)
        self.metadata = {**RobotEnv.metadata, "render_fps": robot.fps}
        self.scene = Scene(task)
        self._steps = 0

    @abstractmethod
    def state(self) -> Floats:
        """What the robot senses of itself now, [S]."""

    @abstractmethod
    def execute(self, action: Floats) -> bool:
        """Run one action [A]. Tells whether the task is done."""

    @abstractmethod
    def scripted_action(self) -> Floats:
        """Meta-World's own script for the task, in this robot's actions [A]."""

    def lay_out(self, seed: int) -> None:
        self.scene.reset(seed, self.start_offset)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        super().reset(seed=seed)
        self.lay_out(int(self.np_random.integers(2**63)))
        # In turn, so that all are used alike, and so that a seed's layout is the same under any wording.
        turn = self.np_random.integers(len(self._wordings)) if seed is None else seed
        self.instruction = self._wordings[turn % len(self._wordings)]
        self._steps = 0
        return self.observe(self.state()), {}

    def step(self, action: Floats) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        success = self.execute(self.checked(action))
        self._steps += 1
        return self.outcome(self.state(), success, self._steps)

    def expert(self) -> Expert:
        return _ScriptedExpert(self)


class _ScriptedExpert:
    def __init__(self, env: MetaWorldEnv) -> None:
        self._env = env

    def act(self) -> Floats:
        return self._env.scripted_action()

    def segments(self) -> tuple[Segment, ...]:
        return ()
