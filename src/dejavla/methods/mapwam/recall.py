"""A running episode: plan, act, and at the gate either calibrate or file the segment and plan again.

Axes: B batch, N = 8 frames, D a frame's width, H chunk length.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dejavla.backbones.scaling import Scaling
from dejavla.methods.base import Moment, Recall
from dejavla.methods.history.encoder import LiveHistory, Past
from dejavla.methods.mapwam.alignment import calibrate_by_distance, calibrate_by_scores
from dejavla.methods.mapwam.executor import PlanExpert
from dejavla.methods.mapwam.memory import Memory
from dejavla.methods.mapwam.planning import Planning
from dejavla.methods.mapwam.progress import Progress
from dejavla.nn.trunk import KeyValues
from dejavla.schema import Floats

_PICTURED_RECORDS = 8


class Brief(NamedTuple):
    """All that the executor is told of the episode."""

    label: Tensor  # int64 [B]
    plan: Tensor | None  # [B, N, D]
    progress: Tensor  # [B]
    plan_keys: KeyValues | None = None  # Of the label and the plan, if they have been encoded.
    history: Past | KeyValues | None = None  # Only for the comparison with full history.
    words: str | None = None  # The step as the writer put it, for every sample.


class PlanRecall(Recall):
    _memory: Memory  # These four exist from step 0 on.
    _picture: Tensor  # The latest that memory has read.
    _brief: Brief
    _progress: Progress

    def __init__(
        self,
        planning: Planning,
        expert: PlanExpert,
        history: LiveHistory | None,
        task: int,
        scaling: Scaling,
        generator: torch.Generator,
    ) -> None:
        self._planning, self._expert, self._history = planning, expert, history
        self._task, self._scaling, self._generator = task, scaling, generator
        self._settings = planning.settings
        self._now = -1
        self._frame = self._first_frame = torch.empty(0)  # [D]: the present, and the segment's beginning.
        self._done_at: int | None = None
        self._timeouts = self._retries = 0
        self._has_new_pictures = self._has_new_task = False

    def see(self, moment: Moment) -> None:
        self._look(moment)
        self._picture = moment.images[self._planning.frames.view]
        if self._history is not None:
            self._history.add(moment.step, self._frame)
        if moment.step == 0:
            self._memory = Memory(self._planning, self._task, self._frame, self._picture)
            self._plan()
        elif self._done_at is None:
            self._memory.pending[moment.step] = self._frame
            if not self._progress.is_forecast(moment.step):
                self._advance()
        else:
            self._memory.pending = {moment.step: self._frame}  # A new task would begin from it.

    def retask(self, task: int) -> None:
        self._has_new_task |= task != self._task and self._now >= 0
        self._task = task
        if self._history is not None:
            self._history.retask(task)

    def recall(self, moment: Moment) -> tuple[Brief, dict[str, Any]]:
        self._look(moment)
        if self._has_new_task:  # The running segment is abandoned, and the records stay.
            self._has_new_task, self._done_at = False, None
            self._memory.retask(self._task)
            self._plan()
        elif self._done_at is None:
            self._advance()
        progress = self._progress.estimate if self._done_at is None else 1.0
        history = None if self._history is None else self._history.recollect(moment.step).keys
        brief = self._brief._replace(progress=self._frame.new_full((1,), progress), history=history)
        return brief, self._trace(progress)

    def review(self, channel: Floats) -> int | None:
        if self._done_at is None:
            return self._progress.expect((channel[:, 0] + 1) / np.float32(2))
        # The gate fires a little early, and a task's last contact often lies in what it cut off.
        cut_off = (1 - self._settings.threshold) * self._planning.segmenter.usual_steps[self._brief.label]
        left = max(self._done_at + max(self._settings.linger, round(2 * float(cut_off))) - self._now, 0)
        return left if left < len(channel) else None

    def _look(self, moment: Moment) -> None:
        if moment.step != self._now:
            self._now, self._frame = moment.step, self._planning.frames.of_moment(moment, self._scaling)

    def _advance(self) -> None:
        start = self._progress.start
        ended = self._progress.advance(self._now, self._calibrate)
        if not ended and self._now - start < self._planning.segmenter.timeout:
            return
        self._timeouts += not ended
        if ended or self._retries == self._settings.retries:
            self._memory.file(self._brief.label, start, self._now, self._picture)
            self._plan()
        else:  # Filed now, it would count as done. Its record will show the latest try alone.
            self._retries += 1
            self._memory.pending = dict([self._memory.pending.popitem()])
            self._follow_plan()

    def _plan(self) -> None:
        self._has_new_pictures = True
        label = self._memory.next_label()
        if label == self._planning.done:
            self._done_at = self._now
            return
        plan = self._memory.next_plan(label, self._generator)
        keys = self._expert(label, plan) if self._settings.kv_cache else None
        self._brief = Brief(label, plan, self._frame.new_zeros(1), keys, words=self._memory.words)
        self._retries = 0
        self._follow_plan()

    def _follow_plan(self) -> None:
        usual_steps = float(self._planning.segmenter.usual_steps[self._brief.label])
        self._first_frame, self._progress = self._frame, Progress(self._settings, self._now, usual_steps)

    def _calibrate(self, estimate: float) -> float:
        plan, alignment = self._brief.plan, self._planning.alignment
        if not self._settings.calibrates or plan is None or alignment is None:
            return estimate
        anchors = torch.cat([self._first_frame[None], plan[0]])
        if self._settings.calibration == "learned":
            return calibrate_by_scores(estimate, alignment(self._frame, anchors))
        return calibrate_by_distance(estimate, self._frame, anchors)

    def _trace(self, progress: float) -> dict[str, Any]:
        words = self._brief.words or self._planning.segmenter.labels[int(self._brief.label)]
        trace: dict[str, Any] = {
            "doing": words if self._done_at is None else "done",
            "progress": round(progress, 3),
            "calibration": round(self._progress.correction, 3) if self._done_at is None else 0.0,
            "segments_finished": self._memory.finished,
            "timeouts": self._timeouts,
        }
        if self._has_new_pictures:
            outcomes = self._memory.records.frames[0, :, -1]
            trace["memory"] = self._planning.frames.strip(
                torch.cat([outcomes[:1], outcomes[1:][1 - _PICTURED_RECORDS :]])
            )
            if self._brief.plan is not None:
                trace["plan"] = self._planning.frames.strip(self._brief.plan[0])
        self._has_new_pictures = False
        return trace
