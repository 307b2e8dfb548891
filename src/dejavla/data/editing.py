"""Changes that a selection makes to episodes of any format, as they are read."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Self

import numpy as np

from dejavla.data.clips import Clip
from dejavla.data.dataset import Dataset, StoredEpisode
from dejavla.data.idle import idle_steps
from dejavla.data.kinds import infer_robot
from dejavla.data.pictures import thumbnail
from dejavla.data.selection import Selection
from dejavla.schema import Picture, Segment


def edited(dataset: Dataset, selection: Selection) -> Dataset:
    dataset = replace(dataset, settled_kinds=selection.action_kinds)
    if selection.action_lead:
        loaders = [cache(partial(_led, load, selection.action_lead)) for load in dataset.loaders]
        dataset = replace(dataset, loaders=loaders)
    if selection.swap_colours:
        loaders = [cache(partial(_recoloured, load, selection)) for load in dataset.loaders]
        dataset = replace(dataset, loaders=loaders)
    return trimmed(dataset) if selection.trim_idle else dataset


def trimmed(dataset: Dataset) -> Dataset:
    """Without the rest at each episode's start. It reads every row, and the pictures of those rests."""
    episodes, robot = list(dataset), infer_robot(dataset)

    def pictures(position: int, steps: np.ndarray) -> Picture:
        views = [episodes[position].clip(it).read(slice(steps[0], steps[-1] + 1)) for it in robot.cameras]
        return np.stack([list(map(thumbnail, view)) for view in views], axis=1)[steps - steps[0]]

    starts = idle_steps(episodes, robot, pictures)
    loaders = [cache(partial(_from, it, start)) for it, start in zip(episodes, starts, strict=True)]
    return replace(dataset, loaders=loaders)


def _led(load: Callable[[], StoredEpisode], lead: int) -> StoredEpisode:
    episode = load()
    later = np.minimum(np.arange(len(episode)) + lead, len(episode) - 1)
    return replace(episode, actions=episode.actions[later], origin=episode.fingerprint)


def _recoloured(load: Callable[[], StoredEpisode], selection: Selection) -> StoredEpisode:
    episode = load()
    clips = {
        camera: _Swapped.of(it) if selection.swaps(camera) else it for camera, it in episode.clips.items()
    }
    return replace(episode, clips=clips)


def _from(episode: StoredEpisode, start: int) -> StoredEpisode:
    if not start:
        return episode
    return replace(
        episode,
        states=episode.states[start:],
        actions=episode.actions[start:],
        segments=tuple(
            Segment(max(it.start - start, 0), it.stop - start, it.label)
            for it in episode.segments
            if it.stop > start
        ),
        clips={
            camera: _Part.of(it, steps=range(start, len(episode))) for camera, it in episode.clips.items()
        },
        origin=episode.fingerprint,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class _Edited(Clip):
    whole: Clip

    @classmethod
    def of(cls, clip: Clip, **fields: Any) -> Self:
        return cls(path=clip.path, episode=clip.episode, camera=clip.camera, whole=clip, **fields)

    def check(self) -> str | None:
        return self.whole.check()


class _Swapped(_Edited):
    def selection(self) -> bytes:
        return self.whole.selection() + b"swapped"

    def read(self, steps: slice) -> Iterator[Picture]:
        return (picture[..., ::-1].copy() for picture in self.whole.read(steps))


@dataclass(frozen=True, kw_only=True, eq=False)
class _Part(_Edited):
    steps: range

    def selection(self) -> bytes:
        return self.whole.selection() + repr(self.steps).encode()

    def read(self, steps: slice) -> Iterator[Picture]:
        wanted = self.steps[steps]
        return self.whole.read(slice(wanted.start, wanted.stop))
