"""UAOR's calibration, as a file beside a policy's weights.

Axes: N observations, L layers that have an output, R read layers, W the context's width.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from dejavla.errors import UserError, reading
from dejavla.policy.run import CALIBRATION_FILE, read_tensors, write_tensors
from dejavla.uaor.lenses import BinLens
from dejavla.uaor.settings import UAORSettings
from dejavla.uaor.trigger import Survey


@dataclass(frozen=True)
class Calibration:
    """It keeps every entropy that was seen, so thresholds for any rate or window follow without the data."""

    entropies: Mapping[str, Tensor]  # [N, L] by "read.lens", as the settings name them.
    observations: Tensor  # [a few, rows, W], for the control that looks another episode up.
    heads: Mapping[str, BinLens]  # By `lens`. Empty where the backbone has a vocabulary.
    findings: Mapping[str, Any]  # Plain values, for the report.

    def survey(self, settings: UAORSettings, window: range) -> Survey:
        entropies = self.entropies[f"{settings.read}.{settings.lens}"]
        return Survey(entropies[:, window.start : window.stop], self.observations)

    def save(self, folder: Path) -> None:
        tensors = {f"entropies.{name}": values for name, values in self.entropies.items()}
        for name, head in self.heads.items():
            tensors |= {f"weight.{name}": head.weight, f"bias.{name}": head.bias}
        notes = {"weights": _digest(folder), "findings": self.findings}
        write_tensors(folder / CALIBRATION_FILE, tensors | {"observations": self.observations}, notes)

    @staticmethod
    def findings_in(folder: Path) -> Any:
        with reading(folder / CALIBRATION_FILE) as path:
            return read_tensors(path)[1]["findings"]

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        if not (path := folder / CALIBRATION_FILE).exists():
            return None
        tensors, notes = read_tensors(path)

        def group(kind: str) -> dict[str, Tensor]:
            return {name.partition(".")[2]: part for name, part in tensors.items() if name.startswith(kind)}

        with reading(path):
            if notes["weights"] != _digest(folder):
                raise UserError(
                    f"{path} was made for other weights. Make it again: `dejavla calibrate {folder} DATA`."
                )
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise ValueError("it holds numbers that are not finite")
            heads = {name: BinLens(weight, group("bias")[name]) for name, weight in group("weight").items()}
            return cls(group("entropies"), tensors["observations"], heads, notes["findings"])


def _digest(folder: Path) -> list[str]:
    digests = []
    for path in sorted(folder.glob("model*.safetensors")):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests
