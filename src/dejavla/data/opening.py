"""From what a user names as DATA to a dataset."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dejavla.data import footage
from dejavla.data.dataset import Dataset
from dejavla.data.editing import edited
from dejavla.data.lerobot.info import INFO_FILE
from dejavla.data.lerobot.reader import read_lerobot
from dejavla.data.selection import Selection, UnknownCamera
from dejavla.errors import UserError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_HDF5_SUFFIXES = (".hdf5", ".h5")
_FORMATS = "a LeRobot folder, HDF5 files, a Diffusion Policy zarr, or videos"


def open_dataset(source: str | Path, **selection: Any) -> Dataset:
    """Open a folder, a file, or a hub id such as `owner/name`, in any format that dejavla reads.

    `selection` holds the fields of `Selection`, as in `skip_episodes=[3], state=["obs/eef_pos"]`.
    """
    return open_selected(source, Selection.parse(selection), [source])


def open_selected(source: str | Path, selection: Selection, among: Sequence[str | Path]) -> Dataset:
    """Open one of several sources, to which the selection's entries may refer by name."""
    selection = selection.for_source(source, among)
    path = _locate(source)
    # A file keeps its own name, since the hub's cache links each to one without a suffix.
    path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
    return edited(_read(path, str(source), selection), selection)


def open_datasets(sources: Sequence[str | Path], selection: Selection) -> list[Dataset]:
    """A camera that the selection names need only be in one of them."""
    datasets, lacking = [], list[dict[str, UnknownCamera]]()
    for source in sources:
        own, errors = selection.for_source(source, sources), dict[str, UnknownCamera]()
        named_cameras = bool(own.cameras)
        while True:
            try:
                datasets.append(open_selected(source, own, sources))
                break
            except UnknownCamera as error:
                own, errors[error.camera] = own.without_camera(error.camera), error
        if named_cameras and not own.cameras and datasets[-1].action_names:
            raise list(errors.values())[-1]
        lacking.append(errors)
    for camera, unknown in lacking[0].items() if lacking else ():
        if all(camera in errors for errors in lacking):
            raise unknown
    return datasets


def _locate(source: str | Path) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path
    named_file = path.suffix.lower() in (*_HDF5_SUFFIXES, ".zarr", ".zip", *footage.SUFFIXES)
    if not _HUB_ID.fullmatch(Path(source).as_posix()) or str(source).startswith(".") or named_file:
        raise UserError(
            f"{source} does not exist. Give a dataset's folder or file, or a hub id such as owner/name."
        )
    if path.parent.is_dir():
        raise UserError(
            f"{source} does not exist. Check the spelling. It was not looked up as a hub id, because "
            f"{path.parent} is a folder here."
        )
    return _download(path.as_posix())


def _read(path: Path, source: str, selection: Selection) -> Dataset:
    if (path / INFO_FILE).is_file():
        return read_lerobot(path, source, selection)
    if (path.is_file() and path.suffix.lower() == ".zip") or (path / "meta/episode_ends").is_dir():
        return _read_zarr(path, source, selection)
    inside, files = _walk(path)
    if inside == [path / "replay_buffer.zarr"]:
        return _read_zarr(inside[0], source, selection)
    hdf5, videos = (
        [it for it in files if it.name.lower().endswith(ends)] for ends in (_HDF5_SUFFIXES, footage.SUFFIXES)
    )
    if inside:
        listed = ", ".join(map(str, inside[:20]))
        raise UserError(f"{source} is not a dataset itself. Give one of the datasets inside it: {listed}.")
    if hdf5:
        from dejavla.data.hdf5.reader import read_hdf5  # h5py is slow to import.

        return read_hdf5(hdf5, source, selection)
    # Videos beside rows, or in LeRobot's own folders, are what is left of a dataset.
    if any(it.suffix == ".parquet" or re.fullmatch(r"chunk-\d+", it.parent.name) for it in files):
        raise UserError(
            f"{source} has no {INFO_FILE}. Restore it, or give the folder that holds meta and data."
        )
    if videos:
        return footage.read_footage(videos, source, selection)
    if any(".tfrecord" in it.name for it in files):
        raise UserError(
            f"{source} is RLDS, which only TensorFlow reads. Convert it to LeRobot's format first."
        )
    raise UserError(f"{source} is not a dataset that dejavla reads. Give {_FORMATS}.")


def _read_zarr(path: Path, source: str, selection: Selection) -> Dataset:
    try:
        from dejavla.data.replay.reader import read_replay_buffer
    except ModuleNotFoundError as error:
        raise UserError(f"Reading {source} needs {error.name}: pip install 'dejavla[zarr]'") from error
    return read_replay_buffer(path, source, selection)


def _walk(path: Path) -> tuple[list[Path], list[Path]]:
    """The datasets and the other files below a path, with 2 before 10. Hidden ones are a system's own."""
    datasets, files = [], [path] if path.is_file() else []
    for place, folders, names in os.walk(path):
        folder = Path(place)
        if (folder / INFO_FILE).is_file() or (folder / "meta/episode_ends").is_dir():
            datasets.append(folder)
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        datasets += [folder / name for name in names if name.endswith(".zarr.zip")]
        files += [folder / name for name in names if not name.startswith(".")]
    return sorted(datasets), sorted(files, key=lambda it: (re.sub(r"\d+", _padded, str(it)), it))


def _padded(number: re.Match[str]) -> str:
    return number[0].zfill(20)


def _download(hub_id: str) -> Path:
    import huggingface_hub  # Slow to import, and most data is local.

    try:
        return Path(huggingface_hub.snapshot_download(hub_id, repo_type="dataset"))
    except Exception as error:  # The hub's client raises many unrelated types, which vary with its version.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{hub_id} is not a folder here, and could not be fetched as a hub dataset ({cause}). "
            "Check the spelling and the connection; for a private dataset, run `hf auth login`."
        ) from error
