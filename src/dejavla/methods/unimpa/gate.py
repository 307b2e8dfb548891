"""The trigger gate: which moments are critical enough to be predicted in pixels.

Axes: B samples, H chunk length, A action width, C feature channels.
"""

import re

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.errors import UserError
from dejavla.methods.corpus import Corpus, Flags, Rows
from dejavla.methods.unimpa.banks import FEATURES
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.schema import Floats, Robot

EVENTS = ("position", "rotation", "gripper")
_TURNING = re.compile(
    r"(?<![a-z])d?(roll|pitch|yaw|quat|axis_?angle|euler|rot|r[xyz](?![a-z]))", re.IGNORECASE
)
_CARTESIAN = re.compile(r"(?<![a-z])d?[xyz](?![a-z])", re.IGNORECASE)
_CALIBRATION_ROWS = 8192


def change_ratio(future: Tensor, present: Tensor) -> Tensor:
    """[B]: how far the first view's features [B, V, 16, C] move, against their size."""
    later, now = future[:, 0].flatten(1).float(), present[:, 0].flatten(1).float()
    return (later - now).norm(dim=1) / (now.norm(dim=1) + 1e-6)


class Gate(nn.Module):
    motion_limits: Tensor  # [2]: for position and rotation, in the data's own units.
    latent_limit: Tensor

    def __init__(self, settings: UniMPASettings, robot: Robot) -> None:
        super().__init__()
        self.settings = settings
        turning = settings.rotation_dims
        if turning is None:
            names = [action.name for action in robot.actions]
            moves_a_tool = any(
                map(_CARTESIAN.search, names)
            )  # Else a "wrist_roll" is one joint among others.
            turning = tuple(n for n, name in enumerate(names) if moves_a_tool and _TURNING.search(name))
        elif not set(turning) <= set(range(robot.action_dim)):
            raise UserError(
                f"--unimpa.rotation-dims takes numbers from 0 to {robot.action_dim - 1}, not {turning}."
            )
        kinds = np.array([action.kind for action in robot.actions])
        self._absolute, self._gripper = kinds == "absolute", kinds == "gripper"
        self._rotation = np.isin(np.arange(robot.action_dim), turning) & ~self._gripper
        self._position = ~self._rotation & ~self._gripper  # On a joint-space robot, all of its joints.
        self.register_buffer("motion_limits", torch.zeros(2))
        self.register_buffer("latent_limit", torch.zeros(()))

    def calibrate(self, corpus: Corpus) -> None:
        rows, quantile = corpus.spread_rows(_CALIBRATION_ROWS), self.settings.gate_quantile
        self.motion_limits.copy_(
            torch.from_numpy(np.quantile(self._peaks(corpus, rows)[0], quantile, axis=0))
        )
        features = corpus.columns[FEATURES]
        future, present = features[corpus.later(rows, corpus.layout.chunk)], features[rows]
        self.latent_limit.copy_(change_ratio(torch.tensor(future), torch.tensor(present)).quantile(quantile))

    def events(self, corpus: Corpus, rows: Rows) -> Flags:
        """[B, 3]: whether the chunk from each row holds each of `EVENTS`."""
        motion, grip = self._peaks(corpus, rows)
        half_range = (corpus.scaling.high - corpus.scaling.low)[self._gripper] / 2
        return np.column_stack([motion > self.motion_limits.cpu().numpy(), (grip > half_range).any(axis=1)])

    def forward(self, events: Tensor, ratio: Tensor) -> tuple[Tensor, Tensor]:
        """From the action events [B, 3] and the change ratio [B]: the gate, and its latent indicator."""
        latent, action = ratio > self.latent_limit, events.any(dim=1)
        either = latent | action
        if self.settings.gate == "random":
            return either[torch.randperm(len(either), device=either.device)], latent
        choices = {
            "latent_or_action": either,
            "always": torch.ones_like(either),
            "action": action,
            "latent": latent,
        }
        return choices[self.settings.gate], latent

    def _peaks(self, corpus: Corpus, rows: Rows) -> tuple[Floats, Floats]:
        """Each chunk's largest step in position and in rotation, [B, 2], and each gripper's travel."""
        actions = corpus.actions[corpus.window(rows, range(-1, corpus.layout.chunk))[0]]  # [B, 1 + H, A]
        changes = np.diff(actions, axis=1)
        motion = np.where(self._absolute, changes, actions[:, 1:])
        sizes = [
            np.linalg.norm(motion[..., dims], axis=2).max(axis=1) for dims in (self._position, self._rotation)
        ]
        return np.column_stack(sizes), np.ptp(actions[..., self._gripper], axis=1)
