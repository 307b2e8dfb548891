"""Which of a LeRobot dataset's columns are the state and the action."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from dejavla.data.columns import Part, Vector, listed, whole_columns
from dejavla.data.lerobot.catalogue import Catalogue
from dejavla.data.lerobot.modality import MODALITY_FILE
from dejavla.data.selection import Selection, flag
from dejavla.data.tables import numbers, reading
from dejavla.errors import UserError

# LeRobot's habit, then openpi's.
_USUAL = {"state": ("observation.state", "state"), "action": ("action", "actions")}
_LIKELY = {
    "state": re.compile(r"(^|\.)(state|observation\.)"),
    "action": re.compile(r"^(?!annotation).*action"),
}
_SCENE = "observation.environment_state"
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


@dataclass(frozen=True, kw_only=True)
class Vectors:
    state: Vector
    action: Vector
    state_names: tuple[str, ...]
    action_names: tuple[str, ...]
    relative_actions: frozenset[int]
    problems: list[str]
    faults: list[str]  # Choices that only the user can make.


def choose_vectors(catalogue: Catalogue, path: Path, selection: Selection) -> Vectors:
    widths, modality = _widths(path), catalogue.modality
    columns, slices = whole_columns(widths), list(modality.slices(widths))
    known = columns | {name: part for name, part, _ in slices if part and name not in columns}
    problems, faults, vectors = [], [], {}
    if unfit := [name for name, part, _ in slices if not part]:
        problems.append(f"{MODALITY_FILE} names numbers that the rows lack: {', '.join(unfit)}.")
    for role, usual in _USUAL.items():
        wanted = getattr(selection, role) or [name for name in usual if name in widths][:1]
        if not wanted:
            candidates = {name: part for name, part in columns.items() if _LIKELY[role].search(name)}
            wanted = list(candidates)
            if not wanted:
                raise UserError(
                    f"{path} has no column {usual[0]!r}. Choose with --{role} among {listed(known)}."
                )
            if len(wanted) > 1:
                faults.append(
                    f"No column is {usual[0]!r}, and several could be the {role}: {listed(candidates)}. "
                    f"All are shown here, joined. Choose those to learn from, as in {flag(role, *wanted[:2])}"
                )
            else:
                problems.append(f"There is no column {usual[0]!r}, so {wanted[0]!r} is the {role}.")
        if role == "state" and not selection.state and _SCENE in widths and not catalogue.camera_keys:
            wanted = [*wanted, _SCENE]
            problems.append(f"There are no cameras, so {_SCENE!r} is part of the state.")
        vectors[role] = Vector.choose(role, wanted, known, str(catalogue.root))

    def declared(column: str, width: int) -> list[str]:
        own = catalogue.info.dimension_names(column, width)
        merely_numbered = len({name.rstrip("0123456789") for name in own}) <= 1
        return (merely_numbered and modality.dimension_names(column, width)) or own

    relative = {number for _, part, absolute in slices if part and not absolute for number in _numbers(part)}
    places = (number for part in vectors["action"].parts for number in _numbers(part))
    return Vectors(
        state=vectors["state"],
        action=vectors["action"],
        state_names=vectors["state"].names("state", declared),
        action_names=vectors["action"].names("action", declared),
        relative_actions=frozenset(dimension for dimension, it in enumerate(places) if it in relative),
        problems=problems,
        faults=faults,
    )


def _numbers(part: Part) -> Iterator[tuple[str, int]]:
    return ((part.column, number) for number in part.taken)


def _widths(path: Path) -> Mapping[str, int]:
    """Of the columns that hold numbers, by their first usable row. Binary ones are never looked into."""
    widths: dict[str, int] = {}
    with reading(path), pq.ParquetFile(path) as file:
        names = [it.name for it in file.schema_arrow if _is_numeric(it.type) and it.name not in _BOOKKEEPING]
        head = pa.Table.from_batches([next(file.iter_batches(16, columns=names, use_threads=False))])
        for name in names:
            for row in range(len(head)):
                with suppress(ValueError):
                    widths[name] = numbers(head.slice(row, 1), name).shape[1]
                    break
    return widths


def _is_numeric(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if hasattr(kind, "value_type"):
        return _is_numeric(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind))
