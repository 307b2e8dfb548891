"""Checks on states and actions. Axes: N rows, D dimensions, S state width, A action width."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from dejavla.data.dataset import numbered
from dejavla.data.doctor.findings import Finding, in_episodes
from dejavla.data.idle import PAUSE_SECONDS, rests
from dejavla.schema import Episode, Floats, Robot

WILD = 50  # How many usual ranges a value must lie beyond the usual range.
_SAMPLE_ROWS = 100_000  # For quantiles. Extremes come from every row.


def check_dimensions(episodes: Sequence[Episode], robot: Robot) -> Iterator[Finding]:
    indices = np.array([episode.index for episode in episodes])
    actions, states = [it.actions for it in episodes], [it.states for it in episodes]
    action_names = [action.name for action in robot.actions]
    for noun, tables, names in (("action", actions, action_names), ("state", states, robot.state_names)):
        if names:
            yield from _odd_dimensions(noun, tables, names, indices)
    if copies := _copies(_sample(actions, 2000), _sample(states, 2000)):
        yield Finding(
            f"The state is merely copied by action {_listed(copies, action_names)}, from which a policy "
            "learns to stay where it is. Remedy: --action-lead 1, or another --action"
        )


def check_rests(episodes: Sequence[Episode], robot: Robot) -> Iterator[Finding]:
    if not robot.actions:
        return
    found = dict(zip((episode.index for episode in episodes), rests(episodes, robot), strict=True))
    if late := [index for index, (steps, _) in found.items() if steps >= max(robot.fps, 2)]:
        longest = max(steps for steps, _ in found.values()) / robot.fps
        yield Finding(
            f"The robot rests for up to {longest:.1f} s before it starts ({numbered('episode', late)}), "
            "which teaches a policy to wait. Remedy: --trim-idle, as train does by default"
        )
    if paused := [index for index, (_, pauses) in found.items() if pauses]:
        yield in_episodes(f"The robot stands still for {PAUSE_SECONDS} s or more after its start", paused)


def _sample(tables: Sequence[Floats], rows: int) -> Floats:
    stride = -(-sum(map(len, tables)) // rows)
    # Each table from another row, so that short episodes do not all give their first.
    return np.concatenate([table[number % stride :: stride] for number, table in enumerate(tables)])


def _odd_dimensions(
    noun: str, tables: Sequence[Floats], names: Sequence[str], indices: NDArray[np.int64]
) -> Iterator[Finding]:
    lows, highs = (
        np.array([extreme(it, axis=0) for it in tables], np.float64) for extreme in (np.min, np.max)
    )
    ordered = np.sort(_sample(tables, _SAMPLE_ROWS), axis=0)
    edge = min(-(-len(ordered) // 100), (len(ordered) - 1) // 2)
    low, middle, high = ordered[[edge, len(ordered) // 2, -1 - edge]].astype(np.float64)
    extent, spread = highs.max(axis=0) - lows.min(axis=0), high - low
    reach = WILD * np.maximum(spread, max(np.median(spread[spread > 0]), 0.02) if spread.any() else np.inf)
    wild = (lows < low - reach) | (highs > high + reach)  # [episodes, D]
    if wild.any():
        dimensions = np.flatnonzero(wild.any(axis=0)).tolist()
        worst = np.maximum(highs, -lows)[wild].max()
        clause = f"Wild values, of a size up to {worst:.3g}, in {noun} {_listed(dimensions, names)}"
        yield in_episodes(clause, indices[wild.any(axis=1)].tolist())
    constant = extent == 0
    # Small beside its own outliers, beside its own value, or beside the other dimensions.
    small = np.maximum(0.02 * extent, 0.002 * np.maximum(np.abs(middle), np.median(spread)))
    nearly = ~constant & ~wild.any(axis=0) & (spread <= small)
    for label, found in (("Constant", constant), ("Nearly constant", nearly)):
        if found.any():
            yield Finding(f"{label} {noun} {_listed(np.flatnonzero(found).tolist(), names, ':')}.")


def _copies(actions: Floats, states: Floats) -> list[int]:
    """The moving action dimensions that equal a state entry of their own row."""
    copies = []
    for dimension, column in enumerate(actions.T):
        extent = float(column.max()) - float(column.min())
        # A gripper that rarely switches equals its own state nearly always, even where it leads it.
        if (
            extent
            and (np.abs(states - column[:, None].astype(np.float64)) <= 1e-5 * extent).all(axis=0).any()
        ):
            copies.append(dimension)
    return copies


def _listed(dimensions: Sequence[int], names: Sequence[str], mark: str = "") -> str:
    each = ", ".join(f"{dimension} ({names[dimension]})" for dimension in dimensions)
    return f"dimension{'s' * (len(dimensions) > 1)}{mark} {each}"
