"""Copies of the backbone's parts, which the tokenizer trains as its own."""

import copy
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn

from dejavla.backbones.base import Backbone

Part = TypeVar("Part", bound=nn.Module)


def duplicate(part: Part) -> Part:
    """A trainable copy. Weights that have not been loaded yet are zero in it; plain attributes are shared."""
    stand_ins = {
        id(weight): nn.Parameter(torch.zeros(weight.shape)) for weight in part.parameters() if weight.is_meta
    }
    shared = {id(vars(part)[name]): vars(part)[name] for name in vars(part).keys() - vars(nn.Module())}
    return copy.deepcopy(part, stand_ins | shared).float().requires_grad_(True)


def action_side(backbone: Backbone) -> Backbone:
    """The same backbone and weights, less all that reads observations."""
    side = object.__new__(type(backbone))
    nn.Module.__init__(side)
    vars(side).update({name: value for name, value in vars(backbone).items() if name not in vars(side)})
    for name in backbone.action_parts:
        setattr(side, name, getattr(backbone, name))
    return side


def weights_of(part: nn.Module) -> dict[str, Tensor]:
    """By the names that they have without LoRA, whose adapters are left out."""
    named = part.named_parameters()
    return {name.replace(".base_layer.", "."): weight for name, weight in named if ".lora_" not in name}


@torch.no_grad()
def overwrite(target: Mapping[str, Tensor], source: Mapping[str, Tensor]) -> None:
    shapes = [{name: weight.shape for name, weight in side.items()} for side in (target, source)]
    if differing := sorted({name for name, _ in shapes[0].items() ^ shapes[1].items()}):
        raise ValueError(f"These weights have no counterpart of their shape: {differing}")
    for name, weight in target.items():
        weight.copy_(source[name])
