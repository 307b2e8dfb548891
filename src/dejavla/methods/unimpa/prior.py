"""The action prior: from the latest actions and the experience that they retrieve.

Axes: B batch, H chunk length, A action width, W memory width.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dejavla.backbones.base import Backbone, Layout
from dejavla.backbones.scaling import Scaling
from dejavla.methods.base import Moment, Recall
from dejavla.methods.unimpa.banks import Banks
from dejavla.methods.unimpa.retrieval import NO_EPISODE
from dejavla.methods.unimpa.settings import UniMPASettings
from dejavla.nn.layers import mlp, zero_linear
from dejavla.nn.mamba import State
from dejavla.schema import Floats

_HIDDEN = 256


class Experience(NamedTuple):
    past: Tensor  # [B, H, A]: the latest actions, scaled.
    value: Tensor  # [B, W], from the action bank.
    entry: Tensor  # int64 [B]: the nearest entry of the bank.
    usable: Tensor  # bool [B]: there is a past, and something was found.
    given: Tensor  # bool [B]: the flow gets the prior. Training withholds some.


class Proposer(nn.Module):
    def __init__(self, settings: UniMPASettings, layout: Layout, backbone: Backbone) -> None:
        super().__init__()
        self.settings = settings
        numbers = layout.chunk * layout.robot.action_dim
        if settings.prior not in ("copy", "no_proposer"):
            self.layers = mlp(numbers + settings.memory_width, _HIDDEN, numbers, start_at_zero=True)
        self.is_input = settings.prior_input or settings.prior == "condition"
        if self.is_input:
            self.embed = zero_linear(
                backbone.actions_per_token * layout.robot.action_dim, backbone.expert.width
            )

    def forward(self, experience: Experience) -> Tensor:
        """[B, H, A]."""
        value = experience.value * (self.settings.prior != "history_only")
        return (
            self.layers(torch.cat([experience.past.flatten(1), value], dim=1))
            .float()
            .view_as(experience.past)
        )


class ActionRecall(Recall):
    """Feeds every executed action to the action encoder, and searches the bank once for each chunk."""

    def __init__(self, banks: Banks, task: int, scaling: Scaling, generator: torch.Generator) -> None:
        self._banks, self._scaling = banks, scaling
        # Its own, so that random retrieval meets the same flow noise as the real one.
        self._generator = torch.Generator().manual_seed(generator.initial_seed())
        self._device = banks.origins.device
        self._task = torch.tensor([task], device=self._device)
        self._past = np.zeros_like(scaling.past.centre)  # [H, A], in the data's own units.
        self._unread = [np.zeros_like(self._past[:1])]  # Step 0 has no action before it.
        self._state: State | None = None
        self._query = torch.empty(0)

    def executed(self, actions: Floats) -> None:
        self._past = np.concatenate([self._past, actions])[-len(self._past) :]
        self._unread.append(self._scaling.action.apply(actions))

    def retask(self, task: int) -> None:
        self._task = torch.tensor([task], device=self._device)

    def recall(self, moment: Moment) -> tuple[Experience, dict[str, Any]]:
        if self._unread:
            previous = torch.from_numpy(np.concatenate(self._unread)).to(self._device)[None]
            valid = previous.new_ones(previous.shape[:2], dtype=torch.bool)
            keys, self._state = self._banks.encoder.action_keys(previous, valid, self._state)
            self._query, self._unread = keys[:, -1], []
        own = torch.full_like(self._task, NO_EPISODE)
        retrieved = self._banks.search("action", self._query, self._task, own, self._generator)
        happened = np.arange(-len(self._past), 0) >= -moment.step
        past = torch.from_numpy(self._scaling.scale_past(self._past, happened, moment.state)).to(self._device)
        usable = retrieved.found & (moment.step > 0)
        _, _, step, _, number = self._banks.origins[:, retrieved.entry[0]].tolist()
        trace = {
            "retrieved_episode": number,
            "retrieved_step": step,
            "similarity": retrieved.similarity.item(),
        }
        return Experience(
            past[None], retrieved.value, retrieved.entry, usable, usable
        ), trace if moment.step else {}
