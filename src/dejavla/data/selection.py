"""What to take from a dataset, and how to read it. These flags remedy its faults without rewriting it."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, field_validator

from dejavla.errors import UserError
from dejavla.schema import ActionKind
from dejavla.settings import Settings

ALL = "all"
_LISTS = ("only_episodes", "skip_episodes", "cameras", "skip_cameras", "swap_colours", "state", "action")
_RANGE = re.compile(r"(\d{1,18})(?:-(\d{1,18}))?")


class UnknownCamera(UserError):
    def __init__(self, source: str, camera: str, known: Sequence[str]) -> None:
        super().__init__(
            f"{source} has no camera {camera!r}. Its cameras: {', '.join(known) or 'none'}. "
            "Choose among those, or give one another name with --rename-cameras OLD NEW."
        )
        self.camera = camera


class Selection(Settings):
    """With several datasets, an entry that ends in @NAME applies only to the one of that name."""

    only_episodes: tuple[str, ...] = ()
    """The episodes to read, by their numbers in the files, as in 0-49 60. By default, all."""
    skip_episodes: tuple[str, ...] = ()
    """Episodes to leave out, as in 3 10-19."""
    cameras: tuple[str, ...] = ()
    """The cameras to read. By default, all."""
    skip_cameras: tuple[str, ...] = ()
    """Cameras to leave out. With `all`, a policy learns from the state alone."""
    rename_cameras: dict[str, str] = Field(default_factory=dict)
    """Pairs of a camera's name in the files and its new name."""
    swap_colours: tuple[str, ...] = ()
    """Cameras whose red and blue are exchanged, or `all`."""
    state: tuple[str, ...] = ()
    """The columns that are joined as the state, as in obs/eef_pos 'qpos[0:6]' 'state.*'."""
    action: tuple[str, ...] = ()
    """The columns that are joined as the action."""
    action_lead: Annotated[int, Field(ge=0, le=1000)] = 0
    """Pair each observation with the action of so many steps later. For actions that only copy the state."""
    action_kinds: dict[str, ActionKind] = Field(default_factory=dict)
    """Pairs of an action's name or number and its kind, where the inferred kind is wrong."""
    fps: Annotated[float, Field(ge=1e-3, le=1e4)] | None = None
    """Steps a second, where the files give no rate or a wrong one. Only plain videos are resampled to it."""
    instruction: str | None = None
    """The instruction of episodes that have none."""
    trim_idle: bool = False
    """Skip the start of an episode while nothing moves."""

    @field_validator(*_LISTS, mode="before")
    @classmethod
    def _as_words(cls, value: Any) -> Any:
        entries = [value] if isinstance(value, str | int) else value
        return tuple(map(str, entries)) if isinstance(entries, Iterable) else value

    def for_source(self, source: str | Path, among: Sequence[str | Path]) -> "Selection":
        """Without the entries that are meant for other datasets."""

        def meant(entry: str) -> str | None:
            value, at, name = entry.rpartition("@")
            if at and not any(name in _names(it) for it in among):
                known = ", ".join(dict.fromkeys(Path(it).name for it in among))
                raise UserError(f"{entry!r} is meant for a dataset called {name!r}. Name one of {known}.")
            return entry if not at else value if name in _names(source) else None

        changes: dict[str, Any] = {it: tuple(filter(None, map(meant, getattr(self, it)))) for it in _LISTS}
        changes["rename_cameras"] = {
            key: new for old, new in self.rename_cameras.items() if (key := meant(old))
        }
        return self.changed(**changes)

    def without_camera(self, camera: str) -> "Selection":
        """As if a camera that some dataset lacks had never been named."""
        if camera in self.rename_cameras:
            renames = {old: new for old, new in self.rename_cameras.items() if old != camera}
            return self.changed(rename_cameras=renames)
        lists = {name: getattr(self, name) for name in ("cameras", "skip_cameras", "swap_colours")}
        return self.changed(**{name: [it for it in names if it != camera] for name, names in lists.items()})

    def changed(self, **changes: Any) -> "Selection":
        """Only the selection, also of settings that extend it."""
        return Selection.parse(self.model_dump(include=set(Selection.model_fields)) | changes)

    def keeps(self, episode: int) -> bool:
        only, skipped = self._ranges
        return (not only or any(episode in it for it in only)) and not any(episode in it for it in skipped)

    def pick_episodes(self, numbers: Collection[int], source: str) -> list[int]:
        """Those of `numbers` that are wanted, in order."""
        for wanted in (*self._ranges[0], *self._ranges[1]):
            if wanted.start not in numbers and not any(number in wanted for number in numbers):
                raise UserError(
                    f"{source} has no episode {wanted.start}. Its episodes: {' '.join(spans(numbers)[:30])}."
                )
        if not (kept := sorted(filter(self.keeps, numbers))):
            raise UserError(f"Every episode of {source} is left out. Keep at least one.")
        return kept

    def pick_cameras(self, usual: Sequence[str], source: str, spare: Sequence[str] = ()) -> dict[str, str]:
        """The wanted cameras' names in the files, by their new names. `spare` ones are read on request."""
        known = [*usual, *spare]
        wanted = [self._stored(name) for name in self.cameras]
        skipped, swapped = (
            [self._stored(it) for it in names if it != ALL]
            for names in (self.skip_cameras, self.swap_colours)
        )
        if unknown := [it for it in (*self.rename_cameras, *wanted, *skipped, *swapped) if it not in known]:
            raise UnknownCamera(source, unknown[0], known)
        kept = [] if ALL in self.skip_cameras else [it for it in wanted or usual if it not in skipped]
        picked = {self.rename_cameras.get(name, name): name for name in kept}
        if len(picked) < len(set(kept)):
            raise UserError(f"--rename-cameras gives two cameras of {source} one name. Keep the names apart.")
        return picked

    def swaps(self, camera: str) -> bool:
        """Whether red and blue are to be exchanged in a camera, given by its new name."""
        return ALL in self.swap_colours or self._stored(camera) in map(self._stored, self.swap_colours)

    def _stored(self, camera: str) -> str:
        return next((old for old, new in self.rename_cameras.items() if new == camera), camera)

    @cached_property
    def _ranges(self) -> tuple[list[range], list[range]]:
        return _parse_ranges(self.only_episodes), _parse_ranges(self.skip_episodes)


def skipping(episodes: Iterable[int], dataset: str = "") -> str:
    """The flag that leaves these episodes out, of one dataset if it is named."""
    return flag("skip-episodes", *(f"{span}@{dataset}" if dataset else span for span in spans(episodes)))


def flag(name: str, *values: str) -> str:
    """As it would be typed into a shell."""
    return shlex.join([f"--{name}", *values])


def spans(numbers: Iterable[int]) -> list[str]:
    """For example 0, 1, 2 and 7 as 0-2 and 7."""
    runs = groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    members = ([number for _, number in run] for _, run in runs)
    return [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in members]


def _names(source: str | Path) -> set[str]:
    return {str(source), Path(source).name, Path(source).stem}


def _parse_ranges(entries: Sequence[str]) -> list[range]:
    ranges = []
    for word in " ".join(entries).replace(",", " ").split():
        match = _RANGE.fullmatch(word)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise UserError(f"{word!r} names no episodes. Give numbers or ranges, as in 3 10-19.")
        ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    return ranges
