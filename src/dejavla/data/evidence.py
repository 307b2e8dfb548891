"""What the rows show about how each action dimension relates to the state.

Axes: N steps, S state width, A action width.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from dejavla.schema import Episode

Matrix = NDArray[np.float64]

LAGS = (0, 1, 2, 4, 8, 16)  # Steps by which a joint may trail its target.
MAX_ROWS = 50_000
MAX_EPISODES = 200
TINY = 1e-30


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """About one action dimension."""

    values: Matrix  # [N]
    roughness: float  # Mean square of its steps, over its variance: 0 is smooth and 2 is white noise.
    switching: float  # The share of steps at which it changes at all.
    follower: int | None  # The state entry that takes on its values.
    gain: float | None  # If some state entry moves in proportion to it: by how much a step, for each unit.
    fits_motion: bool  # The state's changes, taken together, explain it better than the state's values.


def gather_evidence(episodes: Sequence[Episode]) -> list[Evidence]:
    sample = _sample(episodes)

    def states_after(lag: int) -> Matrix:
        later = [it.states[np.minimum(np.arange(len(it)) + lag, len(it) - 1)] for it in sample]
        return np.concatenate(later, dtype=np.float64)

    actions, states = np.concatenate([it.actions for it in sample], dtype=np.float64), states_after(0)
    changes = np.concatenate([np.diff(it.actions, axis=0, prepend=it.actions[:1]) for it in sample])
    motion = states_after(1) - states
    variance = actions.var(axis=0) + TINY

    # [A, S]: how far each state entry stays from each action, in the action's standard deviations.
    gaps = [_square_gaps(actions, states_after(lag)) for lag in LAGS]
    distance = np.sqrt(np.min(gaps, axis=0) / len(actions) / variance[:, None])
    # [A, S]: how much of an entry's motion is explained by the action, and by its gap to the action.
    push, action_power, motion_power = actions.T @ motion, (actions**2).sum(0)[:, None], (motion**2).sum(0)
    by_action = push.clip(0) ** 2 / (action_power * motion_power + TINY)
    by_gap = (push - (states * motion).sum(0)).clip(0) ** 2 / (gaps[0] * motion_power + TINY)

    # An entry follows if it stays close; less close will do if the action does not look relative at all.
    best_by_action = by_action.max(axis=1, keepdims=True)
    close = (distance < np.where(best_by_action < 0.3, 0.9, 0.6)) & (by_action < by_gap + 0.3)
    # One that an obstacle or a soft controller holds back still heads for its target, which a relative
    # command that merely has similar values would not explain.
    heading = (distance < 1.5) & (by_gap > np.maximum(by_action + 0.1, best_by_action - 0.2).clip(0.25))
    follows = (close | heading) & (states.var(axis=0) > 0.1 * variance[:, None])
    # An entry answers to one action: others may fit it merely by happening at the same time.
    rivals = np.where(follows, by_gap, by_action).max(axis=0)
    drives = (by_action > 0.45) & (by_action > rivals - 0.05) & ~follows
    by_motion, by_value = _explained(actions, motion), _explained(actions, states)

    def about(row: int) -> Evidence:
        follower = int(np.where(follows[row], distance[row], np.inf).argmin())
        driven = np.where(drives[row], by_action[row], 0).argmax()
        return Evidence(
            values=actions[:, row],
            roughness=float(np.mean(np.square(changes[:, row], dtype=np.float64)) / variance[row]),
            switching=float(np.mean(changes[:, row] != 0)),
            follower=follower if follows[row].any() else None,
            gain=float(push[row, driven] / action_power[row, 0]) if drives[row].any() else None,
            fits_motion=bool(by_motion[row] > max(by_value[row], 0.3)),
        )

    return [about(row) for row in range(actions.shape[1])]


def _sample(episodes: Sequence[Episode]) -> list[Episode]:
    """Episodes from all over the dataset, which is often sorted by task."""
    sample, rows = [], 0
    for position in np.random.default_rng(0).permutation(len(episodes))[:MAX_EPISODES].tolist():
        sample.append(episodes[position])
        rows += len(sample[-1])
        if rows >= MAX_ROWS:
            break
    return sample


def _square_gaps(actions: Matrix, states: Matrix) -> Matrix:
    """[A, S]: the sum over steps of (action - state) squared, without forming [N, A, S]."""
    return ((actions**2).sum(0)[:, None] - 2 * actions.T @ states + (states**2).sum(0)).clip(0)


def _explained(targets: Matrix, inputs: Matrix) -> Matrix:
    """For each column of `targets`, the share of its variance that a linear map of `inputs` explains."""
    targets, inputs = targets - targets.mean(0), (inputs - inputs.mean(0)) / (inputs.std(0) + TINY)
    products = inputs.T @ targets
    weights = np.linalg.lstsq(inputs.T @ inputs, products, rcond=1e-10)[0]
    return (weights * products).sum(0) / ((targets**2).sum(0) + TINY)
