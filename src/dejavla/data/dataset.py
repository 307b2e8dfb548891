"""What every reader returns, whatever the format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import overload

from dejavla.data.clips import Clip
from dejavla.data.selection import skipping
from dejavla.errors import UserError
from dejavla.schema import ActionDimension, Episode, Floats, Picture, Segment


class LostEpisodes(UserError):
    """A dataset cannot be opened until these episodes are restored or left out."""

    def __init__(self, cause: str, episodes: Sequence[int]) -> None:
        super().__init__(f"{cause} Or do without {numbered('episode', episodes)}: {skipping(episodes)}")
        self.cause, self.episodes = cause, episodes

    def __reduce__(self) -> tuple[type, tuple[str, Sequence[int]]]:
        return type(self), (self.cause, self.episodes)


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
    origin: str | None = None  # Its fingerprint before a selection edited it: it is still the same episode.

    @property
    def fingerprint(self) -> str:
        return self.origin or super().fingerprint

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
class Dataset(Sequence[StoredEpisode]):
    """Episodes in the order of their numbers. A file's rows are read when they are first used."""

    source: str
    format: str
    robot_type: str | None = None  # If the files name it.
    fps: float
    fps_assumed: bool = False  # Neither the files nor their format give a rate.
    cameras: tuple[str, ...]  # Those that have files.
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    declared_actions: tuple[ActionDimension, ...] | None = None  # If the files say what their actions mean.
    relative_actions: frozenset[int] = frozenset()  # Dimensions that the files say are not absolute.
    settled_kinds: Mapping[str, str] = field(default_factory=dict)  # The user's word, by name or number.
    indices: Sequence[int] = ()  # The episodes' numbers, known without reading them.
    loaders: Sequence[Callable[[], StoredEpisode]]
    layout_problems: Sequence[str] = ()  # Those that show without reading rows.
    layout_faults: Sequence[str] = ()  # Those that the user must settle before anything is learnt from it.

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
        rate = [f"No rate is stored, so {self.fps:g} Hz is assumed. --fps sets the true one."]
        return [*self.layout_faults, *self.layout_problems, *rate[: self.fps_assumed], *by_episode(oddities)]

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
