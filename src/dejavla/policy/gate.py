"""How a method enters a pretrained backbone without changing what that knows."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from dejavla.backbones import Backbone
from dejavla.methods.base import Contribution

# A gate must travel from 0 to about 1 at a rate made for weights near 0.02, so it counts this many times.
_PACE = 30.0


class Gate(nn.Module):
    """Factors on all that one method adds. They start at zero, and are learned with the policy."""

    def __init__(self, backbone: Backbone) -> None:
        super().__init__()
        geometry = backbone.expert.geometry
        self._sizes = [geometry.layers * geometry.heads] * 2 + [backbone.expert.width, 1]
        self._layers = geometry.layers
        # One tensor, so that it has a gradient whichever of its parts a method uses.
        self.factors = nn.Parameter(torch.zeros(sum(self._sizes)))

    def _part(self, number: int) -> Tensor:
        return _PACE * self.factors.split(self._sizes)[number]

    def for_context(self) -> Tensor:
        """[layers, heads], on what the context reads from the method's blocks."""
        return self._part(0).view(self._layers, -1)

    def for_actions(self) -> Tensor:
        return self._part(1).view(self._layers, -1)

    def admit(self, contribution: Contribution) -> Contribution:
        """Scale its bias on the action tokens and its shift of the flow's source."""
        bias, shift = contribution.action_bias, contribution.shift
        return replace(
            contribution,
            action_bias=None if bias is None else bias * self._part(2),
            shift=None if shift is None else shift * self._part(3),
        )
