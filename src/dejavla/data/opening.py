"""From what a user names as DATA to a dataset."""

import re
from pathlib import Path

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
        hint = f"Give one of the datasets inside it: {', '.join(inside)}." if inside else ""
        raise UserError(
            f"{source} is not a LeRobot dataset: it has no {INFO_FILE}. "
            f"{hint or 'Give the folder that holds meta and data.'}"
        )
    return read_lerobot(folder.resolve(), str(source))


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
