"""Putting a dataset's folder in place all at once."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from dejavla.data.lerobot.info import read_info
from dejavla.errors import UserError

_PARTS = ("meta", "data", "videos")  # Without the first, the others are no dataset.


@contextmanager
def replacing_dataset(folder: Path, *, overwrite: bool) -> Iterator[Path]:
    """Yield a folder to fill. Its parts take the place of those in `folder` only if the block ends well."""
    target = folder.expanduser().resolve()
    # A folder that exists stays itself: it may be a mount point, or hold the user's other files.
    workspace = (target if target.is_dir() else target.parent) / _workspace_name(target)
    draft, replaced = workspace / "new", workspace / "old"
    try:
        _require_room(target, overwrite)
        workspace.mkdir(parents=True, exist_ok=True)
        with FileLock(workspace / "lock", timeout=0):
            try:
                for leftover in (draft, replaced):
                    shutil.rmtree(leftover, ignore_errors=True)
                draft.mkdir()
                yield draft
                _require_room(target, overwrite)  # Hours may have passed.
                if target.exists():
                    _move_parts(target, replaced, _PARTS)
                    _move_parts(draft, target, _PARTS[::-1])
                else:
                    draft.rename(target)
            finally:
                shutil.rmtree(workspace, ignore_errors=True)
    except Timeout as error:
        raise UserError(
            f"Another process is writing {folder}. Wait for it, or choose another folder."
        ) from error
    except OSError as error:
        raise UserError(
            f"Cannot write {folder} ({error}). Free some space, or choose another folder."
        ) from error


def _workspace_name(target: Path) -> str:
    """Always the same, so that the next attempt clears what a killed one left."""
    return f".{target.name}.partial"


def _move_parts(source: Path, destination: Path, parts: tuple[str, ...]) -> None:
    destination.mkdir(exist_ok=True)
    for part in parts:
        if (source / part).exists():
            (source / part).rename(destination / part)


def _require_room(folder: Path, overwrite: bool) -> None:
    if not folder.exists() or (
        folder.is_dir() and all(it.name == _workspace_name(folder) for it in folder.iterdir())
    ):
        return
    try:
        read_info(folder)
    except UserError:
        raise UserError(
            f"{folder} exists and is not a dataset, so it is never replaced. Choose a new or empty folder."
        ) from None
    if not overwrite:
        raise UserError(f"{folder} already holds a dataset. Choose another folder, or pass --overwrite.")
