"""From what a user names as RUN or CHECKPOINT to what is saved there."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dejavla.errors import UserError
from dejavla.policy.foreign import Checkpoint, LanguageModel
from dejavla.policy.foreign.checkpoint import LANGUAGE_MODELS
from dejavla.policy.foreign.folders import find_policy, read_json
from dejavla.policy.run import Run


def open_saved(source: str | Path, options: Mapping[str, Any] | None = None) -> Run | LanguageModel:
    """A run, a LeRobot checkpoint or a bare vision-language model, in a folder or on the hub."""
    folder = find_policy(source)
    config = read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if isinstance(config.get("type"), str) and "dejavla_format" not in config:
        return Checkpoint(folder, config["type"], options)
    if options:
        raise UserError(f"Options are for LeRobot's checkpoints, and {source} is none. Leave them out.")
    if kind := LANGUAGE_MODELS.get(str(config.get("model_type"))):
        return LanguageModel(folder, kind)
    return Run(folder)


def open_policy(source: str | Path, options: Mapping[str, Any] | None = None) -> Run | Checkpoint:
    saved = open_saved(source, options)
    if not isinstance(saved, Run | Checkpoint):
        raise UserError(
            f"{source} is a vision-language model and cannot act yet. Train it: `dejavla train --from`."
        )
    return saved
