"""The robots of a run, and how one model serves them all.

Methods see one *joint* robot, whose states and actions are those of the real ones side by side. Each of its
dimensions so has one unit, one kind and one scale, and rests at its mean wherever another robot acts.
The backbone sees one *folded* robot, whose dimensions the real ones share from the first on. Both have as
many camera slots as the robot with the most cameras. With one robot, all three are the same.

Axes: R robots, V camera slots, S state width, A action width, B batch.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.words import nearest_instruction
from dejavla.schema import Floats, Robot

Nearest = Callable[[str, Sequence[str]], int]

_ON_THE_ARM = re.compile(r"wrist|hand|gripper", re.IGNORECASE)


def is_on_the_arm(camera: str) -> bool:
    return bool(_ON_THE_ARM.search(camera))


@dataclass(frozen=True, kw_only=True)
class Member:
    name: str = "robot"
    robot: Robot
    instructions: tuple[str, ...]  # Those that it was shown. Each is a task of this robot alone.
    recorded_size: int = 0  # The height of its first camera's pictures in the data.
    recorded_shapes: dict[str, tuple[int, int]] = field(
        default_factory=dict
    )  # Each camera's height and width.


class Fleet:
    def __init__(self, members: Sequence[Member]) -> None:
        self.members = tuple(members)
        self.robots = [member.robot for member in members]
        self.names = tuple(member.name for member in members)
        self.instructions = tuple(text for member in members for text in member.instructions)
        # Each robot's part of the joint one.
        self.tasks = _slices([len(member.instructions) for member in members])
        self.states = _slices([robot.state_dim for robot in self.robots])
        self.actions = _slices([robot.action_dim for robot in self.robots])
        self.slots = max((robot.cameras for robot in self.robots), key=len)
        self.views = [
            assign_views(robot.cameras, self.slots) for robot in self.robots
        ]  # A slot for each camera.
        self.has_view = np.array([np.isin(range(len(self.slots)), views) for views in self.views])  # [R, V]
        self._state_places = _places(self.states)

    def __len__(self) -> int:
        return len(self.members)

    @property
    def joint(self) -> Robot:
        if len(self) == 1:
            return self.robots[0]
        actions = (
            replace(action, anchor=None if action.anchor is None else states.start + action.anchor)
            for robot, states in zip(self.robots, self.states, strict=True)
            for action in robot.actions
        )
        states = tuple(name for robot in self.robots for name in robot.state_names)
        return Robot(cameras=self.slots, state_names=states, actions=tuple(actions), fps=self.robots[0].fps)

    @property
    def folded(self) -> Robot:
        """Only its sizes and cameras mean anything."""
        return replace(
            self.joint,
            state_names=max((robot.state_names for robot in self.robots), key=len),
            actions=max((robot.actions for robot in self.robots), key=len),
        )

    @property
    def main_view(self) -> int:
        """The slot that every robot with a camera fills, and that video takes by default."""
        return min(range(len(self.slots)), key=lambda slot: is_on_the_arm(self.slots[slot]))

    def task(self, instruction: str, robot: int, nearest: Nearest = nearest_instruction) -> int:
        """That robot's training task nearest to the instruction."""
        known = self.members[robot].instructions
        return self.tasks[robot].start + (nearest(instruction, known) if known else 0)

    def fold_states(self, joint: Floats, robots: np.ndarray) -> Floats:
        """[B, joint S] to [B, folded S], with zeros past each robot's own width."""
        places = self._state_places.numpy()[robots]
        return np.take_along_axis(joint, places.clip(min=0), axis=1) * (places >= 0)


class Folding(nn.Module):
    """From the joint robot's actions to the folded one's. `robots` is int64 [B], or None if there is one."""

    action_places: Tensor

    def __init__(self, fleet: Fleet) -> None:
        super().__init__()
        self.register_buffer("action_places", _places(fleet.actions), persistent=False)

    def actions(self, joint: Tensor, robots: Tensor | None) -> Tensor:
        """[B, H, joint A] to [B, H, folded A], with zeros past each robot's own width."""
        if robots is None:
            return joint
        places = self.action_places[robots][:, None]
        return joint.gather(-1, places.clamp(min=0).expand(*joint.shape[:-1], -1)) * (places >= 0)

    def hide_padding(self, noisy: Tensor, robots: Tensor | None) -> Tensor:
        """Noisy chunks [B, G, H, folded A or more], less the dimensions that only other robots have."""
        if robots is None:
            return noisy
        beyond = torch.arange(noisy.shape[-1], device=noisy.device) >= self.action_places.shape[1]
        return noisy * (self._real(robots, noisy.shape[-1]) | beyond)

    def _real(self, robots: Tensor, width: int) -> Tensor:
        """bool [B, 1, 1, width]: which folded actions each robot has."""
        counts = (self.action_places[robots] >= 0).sum(dim=1)
        return torch.arange(width, device=robots.device) < counts[:, None, None, None]

    def weigh(self, errors: Tensor, robots: Tensor | None) -> Tensor:
        """Errors [B, G, H, folded A or more], such that their mean is one over each robot's own actions."""
        errors = errors[..., : self.action_places.shape[1]]
        if robots is None:
            return errors
        real = self._real(robots, errors.shape[-1])
        return errors * (real / real.float().mean(dim=-1, keepdim=True))


def _places(parts: Sequence[slice]) -> Tensor:
    rows = [torch.arange(part.start, part.stop, device="cpu") for part in parts]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)


def _slices(lengths: Sequence[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(lengths, initial=0))]


def assign_views(cameras: Sequence[str], slots: Sequence[str]) -> list[int]:
    """Cameras take the slot of their name, then one of their kind, then any. The main slot is never empty."""
    if not cameras:
        return []
    main = min(slots, key=is_on_the_arm)
    taken = {camera: camera for camera in cameras if camera in slots}
    if main not in taken:
        taken[min(cameras, key=lambda camera: (is_on_the_arm(camera), camera in taken))] = main
    for same_kind in (True, False):
        for camera in cameras:
            free = [slot for slot in slots if slot not in taken.values()]
            fitting = [slot for slot in free if not same_kind or is_on_the_arm(slot) == is_on_the_arm(camera)]
            if camera not in taken and fitting:
                taken[camera] = fitting[0]
    return [slots.index(taken[camera]) for camera in cameras]
