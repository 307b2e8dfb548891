"""The observation as a table that feed-forward inputs look up, in float32.

Axes: B batch, T rows, W width, N read rows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from dejavla.uaor.settings import UAORSettings

_TEMPERATURE = 0.1
TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class Roles:
    """What each row of a sequence is: bool [B, T] each, false for padding."""

    valid: Tensor
    pictures: Tensor
    state: Tensor
    text: Tensor
    read: Tensor  # int64 [B, N]: the rows whose entropy counts.

    def read_rows(self, settings: UAORSettings) -> Tensor:
        last = self.valid.shape[1] - 1
        return self.read if settings.read == "last_valid" else torch.full_like(self.read[:, :1], last)


def last_row(flags: Tensor) -> Tensor:
    """int64 [B, 1]: the place of the last flag that is set in each row of bool [B, T]."""
    return (flags * torch.arange(flags.shape[1], device=flags.device)).argmax(dim=1, keepdim=True)


class Lookup:
    def __init__(self, settings: UAORSettings, tokens: Tensor, roles: Roles, foreign: Tensor | None) -> None:
        """`tokens` [B, T, W] enter the first layer. The controls look `foreign` [B, any, W] up instead."""
        self._retrieval = settings.retrieval
        tokens = tokens.float()
        observation = roles.pictures | roles.state if settings.use_state else roles.pictures
        kept = {
            "instruction": roles.text,
            "observation+instruction": observation | roles.text,
            "none": torch.zeros_like(observation),
        }.get(settings.content, observation)[..., None]
        count = kept.sum(dim=1, keepdim=True).clamp(min=1)

        rows = tokens
        if foreign is not None:
            rows = foreign.float().take_along_dim((kept.cumsum(dim=1) - 1) % foreign.shape[1], dim=1)
        if settings.content == "gaussian":
            rows = nn.functional.normalize(rows, dim=-1) * tokens.norm(dim=-1, keepdim=True)
        rows = torch.where(kept, rows, 0)
        if settings.center:
            rows = torch.where(kept, rows - rows.sum(dim=1, keepdim=True) / count, 0)
        self._kept, self._keys, self._values = kept, rows, rows
        if settings.select == "instruction":
            text = torch.where(roles.text[..., None], tokens, 0)
            with torch.autocast(tokens.device.type, enabled=False):
                likeness = (rows @ text.mT).relu().sum(dim=-1, keepdim=True)
            self._values = rows * (count * likeness / (likeness.sum(dim=1, keepdim=True) + TINY)).clamp(max=1)

    def __call__(self, inputs: Tensor) -> Tensor:
        """What the rows [B, any, W] find, in the same shape. Its scale is arbitrary."""
        inputs = inputs.float()
        if self._retrieval == "mean":
            return self._values.sum(dim=1, keepdim=True).expand_as(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            if self._retrieval == "linear":
                return inputs @ self._keys.mT @ self._values
            cosines = nn.functional.normalize(inputs, dim=-1) @ nn.functional.normalize(self._keys, dim=-1).mT
            # A finite score leaves an empty table with zeros, where minus infinity would give NaN.
            return torch.where(self._kept.mT, cosines / _TEMPERATURE, -1e4).softmax(dim=-1) @ self._values
