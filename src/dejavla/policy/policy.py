"""A trained policy, shared by any number of episodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dejavla.backbones.scaling import Scaling
from dejavla.control import Controller, Profile, RealtimeController
from dejavla.control.observation import check_instruction, check_seed
from dejavla.errors import UserError
from dejavla.policy.foreign import Checkpoint
from dejavla.policy.graphs import speed_up
from dejavla.policy.hardware import pick_device, pick_dtype
from dejavla.policy.model import Model
from dejavla.policy.opening import open_policy
from dejavla.policy.predictor import LocalPredictor
from dejavla.policy.run import Run, RunConfig
from dejavla.policy.sampling import Query, Sampled, sample_together
from dejavla.schema import Framing, Robot


@dataclass(frozen=True, eq=False)
class Policy:
    config: RunConfig = field(repr=False)
    model: Model = field(repr=False)
    scaling: Scaling = field(repr=False)
    dtype: torch.dtype
    # A server sets this, to answer the queries of several episodes together.
    pool: Callable[["Policy", Query], Sampled] | None = field(default=None, repr=False, kw_only=True)

    @property
    def robot(self) -> Robot:
        return self.config.robot

    @property
    def cameras(self) -> tuple[str, ...]:
        return self.robot.cameras

    @property
    def state_dim(self) -> int:
        return self.robot.state_dim

    @property
    def action_dim(self) -> int:
        return self.robot.action_dim

    @property
    def fps(self) -> float:
        return self.robot.fps

    @property
    def instructions(self) -> tuple[str, ...]:
        """Those in the data that it was trained on."""
        return self.config.instructions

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
        self, instruction: str, seed: int = 0, *, execute: int | None = None, realtime: bool = False
    ) -> Controller:
        """Begin an episode. `execute` is how many actions of each chunk `step` runs; the run's by default.

        With `realtime`, `step` does not wait for the next chunk, which is computed in the background.
        """
        check_instruction(instruction)
        check_seed(seed)
        profile = self.profile(execute)
        predictor = LocalPredictor(self.model, self.scaling, self.dtype, self._sample, instruction, seed)
        return (RealtimeController if realtime else Controller)(profile, predictor)

    def sample_together(self, queries: Sequence[Query]) -> list[Sampled]:
        """One pass of the model for several episodes' queries of one form."""
        return sample_together(self.model, self.dtype, queries)

    def _sample(self, query: Query) -> Sampled:
        return self.sample_together([query])[0] if self.pool is None else self.pool(self, query)


def load(
    run: str | Path,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    *,
    compile: bool = False,
    options: Mapping[str, Any] | None = None,
) -> Policy:
    """Open a run or a LeRobot checkpoint, by folder or hub id. By default it runs in float32, on a GPU if
    there is one.

    `compile` spends the first chunk on `torch.compile`. `options` say what a checkpoint does not record.
    """
    saved, hardware, precision = (
        open_policy(run, options),
        pick_device(device),
        pick_dtype(dtype or "float32"),
    )
    model, scaling = restore(saved, precision), saved.scaling()
    for method in model.methods:
        method.check(scaling)
    model.to(hardware).eval().requires_grad_(False)
    speed_up(model, compile=compile)
    return Policy(saved.config, model, scaling, precision)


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
