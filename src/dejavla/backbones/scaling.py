"""Between the data's own units and the numbers that a network sees. Training and control share it.

Axes: N rows, S state width, A action width, H chunk length.
"""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from dejavla.schema import Floats, Robot

_LARGEST_INPUT = 10.0
_MARGIN = 0.05  # Of the demonstrated range, on each side.


@dataclass(frozen=True)
class Scale:
    """Centres and spreads, [D] or [H, D]. A spread of 0 marks a constant."""

    centre: Floats
    spread: Floats
    offset: float = 0.0  # What the centre becomes.
    limit: float | None = _LARGEST_INPUT

    @classmethod
    def fit(cls, rows: Floats) -> Self:
        """Mean and deviation of rows [N, D], with floors that keep nearly constant dimensions moderate."""
        mean, deviation = rows.mean(axis=0, dtype=np.float64), rows.std(axis=0, dtype=np.float64)
        low, high = rows.min(axis=0), rows.max(axis=0)
        varies = high > low
        typical = np.median(deviation[varies]) if varies.any() else 0.0
        floors = [
            np.maximum(high - mean, mean - low) / 8,  # Rare excursions stay inside the input limit.
            np.abs(mean) * 2e-3,  # Sensor noise around a fixed value is not blown up,
            np.full_like(mean, typical * 1e-3),  # nor is rounding noise around zero.
        ]
        spread = np.where(varies, np.max([deviation, *floors], axis=0), 0)
        return cls(np.where(varies, mean, low).astype(np.float32), spread.astype(np.float32))

    @classmethod
    def join(cls, parts: Sequence["Scale"]) -> Self:
        """Side by side, each scaling as before."""
        offset = parts[0].offset
        centres = [part.centre + (offset - part.offset) * part.spread for part in parts]
        spreads = [part.spread for part in parts]
        return cls(np.concatenate(centres, axis=-1), np.concatenate(spreads, axis=-1), offset, parts[0].limit)

    def part(self, places: slice) -> Self:
        return replace(self, centre=self.centre[..., places], spread=self.spread[..., places])

    def apply(self, values: Floats) -> Floats:
        scaled = (values - self.centre) / np.where(self.spread > 0, self.spread, np.float32(np.inf))
        scaled = scaled + self.offset if self.offset else scaled
        return scaled if self.limit is None else scaled.clip(-self.limit, self.limit)

    def undo(self, scaled: Floats) -> Floats:
        return (scaled - self.offset) * self.spread + self.centre


