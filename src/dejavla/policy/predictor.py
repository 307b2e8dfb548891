"""An episode's memory and random state, beside the model.

Axes: V cameras, H chunk length, A action width, G samples.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from dejavla.backbones import Inputs
from dejavla.backbones.scaling import Scaling
from dejavla.control import Forecast, Overlap, Report
from dejavla.control.observation import check_actions
from dejavla.data.pictures import make_square
from dejavla.methods.base import Moment
from dejavla.policy.guidance import guide_towards
from dejavla.policy.hardware import computing_in
from dejavla.policy.model import Model
from dejavla.policy.sampling import Query, Sampled
from dejavla.policy.seat import Seat
from dejavla.schema import Floats
from dejavla.uaor.settings import TRACE_KEY
from dejavla.uaor.trigger import Trigger


class LocalPredictor:
    """The `Predictor` of a policy in this process."""

    def __init__(
        self,
        model: Model,
        scaling: Scaling,
        dtype: torch.dtype,
        sample: Callable[[Query], Sampled],
        instruction: str,
        seed: int,
        robot: int = 0,
        trigger: Trigger | None = None,
    ) -> None:
        self._trigger = trigger
        self._model, self._dtype, self._sample = model, dtype, sample
        self._seat = Seat(model.layout.fleet, robot, scaling)
        self._scaling = self._seat.scaling
        self._layout, self._device = model.layout, model.device
        self._generator = torch.Generator().manual_seed(operator.index(seed))
        task = self._read(instruction)
        self._recalls = [method.start(task, scaling, self._generator) for method in model.methods]
        self._seen: int | None = None  # The step of the latest report.

    def remember(self, report: Report) -> None:
        self._take_in(report)

    def forecast(self, report: Report, noise: Floats | int, overlap: Overlap | None) -> Forecast:
        model, device = self._model, self._device
        moment, unrounded = self._take_in(report)
        if isinstance(noise, np.ndarray):
            source = torch.from_numpy(noise)[None]
        else:
            source = torch.randn(noise, self._layout.chunk, model.widths[0], generator=self._generator)
        trace: dict[str, Any] = {"step": report.step}
        recalled = {}
        with torch.inference_mode(), computing_in(self._dtype, device):
            for method, recall in zip(model.methods, self._recalls, strict=True):
                recalled[method.name], notes = recall.recall(moment)
                trace |= notes
        state = torch.from_numpy(self._seat.folded_state(report.state)).to(device)
        inputs = Inputs(moment.images[None], state, torch.empty(1, 0), recalled, unrounded=unrounded)
        for_channels = torch.randn(*source.shape[:2], sum(model.widths[1:]), generator=self._generator)
        query = Query(
            self._instruction,
            self._seat.mark(inputs),
            torch.cat([source, for_channels], dim=-1).to(device)[None],
            None if overlap is None else guide_towards(overlap, report.state, self._scaling, device),
            None if self._trigger is None else self._trigger.draw(1, device),
        )
        scaled, notes = self._sample(query)
        check_actions(scaled)
        if self._trigger is not None:
            self._trigger.note([notes[TRACE_KEY]["entropy"]])
        actions, *channels = np.split(scaled, np.cumsum(model.widths)[:-1], axis=-1)
        chunks = self._scaling.restore_chunk(actions[..., : self._seat.robot.action_dim], report.state)
        limits = [recall.review(channel[0]) for recall, channel in zip(self._recalls, channels, strict=True)]
        return Forecast(
            chunks, min((each for each in limits if each is not None), default=None), trace | notes
        )

    def instruct(self, instruction: str) -> None:
        task = self._read(instruction)
        for recall in self._recalls:
            recall.retask(task)

    def close(self) -> None:
        """It holds nothing but memory."""

    def _read(self, instruction: str) -> int:
        """Take an instruction, unless the backbone cannot read it, and give the nearest training task."""
        self._model.backbone.tokenize([instruction])
        self._instruction = instruction
        return self._seat.task(instruction, self._model.backbone.nearest_instruction)

    def _take_in(self, report: Report) -> tuple[Moment, torch.Tensor | None]:
        """Bring memory up to the report. Also gives its pictures [1, V, ...] unrounded, if they have been."""
        framing = self._layout.image_size, self._layout.framing, self._layout.border
        views = [make_square(picture, *framing) for picture in report.pictures.values()]
        squares = np.stack(views) if views else np.empty((0, framing[0], framing[0], 3), np.uint8)
        images, unrounded = torch.from_numpy(self._seat.joint_pictures(squares)).to(self._device), None
        if images.is_floating_point():
            images, unrounded = images.round().clamp(min=0).byte(), images[None]
        moment = Moment(step=report.step, state=self._seat.joint_state(report.state), images=images)
        is_new, self._seen = report.step != self._seen, report.step
        with torch.inference_mode(), computing_in(self._dtype, self._device):
            for method, recall in zip(self._model.methods, self._recalls, strict=True):
                if len(report.executed):
                    recall.executed(self._seat.joint_actions(report.executed))
                if is_new and method.frame_stride and report.step % method.frame_stride == 0:
                    recall.see(moment)
        return moment, unrounded
