"""How far a running segment has come, and when it is over.

Axes: H chunk length.
"""

from collections.abc import Callable

import numpy as np

from dejavla.methods.mapwam.settings import MaPWAMSettings
from dejavla.schema import Floats


class Progress:
    """Follows one segment, by the executor's forecasts for the actions that really ran."""

    def __init__(self, settings: MaPWAMSettings, start: int, usual_steps: float) -> None:
        self.start = start
        self.estimate = 0.0  # At the step of the latest `advance`,
        self.correction = 0.0  # of which so much came from calibration.
        self._settings, self._step = settings, start
        counts = settings.progress == "continuous"
        self._threshold = settings.threshold if counts else 0.5
        self._pace = 1 / usual_steps if counts else 0.0
        self._forecast: Floats = np.empty(0, np.float32)

    def expect(self, forecast: Floats) -> int | None:
        """Take the progress [H] after each action of a new chunk, and return after how many the segment ends.

        That is at a step whose picture memory reads, so that a record's last frame shows the outcome.
        """
        self._forecast, stride = forecast, self._settings.stride
        counts = range(stride - self._step % stride, len(forecast) + 1, stride)
        return next((count for count in counts if self._passes(forecast[:count])), None)

    def is_forecast(self, step: int) -> bool:
        """Whether the latest forecast covers the action of this step."""
        return step < self._step + len(self._forecast)

    def advance(self, step: int, calibrate: Callable[[float], float]) -> bool:
        """Bring the estimate to `step`, and return whether the segment has ended."""
        elapsed = step - self._step
        if not elapsed:
            return False
        known = self._forecast[:elapsed]
        # Steps that ran without a forecast, as when a recording is only watched, go at the usual pace.
        guessed = (known[-1] if len(known) else self.estimate) + self._pace * np.arange(
            1, elapsed - len(known) + 1
        )
        trail = np.concatenate([known, guessed]).astype(np.float32)
        predicted = float(trail[-1].clip(0, 1))
        if predicted < self.estimate + self._pace * elapsed / 2:
            # Over fewer steps than the gate's window, forecasts can settle just below its threshold.
            trail = np.concatenate([trail, self._forecast[elapsed : self._settings.gate_window]])
        self.estimate = min(max(calibrate(predicted), 0.0), 1.0)
        self.correction = self.estimate - predicted
        self._step, self._forecast = step, self._forecast[:0]
        return self._passes(trail)

    def _passes(self, trail: Floats) -> bool:
        """The gate reads raw forecasts, so calibration alone can neither end a segment nor hold it open."""
        return bool(trail[-self._settings.gate_window :].mean() > self._threshold)
