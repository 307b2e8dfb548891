"""A trained policy, shared by any number of episodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dejavla.backbones.fleet import Member
from dejavla.backbones.scaling import Scaling
from dejavla.control import Controller, Profile, RealtimeController
from dejavla.control.observation import check_instruction, check_seed
from dejavla.control.predictor import ForRobot
from dejavla.errors import UserError
from dejavla.policy.foreign import Checkpoint
from dejavla.policy.graphs import speed_up
from dejavla.policy.hardware import pick_device, pick_dtype
from dejavla.policy.model import Model
from dejavla.policy.opening import open_policy
from dejavla.policy.predictor import LocalPredictor
from dejavla.policy.reinjecting import Reinjector
from dejavla.policy.run import Run, RunConfig
from dejavla.policy.sampling import Query, Sampled, sample_together
from dejavla.schema import Framing, Robot
from dejavla.uaor.settings import Switches, UAORSettings


@dataclass(frozen=True, eq=False)
class Policy(ForRobot):
    config: RunConfig = field(repr=False)
    model: Model = field(repr=False)
    scaling: Scaling = field(repr=False)  # With several robots, the joint one's.
    dtype: torch.dtype
    # A server sets this, to answer the queries of several episodes together.
    pool: Callable[["Policy", Query], Sampled] | None = field(default=None, repr=False, kw_only=True)
    uaor: Reinjector | None = field(default=None, repr=False, kw_only=True)
    chosen: str | None = field(default=None, kw_only=True)  # The robot that `for_robot` named.

    @property
    def robots(self) -> tuple[str, ...]:
        """The names of the robots that it was trained for."""
        return tuple(member.name for member in self.config.robots)

    def for_robot(self, name: str | None) -> "Policy":
        """The same policy, with the cameras, widths and rate of that robot. None changes nothing."""
        if name is not None and name not in self.robots:
            raise UserError(f"This policy has no robot {name!r}. Choose from: {', '.join(self.robots)}.")
        return self if name is None else replace(self, chosen=name)

    @property
    def _place(self) -> int:
        if self.chosen is None and self.config.members:
            raise UserError(
                "This policy drives several robots. "
                f"Choose one with --robot or robot=: {', '.join(self.robots)}."
            )
        return 0 if self.chosen is None else self.robots.index(self.chosen)

    @property
    def member(self) -> Member:
        return self.config.robots[self._place]

    @property
    def own_scaling(self) -> Scaling:
        """That of its robot alone."""
        fleet = self.model.layout.fleet
        return self.scaling.part(fleet.states[self._place], fleet.actions[self._place])

    @property
    def robot(self) -> Robot:
        return self.member.robot

    @property
    def instructions(self) -> tuple[str, ...]:
        """Those in the data that it was trained on."""
        return (
            tuple(dict.fromkeys(self.config.instructions))
            if self.chosen is None
            else self.member.instructions
        )

    @property
    def image_size(self) -> int:
        return self.config.policy.image_size

    @property
    def framing(self) -> Framing:
        return self.model.layout.framing

    @property
    def chunk(self) -> int:
        return self.config.policy.chunk

    @property
    def has_state(self) -> bool:
        """Whether its actions depend on the episode so far."""
        return any(method.has_state for method in self.model.methods)

    @property
    def frame_stride(self) -> int:
        """Memory reads pictures only at multiples of this step. Without such memory, it is `execute`."""
        return math.gcd(*self._strides) or self.config.policy.execute

    @property
    def _strides(self) -> tuple[int, ...]:
        return tuple(method.frame_stride for method in self.model.methods if method.frame_stride)

    def profile(self, execute: int | None = None) -> Profile:
        execute = self.config.policy.execute if execute is None else execute
        if not isinstance(execute, int | np.integer) or not 1 <= execute <= self.chunk:
            raise UserError(f"execute is {execute}; it must be from 1 to the chunk's length, {self.chunk}.")
        return Profile(
            robot=self.robot,
            image_size=self.image_size,
            framing=self.framing,
            chunk=self.chunk,
            execute=execute,
            noise_width=self.model.widths[0],
            has_state=self.has_state,
            strides=self._strides,
            cameras_optional=self.config.is_foreign,
        )

    def start(
        self,
        instruction: str,
        seed: int = 0,
        *,
        execute: int | None = None,
        realtime: bool = False,
        robot: str | None = None,
    ) -> Controller:
        """Begin an episode. `execute` is how many actions of each chunk `step` runs; the run's by default.

        With `realtime`, `step` does not wait for the next chunk, which is computed in the background.
        `robot` names one of `robots`, if there are several.
        """
        if robot is not None:
            return self.for_robot(robot).start(instruction, seed, execute=execute, realtime=realtime)
        check_instruction(instruction)
        check_seed(seed)
        profile = self.profile(execute)
        trigger = None if self.uaor is None else self.uaor.start(seed)
        predictor = LocalPredictor(
            self.model, self.scaling, self.dtype, self._sample, instruction, seed, self._place, trigger
        )
        return (RealtimeController if realtime else Controller)(profile, predictor)

    def sample_together(self, queries: Sequence[Query]) -> list[Sampled]:
        """One pass of the model for several episodes' queries of one form."""
        return sample_together(self.model, self.dtype, queries, self.uaor)

    def _sample(self, query: Query) -> Sampled:
        return self.sample_together([query])[0] if self.pool is None else self.pool(self, query)


def load(
    run: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    uaor: Switches = None,
    *,
    robot: str | None = None,
    compile: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Policy:
    """Open a run or a LeRobot checkpoint, by folder or hub id. By default it runs in float32, on a GPU if
    there is one.

    `uaor` is True, or UAOR's settings. `robot` names one of a run's several robots.
    `compile` spends the first chunk on `torch.compile`. `options` say what a checkpoint does not record.
    """
    switches = UAORSettings.of(uaor)
    saved, hardware, precision = (
        open_policy(run, options),
        pick_device(device),
        pick_dtype(dtype or "float32"),
    )
    if not saved.config.has_policy:
        raise UserError(f"{run} was trained with --no-train-policy. Give it to `dejavla train` as --from.")
    model, scaling = restore(saved, precision), saved.scaling()
    for method in model.methods:
        method.check(scaling)
    try:
        model.to(hardware).eval().requires_grad_(False)
    except torch.OutOfMemoryError:
        lighter = (
            "Give dtype='bfloat16' (--dtype, in `serve`), or free" if precision == torch.float32 else "Free"
        )
        raise UserError(
            f"{run} does not fit in the memory of {hardware}. {lighter} some of it, or use another --device."
        ) from None
    speed_up(model, compile=compile)
    reinjector = None if switches is None else Reinjector.of_folder(saved.path, model, switches)
    return Policy(saved.config, model, scaling, precision, uaor=reinjector).for_robot(robot)


def restore(saved: Run | Checkpoint, dtype: torch.dtype = torch.float32) -> Model:
    """The saved model, on the CPU."""
    config = saved.config
    border = 255 * saved.options.image_pad_value if isinstance(saved, Checkpoint) else 0
    # Building the model draws initial weights, which must not move the caller's random state.
    with torch.random.fork_rng(devices=[]):
        model = Model(config.policy, replace(config.layout, files=saved.backbone_files, border=border))
    model.backbone.hold_in(dtype)
    saved.load_weights(model)
    return model
