"""What every reader returns, whatever the format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import overload

from dejavla.data.clips import Clip
from dejavla.errors import UserError
from dejavla.schema import ActionDimension, Episode, Floats, Picture, Segment


@dataclass(kw_only=True, eq=False, repr=False)
class StoredEpisode(Episode):
    """An episode whose pictures stay on disk until they are asked for."""

    index: int
    instruction: str
    states: Floats
    actions: Floats
    cameras: tuple[str, ...]
    segments: tuple[Segment, ...] = ()
    clips: Mapping[str, Clip]  # Also for declared cameras without files, so that an error can name the file.
    oddities: tuple[str, ...] = ()  # Clauses that the dataset completes with the episodes that share them.

    def clip(self, camera: str) -> Clip:
        require_camera(self, camera, self.clips)
        return self.clips[camera]

    def frame(self, camera: str, step: int) -> Picture:
        if not -len(self) <= step < len(self):
            raise IndexError(f"Episode {self.index} has {len(self)} steps, so no step {step}.")
        (picture,) = self.clip(camera).read(slice(step, step + 1 or None))
        return picture

    def frames(self, camera: str) -> Iterator[Picture]:
        return self.clip(camera).read(slice(None))

    def __repr__(self) -> str:
        return f"<Episode {self.index}: {len(self)} steps, {self.instruction!r}>"


@dataclass(kw_only=True, eq=False, repr=False)
class Dataset(Sequence[Episode]):
    """Episodes in the order of their numbers. A file's rows are read when they are first used."""

    source: str
    format: str
    fps: float
    cameras: tuple[str, ...]  # Those that have files.
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    declared_actions: tuple[ActionDimension, ...] | None = None  # If the files say what their actions mean.
    loaders: Sequence[Callable[[], StoredEpisode]]
    layout_problems: Sequence[str] = ()  # Those that show without reading rows.

    def __len__(self) -> int:
        return len(self.loaders)

    @overload
    def __getitem__(self, position: int) -> StoredEpisode: ...

    @overload
    def __getitem__(self, position: slice) -> list[StoredEpisode]: ...

    def __getitem__(self, position: int | slice) -> StoredEpisode | list[StoredEpisode]:
        if isinstance(position, slice):
            return [load() for load in self.loaders[position]]
        return self.loaders[position]()

    def __iter__(self) -> Iterator[StoredEpisode]:
        return (load() for load in self.loaders)

    @cached_property
    def problems(self) -> list[str]:
        """What is odd but readable, in sentences. Reads every row, and no picture."""
        oddities = ((oddity, episode.index) for episode in self for oddity in episode.oddities)
        return [*self.layout_problems, *by_episode(oddities)]

    def __repr__(self) -> str:
        return f"<Dataset {self.source!r}: {self.format}, {len(self)} episodes>"


def require_camera(episode: Episode, camera: str, known: Iterable[str]) -> None:
    if camera not in known:
        cameras = ", ".join(map(repr, episode.cameras)) or "none"
        raise UserError(f"Episode {episode.index} has no camera {camera!r}. Its cameras: {cameras}.")


def by_episode(oddities: Iterable[tuple[str, int]]) -> list[str]:
    """One sentence for each distinct clause, with the episodes that it was found in."""
    episodes = defaultdict(list)
    for clause, index in oddities:
        episodes[clause].append(index)
    return [f"{clause} ({numbered('episode', indices)})." for clause, indices in episodes.items()]


def numbered(noun: str, numbers: Sequence[int], shown: int = 30) -> str:
    """For example 'episode 3', or 'episodes 1, 2 and 40 more'."""
    listed = ", ".join(map(str, numbers[:shown]))
    rest = f" and {len(numbers) - shown} more" if len(numbers) > shown else ""
    return f"{noun}{'s' * (len(numbers) > 1)} {listed}{rest}"
