"""Look for leaks: can a probe read an answer where it should be hidden, and where it should be shown?

Axes: N episodes, F features.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.stats import binomtest

from dejavla.schema import Picture, Recording
from dejavla.sim.memory.env import MemoryEnv
from dejavla.sim.memory.skills import Skill
from dejavla.sim.memory.tasks.swap_poses import RANGES

Script = Callable[[Any], Sequence[Skill]]  # From an environment that has just been reset.

_FRAMES_PER_SEGMENT = 8


def demonstrate(
    env: MemoryEnv[Any], seed: int, *, secret: Any = None, script: Script | None = None, pictures: bool = True
) -> tuple[Recording, dict[str, Any]]:
    """One episode by the expert, and its last `info`. A script's skills come before the expert's own."""
    env.render_on_demand = True
    observation, info = env.reset(seed=seed, options=None if secret is None else {"secret": secret})
    expert = env.expert()
    scripted = list(script(env)) if script else []
    expert.choices = lambda: [scripted.pop(0)] if scripted else env.right_skills()
    states, actions = [], []
    frames: dict[str, list[Picture]] = {camera: [] for camera in env.robot.cameras if pictures}
    while env.rules.outcome is None:
        for camera, taken in frames.items():
            taken.append(observation["images"][camera])
        states.append(observation["state"])
        actions.append(expert.act())
        observation, *_, info = env.step(actions[-1])
    episode = Recording(
        index=seed,
        instruction=env.instruction,
        states=np.stack(states),
        actions=np.stack(actions),
        pictures=frames,
        segments=expert.segments(),
    )
    return episode, info


@dataclass(frozen=True)
class Cue:
    """Where an answer shows: a window of the scene picture, in one of a segment's evenly spaced frames."""

    rows: tuple[float, float] = (0, 1)  # As shares of the picture.
    columns: tuple[float, float] = (0, 1)
    segment: int = 0
    frame: int = 0

    def cut_from(self, episode: Recording) -> Picture:
        segment = episode.segments[self.segment]
        steps = np.linspace(segment.start, segment.stop - 1, _FRAMES_PER_SEGMENT)
        picture = episode.frame("scene", round(steps[self.frame]))
        top, bottom, left, right = (round(share * len(picture)) for share in self.rows + self.columns)
        return picture[top:bottom, left:right]


@dataclass(frozen=True)
class Question:
    """Something that a task asks a policy to remember."""

    name: str
    classes: int  # Equally likely answers.
    # From the environment and its finished episode. Without it, the answer is which of `choices` is shown.
    answer: Callable[[Any, Recording], Hashable] | None
    choices: tuple[int, ...] = ()  # Segments at whose start the answer must be hidden.
    cue: Cue | None = None
    timing_tells: bool = False  # Counts and tries take time, so their timing is reported and not judged.


def _secret(env: MemoryEnv[Any], episode: Recording) -> Hashable:
    return env.secret


def _pose_cell(piece: int) -> Callable[[Any, Recording], Hashable]:
    """Half of the range of y by a quarter of the range of yaw: the size of the tolerances."""
    own = slice(2 * piece, 2 * piece + 2)
    return lambda env, _: tuple(np.floor(env.secret[own] / RANGES[own] * (1, 2)))


def _labels(*segments: int) -> Callable[[Any, Recording], Hashable]:
    return lambda _, episode: tuple(episode.segments[index].label for index in segments)


