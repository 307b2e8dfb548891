"""From what a user names to a folder on this machine, and the files in it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from dejavla.errors import UserError, reading
from dejavla.policy.run import CALIBRATION_FILE

_HUB_ID = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w./-]+))?")
_SAVED_POLICY = (
    "*.json",
    "model*.safetensors",
    "backbone/*.safetensors",
    "policy_*.safetensors",
    CALIBRATION_FILE,
)
# Where LeRobot's trainer puts the checkpoint, seen from a step's folder and from the whole output.
_WITHIN = (".", "pretrained_model", "checkpoints/last/pretrained_model")


def fetch(source: str | Path, patterns: Sequence[str]) -> Path:
    """The folder itself, or these files of the hub's model `owner/name` or `owner/name@revision`."""
    folder = Path(source).expanduser()
    named = _HUB_ID.fullmatch(folder.as_posix())
    if folder.exists() or named is None or str(source).startswith("."):
        return folder
    if folder.parent.is_dir() and not named["revision"]:  # A misspelt run must not fetch a stranger's model.
        raise UserError(
            f"{source} does not exist. Check the spelling or, for the hub's model, give {source}@main."
        )
    import huggingface_hub  # Slow to import, and most runs are local.

    try:
        found = huggingface_hub.snapshot_download(
            named["name"], revision=named["revision"], allow_patterns=list(patterns)
        )
    except Exception as error:  # The hub's client raises many unrelated types, which vary with its version.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UserError(
            f"{source} is not a folder here, and could not be fetched as a hub model ({cause}). Check the "
            "spelling and the connection; for a private or gated model, run `hf auth login`."
        ) from error
    return Path(found)


def find_policy(source: str | Path) -> Path:
    folder = fetch(source, _SAVED_POLICY)
    return next((folder / inner for inner in _WITHIN if (folder / inner / "config.json").is_file()), folder)


def read_json(path: Path) -> dict[str, Any]:
    with reading(path):
        value = json.loads(path.read_bytes())
        if not isinstance(value, dict):
            raise ValueError("it holds no JSON object")
        return value


def inside(folder: Path, name: str) -> Path:
    """A file that another one names. Links are followed, since the hub's cache is made of them."""
    if PurePath(name).anchor or ".." in PurePath(name).parts:
        raise UserError(
            f"{folder} refers to {name!r}, which lies outside it. Restore it from a trusted copy."
        )
    return folder / name
