"""One episode of a policy.

Axes: H chunk length, A action width, G samples.
"""

import operator
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from dejavla.backbones import Inputs
from dejavla.backbones.scaling import Scaling
from dejavla.backbones.words import nearest_instruction
from dejavla.errors import UserError
from dejavla.methods.base import Moment
from dejavla.methods.holding import hold_still
from dejavla.policy.hardware import computing_in
from dejavla.policy.model import Model
from dejavla.policy.observation import check_keys, read_numbers, read_pictures, read_state
from dejavla.schema import Floats, Observation, Picture


class Controller:
    """Owns an episode's memory, queued actions and random state. `Policy.start` makes one.

    A call that raises a UserError changes nothing, so it can be repeated with a corrected observation.
    """

    def __init__(
        self, model: Model, scaling: Scaling, dtype: torch.dtype, instruction: str, seed: int, execute: int
    ) -> None:
        self.trace: dict[str, Any] = {}  # Plain values that describe the newest chunk.
        self._model, self._scaling, self._dtype, self._execute = model, scaling, dtype, execute
        self._layout = model.layout
        self._generator = torch.Generator().manual_seed(operator.index(seed))
        self._instruction = instruction
        model.backbone.tokenize(
            [instruction]
        )  # One that it cannot read is refused before the episode begins.
        task = nearest_instruction(instruction, self._layout.instructions)
        self._recalls = [method.start(task, scaling, self._generator) for method in model.methods]
        self._has_state = any(method.has_state for method in model.methods)

        self._now: int | None = None  # The control step of the latest call.
        self._plan: Floats = np.empty((0, self._layout.robot.action_dim), np.float32)  # From `_now` on.
        self._replan_at = 0
        self._previous: Floats | None = None  # The latest executed action [A], if a method has state.

    def step(self, observation: Observation) -> Floats:
        """The action [A] for this control step. Call it once per step."""
        check_keys(observation, self._layout.robot)
        now = self._clock(observation, default=0 if self._now is None else self._now + 1)
        state, pictures = self._advance(observation, now, needs_pictures=now >= self._replan_at)
        if now >= self._replan_at:
            self._predict(now, state, pictures, self._noise(1))
        return self._plan[0].copy()

    def predict(self, observation: Observation, noise: ArrayLike | None = None) -> Floats:
        """A whole chunk [H, A], for callers that execute chunks themselves.

        `noise` is [H, A], or wider if the backbone pads its actions.
        """
        if noise is None:
            return self.sample(observation, 1)[0]
        given = read_numbers(noise, "The noise", (self._layout.chunk, self._model.widths[0]))
        return self._predict(*self._arrive(observation), torch.from_numpy(given)[None])[0]

    def sample(self, observation: Observation, count: int) -> Floats:
        """Several alternative chunks [G, H, A]. The first is taken to be the one that runs."""
        if count < 1:
            raise UserError(f"count is {count}; ask for at least one chunk.")
        return self._predict(*self._arrive(observation), self._noise(count))

    def observe(self, observation: Observation) -> None:
        """Let memory see a step without predicting anything, between calls of `predict`."""
        self._arrive(observation, needs_pictures=False)

    def _arrive(
        self, observation: Observation, needs_pictures: bool = True
    ) -> tuple[int, Floats, Picture | Floats | None]:
        check_keys(observation, self._layout.robot)
        if self._has_state and self._now is not None and "step" not in observation:
            raise UserError(
                'This policy remembers, so predict needs the control step: add observation["step"] = step.'
            )
        now = self._clock(observation, default=self._now or 0)
        return now, *self._advance(observation, now, needs_pictures)

    def _clock(self, observation: Observation, default: int) -> int:
        now = observation.get("step", default)
        if not isinstance(now, int | np.integer) or now < (self._now or 0):
            raise UserError(
                f'"step" is {now!r}; it must be a whole number from {self._now or 0} on. '
                "For a new episode, call policy.start."
            )
        return int(now)

    def _advance(
        self, observation: Observation, now: int, needs_pictures: bool
    ) -> tuple[Floats, Picture | Floats | None]:
        """Check the observation, then bring the clock and the methods' memory up to `now`."""
        state = read_state(observation["state"], self._layout.robot)
        elapsed = now - (self._now or 0)
        executed = self._executed(observation, elapsed) if self._has_state else self._plan[:0]
        watchers = [
            recall
            for method, recall in zip(self._model.methods, self._recalls, strict=True)
            if method.frame_stride and self._picture_is_due(now, method.frame_stride)
        ]
        pictures = None
        if needs_pictures or watchers:
            pictures = read_pictures(observation.get("images", {}), self._layout)

        self._now, self._plan = now, self._plan[elapsed:]
        if len(executed):
            self._previous = executed[-1]
            for recall in self._recalls:
                recall.executed(executed)
        if watchers and pictures is not None:
            with torch.inference_mode(), computing_in(self._dtype, self._model.device):
                for recall in watchers:
                    recall.see(self._moment(now, state, pictures))
        return state, pictures

    def _executed(self, observation: Observation, elapsed: int) -> Floats:
        """The actions [elapsed, A] that ran since the latest call."""
        if "executed" in observation:
            actions = read_numbers(
                observation["executed"], '"executed"', (None, self._layout.robot.action_dim)
            )
            if len(actions) != elapsed:
                raise UserError(f'"executed" holds {len(actions)} actions, but {elapsed} steps have passed.')
            return actions
        if elapsed > len(self._plan):
            raise UserError(
                f"{elapsed} steps have passed, but the controller gave actions for {len(self._plan)}. "
                'Call it more often, or pass the actions that ran as observation["executed"].'
            )
        return self._plan[:elapsed]

    def _picture_is_due(self, now: int, stride: int) -> bool:
        due = 0 if self._now is None else (self._now // stride + 1) * stride
        if due < now:
            raise UserError(
                f"Memory needs the pictures of step {due}, but this is step {now}. "
                f"Call the controller at every multiple of {stride} steps."
            )
        return due == now

    def _moment(self, now: int, state: Floats, pictures: Picture | Floats | None) -> Moment:
        images = torch.from_numpy(pictures).to(self._model.device)
        return Moment(
            step=now, state=state, images=images.round().byte() if images.is_floating_point() else images
        )

    def _noise(self, count: int) -> torch.Tensor:
        return torch.randn(count, self._layout.chunk, self._model.widths[0], generator=self._generator)

    def _predict(
        self, now: int, state: Floats, pictures: Picture | Floats | None, noise: torch.Tensor
    ) -> Floats:
        model, device = self._model, self._model.device
        trace: dict[str, Any] = {"step": now}
        with torch.inference_mode(), computing_in(self._dtype, device):
            moment = self._moment(now, state, pictures)
            recalled = {}
            for method, recall in zip(model.methods, self._recalls, strict=True):
                recalled[method.name], notes = recall.recall(moment)
                trace |= notes
            states = self._scaling.state.apply(state)[None]
            text = model.prompt([self._instruction], states, recalled).to(device)
            inputs = Inputs(moment.images[None], torch.from_numpy(states).to(device), text, recalled)
            if pictures is not None and pictures.dtype != np.uint8:
                inputs = inputs._replace(unrounded=torch.from_numpy(pictures).to(device)[None])
            for_channels = torch.randn(*noise.shape[:2], sum(model.widths[1:]), generator=self._generator)
            noise = torch.cat([noise, for_channels], dim=-1)
            scaled = model.sample(inputs, noise.to(device)[None])[0].cpu().numpy()
        if not np.isfinite(scaled).all():
            raise UserError(
                "The policy gave actions that are not finite: its weights are damaged. Train it again."
            )
        actions, *channels = np.split(scaled, np.cumsum(model.widths)[:-1], axis=-1)
        chunks = self._scaling.restore_chunk(actions[..., : self._layout.robot.action_dim], state)
        running = self._end_early(chunks, channels) or self._execute
        self.trace, self._plan, self._replan_at = trace, chunks[0].copy(), now + min(running, self._execute)
        return chunks

    def _end_early(self, chunks: Floats, channels: list[Floats]) -> int | None:
        """How many actions the methods let run. The others in `chunks` [G, H, A] become holding still."""
        limits = [recall.review(channel[0]) for recall, channel in zip(self._recalls, channels, strict=True)]
        limit = min((limit for limit in limits if limit is not None), default=None)
        if limit is not None:
            previous = chunks[:, max(limit - 1, 0)] if limit or self._previous is None else self._previous
            chunks[:, limit:] = hold_still(self._layout.robot, previous)[..., None, :]
        return limit
