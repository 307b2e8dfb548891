"""Where to cut demonstrations that have no labels.

Memory is read only at a cut, so one must precede every choice that depends on the past. Such choices are
made where the robot sets off after a rest, or where demonstrations that look alike part ways.

Axes: T steps, R reference steps, A moving action dimensions, D a frame's width.
"""

from collections.abc import Callable

import numpy as np
import scipy
from numpy.typing import NDArray

from dejavla.methods.corpus import Corpus, Flags, Rows
from dejavla.schema import Floats

Scores = NDArray[np.float64]

_SLOW, _RESTING = 1 / 3, 0.2  # Of the task's usual speed. A pause is slow for two steps, and rests in one.
_PAUSE_WHILE_HOLDING = 6  # Steps. A shorter one is the turn at the bottom of a press.
_GRIP_CHANGE = 0.25  # Of a gripper's demonstrated range.
_GRIP_SETTLES = 2  # Steps. A rest that begins so soon after the gripper's command is a wait for the fingers.
_LOOK_AHEAD = 4
_NEIGHBOURS = 12
_REFERENCES = 2048
_PARTING = 0.3  # Variance of the neighbours' motion at the usual speed. Ways 90 degrees apart give 0.5.
_CLEAR_OF_RESTS = 12  # Steps. Around a rest, demonstrations differ in when they move rather than where.
# What a cut is worth. Only the first two pay for it; the others place cuts that the length limit forces.
_REST, _CHOICE, _RELEASE, _SLOWNESS, _PRICE = 2.0, 1.5, 0.4, 0.5, 1.0


def cut_scores(corpus: Corpus, episodes: Rows, frames: Callable[[Rows], Floats]) -> list[Scores]:
    """For episodes of one task, the gain [T] of beginning a segment at each step."""
    rows = [corpus.episode_rows(episode) for episode in episodes]
    motions = _motions(corpus, rows)
    ahead = [_mean_ahead(motion) for motion in motions]
    everywhere = np.concatenate(rows)
    picked = np.unique(np.linspace(0, len(everywhere) - 1, _REFERENCES).astype(np.int64))
    known_rows, known_motion = everywhere[picked], np.concatenate(ahead)[picked]
    known_frames = frames(known_rows)

    scores = []
    for episode, own, motion in zip(episodes, rows, motions, strict=True):
        speed = np.linalg.norm(motion, axis=1)
        others = corpus.episode[known_rows] != episode
        parting = _disagreement(frames(own), known_frames[others], known_motion[others]) > _PARTING
        scores.append(_score(speed, _grips(corpus, own), parting))
    return scores


def best_cuts(scores: Scores, first: int, shortest: int, longest: int) -> list[int]:
    """The boundaries from `first` to the episode's length that gain most, within the limits on length."""
    length = len(scores)
    best, before = np.full(length + 1, -np.inf), np.full(length + 1, first)
    best[first] = 0
    for stop in range(first + 1, length + 1):
        # A demonstration often ends the moment that it succeeds, in the middle of its last segment.
        low, high = max(stop - longest, first), stop - (shortest if stop < length else shortest // 2)
        if high >= low:
            before[stop] = low + best[low : high + 1].argmax()
            best[stop] = best[before[stop]] + (scores[stop] if stop < length else 0)
    boundaries = [length]
    while boundaries[-1] > first:
        boundaries.append(int(before[boundaries[-1]]))
    return boundaries[::-1]


def _motions(corpus: Corpus, rows: list[Rows]) -> list[Floats]:
    """Each episode's commanded motion [T, A], in units of the usual speed."""
    kinds = np.array([action.kind for action in corpus.layout.robot.actions])
    motions = []
    for own in rows:
        actions = corpus.actions[own]
        changes = np.diff(actions, axis=0, prepend=actions[:1])
        motions.append(np.where(kinds == "absolute", changes, actions)[:, kinds != "gripper"])
    together = np.concatenate(motions)
    sizes = np.sqrt(np.square(together).mean(axis=0))
    if not sizes.any():
        return motions
    # Dimensions have their own units, but one that only trembles must not be blown up.
    sizes = np.maximum(sizes, np.median(sizes[sizes > 0]))
    speeds = np.linalg.norm(together / sizes, axis=1)
    usual = np.square(speeds).sum() / speeds.sum()  # Weighted by distance, so that rests do not count.
    return [motion / (sizes * usual) for motion in motions]


def _mean_ahead(motion: Floats) -> Floats:
    coming = np.arange(len(motion))[:, None] + np.arange(_LOOK_AHEAD)
    return motion[coming.clip(max=len(motion) - 1)].mean(axis=1)


def _grips(corpus: Corpus, rows: Rows) -> Floats:
    """The grippers' commands [T, grippers], in units of their ranges."""
    is_gripper = np.array([action.kind == "gripper" for action in corpus.layout.robot.actions])
    ranges = (corpus.scaling.high - corpus.scaling.low).clip(min=1e-9)
    return (corpus.actions[rows] / ranges)[:, is_gripper]


def _disagreement(frames: Floats, known_frames: Floats, known_motion: Floats) -> Floats:
    """[T]: how much the motion varies among the reference steps [R] that look most like each frame."""
    if len(known_frames) <= _NEIGHBOURS:
        return np.zeros(len(frames), np.float32)
    distances = np.square(known_frames).sum(axis=1) - 2 * frames @ known_frames.T
    nearest = distances.argpartition(_NEIGHBOURS, axis=1)[:, :_NEIGHBOURS]
    return known_motion[nearest].var(axis=1).sum(axis=1)


def _score(speed: Floats, grips: Floats, parting: Flags) -> Scores:
    slow = scipy.ndimage.median_filter(speed, 3, mode="nearest") < _SLOW
    pauses = _pauses(slow, speed < _RESTING, grips)
    # No format says which command opens a gripper. It is taken to be the one given during pauses.
    empty = np.median(grips[[step for pause in pauses for step in range(*pause)] or [0]], axis=0)
    holding = (np.abs(grips - empty) > _GRIP_CHANGE).any(axis=1)
    near_rest = scipy.ndimage.maximum_filter1d(slow, 2 * _CLEAR_OF_RESTS + 1)

    worth = np.append(_SLOWNESS * (1 - speed.clip(max=1)) * ~holding, 0).astype(np.float64)
    worth[[stop for _, stop in _runs(holding)]] += _RELEASE
    worth[[start for start, _ in _runs(parting) if not holding[start] and not near_rest[start]]] = _CHOICE
    for start, stop in pauses:
        if stop - start >= _PAUSE_WHILE_HOLDING or not holding[start]:
            worth[stop] = _REST + 1 - 1 / (stop - start)  # Of two pauses close together, the longer wins.
    return worth[:-1] - _PRICE


def _pauses(slow: Flags, resting: Flags, grips: Floats) -> list[tuple[int, int]]:
    """Slow stretches, up to their last step at rest, that no command to a gripper explains."""
    return [
        (start, start + int(np.flatnonzero(resting[start:stop])[-1]) + 1)
        for start, stop in _runs(slow)
        if resting[start:stop].any()
        and not (np.ptp(grips[max(start - _GRIP_SETTLES - 1, 0) : stop], axis=0) > _GRIP_CHANGE).any()
    ]


def _runs(flags: Flags) -> list[tuple[int, int]]:
    """The start and stop of each stretch of set flags."""
    return [
        (int(start), int(stop))
        for start, stop in np.flatnonzero(np.diff(flags, prepend=0, append=0)).reshape(-1, 2)
    ]
