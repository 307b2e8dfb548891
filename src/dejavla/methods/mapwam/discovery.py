"""Where to cut demonstrations that have no labels.

Memory is read only at a cut, so one must precede every choice that depends on the past. Such choices are
made where the robot sets off after a rest, or where demonstrations that look alike part ways.

The rules count in beats, so that they hold at any frame rate. In data at 10 Hz, a beat is one step.

Axes: T beats, R reference beats, A moving action dimensions, D a frame's width.
"""

from collections.abc import Callable

import numpy as np
import scipy
from numpy.typing import NDArray

from dejavla.methods.corpus import Corpus, Flags, Rows
from dejavla.schema import Floats

Scores = NDArray[np.float64]

_BEATS_A_SECOND, _FEWEST_BEATS = 10, 100
_SLOW, _RESTING = 1 / 3, 0.2  # Of the task's usual speed. A pause is slow for two beats, and rests in one.
_PAUSE_WHILE_HOLDING = 6  # Beats. A shorter one is the turn at the bottom of a press.
_GRIP_CHANGE = 0.25  # Of a gripper's demonstrated range.
_GRIP_SETTLES = 2  # Beats. A rest that begins so soon after the gripper's command is a wait for the fingers.
_LOOK_AHEAD = 4
_NEIGHBOURS = 12
_REFERENCES = 2048
_PARTING = 0.3  # Variance of the neighbours' motion at the usual speed. Ways 90 degrees apart give 0.5.
_CLEAR_OF_RESTS = 12  # Beats. Around a rest, demonstrations differ in when they move rather than where.
# What a cut is worth. Only the first two pay for it; the others place cuts that the length limit forces.
_REST, _CHOICE, _RELEASE, _SLOWNESS, _PRICE = 2.0, 1.5, 0.4, 0.5, 1.0


def beat_steps(corpus: Corpus, robot: int) -> int:
    """The steps in a tenth of a second, or fewer if the robot's usual episode would have few beats."""
    usual = int(np.median(corpus.lengths[corpus.robots == robot]))
    return max(min(round(corpus.layout.fleet.robots[robot].fps / _BEATS_A_SECOND), usual // _FEWEST_BEATS), 1)


def cut_scores(
    corpus: Corpus, episodes: Rows, taught: Corpus, frames: Callable[[Corpus, Rows], Floats], beat: int
) -> list[Scores]:
    """For episodes of one task, the gain of beginning a segment at each of their steps.

    They are compared with that task's episodes in `taught`, so a few held-out ones are cut as the many were.
    """
    peers = np.flatnonzero(taught.tasks == corpus.tasks[episodes[0]]).tolist()
    known = [_motion(taught, peer, beat) for peer in peers]
    unit = _usual_motion(np.concatenate(known))
    everywhere = np.concatenate([taught.episode_rows(peer)[::beat] for peer in peers])
    picked = np.unique(np.linspace(0, len(everywhere) - 1, _REFERENCES).astype(np.int64))
    known_motion = np.concatenate([_mean_ahead(motion / unit) for motion in known])[picked]
    known_frames = frames(taught, everywhere[picked])
    owners = taught.identities[taught.episode[everywhere[picked]]]

    scores = []
    for episode in episodes:
        rows, others = corpus.episode_rows(episode)[::beat], owners != corpus.identities[episode]
        speed = np.linalg.norm(_motion(corpus, episode, beat) / unit, axis=1)
        parting = _disagreement(frames(corpus, rows), known_frames[others], known_motion[others]) > _PARTING
        scores.append(np.full(corpus.lengths[episode], -_PRICE))
        scores[-1][::beat] = _score(speed, _grips(corpus, rows), parting)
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


def _motion(corpus: Corpus, episode: int, beat: int) -> Floats:
    """The commanded motion [T, A] of the episode's own robot. Another's would add a steady drift."""
    own = corpus.layout.fleet.actions[corpus.robots[episode]]
    kinds = np.array([action.kind for action in corpus.layout.robot.actions[own]])
    actions = corpus.actions[corpus.episode_rows(episode), own]
    changes = np.diff(actions, axis=0, prepend=actions[:1])
    steps = np.where(kinds == "absolute", changes, actions)[:, kinds != "gripper"]
    return np.add.reduceat(steps, np.arange(0, len(steps), beat))


def _usual_motion(motion: Floats) -> Floats:
    """The units [A] in which motions [R, A] have a usual speed of 1."""
    sizes = np.sqrt(np.square(motion).mean(axis=0))
    if not sizes.any():
        return np.ones_like(sizes)
    # Dimensions have their own units, but one that only trembles must not be blown up.
    sizes = np.maximum(sizes, np.median(sizes[sizes > 0]))
    speeds = np.linalg.norm(motion / sizes, axis=1)
    return sizes * (np.square(speeds).sum() / speeds.sum())  # Weighted by distance, so rests do not count.


def _mean_ahead(motion: Floats) -> Floats:
    coming = np.arange(len(motion))[:, None] + np.arange(_LOOK_AHEAD)
    return motion[coming.clip(max=len(motion) - 1)].mean(axis=1)


def _grips(corpus: Corpus, rows: Rows) -> Floats:
    """The grippers' commands [T, grippers], in units of their ranges."""
    is_gripper = np.array([action.kind == "gripper" for action in corpus.layout.robot.actions])
    ranges = (corpus.scaling.high - corpus.scaling.low).clip(min=1e-9)
    return (corpus.actions[rows] / ranges)[:, is_gripper]


def _disagreement(frames: Floats, known_frames: Floats, known_motion: Floats) -> Floats:
    """[T]: how much the motion varies among the reference beats [R] that look most like each frame."""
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
    """Slow stretches, up to their last beat at rest, that no command to a gripper explains."""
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
