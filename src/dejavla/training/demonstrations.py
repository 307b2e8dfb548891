"""Open the user's data, split it, and lay it out for training."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from dejavla.backbones import Layout
from dejavla.backbones.scaling import Scaling
from dejavla.console import say
from dejavla.data import Dataset, cache_folder, cache_frames, idle_starts, infer_robot, open_dataset
from dejavla.errors import UserError
from dejavla.methods.corpus import Corpus, Rows
from dejavla.schema import Episode, Picture, Robot
from dejavla.training.settings import TrainSettings

_VISIBLE_CHANGE = 40  # Grey levels; above a camera's noise.
_CHANGED_SHARE = 0.0005  # Of a picture's values: one colour of about 4 x 4 pixels at 96.


@dataclass(frozen=True)
class Demonstrations:
    sources: tuple[str, ...]
    robot: Robot
    episodes: Sequence[Episode]


def open_demonstrations(sources: Sequence[str | Path], settings: TrainSettings) -> Demonstrations:
    if not sources:
        raise UserError("Give at least one dataset to train on.")
    datasets = [open_dataset(source) for source in sources]
    first = datasets[0]
    for dataset in datasets:
        for problem in dataset.problems:
            say(f"Note on {dataset.source}: {problem}")
        for what in ("state_names", "action_names", "fps"):
            ours, theirs = getattr(first, what), getattr(dataset, what)
            if ours != theirs:
                raise UserError(
                    f"The datasets differ in their {what.replace('_', ' ')}: {first.source} has {ours}, "
                    f"{dataset.source} has {theirs}. Train them separately."
                )
    cameras, *others = (_cameras(dataset, settings.cameras) for dataset in datasets)
    if any(set(theirs) != set(cameras) for theirs in others):
        raise UserError(
            f"The datasets differ in their cameras: {[cameras, *others]}. Choose some with --cameras."
        )
    robot = replace(infer_robot(first, settings.action_kinds), cameras=cameras)
    episodes = [episode for dataset in datasets for episode in dataset]
    return Demonstrations(tuple(dataset.source for dataset in datasets), robot, episodes)


def _cameras(dataset: Dataset, chosen: tuple[str, ...]) -> tuple[str, ...]:
    """The chosen cameras, or all. A camera whose files are lost is never dropped unasked."""
    if not dataset.cameras:
        raise UserError(f"{dataset.source} has no pictures, which a policy needs. Restore its videos.")
    if not set(chosen) <= set(dataset.cameras):
        raise UserError(
            f"--cameras names {chosen}, but {dataset.source} has pictures from {dataset.cameras}."
        )

    def letters(camera: str) -> str:
        return "".join(filter(str.isalnum, camera.casefold()))

    # One declared under a second spelling, such as egoview beside ego_view, has lost nothing.
    present = set(map(letters, dataset.cameras))
    for camera, clip in dataset[0].clips.items():
        if not chosen and letters(camera) not in present:
            raise UserError(
                f"The camera {camera!r} is declared, but its files are missing, such as {clip.path}. "
                f"Restore them, or train without it: --cameras {' '.join(dataset.cameras)}"
            )
    return tuple(dict.fromkeys(chosen)) or dataset.cameras


def choose_held_out(episodes: Sequence[Episode], share: float, seed: int) -> set[str]:
    """Fingerprints, so that copies of an episode fall on one side. Tasks give episodes in proportion."""
    tasks = {episode.fingerprint: episode.instruction for episode in episodes}
    count = min(max(round(share * len(tasks)), int(share > 0)), len(tasks) - 1)
    sizes = Counter(tasks.values())
    taken: Counter[str] = Counter()
    turns = {}
    for fingerprint in np.random.default_rng(seed).permutation(sorted(tasks)).tolist():
        task = tasks[fingerprint]
        taken[task] += 1
        turns[fingerprint] = taken[task] / sizes[task]  # A task's last episode comes last of all.
    return set(sorted(turns, key=turns.__getitem__)[:count])


def make_corpus(
    demonstrations: Demonstrations, chosen: Sequence[int], layout: Layout, scaling: Scaling, trim_idle: bool
) -> Corpus:
    """Decode the `chosen` episodes' frames, unless the cache holds them."""
    episodes = [demonstrations.episodes[number] for number in chosen]
    frames = cache_frames(episodes, layout.robot.cameras, layout.image_size, layout.framing).read
    skipped = _idle_steps(episodes, layout.robot, frames) if trim_idle else [0] * len(episodes)
    # Copies of an episode share an identity, or each would retrieve its twin's actions.
    firsts: dict[str, int] = {}
    identities = [firsts.setdefault(each.fingerprint, n) for n, each in zip(chosen, episodes, strict=True)]
    return Corpus(
        episodes, layout, scaling, frames, identities=identities, skipped=skipped, scratch=cache_folder()
    )


def _idle_steps(episodes: Sequence[Episode], robot: Robot, frames: Callable[[Rows], Picture]) -> list[int]:
    """How long each episode's robot rests at its start, unless it may be waiting for something it sees."""
    skipped, start = [], 0
    for episode, idle in zip(episodes, idle_starts(episodes, robot), strict=True):
        if idle > 1:
            # The robot's own motion may show in the last steps, so they count only while its state rests.
            drift = np.abs(episode.states[: idle + 1] - episode.states[0])
            resting = np.flatnonzero((drift <= drift[: max(idle - 2, 1)].max(axis=0)).all(axis=1))
            idle = 0 if _something_happens(frames, start + resting) else idle
        skipped.append(max(idle - 1, 0))
        start += len(episode)
    return skipped


def _something_happens(frames: Callable[[Rows], Picture], rows: Rows) -> bool:
    first = frames(rows[:1])
    for some in np.array_split(rows, -(-len(rows) // 64)):
        pictures = frames(some)
        changed = np.maximum(pictures, first) - np.minimum(pictures, first) > _VISIBLE_CHANGE
        if any(np.count_nonzero(view) > _CHANGED_SHARE * view.size for row in changed for view in row):
            return True
    return False