QUESTIONS = {
    "match_sample": (
        Question("matching slot", 4, _secret, (2,)),
        Question("sample", 12, lambda env, _: env.candidates[env.secret], cue=Cue((0.22, 0.46), (0.1, 0.3))),
    ),
    "which_moved": (Question("occupied mat", 2, _secret, (2,), Cue()),),
    "put_back": (Question("first mat", 4, _secret, (2,), Cue()),),
    "swap_cubes": (
        Question("start or end", 2, None, (0, 3), timing_tells=True),
        Question("empty tray", 3, _secret, cue=Cue()),
    ),
    "swap_poses": (
        Question("red's pose", 8, _pose_cell(0), (1,), Cue(columns=(0, 0.33))),
        Question("blue's pose", 8, _pose_cell(1), (2,), Cue(columns=(0.67, 1))),
    ),
    "polarity_try": (Question("failed pair", 4, _labels(0, 1), (3,), Cue(segment=2), timing_tells=True),),
    "order_try": (
        Question("displayed order", 6, lambda env, _: env.shown, (1,), Cue((0.65, 0.9))),
        Question(
            "failed order", 6, _labels(1), (2,), Cue((0.65, 0.9), segment=1, frame=4), timing_tells=True
        ),
    ),
    "uncover_in_order": (Question("colours", 6, _secret, (3,), Cue((0.45, 0.62))),),
    "press_count": (
        Question("one press or two", 2, None, (1, 2), timing_tells=True),
        Question("left card", 4, lambda env, _: env.secret[0], cue=Cue((0.58, 0.88), (0.03, 0.35))),
        Question("middle card", 4, lambda env, _: env.secret[1], cue=Cue((0.58, 0.88), (0.35, 0.65))),
    ),
}


@dataclass(frozen=True)
class Score:
    hits: int
    trials: int

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's, at 95%."""
        low, high = binomtest(self.hits, self.trials).proportion_ci(method="wilson")
        return float(low), float(high)


def probe(features: ArrayLike, answers: Sequence[Hashable]) -> Score:
    """Fit kernel ridge regression to the first half of the samples, [N, F], and score it on the second."""
    given = np.asarray(features)
    samples = given - given.mean(0, dtype=np.float32)
    if given.dtype != np.uint8:
        # Unlike pixels, these differ in units, and a faint trace should weigh as much as a gross one.
        samples /= np.maximum(samples.std(0), 1e-6)
    products = samples @ samples.T
    products /= max(products.diagonal().mean(), 1e-9)
    distances = products.diagonal() + products.diagonal()[:, None] - 2 * products
    kernel = products + np.exp(-distances)
    numbers = {answer: number for number, answer in enumerate(dict.fromkeys(answers))}
    truth = np.array([numbers[answer] for answer in answers])
    half = len(truth) // 2
    weights = np.linalg.solve(kernel[:half, :half] + 0.1 * np.eye(half), np.eye(len(numbers))[truth[:half]])
    guesses = (kernel[half:, :half] @ weights).argmax(1)
    return Score(int((guesses == truth[half:]).sum()), len(guesses))


def audit(env: MemoryEnv[Any], episodes: Iterable[Recording]) -> dict[tuple[Question, str], Score]:
    """Probe episodes, by question and by channel: `state`, `pixels`, `timing` or `cue`.

    `episodes` must play each one only when it is asked for, since the answers are read from `env`.
    """
    samples: dict[tuple[Question, str], list[tuple[NDArray[Any], Hashable]]] = defaultdict(list)
    for episode in episodes:
        for question in QUESTIONS[env.name]:
            if max(question.choices, default=0) >= len(episode.segments):
                continue  # The first try worked.
            shown = int(np.random.default_rng(episode.index).integers(max(len(question.choices), 1)))
            answer = question.answer(env, episode) if question.answer else shown
            for channel, features in _channels(episode, question, shown):
                samples[question, channel].append((features.flatten(), answer))
    return {key: probe(*zip(*pairs, strict=True)) for key, pairs in samples.items()}


def _channels(episode: Recording, question: Question, shown: int) -> Iterator[tuple[str, NDArray[Any]]]:
    if question.choices:
        choice = question.choices[shown]
        step = episode.segments[choice].start
        yield "state", episode.states[step]
        yield "pixels", np.stack([episode.frame(camera, step) for camera in episode.cameras])
        lengths = [segment.stop - segment.start for segment in episode.segments[:choice]]
        yield "timing", np.array([step, *lengths, *[0] * (max(question.choices) - choice)])
    if question.cue:
        yield "cue", question.cue.cut_from(episode)
