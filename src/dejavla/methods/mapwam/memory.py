"""The memory of a running episode: real frames only, and a bounded number of them.

Axes: K records, N = 8 frames, D a frame's width.
"""

import numpy as np
import torch
from torch import Tensor

from dejavla.backbones.words import nearest_instruction
from dejavla.methods.glimpses import thin
from dejavla.methods.mapwam.planners import Records, dropped_records
from dejavla.methods.mapwam.planning import Planning
from dejavla.methods.mapwam.segments import FRAMES, record_steps
from dejavla.methods.mapwam.writer import DONE, Notebook
from dejavla.nn.trunk import KeyValues


class Memory:
    def __init__(self, planning: Planning, task: int, first: Tensor, picture: Tensor) -> None:
        """`first` [D] is the frame of step 0, and `picture` [size, size, 3] what it was made from."""
        self._planning, self._settings = planning, planning.settings
        self.finished = self._finished_before_task = 0
        self.records = Records(
            first.expand(1, 1, FRAMES, -1),
            torch.tensor([[planning.done]], device=first.device),
            torch.tensor([task], device=first.device),
            thin(picture)[None, None],
            planning.sight(thin(picture)[None, None]),
        )
        self.pending = {0: first}  # The frames since the latest record, by step.
        self.language_keys: KeyValues | None = None
        self.visual_keys: KeyValues | None = None
        self.notebook = None if planning.writer is None else Notebook(planning.writer, picture)
        self.words: str | None = None  # Of the latest step, if the writer wrote it.

    def file(self, label: Tensor, start: int, stop: int, picture: Tensor) -> None:
        """Make a record of the segment that has just ended, under its label [1], with its latest picture."""
        steps = record_steps(np.array(start), np.array(stop), self._settings.stride).tolist()
        frames = torch.stack([self.pending[step] for step in steps])
        self.pending = {steps[-1]: frames[-1]}

        capacity = self._settings.capacity
        dropped = dropped_records(self.finished + 1, capacity) - dropped_records(self.finished, capacity)
        self.finished += 1
        if dropped or not self._settings.kv_cache:
            self.language_keys = self.visual_keys = None

        if self.notebook is not None:
            self.notebook.file(self.words or self._planning.segmenter.labels[int(label)], picture, dropped)

        def grown(held: Tensor, new: Tensor) -> Tensor:
            return torch.cat([held[:, :1], held[:, 1 + dropped :], new[:, None]], dim=1)

        held = self.records
        self.records = Records(
            grown(held.frames, frames[None]),
            grown(held.labels, label),
            held.task,
            grown(held.keyframes, thin(picture)[None]),
            grown(held.sights, self._planning.sight(thin(picture)[None])),
        )

    def retask(self, task: int) -> None:
        """The records stay, but they are no reason to call the new task done before it has begun."""
        self.records = self.records._replace(task=torch.full_like(self.records.task, task))
        self.language_keys = self.visual_keys = None
        self._finished_before_task = self.finished

    def next_label(self) -> Tensor:
        """int64 [1]. Ask once for each record."""
        planning, task = self._planning, self.records.task
        logits, self.language_keys = planning.language(self.records, self.language_keys)
        written, self.words = self.notebook and self.notebook.next_step(int(task)), None
        may_end = self.finished > self._finished_before_task
        if written == DONE and may_end:
            return task.new_full((1,), planning.done)
        if written and written != DONE:
            # The visual planner and the pace of progress know only the labels that were demonstrated.
            known = planning.segmenter.allowed[int(task)].nonzero()[:, 0]
            labels = [planning.segmenter.labels[label] for label in known.tolist()]
            self.words = written
            return known[nearest_instruction(written, labels), None]
        return planning.choose_labels(logits[:, -1], task, may_end=may_end)

    def next_plan(self, label: Tensor, generator: torch.Generator) -> Tensor | None:
        """[1, N, D], if there is a visual planner. Ask at most once for each record."""
        planner = self._planning.visual
        if planner is None:
            return None
        if self._settings.visual_memory:
            _, self.visual_keys = planner.remember(self.records, self.visual_keys)
        noise = torch.randn(self.records.frames[:, 0].shape, generator=generator).to(label.device)
        return planner.plan_next(self.records, self.visual_keys, label, noise)
