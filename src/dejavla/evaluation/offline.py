"""How well a policy predicts recorded actions, for robots that have no simulator.

Axes: P scored moments, K steps of the horizon, A action width.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dejavla.console import progress_bar, say
from dejavla.data import Dataset, cache_frames
from dejavla.errors import UserError
from dejavla.evaluation.choosing import Names, choose_robot
from dejavla.evaluation.recordings import open_recordings
from dejavla.policy import Controller, Policy
from dejavla.schema import Episode, Floats, Observation, Picture

HORIZON = 16
SAMPLES = 16
_MOMENTS = 300  # At most so many are scored.


def score_on_data(
    policy: Policy, source: str | Path, episodes: int | None, seed: int, **selection: Any
) -> dict[str, Any]:
    """Score the episodes of `source` that the policy was not trained on, at most `episodes` of each task."""
    dataset = open_recordings(policy.config, source, selection)
    policy = fitted_to(policy, dataset)
    if policy.config.is_foreign:
        say("A LeRobot checkpoint does not say what it was trained on, so every episode is scored.")
    trained = set(policy.config.trained)
    by_task: dict[str, list[Episode]] = {}
    for episode in dataset:
        if episode.fingerprint not in trained:
            by_task.setdefault(episode.instruction, []).append(episode)
    if not by_task:
        raise UserError(
            f"The run was trained on every episode of {source}. Score other data, or use --holdout."
        )
    return score_episodes(policy, [episode for task in by_task.values() for episode in task[:episodes]], seed)


def fitted_to(policy: Policy, dataset: Dataset) -> Policy:
    """The policy for the dataset's robot, if it has one."""
    policy = choose_robot(policy, dataset.source, lambda one: _check(one, dataset))
    _check(policy, dataset)
    return policy


def _check(policy: Policy, dataset: Dataset) -> Names:
    """The dataset's names, if the policy can be scored on it."""
    robot, source = policy.robot, dataset.source
    if not set(robot.cameras) <= set(dataset.cameras):
        raise UserError(f"The policy expects the cameras {robot.cameras}; {source} has {dataset.cameras}.")
    if (
        not policy.config.is_foreign
        and not dataset.fps_assumed
        and not math.isclose(dataset.fps, robot.fps, rel_tol=0.01)
    ):
        raise UserError(
            f"The policy acts at {robot.fps:g} fps, and {source} was recorded at {dataset.fps:g}."
        )
    names = {
        "state": (robot.state_names, tuple(dataset.state_names)),
        "action": (tuple(action.name for action in robot.actions), tuple(dataset.action_names)),
    }
    for what, (ours, theirs) in names.items():
        if len(ours) != len(theirs) or (ours != theirs and set(ours) == set(theirs)):
            raise UserError(f"The policy expects the {what} {ours}; {source} has {theirs}.")
    return dataset.state_names, dataset.action_names


