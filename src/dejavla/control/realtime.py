"""A controller that does not wait: the next chunk is computed while the current one runs.

When no action is left, as while a method plans, the robot holds still and the policy's clock stops. So the
policy sees the same kind of episode as when `step` waits for it, and memory holds no pauses.

Axes: H chunk length, A action width.
"""

from collections import deque
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import NamedTuple

from ..errors import UserError
from ..schema import Floats, Observation
from .controller import Controller
from .holding import can_hold_still, hold_still
from .observation import check_instruction, check_keys
from .predictor import Forecast, Overlap, Predictor, Profile, Report

_DELAYS_KEPT = 4


class _Request(NamedTuple):
    answer: Future[Forecast]
    origin: int  # The policy's step, which is row 0 of the chunk.
    tick: int
    overlaps: bool


class RealtimeController(Controller):
    def __init__(self, profile: Profile, predictor: Predictor, worker: Executor | None = None) -> None:
        """`worker` must run its jobs one at a time and in order."""
        if not can_hold_still(profile.robot):
            predictor.close()
            raise UserError(
                "realtime=True must be able to hold the robot still, and this checkpoint does not record "
                "whether its actions are targets or movements. Say so in a dejavla.json beside it, as in "
                '{"action_kinds": "absolute"}, or list one kind for each action: absolute, delta, velocity '
                "or gripper."
            )
        super().__init__(profile, predictor)
        self.held = 0  # Calls of `step` that had to hold still.
        self._worker = worker or ThreadPoolExecutor(1, "dejavla-controller")
        self._ticks = 0  # Calls of `step`: the policy's steps, and those held.
        self._queue = self._nothing  # Actions not yet given.
        self._given = self._nothing  # The latest call's [1, A].
        self._moved = False  # Whether that came from the queue.
        self._request: _Request | None = None
        self._errands: deque[Future[None]] = deque()
        self._delays: deque[int] = deque(maxlen=_DELAYS_KEPT)  # In ticks.
        self._is_closed = False

    def step(self, observation: Observation) -> Floats:
        """The action [A] for this control step. Only the first call waits, having nothing to hold on to."""
        self._check_open()
        check_keys(observation, self.profile)
        told = observation.get("step", self._ticks)
        if str(told) != str(self._ticks):
            raise UserError(
                f'"step" is {told!r}, but this is call {self._ticks}. With realtime=True, call step once at '
                'every control step, and leave "step" out.'
            )
        ran = self._read_executed(observation, len(self._given)) if "executed" in observation else self._given
        executed = ran if self._moved and self.profile.has_state else self._nothing
        now = (self._now or 0) + self._moved
        if len(ran):
            self._previous = ran[0]
        self._collect(now)
        if self._request is None and now >= self._replan_at:
            self._ask(self._report(observation, now, executed))
        elif report := self._pass(observation, now, executed):
            self._errands.append(self._worker.submit(self._predictor.remember, report))
        if self._previous is None:
            self._collect(now, wait=True)
        return self._give()

    def instruct(self, instruction: str) -> None:
        """The robot holds still until the new instruction's first chunk. A refusal is raised by `step`."""
        self._check_open()
        check_instruction(instruction)
        self._errands.append(self._worker.submit(self._predictor.instruct, instruction))
        self._request, self._queue, self._replan_at = None, self._nothing, 0

    def close(self) -> None:
        self._is_closed = True
        self._worker.shutdown(wait=False, cancel_futures=True)
        super().close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise UserError("This controller is closed. For a new episode, call policy.start.")

    def _arrive(self, observation: Observation) -> tuple[int, Floats]:
        raise UserError("A realtime controller runs its own chunks: call step, or start without realtime.")

    @property
    def _delay(self) -> int:
        """Until one has been measured, the longest that a chunk can cover."""
        return max(self._delays, default=self.profile.chunk // 2)

    def _ask(self, report: Report) -> None:
        overlap = Overlap(self._queue, self._delay) if len(self._queue) else None
        answer = self._worker.submit(self._predictor.forecast, report, 1, overlap)
        self._request = _Request(answer, report.step, self._ticks, overlap is not None)

    def _collect(self, now: int, wait: bool = False) -> None:
        """Switch to a chunk that has arrived, less the rows whose steps have passed."""
        while self._errands and self._errands[0].done():
            self._errands.popleft().result()
        request = self._request
        if request is None or not (wait or request.answer.done()):
            return
        self._request = None
        forecast = request.answer.result()
        if request.overlaps:  # Otherwise it may have waited for a plan, which says nothing of the next.
            self._delays.append(self._ticks - request.tick)
        # A slow policy is asked early, with a step to spare, so that the queue outlasts the wait.
        reserve = min(self._delay + 1, self.profile.chunk // 2)
        self._adopt(forecast, request.origin, min(self.profile.execute, self.profile.chunk - reserve))
        self._queue = forecast.chunks[0, now - request.origin : forecast.limit or None]

    def _give(self) -> Floats:
        self._ticks += 1
        self._moved = len(self._queue) > 0
        if self._moved:
            self._given, self._queue = self._queue[:1], self._queue[1:]
        else:
            assert self._previous is not None
            self._given = hold_still(self.profile.robot, self._previous)[None]
            self.held += 1
        return self._given[0].copy()
