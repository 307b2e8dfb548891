"""The geometry of line charts. Lines are SVG that stretches, and labels are HTML, legible at any width.

Positions are percentages of the plot, from its left and from its top.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

from dejavla.evaluation.html.wording import number

Points = Sequence[tuple[float, float]]

_TICKS = 5  # At most so many intervals on an axis.
_LOG_FROM = 30  # The ratio of the largest value to the smallest, above which the scale may be logarithmic.


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: Sequence[float]
    logarithmic: bool = False

    @classmethod
    def counting(cls, last: float) -> Self:
        """For steps or updates, from zero."""
        last = max(last, 1)
        return cls(0, last, range(0, int(last) + 1, math.ceil(_round_step(last))))

    @classmethod
    def around(cls, values: Sequence[float], *, may_be_logarithmic: bool = False) -> Self:
        low, high = min(values, default=0), max(values, default=0)
        if may_be_logarithmic and 0 < _LOG_FROM * low < high:
            first, last = math.ceil(math.log10(low)), math.floor(math.log10(high))
            powers = range(first, last + 1, max(1, math.ceil((last - first) / _TICKS)))
            multiples = (0.3, 1, 3) if last - first < 2 else (1,)
            ticks = sorted({round(math.log10(each) + power, 9) for power in powers for each in multiples})
            return cls(low, high, [10**tick for tick in ticks if low <= 10**tick <= high], logarithmic=True)
        if math.isclose(low, high, rel_tol=5e-3):  # Labels could not tell closer ticks apart.
            low, high = min(low, 0), max(high, 0) or float(low == 0)
        step = _round_step(high - low)
        ticks = [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
        return cls(ticks[0], ticks[-1], ticks)

    def position(self, value: float) -> float:
        low, high, value = map(math.log if self.logarithmic else float, (self.low, self.high, value))
        return 100 * (value - low) / (high - low)


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    series: Mapping[str, Points]

    @classmethod
    def of(cls, series: Mapping[str, Points], x: Axis, *, may_be_logarithmic: bool = False) -> Self:
        finite = {
            name: [point for point in points if math.isfinite(point[1])] for name, points in series.items()
        }
        values = [value for points in finite.values() for _, value in points]
        y = Axis.around(values, may_be_logarithmic=may_be_logarithmic)
        return cls(x, y, {name: points for name, points in finite.items() if points})

    @property
    def y_labels(self) -> list[tuple[float, str]]:
        return [(round(100 - self.y.position(tick), 1), number(tick)) for tick in self.y.ticks]

    def line(self, name: str) -> str:
        """An SVG path. It ends in a stroke of no length, so that a single point shows."""
        return f"M{' '.join(self._places(name))}h0"

    def dots(self, name: str) -> str:
        return "".join(f"M{place}h0" for place in self._places(name))

    def _places(self, name: str) -> list[str]:
        return [f"{self.x.position(x):.2f},{100 - self.y.position(y):.1f}" for x, y in self.series[name]]


def spans(flags: Iterable[bool], x: Axis) -> list[tuple[float, float]]:
    """The left edge and the width of each stretch of steps whose flag is set."""
    found, start = [], 0
    for flag, stretch in groupby(flags):
        length = len(list(stretch))
        if flag:
            found.append((round(x.position(start), 2), round(x.position(length), 2)))
        start += length
    return found


def _round_step(extent: float) -> float:
    """The smallest of 1, 2 and 5 times a power of ten that cuts `extent` into few enough parts."""
    power = 10.0 ** math.floor(math.log10(extent / _TICKS))
    return next(power * factor for factor in (1, 2, 5, 10, 20) if power * factor * _TICKS >= extent)
