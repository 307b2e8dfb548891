"""Opening one HDF5 file, or a folder of them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from dejavla.data.arrays import Look, is_picture_array, look_of, numeric_width
from dejavla.data.columns import MAX_WIDTH, Vector, listed, whole_columns
from dejavla.data.dataset import Dataset, LostEpisodes, StoredEpisode, numbered
from dejavla.data.hdf5.dialects import Dialect, recognise
from dejavla.data.hdf5.files import Hdf5Clip, arrays_below, member, opened
from dejavla.data.hdf5.places import Place, find_episodes, has_failed
from dejavla.data.hdf5.texts import read_instruction, read_segments
from dejavla.data.limits import require_sane
from dejavla.data.selection import Selection
from dejavla.errors import UserError

ASSUMED_FPS = 20  # That of robosuite, and of Isaac Lab's manipulation tasks.

UNEVEN = "The arrays differ in length by one row, so the last is dropped"
FAILED = "The recorder marked the demonstration as failed, and --skip-episodes leaves it out"
COLOURS = (
    "The files do not say in which order their compressed pictures hold the colours. If inspect --html shows "
    "red and blue exchanged, add --swap-colours all."
)


@dataclass(frozen=True, kw_only=True)
class _Layout:
    dialect: Dialect
    state: Vector
    action: Vector
    cameras: Mapping[str, tuple[str, Look]]  # Each one's array.
    instruction: str


def read_hdf5(paths: Sequence[Path], source: str, selection: Selection) -> Dataset:
    places, problems = find_episodes(paths, source)
    indices = selection.pick_episodes(places, source)
    failed = [index for index in indices if places[index].failed]
    if 0 < len(failed) < len(indices) and not selection.only_episodes:
        indices = [index for index in indices if not places[index].failed]
        problems.append(
            f"Marked as failed, and read only if --only-episodes asks: {numbered('episode', failed)}."
        )
    layout, spare = _layout_of(indices[0], places[indices[0]], source, selection)
    _require_alike({index: places[index] for index in indices}, source, selection)
    dialect = layout.dialect
    if not dialect.knows_colours and any(look.encoded for _, look in layout.cameras.values()):
        problems.append(COLOURS)
    if spare and dialect.format == "robomimic_hdf5" and not selection.state:
        problems.append(
            f"The state joins {', '.join(layout.state.columns)}, and leaves out {', '.join(spare)}. "
            "--state chooses other columns."
        )
    return Dataset(
        source=source,
        format=dialect.format,
        fps=selection.fps or dialect.fps or ASSUMED_FPS,
        fps_assumed=not (selection.fps or dialect.fps),
        cameras=tuple(layout.cameras),
        state_names=layout.state.names("state"),
        action_names=layout.action.names("action"),
        indices=indices,
        loaders=[cache(partial(_episode, index, places[index], layout)) for index in indices],
        layout_problems=[*problems, *dialect.notes],
    )


def _require_alike(places: Mapping[int, Place], source: str, selection: Selection) -> None:
    """Downloads put several versions of one recording in a folder: replayed, or with absolute actions."""
    files = defaultdict(list)
    for index, place in places.items():
        files[place.path].append(index)
    firsts = [indices[0] for indices in files.values() if len(indices) > 1]
    readings, recordings = dict[str, Path](), dict[bytes, tuple[Path, bytes]]()
    for index in firsts if len(firsts) > 1 else ():
        layout, path = _layout_of(index, places[index], source, selection)[0], places[index].path
        dialect = layout.dialect
        looks = [(array, replace(look, row_bytes=0)) for array, look in layout.cameras.values()]
        readings.setdefault(repr((dialect.format, dialect.lead, selection.fps or dialect.fps, looks)), path)
        if len(readings) > 1:
            raise UserError(
                f"{' and '.join(map(str, readings.values()))} differ in their cameras, rate or timing. "
                "Give each kind of file as a DATA of its own."
            )
        try:
            episode = _episode(index, places[index], layout)
        except UserError:  # That episode's own fault is told when it is wanted.
            continue
        other, actions = recordings.setdefault(episode.states.tobytes(), (path, episode.actions.tobytes()))
        if actions != episode.actions.tobytes() and np.ptp(episode.states, axis=0).any():
            raise UserError(
                f"{other} and {path} hold one recording with different actions. Give one of them."
            )


def _layout_of(index: int, place: Place, source: str, selection: Selection) -> tuple[_Layout, list[str]]:
    """What an episode holds, and which of its observations are not used."""
    try:
        with opened(place.path) as file:
            if not arrays_below(place.within(file)):
                raise ValueError("its first episode is empty")
    except UserError as error:
        raise LostEpisodes(str(error), [index]) from error
    with opened(place.path) as file:
        arrays = arrays_below(place.within(file))
        pictures = [name for name, array in arrays.items() if is_picture_array(name, array)]
        widths = {name: numeric_width(array) for name, array in arrays.items() if name not in pictures}
        widths = {name: width for name, width in widths.items() if width}
        dialect = recognise(file, {name: it for name, it in widths.items() if it <= MAX_WIDTH}, pictures)
        usual = [name for name in dialect.cameras if name not in dialect.spare_cameras]
        cameras = {}
        for camera, stored in selection.pick_cameras(usual, source, dialect.spare_cameras).items():
            name = dialect.cameras[stored]
            cameras[camera] = name, replace(look_of(name, arrays[name], place.path), **dialect.look)
    known, vectors = whole_columns(widths), {}
    for role in ("state", "action"):
        if not (wanted := getattr(selection, role) or getattr(dialect, role)):
            raise UserError(
                f"{source} does not say what its {role} is. Choose with --{role} among {listed(known)}."
            )
        vectors[role] = Vector.choose(role, wanted, known, source)
    spare = [name for name in widths if name.startswith("obs/") and name not in vectors["state"].columns]
    return _Layout(
        dialect=dialect, cameras=cameras, instruction=selection.instruction or "", **vectors
    ), spare


def _episode(index: int, place: Place, layout: _Layout) -> StoredEpisode:
    dialect, path = layout.dialect, place.path
    columns = [*layout.state.columns, *layout.action.columns]
    with opened(path) as file:
        group = place.within(file)
        arrays = {
            name: member(group, name) for name in [*columns, *(it for it, _ in layout.cameras.values())]
        }
        rows, oddities = _count_rows(index, path, arrays, dialect)
        for name in columns:
            if not (width := numeric_width(arrays[name])):
                raise ValueError(f"{name!r} of episode {index} holds no numbers")
            require_sane(rows, width, name, path)
        steps = rows if dialect.repeats_last else rows - dialect.lead
        commands = np.minimum(np.arange(steps) + dialect.lead, rows - 1)

        def numbers(name: str) -> NDArray[Any]:
            return arrays[name][:rows].reshape(rows, -1)

        if has_failed(group):
            oddities.append(FAILED)
        prefix = f"{group.name}/".lstrip("/")
        return StoredEpisode(
            index=index,
            instruction=read_instruction(dialect.format, path, group) or layout.instruction,
            states=layout.state.read(numbers, rows, index, path)[:steps],
            actions=layout.action.read(numbers, rows, index, path)[commands],
            cameras=tuple(layout.cameras),
            segments=read_segments(dialect.format, path, steps),
            clips={
                camera: Hdf5Clip(
                    path=path, episode=index, camera=camera, array=prefix + name, rows=range(steps), look=look
                )
                for camera, (name, look) in layout.cameras.items()
            },
            oddities=tuple(oddities),
        )


def _count_rows(index: int, path: Path, arrays: Mapping[str, Any], dialect: Dialect) -> tuple[int, list[str]]:
    """Some recorders keep one more observation than actions. A larger difference means lost rows."""
    lengths = {
        name: it.shape[0] if isinstance(it, h5py.Dataset) and it.shape else 0 for name, it in arrays.items()
    }
    shortest, longest = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
    rows = lengths[shortest]
    if lengths[longest] > rows + 1 or rows <= (0 if dialect.repeats_last else dialect.lead):
        raise UserError(
            f"Episode {index} in {path} has {rows} rows of {shortest!r}, and {lengths[longest]} of "
            f"{longest!r}. Restore the file, or leave the episode out: --skip-episodes {index}"
        )
    return rows, [UNEVEN] if lengths[longest] > rows else []
