"""The optimisers of a stage, and their state as plain tensors."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dejavla.training.averaging import AVERAGE
from dejavla.training.placing import is_sharded, local, placed_like, whole
from dejavla.training.settings import TrainSettings

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # A quintic that drives singular values towards 1.
_ITERATIONS = 5
_MOMENTUM = 0.9
_ENTRIES_AT_ONCE = 2**25  # Matrices of one shape are orthogonalised together, up to this size.
_SMALLEST_MATRIX = 32  # Narrower layers meet raw states and actions, and do better with AdamW.


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised, and scaled so that AdamW's rates carry over.

    PyTorch's own Muon takes no convolutions, goes through the matrices one at a time, and always computes
    in bf16, which is slow on processors that lack it.
    """

    def __init__(self, matrices: Iterable[Tensor], weight_decay: float, dtype: torch.dtype) -> None:
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay})
        self._dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        (group,) = self.param_groups
        by_shape = defaultdict(list)
        for weight in group["params"]:
            if weight.grad is not None:
                by_shape[weight.shape].append(weight)
        for shape, weights in by_shape.items():
            count = max(_ENTRIES_AT_ONCE // shape.numel(), 1)
            for start in range(0, len(weights), count):
                self._update(weights[start : start + count], group["lr"], group["weight_decay"])

    def _update(self, weights: list[Tensor], rate: float, decay: float) -> None:
        ahead = torch.empty(len(weights), *weights[0].shape, dtype=self._dtype, device=weights[0].device)
        for slot, weight in zip(ahead, weights, strict=True):
            assert weight.grad is not None
            if "momentum" not in self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
            momentum = self.state[weight]["momentum"].lerp_(weight.grad, 1 - _MOMENTUM)
            slot.copy_(whole(weight.grad.lerp_(momentum, _MOMENTUM)))
        updates = orthogonalise(ahead.flatten(2))
        size = 0.2 * max(updates.shape[1:]) ** 0.5  # Gives entries the typical size of AdamW's.
        for weight, update in zip(weights, updates, strict=True):
            change = local(placed_like(update.reshape(weight.shape), weight))
            local(weight).mul_(1 - rate * decay).add_(change, alpha=-rate * size)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Bring the singular values of matrices [N, rows, columns] close to 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT.contiguous() if tall else matrices
    wide = wide / wide.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    linear, cubic, quintic = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = wide @ wide.mT
        wide = torch.baddbmm(
            wide, torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic), wide, beta=linear
        )
    return wide.mT if tall else wide


def make_optimizers(
    modules: Sequence[nn.Module], settings: TrainSettings, dtype: torch.dtype
) -> list[torch.optim.Optimizer]:
    together = nn.ModuleList(modules)
    matrices = [
        layer.weight
        for layer in together.modules()
        if isinstance(layer, nn.Linear | nn.Conv2d)
        and layer.weight.requires_grad
        and min(len(layer.weight), layer.weight.shape[1:].numel()) >= _SMALLEST_MATRIX
    ]
    taken = set(map(id, matrices))
    decays = {w: 0.0 for w in together.parameters() if w.requires_grad and id(w) not in taken}
    optimizers: list[torch.optim.Optimizer] = []
    if settings.optimizer == "muon" and matrices:
        optimizers.append(Muon(matrices, settings.weight_decay, dtype))
    else:
        decays |= dict.fromkeys(matrices, settings.weight_decay)  # type: ignore[arg-type]
    alike = defaultdict(list)
    for weight, decay in decays.items():
        alike[decay, is_sharded(weight)].append(weight)  # One fused step cannot take both kinds.
    if groups := [{"params": weights, "weight_decay": decay} for (decay, _), weights in alike.items()]:
        optimizers.append(torch.optim.AdamW(groups, betas=(0.9, 0.95), fused=True))
    return optimizers


def optimizer_tensors(
    optimizers: Sequence[torch.optim.Optimizer], weights: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    return {
        f"{kind}/{name}": tensor
        for optimizer in optimizers
        for name, weight in weights.items()
        for kind, tensor in optimizer.state.get(weight, {}).items()
    }


def restore_optimizers(
    optimizers: Sequence[torch.optim.Optimizer], weights: Mapping[str, Tensor], saved: Mapping[str, Tensor]
) -> None:
    owners = {w: each for each in optimizers for group in each.param_groups for w in group["params"]}
    for key, tensor in saved.items():
        kind, name = key.split("/")
        if kind != AVERAGE:
            weight = weights[name]
            placed = tensor.to(weight.device) if kind == "step" else placed_like(tensor, weight)
            owners[weight].state[weight][kind] = placed.clone()
