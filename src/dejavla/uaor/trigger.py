"""What changes from one pass to the next: thresholds, and the controls' random draws.

Axes: B batch, R read layers, W width.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dejavla.errors import UserError
from dejavla.uaor.settings import UAORSettings

_REMEMBERED = 5000  # Passes, where thresholds follow the running entropies.
_NOISE_ROWS = 1024


class Survey(NamedTuple):
    """What calibration saw with reinjection off."""

    entropies: Tensor  # [observations, R]
    observations: Tensor  # [a few, rows, W]: the pictures' rows, then the state's.


class Draw(NamedTuple):
    """All that a pass needs besides the model's inputs."""

    thresholds: Tensor  # [B, R]. Every trigger is one: always is minus infinity, and off is infinity.
    foreign: Tensor | None  # [B, rows, W], looked up by the controls in place of the observation.


def thresholds_for(settings: UAORSettings, entropies: Tensor) -> Tensor:
    """[R]: a layer fires above its threshold or, for the confident trigger, below it."""
    if settings.gamma is not None:
        return torch.full(entropies.shape[1:], settings.gamma)
    quantile = settings.rate if settings.trigger == "confident" else 1 - settings.rate
    if settings.thresholds == "pooled":
        return entropies.quantile(quantile).expand(entropies.shape[1:])
    return entropies.quantile(quantile, dim=0)


class Trigger:
    """One episode's decisions. Without a survey, thresholds follow the entropies that it has been told."""

    def __init__(
        self, settings: UAORSettings, reads: int, width: int, survey: Survey | None, seed: int
    ) -> None:
        self._settings = settings
        self._running = survey is None and (settings.gamma is None or settings.trigger == "random")
        self._entropies = torch.empty(0, reads) if survey is None else survey.entropies
        self._limits = None if survey is None else thresholds_for(settings, survey.entropies)
        # Its own generator leaves the flow's noise the same in every arm of a comparison.
        self._random = np.random.default_rng(seed)
        self._foreign = None
        if settings.content == "gaussian":
            self._foreign = torch.from_numpy(self._random.standard_normal((_NOISE_ROWS, width), np.float32))
        elif settings.content == "other_episode":
            if survey is None:
                raise UserError("The content other_episode needs stored observations. Calibrate UAOR first.")
            self._foreign = survey.observations[self._random.integers(len(survey.observations))]

    def draw(self, batch: int, device: torch.device) -> Draw:
        if self._foreign is not None:
            self._foreign = self._foreign.to(device)
        foreign = None if self._foreign is None else self._foreign.expand(batch, -1, -1)
        shape = (batch, self._entropies.shape[1])
        return Draw(self._thresholds(shape).expand(shape).contiguous().to(device), foreign)

    def note(self, entropies: Tensor | list[list[float]]) -> None:
        """Learn of a pass's entropies [B, R]."""
        if self._running:
            self._entropies = torch.cat([self._entropies, torch.as_tensor(entropies).cpu()])[-_REMEMBERED:]
            if len(self._entropies) >= self._settings.warm_up:
                self._limits = thresholds_for(self._settings, self._entropies)

    def _thresholds(self, shape: tuple[int, int]) -> Tensor:
        settings, limits = self._settings, self._limits
        if settings.trigger in ("always", "soft"):
            return torch.tensor(-math.inf)
        if settings.trigger == "random":
            if settings.random_rates is not None:
                rates = torch.tensor(settings.random_rates)
            else:
                rates = (
                    torch.tensor(0.0) if limits is None else (self._entropies > limits).float().mean(dim=0)
                )
            return torch.where(torch.from_numpy(self._random.random(shape)) < rates, -math.inf, math.inf)
        if settings.gamma is not None:
            limits = torch.tensor(settings.gamma)
        if settings.trigger == "off" or limits is None:
            return torch.tensor(math.inf)
        return -limits if settings.trigger == "confident" else limits
