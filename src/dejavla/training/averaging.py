"""An exponential moving average of a stage's weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dejavla.training.placing import local, placed_like

AVERAGE = "average"


class Average:
    """The initial weights have no share in it. Without `decay`, it does nothing."""

    def __init__(
        self, weights: Mapping[str, nn.Parameter], decay: float | None, saved: Mapping[str, Tensor]
    ) -> None:
        self._decay, self._weights = decay or 0.0, list(weights.values()) if decay else []
        self.tensors = {}
        for name, weight in weights.items() if decay else ():
            key = f"{AVERAGE}/{name}"
            self.tensors[key] = (placed_like(saved[key], weight) if saved else weight.detach()).clone()

    @torch.no_grad()
    def add(self, updates: int) -> None:
        """Take in the weights after so many updates."""
        if self._weights:
            share = (1 - self._decay) / (1 - self._decay**updates)
            torch._foreach_lerp_([*map(local, self.tensors.values())], [*map(local, self._weights)], share)

    @torch.no_grad()
    def replace_weights(self) -> None:
        for weight, average in zip(self._weights, self.tensors.values(), strict=True):
            weight.copy_(average)
