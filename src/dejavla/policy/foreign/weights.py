"""Foreign safetensors files, read a tensor at a time and held strictly to a weight adapter."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from dejavla.backbones.pretrained.adapters import Names, Recipe, Shape
from dejavla.errors import UserError, reading
from dejavla.policy.foreign.folders import inside, read_json

_LISTED = 8
_OLD_STATISTICS = re.compile(r"normalize_(inputs|targets|outputs)\.buffer_")


class Weights:
    def __init__(self, folder: Path, names: Names) -> None:
        self.folder = folder
        self.shapes: dict[str, Shape] = {}  # By the name that LeRobot 0.7 gives.
        self._places: dict[str, tuple[Path, str]] = {}  # The file, and the name in it.
        for path in _files(folder):
            with reading(path, SafetensorError), safe_open(path, "pt") as file:
                for saved in file.keys():  # noqa: SIM118
                    name = names.standard(saved)
                    if name in self.shapes:
                        raise UserError(f"{folder} holds {saved} twice. Restore it from a copy.")
                    self.shapes[name], self._places[name] = (
                        tuple(file.get_slice(saved).get_shape()),
                        (path, saved),
                    )
        if any(map(_OLD_STATISTICS.search, self.shapes)):
            raise UserError(
                f"{folder} keeps its statistics among its weights, as LeRobot once did. Convert it with "
                "`python -m lerobot.processor.migrate_policy_normalization`."
            )

    def read(self, name: str) -> Tensor:
        path, saved = self._places[name]
        with reading(path, SafetensorError), safe_open(path, "pt") as file:
            tensor = file.get_tensor(saved)
            if not tensor.is_floating_point():
                raise ValueError(f"{saved} holds {tensor.dtype}, and quantised weights are not supported")
            if not all(bound.isfinite() for bound in tensor.aminmax()):
                raise ValueError(f"{saved} is not finite")
        return tensor

    def load(self, module: nn.Module, recipes: Sequence[Recipe], spare: str) -> None:
        """Fill the weights that the recipes make. `spare` is a pattern for what else the files may hold."""
        wanted = {name: shape for recipe in recipes for name, shape in recipe.parts.items()}
        self.refuse(
            missing=[name for name in wanted if name not in self.shapes],
            unexpected=[
                self._places[name][1]
                for name in self.shapes
                if name not in wanted and not re.fullmatch(spare, name)
            ],
            misshapen=[
                f"{self._places[name][1]} is {list(self.shapes[name])}, not {list(shape)}"
                for name, shape in wanted.items()
                if self.shapes.get(name, shape) != shape
            ],
        )
        for recipe in recipes:
            if recipe.weight is not None:
                made = recipe.change(torch.cat([self.read(name).float() for name in recipe.parts]))
                owner, _, kind = recipe.weight.rpartition(".")
                empty = module.get_parameter(recipe.weight)
                setattr(
                    module.get_submodule(owner), kind, nn.Parameter(made.to(empty.dtype), empty.requires_grad)
                )

    def refuse(self, **faults: Sequence[str]) -> None:
        """Raise a UserError that names these weights, if there are any."""
        sentences = [
            f"{kind.capitalize()}: {'; '.join(names[:_LISTED])}"
            + (f", and {len(names) - _LISTED} more." if names[_LISTED:] else ".")
            for kind, names in faults.items()
            if names
        ]
        if sentences:
            raise UserError(
                f"The weights in {self.folder} do not fit its config.json. {' '.join(sentences)} "
                "Download or copy the checkpoint again."
            )


def _files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    if index.exists():
        with reading(index):
            return [inside(folder, name) for name in sorted(set(read_json(index)["weight_map"].values()))]
    if (folder / "adapter_config.json").exists():
        raise UserError(
            f"{folder} holds only adapters. Merge them into their base with peft, and save the whole."
        )
    raise UserError(
        f"{whole} is missing. Copy the checkpoint's whole folder; weights in other formats are not read."
    )