@dataclass(frozen=True)
class Scaling:
    """Absolute targets are taken relative to the state at the time of prediction.

    A target that moves a millimetre in a workspace of a metre would otherwise drown in the flow's noise.
    """

    state: Scale  # [S]
    action: Scale  # [A]: single actions, as they are.
    past: Scale  # [H, A]: the H actions before the present step.
    chunk: Scale  # [H, A]: the H actions from the present step on.
    anchors: NDArray[np.int64]  # [A]: the state entry under each action, or -1.
    low: Floats  # [A]: the demonstrated range.
    high: Floats

    @classmethod
    def fit(cls, robot: Robot, states: list[Floats], actions: list[Floats], chunk: int) -> Self:
        """From each episode's states [T, S] and actions [T, A]."""
        anchors = np.array(
            [-1 if entry.anchor is None else entry.anchor for entry in robot.actions], np.int64
        )
        all_states, all_actions = np.concatenate(states), np.concatenate(actions)
        action = Scale.fit(all_actions)
        centre, spread = np.tile(action.centre, (2 * chunk, 1)), np.tile(action.spread, (2 * chunk, 1))
        if (anchored := anchors >= 0).any():
            lengths = np.array([len(episode) for episode in actions])
            last = np.repeat(lengths.cumsum() - 1, lengths)
            first = last - np.repeat(lengths - 1, lengths)
            targets, bases = all_actions[:, anchored], all_states[:, anchors[anchored]]
            for place, offset in enumerate(range(-chunk, chunk)):
                scale = Scale.fit(targets[(np.arange(len(last)) + offset).clip(first, last)] - bases)
                centre[place, anchored], spread[place, anchored] = scale.centre, scale.spread
        past, coming = Scale(centre[:chunk], spread[:chunk]), Scale(centre[chunk:], spread[chunk:])
        low, high = all_actions.min(axis=0), all_actions.max(axis=0)
        return cls(Scale.fit(all_states), action, past, coming, anchors, low, high)

    @classmethod
    def join(cls, parts: Sequence["Scaling"]) -> Self:
        """The joint robot's, from each real one's."""
        firsts = np.cumsum([0, *(len(part.state.centre) for part in parts)])
        anchors = [np.where(part.anchors < 0, -1, part.anchors + firsts[n]) for n, part in enumerate(parts)]
        scales = (
            Scale.join(each)
            for each in zip(*((p.state, p.action, p.past, p.chunk) for p in parts), strict=True)
        )
        ranges = (np.concatenate(each) for each in zip(*((p.low, p.high) for p in parts), strict=True))
        return cls(*scales, np.concatenate(anchors), *ranges)  # type: ignore[call-arg, arg-type]

    def part(self, states: slice, actions: slice) -> "Scaling":
        """One robot's, from the joint one's."""
        anchors = np.where(self.anchors[actions] < 0, -1, self.anchors[actions] - states.start)
        action, past, chunk = (scale.part(actions) for scale in (self.action, self.past, self.chunk))
        return Scaling(
            self.state.part(states), action, past, chunk, anchors, self.low[actions], self.high[actions]
        )

    def scale_chunk(self, actions: Floats, state: Floats) -> Floats:
        """Actions [..., H, A] from the present step on, given the present state [..., S]."""
        return self.chunk.apply(actions - self.base(state))

    def scale_past(self, actions: Floats, valid: NDArray[np.bool_], state: Floats) -> Floats:
        """The latest actions [..., H, A], oldest first. Those not `valid` [..., H] become zero."""
        return self.past.apply(actions - self.base(state)) * valid[..., None]

    def restore_chunk(self, scaled: Floats, state: Floats) -> Floats:
        """The inverse of `scale_chunk`, kept within the demonstrated range plus a margin."""
        margin = _MARGIN * (self.high - self.low)
        return (self.chunk.undo(scaled) + self.base(state)).clip(self.low - margin, self.high + margin)

    def base(self, state: Floats) -> Floats:
        """What actions are taken relative to, [..., 1, A]."""
        return np.where(self.anchors >= 0, state[..., self.anchors], np.float32(0))[..., None, :]

    def to_json(self) -> dict[str, Any]:
        def plain(items: list[tuple[str, Any]]) -> dict[str, Any]:
            listed = [
                (key, value.tolist() if isinstance(value, np.ndarray) else value) for key, value in items
            ]
            return dict(item for item in listed if item not in [("offset", 0), ("limit", _LARGEST_INPUT)])

        return asdict(self, dict_factory=plain)

    @classmethod
    def from_json(cls, saved: dict[str, Any], robot: Robot, chunk: int) -> Self:
        """Raises KeyError, TypeError or ValueError where `saved` does not fit the robot."""

        def floats(values: Any, *shape: int) -> Floats:
            return np.asarray_chkfinite(values, np.float32).reshape(shape)

        def scale(name: str, *shape: int) -> Scale:
            part = saved[name]
            return Scale(**part | {key: floats(part[key], *shape) for key in ("centre", "spread")})

        width = robot.action_dim
        return cls(
            scale("state", robot.state_dim),
            scale("action", width),
            scale("past", chunk, width),
            scale("chunk", chunk, width),
            floats(saved["anchors"], width).astype(np.int64),
            floats(saved["low"], width),
            floats(saved["high"], width),
        )
