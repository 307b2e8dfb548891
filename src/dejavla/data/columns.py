"""Joining a file's columns into the state and the action, in the same terms for every format."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dejavla.errors import UserError
from dejavla.schema import Floats

MAX_WIDTH = 4096  # Numbers in a state or an action. Wider arrays are point clouds or features.

_SLICE = re.compile(r"(.+)\[(-?\d{1,9})?(:)?(-?\d{1,9})?\]")


class Part(NamedTuple):
    """Some of a column's numbers."""

    column: str
    width: int  # Of the whole column.
    taken: range

    @classmethod
    def whole(cls, column: str, width: int) -> "Part":
        return cls(column, width, range(width))


@dataclass(frozen=True)
class Vector:
    """A state or an action."""

    parts: tuple[Part, ...]

    @classmethod
    def choose(cls, role: str, wanted: Sequence[str], known: Mapping[str, Part], source: str) -> "Vector":
        """From names, patterns and slices, as the flag --`role` takes them."""
        parts = []
        for entry in wanted:
            cut = None if entry in known else _SLICE.fullmatch(entry)
            pattern = cut[1] if cut else entry
            names = [pattern] if pattern in known else [it for it in known if fnmatchcase(it, pattern)]
            found = [known[it]._replace(taken=known[it].taken[_slice(cut)]) for it in names]
            if not found or not all(part.taken for part in found):
                raise UserError(
                    f"{source} has no numbers under {entry!r}, for the {role}. "
                    f"Choose with --{role} among {listed(known)}."
                )
            parts += found
        vector = cls(tuple(dict.fromkeys(parts)))
        if vector.width > MAX_WIDTH:
            raise UserError(
                f"The {role} of {source} would have {vector.width:,} numbers, and the limit is "
                f"{MAX_WIDTH:,}. Choose fewer with --{role}, among {listed(known)}."
            )
        return vector

    @property
    def width(self) -> int:
        return sum(len(part.taken) for part in self.parts)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(part.column for part in self.parts))

    def names(
        self, role: str, declared: Callable[[str, int], Sequence[str]] = lambda *_: ()
    ) -> tuple[str, ...]:
        """One for each number. `declared` gives a column's own names, given its width, if it has any."""
        names = []
        for column, width, taken in self.parts:
            stem = role if column in (f"observation.{role}", f"{role}s") else column
            own = declared(column, width) or [f"{stem}_{number}" for number in range(width)]
            names += [(column, own[number]) for number in taken]
        alike = len({name for _, name in names}) < len(names)
        return tuple(f"{column}.{name}" if alike else name for column, name in names)

    def read(self, numbers: Callable[[str], NDArray[Any]], steps: int, episode: int, place: object) -> Floats:
        """[steps, width], from a function that gives a column as [steps, its width]."""
        joined, filled = np.empty((steps, self.width), np.float32), 0
        for column, width, taken in self.parts:
            values = numbers(column)
            if values.shape[1] != width:
                raise UserError(
                    f"Episode {episode} in {place} has {values.shape[1]} numbers in {column!r}, where "
                    f"{width} were expected, as in the first episode. Keep each robot's data apart."
                )
            piece = joined[:, filled : (filled := filled + len(taken))]
            with np.errstate(over="ignore"):  # What float32 cannot hold is reported below, as infinite.
                piece[:] = values[:, taken.start : taken.stop]
            require_finite(piece, episode, f" in {place}", column, taken.start)
        return joined


def whole_columns(widths: Mapping[str, int]) -> dict[str, Part]:
    return {column: Part.whole(column, width) for column, width in widths.items()}


def listed(known: Mapping[str, Part]) -> str:
    """Names, each with its width."""
    return ", ".join(f"{name} ({len(part.taken)})" for name, part in list(known.items())[:100]) or "none"


def require_finite(values: Floats, episode: int, place: str, name: str, first_dimension: int = 0) -> None:
    if not np.isfinite(values).all():
        step, dimension = np.argwhere(~np.isfinite(values))[0]
        found = "NaN" if np.isnan(values[step, dimension]) else "an infinite value"
        raise UserError(
            f"Episode {episode}{place} has {found} in {name!r} at step {step}, dimension "
            f"{first_dimension + dimension}, where a finite number was expected. Repair that row, or leave "
            f"the episode out: --skip-episodes {episode}"
        )


def rate_of(timestamps: NDArray[Any]) -> float | None:
    """Steps a second. None unless the timestamps are plausibly seconds."""
    gaps = np.diff(timestamps[np.isfinite(timestamps)].astype(np.float64))
    if len(gaps) < 4 or not 1e-3 < (period := float(np.median(gaps))) < 0.9:
        return None
    return round(1 / period, 0 if abs(round(1 / period) * period - 1) < 0.01 else 2)


def _slice(cut: re.Match[str] | None) -> slice:
    if cut is None:
        return slice(None)
    start, stop = (None if it is None else int(it) for it in (cut[2], cut[4]))
    return slice(start, stop if cut[3] or start is None else start + 1 or None)
