"""UAOR on a policy: it acts on the context, once for each chunk.

Axes: B batch, G noise draws, H chunk length, F the width of the noise, T the context's tokens.
"""

from collections.abc import Callable
from functools import cache
from multiprocessing import parent_process
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dejavla.backbones import Inputs
from dejavla.backbones.base import Spans
from dejavla.console import say
from dejavla.errors import UserError
from dejavla.nn.trunk import Block
from dejavla.policy.calibration import Calibration
from dejavla.policy.graphs import Replayed
from dejavla.policy.guidance import Guide
from dejavla.policy.model import Model
from dejavla.uaor.lenses import BinLens, Lens, VocabularyLens
from dejavla.uaor.lookup import Lookup, Roles, last_row
from dejavla.uaor.reinjection import Reinjection, Trace
from dejavla.uaor.settings import TRACE_KEY, UAORSettings
from dejavla.uaor.trigger import Draw, Trigger


@cache
def _say_once(message: str) -> None:
    if parent_process() is None:  # Each of an evaluation's workers loads the policy again.
        say(message)


class Reinjector:
    """Shared by all episodes, each of which has a `Trigger` of its own."""

    def __init__(self, model: Model, settings: UAORSettings, calibration: Calibration | None) -> None:
        self.settings, self._model = settings, model
        backbone: Any = model.backbone
        self._width = backbone.reader.width
        self._layers = model.backbone.expert.geometry.layers
        self.window = settings.window(deepest_reading(model))
        self._survey = None if calibration is None else calibration.survey(settings, self.window)
        if calibration is None or not calibration.heads:
            self._lens: Lens = vocabulary_lens(model)
        else:
            head = calibration.heads[settings.lens]
            self._lens = BinLens(head.weight.to(model.device), head.bias.to(model.device))
        self.sample: Callable[[Inputs, Tensor, Draw, Guide | None], tuple[Tensor, Trace]] = (
            Replayed(self._sample, model.device) if isinstance(model.sample, Replayed) else self._sample
        )

    @classmethod
    def of_folder(cls, folder: Path, model: Model, settings: UAORSettings) -> Self:
        calibration, remedy = Calibration.find(folder), f"`dejavla calibrate {folder} DATA`"
        if calibration is None and (model.backbone.word_head is None or settings.content == "other_episode"):
            raise UserError(f"UAOR needs a calibration here, and {folder} has none. Make one: {remedy}.")
        if calibration is None and settings.gamma is None and settings.trigger in ("entropy", "confident"):
            _say_once(
                f"{folder} has no calibration for UAOR. Each episode takes thresholds from its own chunks so "
                f"far, and its first {settings.warm_up} never fire. For fixed thresholds: {remedy}."
            )
        found = {} if calibration is None else calibration.findings
        if found.get("surprise") is not None and found["surprise"] >= found["surprise_of_frequencies"]:
            _say_once(
                "UAOR's entropy means little here: its head does no better than the actions' frequencies."
            )
        return cls(model, settings, calibration)

    def start(self, seed: int) -> Trigger:
        return Trigger(self.settings, len(self.window), self._width, self._survey, seed)

    def notes(self, trace: Trace) -> list[dict[str, Any]]:
        """For each sample, its entry in the controller's trace."""
        layers = list(self.window)
        return [
            {TRACE_KEY: {"layers": layers, **dict(zip(Trace._fields, row, strict=True))}}
            for row in zip(*(part.tolist() for part in trace), strict=True)
        ]

    def _sample(self, inputs: Inputs, noise: Tensor, draw: Draw, guide: Guide | None) -> tuple[Tensor, Trace]:
        """As `Model.sample`."""
        taps = []

        def watch(context: Block, spans: Spans) -> Reinjection:
            roles = roles_in(self._model, context, spans)
            lookup = Lookup(self.settings, context.tokens[:, 0], roles, draw.foreign)
            taps.append(
                Reinjection(
                    self.settings, self._lens, lookup, roles, draw.thresholds, self.window, self._layers
                )
            )
            return taps[0]

        return self._model.sample(inputs, noise, watch, guide), taps[0].trace


def deepest_reading(model: Model) -> int:
    """The last layer whose firing can reach the actions, which read each of their own layers' inputs."""
    expert = model.backbone.expert
    return expert.geometry.layers - expert.style.stride - 2


def vocabulary_lens(model: Model) -> VocabularyLens:
    head: Any = model.backbone.word_head
    return VocabularyLens(lambda rows: head.norm(rows.float()), head.table)


def roles_in(model: Model, context: Block, spans: Spans) -> Roles:
    """A language model is read at its last word, and any other backbone at its last token."""
    batch, _, length, _ = context.tokens.shape
    places = torch.arange(length, device=context.tokens.device).expand(batch, -1)
    valid = places >= 0 if context.valid is None else context.valid
    pictures, text, state = (valid & (places >= span.start) & (places < span.stop) for span in spans)
    read = last_row(valid if model.backbone.word_head is None else text)
    return Roles(valid=valid, pictures=pictures, state=state, text=text, read=read)
