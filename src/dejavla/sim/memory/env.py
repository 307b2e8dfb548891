"""What all memory tasks share: the episode's life cycle, its random streams and its endings."""

from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from dejavla.errors import UserError
from dejavla.schema import Floats, Picture
from dejavla.sim.memory.expert import ScriptedExpert
from dejavla.sim.memory.options import Options
from dejavla.sim.memory.parts import Part, Spot, scatter
from dejavla.sim.memory.rig import CLOSED, LARGEST_MOVE, OPEN, PARK, ROBOT, Rig
from dejavla.sim.memory.rules import Event, Press, Rules
from dejavla.sim.memory.skills import Skill
from dejavla.sim.suite import RobotEnv, Table

TaskRules = TypeVar("TaskRules", bound=Rules)

_PARK_RADIUS = 0.05


class _Stream(IntEnum):
    SECRET, LAYOUT, EXPERT, NOISE, RESEATING = range(5)


class MemoryEnv(RobotEnv, Generic[TaskRules]):
    """A task states its facts below, builds its props, arranges an episode and says what is right to do."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": ROBOT.fps}  # noqa: RUF012
    # Executing more actions than this from one observation could carry a cue to the choice that needs it.
    longest_chunk = 16
    table = Table(centre=(0, 0), reach=0.2)

    name: ClassVar[str]
    sentence: ClassVar[str]
    limit: ClassVar[int]
    secrets: ClassVar[tuple[Hashable, ...]]  # Empty if the secret is continuous.
    ceiling: ClassVar[float]  # The best success rate from the parked observation alone.
    guess: ClassVar[float]  # The same, knowing also what kind of step came last.
    symmetries: ClassVar[Mapping[str, float | None]] = {}  # By loose part: see `Part.symmetry`.
    grip_height: ClassVar[float] = 0.006  # Of the fingertips, when they hold something that is set down.

    secret: Any
    rules: TaskRules
    spots: dict[str, Spot]

    def __init__(self, options: Options) -> None:
        super().__init__(ROBOT, self.sentence, self.limit, options.image_size)
        self.options = options
        self.action_space = spaces.Box(
            np.array([*-LARGEST_MOVE, CLOSED], np.float32), np.array([*LARGEST_MOVE, OPEN], np.float32)
        )
        self.rig = Rig(self.props(), self.motors())
        self.parts = {name: Part(self.rig, name, symmetry) for name, symmetry in self.symmetries.items()}
        self.steps = 0
        self.locked_until = 0  # The gripper ignores earlier actions. Such a task needs a countdown bar.
        self._running = False

    @abstractmethod
    def props(self) -> Iterable[str]:
        """The MJCF of the task's bodies."""

    def motors(self) -> Iterable[str]:
        return ()

    @abstractmethod
    def arrange(self, layout: np.random.Generator) -> TaskRules:
        """Set up an episode for `self.secret`. What is drawn from `layout` must not depend on the secret."""

    @abstractmethod
    def right_skills(self) -> Sequence[Skill]:
        """What a robot with perfect memory may do next. The expert picks evenly among these."""

    def right_labels(self) -> set[str]:
        """The labels to score as right for a segment that begins now. Try tasks have several."""
        return {skill.label(self.options.labels) for skill in self.right_skills()}

    def operate(self, events: list[Event]) -> list[Event]:
        """Move the task's machinery after a step. Returns the events to judge, given those sensed."""
        return events

    def measures(self) -> dict[str, float]:
        """Figures for the last step's `info`."""
        return {}

    def locate(self, part: Part) -> str | None:
        pose = part.pose
        return next((name for name, spot in self.spots.items() if spot.holds(pose)), None)

    @property
    def busy(self) -> bool:
        """Whether the last step's effects are still unfolding."""
        return any(part.in_hand for part in self.parts.values())

    def draw_secret(self, seed: int, random: np.random.Generator) -> Any:
        return self.secrets[seed % len(self.secrets)]

    def check_secret(self, secret: Any) -> Any:
        secret = tuple(secret) if isinstance(secret, list | np.ndarray) else secret
        if secret not in self.secrets:
            raise UserError(f"{self.name} has no secret {secret!r}. Choose from: {self.secrets}.")
        return self.secrets[self.secrets.index(secret)]

    def mark_spots(self, *fixtures: str) -> None:
        self.spots |= {name: Spot(*self.rig.place_of(name)) for name in fixtures}

    def seat(self, spots: Mapping[str, str], random: np.random.Generator) -> None:
        """Put parts on the named spots. The scatter goes with the spot, so it cannot tell parts apart."""
        offsets = {name: scatter(random) for name in self.spots}
        for part, spot in spots.items():
            self.parts[part].seat(spot, self.spots[spot], offsets[spot])

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        if unknown := set(options or {}) - {"secret"}:
            raise UserError(f"reset has no option {unknown.pop()!r}. Its only option is 'secret'.")
        secret = self.check_secret(options["secret"]) if options else None
        super().reset(seed=seed)
        self._seed = int(self.np_random.integers(2**62)) if seed is None else seed
        self.secret = secret if options else self.draw_secret(self._seed, self._random(_Stream.SECRET))
        self.steps = self.locked_until = self._parked_after = 0
        self.spots = {}
        self._noise = self._random(_Stream.NOISE)
        layout = self._random(_Stream.LAYOUT)
        self.rig.reset(layout)
        self.rig.teleport(self.park_pose(layout) + np.append(self.start_offset, 0))
        self.rules = self.arrange(layout)
        self.rig.teleport(self.rig.pose + self._disturbance())  # As it would be after any other segment.
        self._show_countdown()
        self.operate([])
        self._running = True
        return self.observe(self.rig.state()), {}

    def step(self, action: Floats) -> tuple[dict[str, Any], float, bool, bool, dict[str, Any]]:
        if not self._running:
            raise UserError("No episode is running. Call reset() first.")
        command = np.asarray(action, np.float64)
        if command.shape != (ROBOT.action_dim,) or not np.isfinite(command).all():
            raise UserError(
                f"The action was {action!r}. Give five finite numbers: dx, dy, dz, dyaw, fingers."
            )
        if self.steps >= self.locked_until:
            self.rig.command(command[:4] + self._disturbance(), command[4])
        presses = self.rig.advance()
        self.steps += 1
        self._show_countdown()
        handled = filter(None, [part.watch(self.locate) for part in self.parts.values()])
        for event in self.operate([*handled, *map(Press, presses)]):
            if self.options.strict and self._parked_after < self.rules.progress:
                self.rules.fail("not_parked")
            self.rules.judge(event)
        if not all(part.on_table for part in self.parts.values()):
            self.rules.fail("dropped")
        terminated = self.rules.outcome is not None
        if self.steps >= self.step_limit:
            self.rules.fail("timeout")
        self._running = self.rules.outcome is None
        if self._running and self.options.strict:
            self._erase_notes()
        info = self._info()
        truncated = not (terminated or self._running)
        return self.observe(self.rig.state()), float(info["success"]), terminated, truncated, info

    def picture(self, camera: str, size: int) -> Picture:
        return self.rig.picture(camera, size)

    def expert(self) -> ScriptedExpert:
        return ScriptedExpert(self, self._random(_Stream.EXPERT))

    def park_pose(self, random: np.random.Generator) -> NDArray[np.float64]:
        """Park as the expert hits it. Episodes start alike, so the first step looks like any boundary."""
        return PARK + scatter(random) * (1, 1, 0, 0) * (not self.options.strict)

    def _random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=stream))

    def _show_countdown(self) -> None:
        if self.locked_until and self.steps <= self.locked_until:
            self.rig.stretch("countdown", 1 - self.steps / self.locked_until)

    def _disturbance(self) -> NDArray[np.float64] | float:
        if not self.options.expert_noise:
            return 0.0
        # It fades towards the table, and fully with a part in hand: a wider scatter would mark placed parts.
        least = 0.0 if self.busy else 0.4
        fade = np.interp(self.rig.pose[2] - self.grip_height, (0.035, 0.055), (least, 1))
        return self._noise.normal(0, self.options.expert_noise * fade * LARGEST_MOVE)

    def _erase_notes(self) -> None:
        owed = self._parked_after < self.rules.progress
        if owed and np.linalg.norm(self.rig.pose[:3] - PARK[:3]) <= _PARK_RADIUS:
            self._parked_after = self.rules.progress
            self.rig.teleport(PARK)
            seated = {name: part.spot for name, part in self.parts.items() if part.spot is not None}
            self.seat(seated, self._random(_Stream.RESEATING, self.rules.progress))

    def _info(self) -> dict[str, Any]:
        outcome = self.rules.outcome
        info: dict[str, Any] = {"success": outcome == "success"}
        if outcome is None:
            return info
        return info | self.measures() | ({} if outcome == "success" else {"failure": outcome})