def score_episodes(policy: Policy, episodes: Sequence[Episode], seed: int) -> dict[str, Any]:
    """Mean squared errors, in the data's own units, of the policy, two controls and trivial predictors."""
    horizon = min(HORIZON, policy.chunk)
    random = np.random.default_rng(seed)
    moments = _choose_moments(episodes, random)
    frames = cache_frames(
        [episode for episode, _ in moments], policy.cameras, policy.image_size, policy.framing
    )
    errors: dict[str, list[NDArray[np.float64]]] = {}

    def pictures(row: int | np.integer) -> dict[str, Picture]:
        return dict(zip(policy.cameras, frames.read(row), strict=True))

    first_row = 0
    with progress_bar() as bar:
        for episode, steps in bar.track(moments, description="Scoring"):
            seeing = _Replay(policy, episode, seed, pictures, first_row)
            blind = _Replay(
                policy, episode, seed, lambda _: pictures(random.integers(len(frames))), first_row
            )
            for step in steps:
                predictions = {"policy": seeing.predict(step), "pictures_shuffled": blind.predict(step)}
                predictions["history_withheld"] = predictions["policy"]
                if policy.has_state:
                    fresh = policy.start(episode.instruction, seed + step)
                    alone = Observation(images=pictures(first_row + step), state=episode.states[step])
                    predictions["history_withheld"] = _mean_chunk(fresh, alone)
                truth = episode.actions[step : step + horizon].astype(np.float64)  # [K, A], short at the end.
                for name, chunk in (predictions | _trivial(policy, episode, step)).items():
                    errors.setdefault(name, []).append(np.square(chunk[: len(truth)] - truth))
            first_row += len(episode)

    means = {name: float(np.concatenate(squares).mean()) for name, squares in errors.items()}
    mse = means.pop("policy")
    controls = {name: means.pop(name) for name in ("pictures_shuffled", "history_withheld")}
    best = min(means, key=means.__getitem__)
    return {
        "mse": mse,
        "baseline_mse": means[best],
        "baseline": best,
        "baselines": means,
        "controls": controls,
        "episodes": len(moments),
        "moments": len(errors["policy"]),
        "horizon": horizon,
        "samples": SAMPLES,
        "seed": seed,
    } | ({"robot": policy.chosen} if policy.chosen else {})


def _choose_moments(
    episodes: Sequence[Episode], random: np.random.Generator
) -> list[tuple[Episode, list[int]]]:
    """A random step from each of equal stretches. Even spacing could meet every episode at the same step."""
    starts = np.cumsum([0, *map(len, episodes)])
    edges = np.unique(np.linspace(0, starts[-1], _MOMENTS + 1).astype(np.int64))
    rows = random.integers(edges[:-1], edges[1:])
    owners = starts.searchsorted(rows, "right") - 1
    return [(episodes[n], (rows[owners == n] - starts[n]).tolist()) for n in np.unique(owners).tolist()]


def describe_score(score: Mapping[str, Any]) -> str:
    ratio = f", {score['mse'] / score['baseline_mse']:.2f} times" if score["baseline_mse"] else ", beside"
    return (
        f"Error over {score['episodes']} unseen episodes: {score['mse']:.4g}{ratio} that of the best trivial "
        f"predictor ({score['baseline'].replace('_', ' ')}, {score['baseline_mse']:.4g})."
    )


def _trivial(policy: Policy, episode: Episode, step: int) -> dict[str, Floats]:
    """Predictions [1, A] that need no learning."""
    scaling, state = policy.own_scaling, episode.states[step]
    mean = scaling.action.centre
    # Step 0 has no last action. The baseline gets the true first one, which can only favour it.
    guesses = {"last_action": episode.actions[max(step - 1, 0)], "mean_action": mean}
    if (anchored := scaling.anchors >= 0).any():
        guesses["current_state"] = np.where(anchored, state[scaling.anchors], guesses["last_action"])
    elif len(state) == len(mean):
        guesses["current_state"] = state
    return {name: guess[None] for name, guess in guesses.items()}


def _mean_chunk(controller: Controller, observation: Observation) -> Floats:
    return controller.sample(observation, SAMPLES).mean(axis=0)


class _Replay:
    """Takes a controller through a recording, telling it the actions that really ran."""

    def __init__(
        self,
        policy: Policy,
        episode: Episode,
        seed: int,
        pictures: Callable[[int], Mapping[str, Picture]],
        first_row: int,
    ) -> None:
        self._controller = policy.start(episode.instruction, seed)
        self._episode, self._pictures, self._first_row = episode, pictures, first_row
        self._stride = policy.frame_stride
        self._now = 0

    def predict(self, step: int) -> Floats:
        for passed in range(self._now + -self._now % self._stride, step, self._stride):
            self._controller.observe(self._observation(passed))
        return _mean_chunk(self._controller, self._observation(step))

    def _observation(self, step: int) -> Observation:
        executed, self._now = self._episode.actions[self._now : step], step
        images = self._pictures(self._first_row + step)
        return Observation(images=images, state=self._episode.states[step], step=step, executed=executed)
