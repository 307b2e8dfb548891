"""Opening HDF5 files. Links, and arrays that are stored in other files, are never followed."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
from numpy.typing import NDArray

from dejavla.data.arrays import ArrayClip
from dejavla.data.tables import reading


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    """Any fault inside the block is blamed on the file."""
    with reading(path), _open(path) as file:
        try:
            yield file
        except (KeyError, RuntimeError, TypeError) as error:  # What h5py makes of a damaged index.
            raise ValueError(error) from error


def member(group: h5py.Group, name: str) -> Any:
    """The group or array at a path below `group`, or None."""
    steps = name.encode().split(b"/")
    for depth in range(1, len(steps) + 1):
        path = b"/".join(steps[:depth])
        if not group.id.links.exists(path):
            return None
        if group.id.links.get_info(path).type != h5py.h5l.TYPE_HARD:
            raise ValueError(f"{name!r} is a link, which could lead out of the dataset")
    found = group[name]
    if isinstance(found, h5py.Dataset) and (found.is_virtual or found.external):
        raise ValueError(f"{name!r} is stored in other files, which could lie outside the dataset")
    return found


def arrays_below(group: h5py.Group) -> dict[str, h5py.Dataset]:
    names: list[str] = []
    group.visit(names.append)  # Passes links by.
    members = {name: member(group, name) for name in names if isinstance(name, str)}
    return {name: it for name, it in members.items() if isinstance(it, h5py.Dataset) and it.shape}


@dataclass(frozen=True, kw_only=True, eq=False)
class Hdf5Clip(ArrayClip):
    def _load(self, rows: slice) -> NDArray[Any]:
        with _open(self.path) as file:
            if (array := member(file, self.array)) is None:
                raise ValueError("there is no such array")
            return array[rows]


def _open(path: Path) -> h5py.File:
    return h5py.File(path, "r", locking="best-effort")  # Network disks often have no locks.
