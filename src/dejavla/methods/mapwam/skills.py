"""Sort unlabelled segments into skills, by how the robot moves in them.

Axes: M segments, K skills, F numbers that describe a segment.
"""

import warnings

import numpy as np
import scipy

from dejavla.methods.corpus import Corpus, Rows
from dejavla.methods.mapwam.segments import FRAMES, Segments, record_steps
from dejavla.schema import Floats, Robot

_PARTS = 4  # Means over quarters of a segment shrug off differences in timing, which single points do not.
_ACTION_WEIGHT = 0.5
_COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20, 24, 32, 40, 48, 64, 96, 128)
_SMALLEST_MEAN_SIZE = 4
_TRIES = 3
_SURVEYED = 1500


def description_width(robot: Robot) -> int:
    return (_PARTS + 2) * robot.state_dim + _PARTS * robot.action_dim


def describe(corpus: Corpus, segments: Segments, chosen: Rows) -> Floats:
    """[M, F]: the path of the state, its extremes, and the path of the actions."""
    start, length = segments.start[chosen, None], (segments.stop - segments.start)[chosen, None]
    edges = start + length * np.arange(_PARTS + 1) // _PARTS
    steps = record_steps(edges[:, :-1], np.maximum(edges[:, 1:] - 1, edges[:, :-1]), 1)
    rows = segments.origin[chosen, None] + steps.reshape(len(chosen), _PARTS * FRAMES)
    states = corpus.scaling.state.apply(corpus.states[rows])
    actions = _ACTION_WEIGHT * corpus.scaling.action.apply(corpus.actions[rows])
    paths = [part.mean(axis=1) for path in (states, actions) for part in np.split(path, _PARTS, axis=1)]
    return np.hstack([*paths, states.min(axis=1), states.max(axis=1)])


def find_skills(descriptions: Floats, most: int) -> Floats:
    """The centres [K, F] from k-means, at the K that separates them best."""
    random = np.random.default_rng(0)
    points = random.permutation(descriptions)[:_SURVEYED].astype(np.float64)
    most = min(most, len(points) // _SMALLEST_MEAN_SIZE, len(np.unique(points, axis=0)))
    distances = scipy.spatial.distance.cdist(points, points)
    best, centres = -np.inf, points.mean(axis=0, keepdims=True)
    for count in [count for count in _COUNTS if count <= most] * _TRIES:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # Empty clusters are dropped.
            found, members = scipy.cluster.vq.kmeans2(points, count, minit="++", seed=random)
        used, members = np.unique(members, return_inverse=True)
        if len(used) > 1 and (score := _silhouette(distances, members)) > best:
            best, centres = score, found[used]
    return centres.astype(np.float32)


def nearest_skills(descriptions: Floats, centres: Floats) -> Rows:
    return scipy.spatial.distance.cdist(descriptions, centres).argmin(axis=1)


def _silhouette(distances: Floats, members: Rows) -> float:
    """From -1 to 1: how much nearer points lie to their own cluster than to the next."""
    belongs = members[:, None] == np.arange(members.max() + 1)
    sizes, totals = belongs.sum(axis=0), distances @ belongs
    inside = totals[belongs] / np.maximum(sizes[members] - 1, 1)
    outside = np.where(belongs, np.inf, totals / sizes).min(axis=1)
    return float(np.mean((sizes[members] > 1) * (outside - inside) / np.maximum(inside, outside).clip(1e-12)))
