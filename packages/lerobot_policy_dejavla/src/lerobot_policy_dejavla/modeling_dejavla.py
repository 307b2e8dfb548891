"""LeRobot's one policy with a `reset`, as a new controller for each episode of each row of the batch.

Axes: B rows, H chunk length, A action width.
"""

import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, Self

import numpy as np
import torch
from lerobot.policies.pretrained import PreTrainedPolicy
from torch import Tensor

from lerobot_policy_dejavla.configuration_dejavla import DejaVLAConfig, refuse_training
from lerobot_policy_dejavla.errors import UserError
from lerobot_policy_dejavla.observations import observation_in


@dataclass
class _Episode:
    controller: Any
    instruction: str | None  # None once its queued actions are to be dropped.


class DejaVLAPolicy(PreTrainedPolicy):
    config_class = DejaVLAConfig
    name = "dejavla"

    def __init__(self, config: DejaVLAConfig, **_: Any) -> None:
        super().__init__(config)
        self._policy = config.connect()
        self._seeds = itertools.count(config.seed)
        self._episodes: list[_Episode] = []  # Empty until the first step after `reset`, which tells B.
        self._caller: threading.Thread | None = None

    @classmethod
    def from_pretrained(cls, pretrained_name_or_path: Any, *, config: DejaVLAConfig, **_: Any) -> Self:
        return cls(config)

    def reset(self) -> None:
        while self._episodes:
            self._episodes.pop().controller.close()

    def select_action(self, batch: dict[str, Any], **_: Any) -> Tensor:
        """[B, A], in the data's own units."""
        return torch.from_numpy(np.stack([controller.step(seen) for controller, seen in self._rows(batch)]))

    def predict_action_chunk(self, batch: dict[str, Any], **_: Any) -> Tensor:
        """[B, H, A]. A policy with memory refuses a second call, since it must see the steps between."""
        return torch.from_numpy(
            np.stack([controller.predict(seen) for controller, seen in self._rows(batch)])
        )

    def drop_queued_actions(self) -> None:
        for episode in self._episodes:
            episode.instruction = None

    def count_queued_actions(self) -> int:
        return sum(max(it.controller.remaining - 1, 0) for it in self._episodes if it.instruction is not None)

    def chunk_inference_spec(self) -> NoReturn:
        raise UserError(
            "LeRobot's asynchronous inference hides steps from memory. "
            "Use --inference.type=sync, with --policy.realtime=true to avoid pauses."
        )

    def forward(self, batch: dict[str, Tensor]) -> NoReturn:
        refuse_training()

    def get_optim_params(self) -> NoReturn:
        refuse_training()

    def _rows(self, batch: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Each row's controller, under the row's instruction, and its observation."""
        self._refuse_a_second_thread()
        instructions = [self.config.instruction or task for task in batch["task"]]
        if not self._episodes:
            self._episodes = [self._start(instruction) for instruction in instructions]
        for row, (episode, instruction) in enumerate(zip(self._episodes, instructions, strict=True)):
            if instruction != episode.instruction:
                episode.controller.instruct(instruction)
                episode.instruction = instruction
            optional = episode.controller.profile.cameras_optional
            yield episode.controller, observation_in(batch, row, self._policy.cameras, optional)

    def _start(self, instruction: str) -> _Episode:
        options = {"execute": self.config.execute, "realtime": self.config.realtime}
        return _Episode(self._policy.start(instruction, next(self._seeds), **options), instruction)

    def _refuse_a_second_thread(self) -> None:
        if self._caller not in (None, threading.current_thread()) and self._caller.is_alive():
            raise UserError("Tasks that run side by side would share memory. Use --env.max_parallel_tasks=1.")
        self._caller = threading.current_thread()
