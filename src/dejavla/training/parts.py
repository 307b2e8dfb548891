"""Which weights a run trains: frozen parts and LoRA. The choice is left in each weight's `requires_grad`."""

from collections.abc import Callable, Collection, Iterator, Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from dejavla.console import say
from dejavla.errors import UserError
from dejavla.nn.trunk import Stream
from dejavla.policy.model import Model
from dejavla.training.settings import TrainSettings

_ADAPTER, _ADAPTED = ".lora_", ".base_layer."  # In peft's names of weights.


def choose_weights(model: Model, settings: TrainSettings, fresh: Collection[str] = ()) -> None:
    """Weights that the model itself freezes stay so, though they may get adapters.

    Those named in `fresh` have nothing to keep, so LoRA leaves them to train in full.
    """
    frozen = _named(model, settings.freeze, "--freeze")
    by_default = set(nn.ModuleList(model.backbone.frozen_parts()).parameters())
    trained = {weight for weight in model.parameters() if weight.requires_grad} - frozen - by_default
    if settings.lora:
        new = set(map(model.get_parameter, fresh))
        trained -= {weight for part in _bulk(model.backbone) for weight in part.parameters()} - new
        trained -= set(_add_adapters(model, settings, frozen, new))
        trained |= {weight for name, weight in model.named_parameters() if is_adapter(name)}
    if not trained:
        raise UserError("Every weight is frozen, so nothing would train. Give --freeze fewer parts.")
    for weight in model.parameters():
        weight.requires_grad_(weight in trained)
    count, total = (sum(w.numel() for w in weights) for weights in (trained, model.parameters()))
    if count < total:
        say(f"{count:,} of {total:,} weights train ({count / total:.1%}).")


def is_adapter(name: str) -> bool:
    return _ADAPTER in name


def merged_weights(model: nn.Module, whole: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Tensor]]:
    """The state of the same model without adapters, a tensor at a time. `whole` joins a sharded one.

    Merging is done in place, which spares a copy of the weights and leaves the model unfit for use.
    """
    for name, tensor in model.state_dict().items():
        if is_adapter(name):
            continue
        layer, adapted, kind = name.partition(_ADAPTED)
        merged = whole(tensor)
        if adapted and kind == "weight":
            with torch.no_grad():
                merged += model.get_submodule(layer).get_delta_weight("default")  # type: ignore[operator]
        yield name.replace(_ADAPTED, "."), merged


def _bulk(backbone: nn.Module) -> list[nn.Module]:
    """Its deep networks and tables of words. What is left fits it to the robot, and is small."""
    return [
        part
        for part in backbone.children()
        if any(isinstance(inner, nn.ModuleList | nn.Embedding | nn.EmbeddingBag) for inner in part.modules())
    ]


def _add_adapters(
    model: Model, settings: TrainSettings, frozen: set[nn.Parameter], new: set[nn.Parameter]
) -> list[nn.Parameter]:
    """Returns the weights of the layers that got one."""
    streams = nn.ModuleList(part for part in model.backbone.modules() if isinstance(part, Stream))
    trunk = set(streams.parameters()) - set((model.backbone.picture_encoder() or nn.Module()).parameters())
    chosen = (_named(model, settings.lora_parts, "--lora-parts") or trunk - new) - frozen
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear) and layer.weight in chosen
    }
    if not layers:
        raise UserError("--lora finds no linear layer to adapt. Change --lora-parts or --freeze.")
    if find_spec("peft") is None:
        raise UserError("--lora needs the 'lora' extra. In a clone of dejavla, run: pip install '.[lora]'")
    from peft import LoraConfig, inject_adapter_in_model

    rank_and_scale: dict[str, Any] = {"r": settings.lora, "lora_alpha": settings.lora_alpha or settings.lora}
    inject_adapter_in_model(LoraConfig(**rank_and_scale, target_modules=list(layers)), model)
    return [weight for layer in layers.values() for weight in layer.parameters()]


def _named(model: nn.Module, patterns: Sequence[str], flag: str) -> set[nn.Parameter]:
    """The weights that the patterns name, or that lie in a part that they name."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    found = set()
    for pattern in patterns:
        names = [name for name in weights if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
        if not names:
            raise UserError(
                f"{flag} names {pattern!r}, which matches no weight. "
                f"Choose from {', '.join(_nearest_parts(pattern, list(weights)))}, or parts of those."
            )
        found |= {weights[name] for name in names}
    return found


def _nearest_parts(pattern: str, names: list[str]) -> list[str]:
    """The parts that exist where the pattern first goes astray, at least two levels down."""
    depth = 0
    for word in pattern.split("."):
        within = [name for name in names if name.split(".")[depth : depth + 1] == [word]]
        if not within:
            break
        names, depth = within, depth + 1
    return list(dict.fromkeys(".".join(name.split(".")[: max(depth + 1, 2)]) for name in names))
