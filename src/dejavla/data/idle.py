"""The rest at the start of an episode, before the teleoperator begins to move.

Every kind of action is first turned into a position, so that trembling averages out and slow motion adds up.
Axes: T steps, P positions.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from dejavla.schema import Episode, Picture, Robot

Matrix = NDArray[np.float64]

DEPARTURE = 0.05  # The share of its usual travel beyond which a position has clearly left its rest.
NOISE_MARGIN = 4  # Median second differences: about six standard deviations of white noise.
PERSISTENCE = 3  # Steps that a departure lasts. Anything shorter is a glitch.
SETTLING = 5  # How much further a measured position may stray: arms sag and catch up with a steady target.
CREEP = 0.01  # A step smaller than this share of a departure is no motion.
PAUSE_SECONDS = 3
_VISIBLE_CHANGE = 40  # Grey levels; above a camera's noise.
_CHANGED_SHARE = 0.0005  # Of a picture's values: one colour of about 4 x 4 pixels at 96.
_MAX_SAMPLE = 1000  # Episodes that set the tolerance.

# From an episode's position and some of its steps [K], to small pictures [K, cameras, height, width, 3].
Pictures = Callable[[int, NDArray[np.int64]], Picture]


def idle_starts(episodes: Sequence[Episode], robot: Robot) -> list[int]:
    """For each episode, its leading steps at rest. 0 if it moves at once, and 0 if it never moves."""
    if not len(episodes) or not robot.actions:
        return [0] * len(episodes)
    tolerance = _tolerance(episodes, robot)
    return [_onset(_path(episode, robot) / tolerance) for episode in episodes]


def idle_steps(episodes: Sequence[Episode], robot: Robot, pictures: Pictures) -> list[int]:
    """The steps to skip at each episode's start: its rest, unless the robot may be waiting for a sight."""
    skipped = []
    for position, (episode, idle) in enumerate(zip(episodes, idle_starts(episodes, robot), strict=True)):
        if idle > 1 and robot.cameras:
            # The robot's own motion may show in the last steps, so they count only while its state rests.
            drift = np.abs(episode.states[: idle + 1] - episode.states[0])
            resting = np.flatnonzero((drift <= drift[: max(idle - 2, 1)].max(axis=0)).all(axis=1))
            idle = 0 if _something_happens(pictures, position, resting) else idle
        skipped.append(max(idle - 1, 0))
    return skipped


def _something_happens(pictures: Pictures, position: int, steps: NDArray[np.int64]) -> bool:
    first = pictures(position, steps[:1])
    for some in np.array_split(steps, -(-len(steps) // 64)):
        seen = pictures(position, some)
        changed = np.maximum(seen, first) - np.minimum(seen, first) > _VISIBLE_CHANGE
        if any(np.count_nonzero(view) > _CHANGED_SHARE * view.size for row in changed for view in row):
            return True
    return False


def rests(episodes: Sequence[Episode], robot: Robot) -> list[tuple[int, bool]]:
    """For each episode, its leading steps at rest, and whether it later rests for `PAUSE_SECONDS`."""
    tolerance, stride, found = _tolerance(episodes, robot), max(round(PAUSE_SECONDS * robot.fps / 4), 1), []
    for episode in episodes:
        path = _path(episode, robot) / tolerance
        onset = _onset(path)
        still = np.abs(np.diff(path[onset::stride], axis=0)).max(axis=1, initial=0) < 0.1
        found.append((onset, bytes([True] * 4) in still.tobytes()))
    return found


def _watched(robot: Robot) -> list[int]:
    """State entries that show motion which the actions do not: an arm on its way to a steady target."""
    return [action.anchor for action in robot.actions if action.anchor is not None]


def _is_relative(robot: Robot) -> list[bool]:
    return [action.kind in ("delta", "velocity") for action in robot.actions]


def _path(episode: Episode, robot: Robot) -> Matrix:
    """[T + 1, P]: how far the robot is from its start after 0 to T actions."""
    actions, states = episode.actions.astype(np.float64), episode.states[:, _watched(robot)]
    commanded = np.where(_is_relative(robot), actions.cumsum(axis=0), actions - actions[0])
    measured = states - states[0]
    return np.hstack([np.vstack([commanded[0] * 0, commanded]), np.vstack([measured, measured[-1]])])


def _tolerance(episodes: Sequence[Episode], robot: Robot) -> Matrix:
    """[P]: how far each position may stray and still be at rest."""
    travels, jitters = [], []
    for episode in episodes[:: -(-len(episodes) // _MAX_SAMPLE)]:
        path = _path(episode, robot)
        travels.append(np.ptp(path, axis=0))
        jitters.append(np.median(np.abs(np.diff(path, 2, axis=0, prepend=path[:1])), axis=0))
    travel = np.sqrt(np.mean(np.square(travels), axis=0))
    kinds = np.array([action.kind for action in robot.actions] + ["absolute"] * len(_watched(robot)))
    for kind in set(kinds[travel > 0]):
        # A joint that the task does not use is judged by the travel of those that it does.
        # The cap keeps millimetres from setting the scale for radians.
        peers = travel[(kinds == kind) & (travel > 0)]
        usual = min(peers.mean(), 3 * np.quantile(peers, 0.5, method="lower"))
        travel[kinds == kind] = np.maximum(travel[kinds == kind], usual)
    travel[robot.action_dim :] *= SETTLING
    # Summing has already smoothed relative actions, and what jitter is left in them is real motion.
    noise = np.where(np.isin(kinds, ["delta", "velocity"]), 0, np.median(jitters, axis=0))
    return np.where(travel > 0, np.maximum(DEPARTURE * travel, NOISE_MARGIN * noise), np.inf)


def _onset(path: Matrix) -> int:
    """The last point of a path [T + 1, P], in tolerances, that is still at rest."""
    away = np.abs(path).max(axis=1) > 1
    (departures,) = np.nonzero(np.convolve(away, np.ones(PERSISTENCE))[PERSISTENCE - 1 :] == PERSISTENCE)
    if not len(departures):
        return 0
    gone = int(departures[0])
    direction = path[gone] / np.linalg.norm(path[gone])
    progress = path[: gone + 1] @ direction
    # The curve's knee lies on the ramp, whatever the noise before it. From there, walk to the ramp's foot.
    onset = int(np.argmax(np.linspace(0, progress[-1], gone + 1)[:-1] - progress[:-1].clip(0)))
    speeds = np.diff(progress)
    while onset > 0 and speeds[onset - 1] > CREEP:
        # Slow motion belongs to the ramp only while it gathers speed. Otherwise it is drift.
        if speeds[onset] < speeds[onset - 1] < 0.2 * speeds[-1]:
            break
        onset -= 1
    # A first target has no earlier one to differ from, so one step of rest cannot be told from none.
    return onset if onset > 1 else 0
