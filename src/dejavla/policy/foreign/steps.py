"""LeRobot's saved processing steps: which are supported, and the scaling that they amount to.

Axes: S state width, A action width.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load_file

from dejavla.backbones.scaling import Scale
from dejavla.errors import UserError, reading
from dejavla.policy.foreign.folders import inside, read_json

STATE, ACTION = "observation.state", "action"
TOKENIZER, NORMALISER, UNNORMALISER = "tokenizer_processor", "normalizer_processor", "unnormalizer_processor"
RENAME, RELATIVE, _ABSOLUTE = (
    "rename_observations_processor",
    "relative_actions_processor",
    "absolute_actions_processor",
)
_HARMLESS = (RENAME, "to_batch_processor", "device_processor")
_ORDER = {
    "smolvla": ["smolvla_new_line_processor", TOKENIZER, NORMALISER, UNNORMALISER],
    "pi05": [NORMALISER, "pi05_prepare_state_tokenizer_processor_step", TOKENIZER, UNNORMALISER],
}
_BOUNDS = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
_NEEDS = {"MEAN_STD": ("mean", "std"), "IDENTITY": (), **_BOUNDS}

# A prefix of the saved statistics' names, a dataset's stats.json, or what such a file holds.
Statistics = str | Mapping[str, Mapping[str, Any]] | None


class NoStatistics(UserError):
    """A policy cannot act without them, but a training can take them from its data."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"{cause} {remedy}".strip())
        self.cause = cause


class Steps:
    def __init__(self, folder: Path, kind: str) -> None:
        self._folder = folder
        self._steps: dict[str, dict[str, Any]] = {}
        order = []
        for path in (folder / "policy_preprocessor.json", folder / "policy_postprocessor.json"):
            with reading(path):
                for step in read_json(path)["steps"]:
                    name = step.get("registry_name") or step["class"]
                    self._steps[name] = {"config": {}, **step}
                    is_off = name in (RELATIVE, _ABSOLUTE) and not self.config(name).get("enabled")
                    order += [] if name in _HARMLESS or is_off else [name]
        self.is_relative = RELATIVE in order
        if unknown := [name for name in order if name not in (*_ORDER[kind], RELATIVE, _ABSOLUTE)]:
            raise UserError(
                f"{folder} has the unsupported processing step {unknown[0]!r}. Run it with LeRobot."
            )
        expected = [RELATIVE, *_ORDER[kind], _ABSOLUTE] if self.is_relative else _ORDER[kind]
        if order != expected:
            raise UserError(f"{folder} has the processing steps {order}; only {expected} are supported.")
        if (pictures := self.mode(NORMALISER, "VISUAL")) != "IDENTITY":
            raise UserError(
                f"{folder} normalises pictures by {pictures}, which is not supported. Run it with LeRobot."
            )

    def config(self, name: str) -> dict[str, Any]:
        return self._steps[name]["config"] if name in self._steps else {}

    def mode(self, name: str, kind: str) -> str:
        keys = self.config(name).get("normalize_observation_keys")
        if kind == "STATE" and keys is not None and STATE not in keys:
            return "IDENTITY"
        mode = self.config(name)["norm_map"].get(kind, "IDENTITY")
        if mode not in _NEEDS:
            raise UserError(
                f"{self._folder} normalises by {mode}, which is not supported. Run it with LeRobot."
            )
        return mode

    def tokenizer(self) -> str | Path:
        """A folder or a hub id."""
        step = self._steps[TOKENIZER]
        saved = step.get("artifacts", {}).get("tokenizer_name")
        return step["config"]["tokenizer_name"] if saved is None else inside(self._folder, saved)

    def anchors(self, width: int) -> list[int | None]:
        """For each action, the state entry that it is relative to."""
        config = self.config(RELATIVE)
        words = [str(word).lower() for word in config.get("exclude_joints") or () if word]
        names = [str(name).lower() for name in config.get("action_names") or ()]
        exempt = {number for number, name in enumerate(names) if any(word in name for word in words)}
        return [number if self.is_relative and number not in exempt else None for number in range(width)]

    def scale(self, feature: str, width: int, given: Statistics) -> Scale:
        """Of the state or the actions. Its width is that of the statistics, if it needs any."""
        name, kind = (NORMALISER, "STATE") if feature == STATE else (UNNORMALISER, "ACTION")
        mode, table = self.mode(name, kind), self._statistics(name, given)
        if missing := [f"{feature}.{part}" for part in _NEEDS[mode] if f"{feature}.{part}" not in table]:
            prefixes = sorted({key.split(f".{feature}.")[0] for key in table if f".{feature}." in key})
            choice = f"one of its prefixes {prefixes}, or " if prefixes else ""
            raise NoStatistics(
                f"{self._folder} lacks the statistics {', '.join(missing)}.",
                'Fine-tune it with `dejavla train --from`, or set the option "statistics", in a dejavla.json '
                f"beside it, to {choice}the path of a dataset's stats.json.",
            )
        with reading(self._folder):
            values = {
                part: np.asarray(table[f"{feature}.{part}"], np.float32).ravel() for part in _NEEDS[mode]
            }
            for part, row in values.items():
                if not np.isfinite(row).all() or len(row) != len(values[_NEEDS[mode][0]]):
                    raise ValueError(f"the statistic {feature}.{part} is misshapen or not finite")
        return scale_by(mode, values, width, self.config(name).get("eps", 1e-8))

    def _statistics(self, name: str, given: Statistics) -> dict[str, Any]:
        if isinstance(given, str) and given.endswith(".json"):
            given = read_json(self._folder / Path(given).expanduser())
        if isinstance(given, Mapping):
            return {
                f"{feature}.{part}": row for feature, parts in given.items() for part, row in parts.items()
            }
        if "state_file" not in self._steps[name]:
            return {}
        with reading(inside(self._folder, self._steps[name]["state_file"]), SafetensorError) as path:
            table = {key: row.float().numpy() for key, row in load_file(path).items()}
        if given is None:
            return table
        return {
            key.removeprefix(f"{given}.").removeprefix("buffer."): row
            for key, row in table.items()
            if key.startswith(f"{given}.")
        }


def scale_by(mode: str, statistics: Mapping[str, Any], width: int, epsilon: float = 1e-8) -> Scale:
    """LeRobot's normalisation, which clips nothing."""
    if mode == "IDENTITY":
        return Scale(np.zeros(width, np.float32), np.ones(width, np.float32), limit=None)
    first, second = (np.asarray(statistics[part], np.float32) for part in _NEEDS[mode])
    if mode == "MEAN_STD":
        return Scale(first, second + np.float32(epsilon), limit=None)
    spread = np.where(second == first, epsilon, second - first).astype(np.float32) / np.float32(2)
    return Scale(first, spread, offset=-1.0, limit=None)
