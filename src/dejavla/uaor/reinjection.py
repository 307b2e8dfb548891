"""One pass of UAOR through a stack of layers.

Axes: B batch, T rows, W width, N read rows, R read layers. Samples never affect each other, and an
accelerator is never asked for a value, so a pass can be captured in a CUDA graph.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dejavla.uaor.lenses import Lens
from dejavla.uaor.lookup import TINY, Lookup, Roles
from dejavla.uaor.settings import UAORSettings


class Trace(NamedTuple):
    """What happened at each read layer: [B, R] each."""

    entropy: Tensor
    fired: Tensor  # bool
    change: Tensor  # Of the next layer's feed-forward output, relative to its length.


class Reinjection:
    """A tap on the trunk, which holds the state of one call."""

    def __init__(
        self,
        settings: UAORSettings,
        lens: Lens,
        lookup: Lookup,
        roles: Roles,
        thresholds: Tensor,
        window: range,
        layers: int,
    ) -> None:
        """`thresholds` [B or 1, R] come from a `Trigger`, and belong to the layers of `window`."""
        self._settings, self._lens, self._lookup = settings, lens, lookup
        self._thresholds, self._window, self._layers = thresholds, window, layers
        self._read = roles.read_rows(settings)
        self._written = roles.valid
        if settings.write == "read_rows":
            self._written = torch.zeros_like(roles.valid).scatter(1, self._read, True)
        self._shares: dict[int, Tensor] = {}  # [B, T] by the layer that takes them.
        self._entropies: list[Tensor] = []
        self._fired: list[Tensor] = []
        self._changes: list[Tensor] = []

    def after_layer(self, depth: int, hidden: Tensor) -> None:
        """Measure the output [B, T, W] of layer `depth`, and decide what the next layer gets."""
        if depth not in self._window:
            return
        settings = self._settings
        each = self._lens(hidden.take_along_dim(self._read[..., None], dim=1))  # [B, N]
        entropy = each.mean(dim=1)
        score = -entropy if settings.trigger == "confident" else entropy
        fired = score > self._thresholds[:, self._window.index(depth)]
        if settings.once and self._fired:
            fired = fired & ~torch.stack(self._fired).any(dim=0)
        self._entropies.append(entropy)
        self._fired.append(fired)

        ramp = (depth + 1) / (self._layers - 1) if settings.depth == "ramp" else 1.0
        shares = (fired[:, None] & self._written) * (settings.alpha * ramp)
        if settings.trigger == "soft":
            shares = shares * entropy[:, None].expand_as(shares).scatter(1, self._read, each)
        self._shares[depth + 1] = shares

    def feed_forward(self, depth: int, inputs: Tensor, outputs: Tensor, /) -> Tensor:
        """What layer `depth` adds to its rows, given its feed-forward input and output, [B, T, W] each."""
        if depth not in self._shares:
            return outputs
        shares = self._shares.pop(depth)[..., None]
        # Asking costs a CPU nothing, and most layers do not fire.
        if shares.device.type == "cpu" and not shares.any():
            self._changes.append(shares.new_zeros(len(shares)))
            return outputs
        written = self._written[..., None]
        own, found = torch.where(written, outputs.float(), 0), torch.where(written, self._lookup(inputs), 0)
        found = found / (_size(found, 1) + TINY) * _size(own, 1)
        change = shares * (found - own) if self._settings.merge == "blend" else (shares > 0) * found
        self._changes.append((_size(change, 2) / (_size(own, 2) + TINY)).flatten())
        return torch.where(shares > 0, (own + change).to(outputs.dtype), outputs)

    @property
    def trace(self) -> Trace:
        return Trace(*(torch.stack(part, dim=1) for part in (self._entropies, self._fired, self._changes)))


def _size(rows: Tensor, order: int) -> Tensor:
    """[B, 1, 1]: the norm of all of each sample's values."""
    return torch.linalg.vector_norm(rows, order, dim=(1, 2), keepdim=True)
