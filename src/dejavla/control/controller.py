"""One episode of a policy.

Axes: H chunk length, A action width, G samples.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from typing_extensions import Self

from ..errors import UserError
from ..schema import Floats, Observation
from .holding import hold_still
from .observation import check_actions, check_instruction, check_keys, read_numbers, read_pictures, read_state
from .predictor import Forecast, Overlap, Predictor, Profile, Report


class Controller:
    """Owns an episode's memory, queued actions and random state. A policy's `start` makes one.

    A call whose observation is refused changes nothing, so it can be repeated with a corrected one.
    """

    def __init__(self, profile: Profile, predictor: Predictor) -> None:
        self.profile = profile
        self.trace: dict[str, Any] = {}  # Plain values that describe the newest chunk.
        self._predictor = predictor
        self._nothing: Floats = np.empty((0, profile.robot.action_dim), np.float32)
        self._now: int | None = None  # The control step of the latest call.
        self._plan = self._nothing  # From `_now` on.
        self._replan_at = 0
        self._previous: Floats | None = None  # The latest executed action [A], if a method has state.
        self._unreported: list[Floats] = []  # Executed actions that memory has yet to hear of.

    def step(self, observation: Observation) -> Floats:
        """The action [A] for this control step. Call it once per step."""
        check_keys(observation, self.profile)
        now = self._clock(observation, default=0 if self._now is None else self._now + 1)
        executed = self._executed(observation, now)
        if now >= self._replan_at:
            self._forecast(self._report(observation, now, executed), 1, None)
        elif report := self._pass(observation, now, executed):
            self._predictor.remember(report)
        return self._plan[0].copy()

    def predict(self, observation: Observation, noise: ArrayLike | None = None) -> Floats:
        """A whole chunk [H, A], for callers that execute chunks themselves.

        `noise` is [H, A], or wider if the backbone pads its actions.
        """
        return self.forecast(observation, noise=noise).chunks[0]

    def sample(self, observation: Observation, count: int) -> Floats:
        """Several alternative chunks [G, H, A]. The first is taken to be the one that runs."""
        return self.forecast(observation, count=count).chunks

    def forecast(
        self,
        observation: Observation,
        *,
        noise: ArrayLike | None = None,
        count: int = 1,
        overlap: Overlap | None = None,
    ) -> Forecast:
        """What `predict` and `sample` do, with all that is known of the result."""
        if count < 1:
            raise UserError(f"count is {count}; ask for at least one chunk.")
        shape = self.profile.chunk, self.profile.noise_width
        source = count if noise is None else read_numbers(noise, "The noise", shape)
        return self._forecast(self._report(observation, *self._arrive(observation)), source, overlap)

    def observe(self, observation: Observation) -> None:
        """Let memory see a step without predicting anything, between calls of `predict`."""
        if report := self._pass(observation, *self._arrive(observation)):
            self._predictor.remember(report)

    def instruct(self, instruction: str) -> None:
        """Go on under another instruction. Memory stays, and the next `step` predicts afresh."""
        check_instruction(instruction)
        self._predictor.instruct(instruction)
        self._replan_at = 0

    @property
    def remaining(self) -> int:
        """How many actions, from the latest call's on, are meant to run before the next prediction."""
        return max(self._replan_at - (self._now or 0), 0)

    def close(self) -> None:
        """Give up its connection or thread now, and not only when the controller is dropped."""
        self._predictor.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _arrive(self, observation: Observation) -> tuple[int, Floats]:
        """The step of a caller that executes chunks itself, and the actions that led there."""
        check_keys(observation, self.profile)
        if self.profile.has_state and self._now is not None and "step" not in observation:
            raise UserError(
                'This policy remembers, so predict needs the control step: add observation["step"] = step.'
            )
        now = self._clock(observation, default=self._now or 0)
        return now, self._executed(observation, now)

    def _clock(self, observation: Observation, default: int) -> int:
        now = observation.get("step", default)
        if not isinstance(now, int | np.integer) or now < (self._now or 0):
            raise UserError(
                f'"step" is {now!r}; it must be a whole number from {self._now or 0} on. '
                "For a new episode, call policy.start."
            )
        return int(now)

    def _executed(self, observation: Observation, now: int) -> Floats:
        """The actions [steps, A] that ran since the latest call, if the policy has any use for them."""
        elapsed = now - (self._now or 0)
        if not self.profile.has_state:
            return self._nothing
        if "executed" in observation:
            return self._read_executed(observation, elapsed)
        if elapsed > len(self._plan):
            raise UserError(
                f"{elapsed} steps have passed, but the controller gave actions for {len(self._plan)}. "
                'Call it more often, or pass the actions that ran as observation["executed"].'
            )
        return self._plan[:elapsed]

    def _read_executed(self, observation: Observation, elapsed: int) -> Floats:
        actions = read_numbers(observation["executed"], '"executed"', (None, self.profile.robot.action_dim))
        if len(actions) != elapsed:
            raise UserError(f'"executed" holds {len(actions)} actions, but {elapsed} steps have passed.')
        return actions

    def _pass(self, observation: Observation, now: int, executed: Floats) -> Report | None:
        """Go to a step that needs no prediction. It is reported only if memory wants its pictures."""
        if self._pictures_are_due(now):
            return self._report(observation, now, executed)
        read_state(observation["state"], self.profile.robot)
        self._advance(now, executed)
        return None

    def _report(self, observation: Observation, now: int, executed: Floats) -> Report:
        """Check the observation, then bring the clock up to `now`."""
        state = read_state(observation["state"], self.profile.robot)
        self._pictures_are_due(now)
        pictures = read_pictures(observation.get("images", {}), self.profile)
        self._advance(now, executed)
        unreported, self._unreported = np.concatenate([self._nothing, *self._unreported]), []
        return Report(now, state, pictures, unreported)

    def _advance(self, now: int, executed: Floats) -> None:
        self._now, self._plan = now, self._plan[now - (self._now or 0) :]
        if len(executed):
            self._previous = executed[-1]
            self._unreported.append(executed)

    def _pictures_are_due(self, now: int) -> bool:
        """Whether memory reads this step's pictures. It is an error if it should have read earlier ones."""
        dues = {0 if self._now is None else (self._now // n + 1) * n: n for n in self.profile.strides}
        if (due := min(dues, default=now)) < now:
            raise UserError(
                f"Memory needs the pictures of step {due}, but this is step {now}. "
                f"Call the controller at every multiple of {dues[due]} steps."
            )
        return now in dues

    def _forecast(self, report: Report, noise: Floats | int, overlap: Overlap | None) -> Forecast:
        forecast = self._predictor.forecast(report, noise, overlap)
        self._adopt(forecast, report.step, self.profile.execute)
        self._plan = forecast.chunks[0].copy()
        return forecast

    def _adopt(self, forecast: Forecast, origin: int, execute: int) -> None:
        """Replace the actions past its limit by holding still, and note when the next one is due."""
        chunks, limit = forecast.chunks, forecast.limit
        check_actions(chunks)
        if limit is not None:
            previous = chunks[:, max(limit - 1, 0)] if limit or self._previous is None else self._previous
            chunks[:, limit:] = hold_still(self.profile.robot, previous)[..., None, :]
        self.trace, self._replan_at = forecast.trace, origin + min(limit or execute, execute)
