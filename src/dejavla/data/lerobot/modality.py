"""GR00T's `meta/modality.json`, which names slices of the columns and renames cameras."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from dejavla.data.columns import Part
from dejavla.data.tables import read_json

MODALITY_FILE = "meta/modality.json"
_DEFAULT_COLUMNS = {"state": "observation.state", "action": "action"}


class _Source(BaseModel):
    original_key: str | None = None


class _Slice(_Source):
    start: NonNegativeInt
    end: NonNegativeInt
    absolute: bool = True


class Modality(BaseModel):
    state: dict[str, _Slice] = {}
    action: dict[str, _Slice] = {}
    video: dict[str, _Source] = {}

    def slices(self, widths: Mapping[str, int]) -> Iterator[tuple[str, Part | None, bool]]:
        """Each one's name, as in state.left_arm, its numbers if the rows have them, and `absolute`."""
        for role, default in _DEFAULT_COLUMNS.items():
            for name, it in getattr(self, role).items():
                column = it.original_key or default
                fits = it.start < it.end <= widths.get(column, 0)
                part = Part(column, widths[column], range(it.start, it.end)) if fits else None
                yield f"{role}.{name}", part, it.absolute

    def dimension_names(self, column: str, width: int) -> list[str]:
        """If the slices name every number of the column."""
        names = {}
        for name, part, _ in self.slices({column: width}):
            for place, number in enumerate(part.taken if part else ()):
                stem = name.partition(".")[2]
                names[number] = f"{stem}_{place}" if part and len(part.taken) > 1 else stem
        return [names[number] for number in range(width)] if len(set(names.values())) == width else []

    def camera_names(self) -> dict[str, str]:
        """By feature."""
        return {it.original_key: name for name, it in self.video.items() if it.original_key}


def read_modality(root: Path) -> Modality:
    return read_json(root / MODALITY_FILE, Modality) if (root / MODALITY_FILE).is_file() else Modality()
