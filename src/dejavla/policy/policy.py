"""A trained policy, shared by any number of episodes."""

import math
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from dejavla.backbones.scaling import Scaling
from dejavla.errors import UserError
from dejavla.policy.controller import Controller
from dejavla.policy.hardware import pick_device, pick_dtype
from dejavla.policy.model import Model
from dejavla.policy.run import Run, RunConfig
from dejavla.schema import Framing, Robot


@dataclass(frozen=True, eq=False)
class Policy:
    config: RunConfig = field(repr=False)
    model: Model = field(repr=False)
    scaling: Scaling = field(repr=False)
    dtype: torch.dtype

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
        strides = [method.frame_stride for method in self.model.methods if method.frame_stride]
        return math.gcd(*strides) or self.config.policy.execute

    def start(self, instruction: str, seed: int = 0, *, execute: int | None = None) -> Controller:
        """Begin an episode. `execute` is how many actions of each chunk `step` runs; the run's by default."""
        if not isinstance(instruction, str):
            raise UserError(f"The instruction must be text, such as {self.instructions[0]!r}.")
        execute = self.config.policy.execute if execute is None else execute
        if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**64:
            raise UserError(f"The seed is {seed!r}; it must be a whole number from 0 to 2**64 - 1.")
        if not isinstance(execute, int | np.integer) or not 1 <= execute <= self.chunk:
            raise UserError(f"execute is {execute}; it must be from 1 to the chunk's length, {self.chunk}.")
        return Controller(self.model, self.scaling, self.dtype, instruction, seed, execute)


def load(
    run: str | Path, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None
) -> Policy:
    """Open a run's folder. By default it runs on a GPU when there is one, in float32."""
    folder = Run(run)
    config = folder.config
    # Building the model draws initial weights, which must not move the caller's random state.
    with torch.random.fork_rng(devices=[]):
        model = Model(config.policy, replace(config.layout, files=folder.backbone_files))
    folder.load_weights(model)
    scaling = folder.scaling()
    for method in model.methods:
        method.check(scaling)
    model.to(pick_device(device)).eval().requires_grad_(False)
    return Policy(config, model, scaling, pick_dtype(dtype or "float32"))
