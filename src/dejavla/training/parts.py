"""Which weights a run trains: frozen parts and LoRA. The choice is left in each weight's `requires_grad`."""

from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from importlib.util import find_spec

import torch
from torch import Tensor, nn

from dejavla.console import say
from dejavla.errors import UserError
from dejavla.nn.trunk import Stream
from dejavla.policy.model import Model
from dejavla.training.settings import TrainSettings

_ADAPTER, _ADAPTED = ".lora_", ".base_layer."  # In peft's names of weights.


def choose_weights(model: Model, settings: TrainSettings) -> None:
    """Weights that were built frozen stay so, though they may get adapters."""
    frozen = _named(model, settings.freeze, "--freeze")
    trained = {w for w in model.parameters() if w.requires_grad and w not in frozen}
    if settings.lora:
        trained -= {weight for part in _bulk(model.backbone) for weight in part.parameters()}
        trained -= set(_add_adapters(model, settings, frozen))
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
    """The state of the same model without adapters, a tensor at a time. `whole` joins a sharded one."""
    for name, tensor in model.state_dict().items():
        if is_adapter(name):
            continue
        layer, adapted, kind = name.partition(_ADAPTED)
        merged = whole(tensor)
        if adapted and kind == "weight":
            with torch.no_grad():
                change = model.get_submodule(layer).get_delta_weight("default")  # type: ignore[operator]
            merged = (merged + change).to(merged.dtype)
        yield name.replace(_ADAPTED, "."), merged


def _bulk(backbone: nn.Module) -> list[nn.Module]:
    """Its deep networks and tables of words. What is left fits it to the robot, and is small."""
    return [
        part
        for part in backbone.children()
        if any(isinstance(inner, nn.ModuleList | nn.Embedding | nn.EmbeddingBag) for inner in part.modules())
    ]


def _add_adapters(model: Model, settings: TrainSettings, frozen: set[nn.Parameter]) -> list[nn.Parameter]:
    """Returns the weights of the layers that got one."""
    streams = [part for part in model.backbone.modules() if isinstance(part, Stream)]
    chosen = _named(model, settings.lora_parts, "--lora-parts") or set(nn.ModuleList(streams).parameters())
    chosen -= frozen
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

    alpha = settings.lora_alpha or settings.lora
    inject_adapter_in_model(LoraConfig(r=settings.lora, lora_alpha=alpha, target_modules=list(layers)), model)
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
