"""Split the user's data, and lay it out for training."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from typing import cast

import numpy as np

from dejavla.backbones import Layout
from dejavla.backbones.fleet import is_on_the_arm
from dejavla.backbones.scaling import Scaling
from dejavla.data import cache_folder, cache_frames, idle_steps
from dejavla.data.dataset import StoredEpisode
from dejavla.data.features import cache_features
from dejavla.methods.corpus import Corpus, Part, Rows
from dejavla.methods.footage import Footage
from dejavla.schema import Episode, Picture, Robot
from dejavla.training.sources import Mixture

Frames = Callable[[Rows], Picture]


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
    mixture: Mixture, chosen: Container[str], layout: Layout, scaling: Scaling, trim_idle: bool
) -> Corpus:
    """Of the episodes whose fingerprints are `chosen`. Frames that the cache lacks are decoded."""
    episodes: list[Episode] = []
    parts, identities, skipped, readers, ends = [], [], [], {}, []
    firsts: dict[tuple[int, str], int] = {}
    for number, shown in enumerate(mixture.robots):
        kept = [[each for each in source.episodes if each.fingerprint in chosen] for source in shown.sources]
        for source, some in zip(shown.sources, kept, strict=True):
            parts.append(
                Part(episodes=len(some), robot=number, weight=source.weight, is_target=shown.is_target)
            )
        # Copies of an episode share an identity, or each would retrieve its twin's actions.
        for episode in shown.episodes:
            identity = firsts.setdefault((number, episode.fingerprint), len(firsts))
            identities += [identity] * (episode.fingerprint in chosen)
        if own := [episode for some in kept for episode in some]:
            frames = cache_frames(own, shown.robot.cameras, layout.image_size, layout.framing).read
            skipped += _idle_steps(own, shown.robot, frames) if trim_idle else [0] * len(own)
            episodes, readers[number] = episodes + own, frames
        ends.append(sum(map(len, episodes)))
    corpus = Corpus(
        episodes,
        layout,
        scaling,
        readers[0] if len(ends) == 1 else _in_slots(readers, ends, layout),
        identities=identities,
        skipped=skipped,
        scratch=cache_folder(),
        parts=parts,
    )
    corpus.feature_cache = partial(cache_features, corpus.lengths.tolist(), corpus.frames)
    return corpus


def _in_slots(readers: Mapping[int, Frames], ends: Sequence[int], layout: Layout) -> Frames:
    """Each robot's pictures in its camera slots, and black in the others. `ends` close each robot's rows."""
    fleet, size, starts = layout.fleet, layout.image_size, [0, *ends]

    def frames(rows: Rows) -> Picture:
        flat = np.ravel(rows)
        robots = np.searchsorted(ends, flat, "right")
        pictures = np.zeros((len(flat), len(fleet.slots), size, size, 3), np.uint8)
        for robot in np.unique(robots).tolist():
            own = np.flatnonzero(robots == robot)
            pictures[np.ix_(own, fleet.views[robot])] = readers[robot](flat[own] - starts[robot])
        return pictures.reshape(*np.shape(rows), *pictures.shape[1:])

    return frames


def make_footage(mixture: Mixture, layout: Layout) -> Footage:
    """A pair of a video's frames lies as far apart in time as a chunk of the first target robot.

    A video in a folder named after a camera stands in for that camera, and any other for the main one.
    """
    seconds = layout.chunk / next(shown.robot.fps for shown in mixture.robots if shown.is_target)
    videos = [(source, episode) for source in mixture.videos for episode in source.episodes]
    episodes = [episode for _, episode in videos]
    cache = cache_frames(episodes, episodes[0].cameras, layout.image_size, layout.framing)
    frames = {id(source): sum(map(len, source.episodes)) for source in mixture.videos}
    weight = sum(source.weight for source in mixture.videos)
    fleet = layout.fleet
    slots = {
        name: view
        for robot, views in zip(fleet.robots, fleet.views, strict=True)
        for name, view in zip(robot.cameras, views, strict=True)
    }
    folders = [cast(StoredEpisode, each).clip(each.cameras[0]).path.parent.name for each in episodes]
    return Footage(
        lambda rows: cache.read(rows)[..., 0, :, :, :],
        lengths=list(map(len, episodes)),
        gaps=[max(round(seconds * source.fps), 1) for source, _ in videos],
        views=[slots.get(name, fleet.main_view) for name in folders],
        fixed=[name not in slots or not is_on_the_arm(name) for name in folders],
        captions=[episode.instruction for episode in episodes],
        weights=[source.weight * len(episode) / frames[id(source)] for source, episode in videos],
        share=weight / (weight + sum(source.weight for shown in mixture.robots for source in shown.sources)),
    )


def _idle_steps(episodes: Sequence[Episode], robot: Robot, frames: Frames) -> list[int]:
    starts = np.cumsum([0, *map(len, episodes)])
    return idle_steps(episodes, robot, lambda position, steps: frames(starts[position] + steps))
