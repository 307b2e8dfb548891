"""The one training loop, run once for each stage."""

import math
import shlex
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import send_to_device
from torch import Tensor, nn

from dejavla.console import console, progress_bar, say
from dejavla.errors import UserError
from dejavla.methods.base import Figures, Stage
from dejavla.policy.hardware import computing_in, keep_freed_memory
from dejavla.policy.model import Model
from dejavla.policy.run import Run, write_tensors
from dejavla.training.checkpoint import Position, load_checkpoint, save_checkpoint, write_metrics
from dejavla.training.optimizers import make_optimizers, optimizer_tensors, restore_optimizers
from dejavla.training.parts import merged_weights
from dejavla.training.settings import TrainSettings

_LOGS = 100  # For each stage.
_LOGS_PER_SCORE = 10
_FEW_UPDATES = 20
_SAVING_SECONDS = 0.5  # Kept free at the end of a timed run.


class Trainer:
    """The run's clock starts when it is made. With `steps` it counts updates; without, `settings.minutes`."""

    def __init__(self, run: Run, model: Model, settings: TrainSettings, dtype: torch.dtype) -> None:
        self._started = time.monotonic()
        self._run, self._model, self._settings, self._dtype = run, model, settings, dtype
        self._trainable = {weight for weight in model.parameters() if weight.requires_grad}
        keep_freed_memory()
        self._accelerator = Accelerator(device_placement=False)
        if self._accelerator.num_processes > 1:
            raise UserError(
                "Training runs in one process. Start it with `dejavla train`, without a launcher."
            )
        self._position = Position()
        self._optimizer_state: dict[str, Tensor] = {}
        if run.checkpoint.exists():
            self._position, self._optimizer_state = load_checkpoint(run, model)
            self._started -= self._position.seconds
        self._saved_at = self._clock()
        self._saving_took = 0.0

    def train(self, stages: Sequence[Stage], steps: int | None) -> None:
        """Run the stages that are left, and save the policy."""
        position = self._position
        with _deferred_interrupts() as self._interrupted:
            while position.stage < len(stages):
                stage = stages[position.stage]
                updates = None if steps is None else math.ceil(steps * (stage.share / stages[-1].share))
                with self._frozen():
                    stage.begin()
                self._fit(stage, updates, stage.share / sum(left.share for left in stages[position.stage :]))
                if steps is None and 0 < position.update < _FEW_UPDATES:
                    say(f"The {stage.name} stage got only {position.update} updates. Give more --minutes.")
                with self._frozen():
                    stage.finish()
                position.stage, position.update, self._optimizer_state = position.stage + 1, 0, {}
                if position.stage < len(stages):
                    self._save({})
            write_metrics(self._run, position)
            write_tensors(self._run.weights, dict(merged_weights(self._model, lambda tensor: tensor)))
            self._run.checkpoint.unlink(missing_ok=True)
        say(f"Trained in {self._clock() / 60:.1f} minutes.")

    def _fit(self, stage: Stage, updates: int | None, share_of_rest: float) -> None:
        """Make `updates`, or else use a share of the time left, so that set-up costs all stages alike."""
        position, settings = self._position, self._settings
        self._model.requires_grad_(False)
        trained = nn.ModuleList(stage.trains).train()
        weights = [weight.requires_grad_() for weight in trained.parameters() if weight in self._trainable]
        if not weights:
            return
        optimizers = make_optimizers(stage.trains, settings, self._dtype)
        restore_optimizers(optimizers, self._optimizer_state)

        def progress_now(last_update_took: float) -> float:
            if updates is not None:
                return position.update / updates
            if position.update == 0:
                return 0.0
            end = (
                60 * (settings.minutes or 0) - _SAVING_SECONDS - 2 * self._saving_took - 2 * last_update_took
            )
            length = share_of_rest * (end - position.stage_began)
            return (self._clock() - position.stage_began) / length if length > 0 else 1.0

        totals: list[Figures] = []
        progress = progress_now(0.0)
        with ThreadPoolExecutor(1) as loader, progress_bar() as bar:
            task = bar.add_task(stage.name, total=1)
            coming = loader.submit(self._draw, stage, position.update)
            while progress < 1:
                began = self._clock()
                seed, batch = coming.result()
                coming = loader.submit(self._draw, stage, position.update + 1)
                torch.manual_seed(seed)
                with computing_in(self._dtype, self._model.device):
                    figures = stage.figures(batch, progress)
                self._accelerator.backward(sum(v for name, v in figures.items() if name.startswith("loss")))
                figures["gradient_norm"] = self._accelerator.clip_grad_norm_(weights, settings.clip)
                for optimizer in optimizers:
                    for group in optimizer.param_groups:
                        group["lr"] = learning_rate(settings, progress)
                    optimizer.step()
                    optimizer.zero_grad()
                totals.append({name: value.detach() for name, value in figures.items()})
                position.update += 1
                if position.update == 1:  # The first one is slow, as it warms the kernels up.
                    position.stage_began = self._clock()

                before, progress = progress, min(progress_now(self._clock() - began), 1.0)
                if _crossed(before, progress, _LOGS):
                    row = self._log(
                        stage, totals, progress, _crossed(before, progress, _LOGS // _LOGS_PER_SCORE)
                    )
                    bar.update(task, completed=progress, description=_describe(row))
                if self._interrupted.is_set() or self._clock() - self._saved_at > settings.save_every:
                    self._save(optimizer_tensors(optimizers))

    def _draw(self, stage: Stage, update: int) -> tuple[int, Any]:
        """An update's seed and batch depend on its number alone, so no random state needs saving."""
        random = np.random.default_rng([self._settings.seed, self._position.stage, update])
        return int(random.integers(2**63)), send_to_device(stage.draw(random, update), self._model.device)

    def _log(self, stage: Stage, totals: list[Figures], progress: float, score: bool) -> dict[str, Any]:
        means = {name: torch.stack([row[name] for row in totals]).float().mean().item() for name in totals[0]}
        totals.clear()
        if not all(map(math.isfinite, means.values())):
            raise UserError(f"The {stage.name} stage diverged. Train again with a lower --learning-rate.")
        row = {"stage": stage.name, "update": self._position.update, "seconds": round(self._clock(), 2)}
        row |= {"learning_rate": learning_rate(self._settings, progress), "train": means}
        if score and stage.held_out:
            with self._frozen():
                row["held_out"] = {name: value.item() for name, value in stage.held_out(progress).items()}
            nn.ModuleList(stage.trains).train()
        if score and not console.is_terminal:
            say(f"{progress:4.0%} {_describe(row)}")
        self._position.metrics.append(row)
        return row

    def _save(self, optimizer_state: dict[str, Tensor]) -> None:
        self._position.seconds = self._clock()
        if not all(weight.isfinite().all() for weight in self._model.parameters()):
            raise UserError("Training diverged. Train again with a lower --learning-rate.")
        save_checkpoint(self._run, self._model, optimizer_state, self._position)
        self._saved_at = self._clock()
        self._saving_took = self._saved_at - self._position.seconds
        if self._interrupted.is_set():
            command = ["dejavla", "train", *self._run.config.data, "--out", str(self._run.path), "--resume"]
            say(f"Stopped and saved. To go on: {shlex.join(command)}")
            raise KeyboardInterrupt

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        self._model.eval()
        torch.manual_seed(self._settings.seed)
        with torch.no_grad(), computing_in(self._dtype, self._model.device):
            yield

    def _clock(self) -> float:
        return time.monotonic() - self._started


def learning_rate(settings: TrainSettings, progress: float) -> float:
    rising = (progress + 1e-3) / (settings.warmup + 1e-3)
    return settings.learning_rate * min(rising, (1 - progress) / (1 - settings.warmup))


def _crossed(before: float, after: float, marks: int) -> bool:
    return int(after * marks) > int(before * marks)


def _describe(row: dict[str, Any]) -> str:
    def loss(part: str) -> float:
        return sum(value for name, value in row[part].items() if name.startswith("loss"))

    held_out = f", held out {loss('held_out'):.4f}" if "held_out" in row else ""
    return f"{row['stage']}: update {row['update']}, loss {loss('train'):.4f}{held_out}"


@contextmanager
def _deferred_interrupts() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C or SIGTERM into a flag, so that an update is never saved half applied."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    handlers = {number: signal.signal(number, handle) for number in signals}
    try:
        yield asked
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
