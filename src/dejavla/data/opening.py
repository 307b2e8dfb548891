"""From what a user names as DATA to a dataset."""

import os
import re
from pathlib import Path

from dejavla.data import footage
from dejavla.data.dataset import Dataset
from dejavla.data.lerobot.info import INFO_FILE
from dejavla.data.lerobot.reader import read_lerobot
from dejavla.errors import UserError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def open_dataset(source: str | Path) -> Dataset:
    """Open LeRobot v2.0, v2.1 or v3.0 data from a folder, or from the hub by an id such as `owner/name`."""
    folder = Path(source).expanduser()
    if not folder.exists():
        if not _HUB_ID.fullmatch(Path(source).as_posix()) or str(source).startswith("."):
            raise UserError(
                f"{source} does not exist. Give a dataset's folder, or a hub id such as owner/name."
            )
        if folder.parent.is_dir():
            raise UserError(
                f"{source} does not exist. Check the spelling. It was not looked up as a hub id, because "
                f"{folder.parent} is a folder here."
            )
        folder = _download(folder.as_posix())
    if not (folder / INFO_FILE).is_file():
        inside = sorted(str(path.parents[1]) for path in folder.glob(f"*/{INFO_FILE}"))
        videos = find_by_suffix(folder.resolve(), footage.SUFFIXES)
        if videos and not inside and not find_by_suffix(folder, (".parquet",)):
            return footage.read_footage(videos, str(source))
        hint = f"Give one of the datasets inside it: {', '.join(inside)}." if inside else ""
        raise UserError(
            f"{source} is not a LeRobot dataset: it has no {INFO_FILE}. "
            f"{hint or 'Give the folder that holds meta and data.'}"
        )
    return read_lerobot(folder.resolve(), str(source))


def find_by_suffix(path: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """The file itself, or those below a folder, with 2 before 10. Hidden ones are a system's own."""
    found = [] if path.is_dir() else [str(path)]
    for folder, folders, names in os.walk(path):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += [f"{folder}{os.sep}{name}" for name in names if not name.startswith(".")]
    wanted = [name for name in found if name.lower().endswith(suffixes)]
    return [Path(name) for name in sorted(wanted, key=lambda it: (re.sub(r"\d+", _padded, it), it))]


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
