"""Where each episode lies among HDF5 files, and which number it has."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import h5py
import numpy as np

from dejavla.data.hdf5.dialects import demo_names
from dejavla.data.hdf5.files import member, opened
from dejavla.data.limits import MAX_FRAMES, require_within
from dejavla.errors import UserError

_ONE_EPISODE = re.compile(r"episode_?(\d{1,18})")


class Place(NamedTuple):
    path: Path
    group: str = ""  # Empty if the file is one episode.
    failed: bool = False  # Known only of files that hold many.

    def within(self, file: h5py.File) -> h5py.Group:
        name, *others = [self.group] if self.group else (demo_names(file) or {0: ""}).values()
        if others:
            raise UserError(f"{self.path} is named as one episode and holds several. Rename it.")
        group = member(file, name) if name else file
        if not isinstance(group, h5py.Group):
            raise ValueError(f"{name} is no group")
        return group


def find_episodes(paths: Sequence[Path], source: str) -> tuple[dict[int, Place], list[str]]:
    found, problems = list[tuple[int | None, Place]](), []
    for path in paths:
        # Its name is enough, so that a damaged one can be left out by its number.
        if named := _ONE_EPISODE.fullmatch(path.stem):
            found.append((int(named[1]), Place(path)))
            continue
        with opened(path) as file:
            demos = demo_names(file)
            if demos is None:
                found.append((None, Place(path)))
                continue
            found += [(n, Place(path, group, has_failed(member(file, group)))) for n, group in demos.items()]
            problems += _wrong_total(file, list(demos.values()), path)
    if not found:
        raise UserError(f"{source} holds no episodes, such as data/demo_0. Record or restore some.")
    by_number = {number: place for number, place in found if number is not None}
    if len(by_number) == len(found):
        return by_number, problems
    problems += ["The files' own numbers do not tell episodes apart, so they are numbered in order, from 0."]
    return dict(enumerate(place for _, place in found)), problems


def has_failed(demo: h5py.Group) -> bool:
    return np.array_equal(demo.attrs.get("success"), False)


def _wrong_total(file: h5py.File, groups: Sequence[str], path: Path) -> list[str]:
    if not isinstance(declared := file["data"].attrs.get("total"), np.integer):
        return []
    require_within(MAX_FRAMES, int(declared), "its total of rows", path)
    actions = (member(file, f"{group}/actions") for group in groups)
    counted = sum(it.shape[0] for it in actions if isinstance(it, h5py.Dataset) and it.shape)
    wrong = f"{path.name} gives its total as {declared} rows, and its episodes make it {counted}."
    return [] if declared == counted else [wrong]
