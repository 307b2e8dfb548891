"""The one training loop, run once for each stage."""

import math
import shlex
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from dejavla.console import console, progress_bar, say
from dejavla.errors import UserError
from dejavla.methods.base import Figures, Stage
from dejavla.policy.hardware import computing_in, keep_freed_memory
from dejavla.policy.model import Model
from dejavla.policy.run import Run
from dejavla.training.averaging import Average
from dejavla.training.checkpoint import Checkpoints, remove_checkpoint
from dejavla.training.gradients import Gradients
from dejavla.training.optimizers import make_optimizers, optimizer_tensors, restore_optimizers
from dejavla.training.placing import place
from dejavla.training.settings import TrainSettings
from dejavla.training.team import Team
from dejavla.training.tracking import tracking

_LOGS = 100  # For each stage.
_LOGS_PER_SCORE = 10
_FEW_UPDATES = 20
_SAVING_SECONDS = 0.5  # Kept free at the end of a timed run.
_SAVE_EVERY, _SAVING_SHARE = 60.0, 0.05


class Trainer:
    """It takes a model on the CPU, loads the run's checkpoint if there is one, and places it."""

    def __init__(
        self, run: Run, model: Model, settings: TrainSettings, dtype: torch.dtype, team: Team
    ) -> None:
        self._run, self._model, self._settings, self._dtype, self._team = run, model, settings, dtype, team
        keep_freed_memory()
        self._trainable = {name for name, weight in model.named_parameters() if weight.requires_grad}
        self._checkpoints = Checkpoints(run, model, team)
        self._position, self._stage_state = self._checkpoints.load()
        self._sharded = place(model, settings, team, dtype)

    def train(self, stages: Sequence[Stage], steps: int | None) -> None:
        """Run the stages that are left, and save the policy. Without `steps`, the clock decides."""
        run, position = self._run, self._position
        trackers = self._settings.track if self._team.leads else ()
        with ExitStack() as stack:
            with self._team.together():
                done = position.earlier_updates + position.update
                self._track = stack.enter_context(tracking(run, trackers, position.identity, done))
            self._asked_to_stop = stack.enter_context(_deferred_interrupts())
            self._started = time.monotonic() - position.seconds
            self._saved_at, self._saving_took = self._tick(), 0.0
            while position.stage < len(stages):
                stage = stages[position.stage]
                if position.update == 0 and not stage.needed():
                    say(f"The {stage.name} stage is skipped: the weights have been through it.")
                    position.stage += 1
                    continue
                updates = None if steps is None else _updates_of(stage, stages, steps)
                self._between_updates(stage.begin)
                self._fit(stage, updates, stage.share / sum(left.share for left in stages[position.stage :]))
                if steps is None and 0 < position.update < _FEW_UPDATES:
                    say(f"The {stage.name} stage got only {position.update} updates. Give more --minutes.")
                self._between_updates(stage.finish)
                position.earlier_updates += position.update
                position.stage, position.update = position.stage + 1, 0
                if position.stage < len(stages):
                    self._save({})
            self._checkpoints.save_policy(position)
            if self._team.leads:
                remove_checkpoint(run)
            say(f"Trained in {self._tick() / 60:.1f} minutes.")

    def _fit(self, stage: Stage, updates: int | None, share_of_rest: float) -> None:
        """Make `updates`, or else use a share of the time left, so that set-up costs all stages alike."""
        position, settings = self._position, self._settings
        weights = self._unfreeze(stage)
        if not weights:
            return
        gradients = Gradients(list(weights.values()), self._team, self._dtype, self._sharded)
        optimizers = self._optimizers(stage)
        restore_optimizers(optimizers, weights, self._stage_state)
        average = Average(weights, settings.average, self._stage_state)
        self._stage_state = {}

        def progress_now(last_update_took: float) -> float:
            if updates is not None:
                return position.update / updates
            if position.update == 0:
                return 0.0
            end = (
                60 * (settings.minutes or 0) - _SAVING_SECONDS - 2 * self._saving_took - 2 * last_update_took
            )
            length = share_of_rest * (end - position.stage_began)
            return (position.seconds - position.stage_began) / length if length > 0 else 1.0

        totals: list[Figures] = []
        self._tick()
        progress = progress_now(0.0)
        with ThreadPoolExecutor(1) as loader, progress_bar() as bar:
            task = bar.add_task(stage.name, total=1)
            coming = loader.submit(self._draw, stage, position.update)
            while progress < 1:
                began = position.seconds
                seed, batch = coming.result()
                coming = loader.submit(self._draw, stage, position.update + 1)
                figures = gradients.compute(stage, batch, progress, seed)
                totals.append(figures | {"gradient_norm": gradients.clip(settings.clip)})
                for optimizer in optimizers:
                    for group in optimizer.param_groups:
                        group["lr"] = stage.rate * learning_rate(settings, progress) * group.get("pace", 1)
                    optimizer.step()
                    optimizer.zero_grad()
                position.update += 1
                average.add(position.update)
                now = self._tick()
                if position.update == 1:  # The first one is slow, as it warms the kernels up.
                    position.stage_began = now

                before, progress = progress, min(progress_now(now - began), 1.0)
                if _crossed(before, progress, _LOGS):
                    row = self._log(
                        stage, totals, progress, _crossed(before, progress, _LOGS // _LOGS_PER_SCORE)
                    )
                    bar.update(task, completed=progress, description=_describe(row))
                pause = settings.save_every or max(_SAVE_EVERY, self._saving_took / _SAVING_SHARE)
                if self._stopping or now - self._saved_at > pause:
                    self._save(optimizer_tensors(optimizers, weights) | average.tensors)
        average.replace_weights()

    def _optimizers(self, stage: Stage) -> list[torch.optim.Optimizer]:
        settings, own = self._settings, (self._model.backbone, self._model.gates)
        if settings.method_rate is None:
            return make_optimizers(stage.trains, settings, self._dtype)
        added = make_optimizers([part for part in stage.trains if part not in own], settings, self._dtype)
        for optimizer in added:
            for group in optimizer.param_groups:
                group["pace"] = settings.method_rate / settings.learning_rate
        return [
            *make_optimizers([part for part in stage.trains if part in own], settings, self._dtype),
            *added,
        ]

    def _unfreeze(self, stage: Stage) -> dict[str, nn.Parameter]:
        """Leave only the stage's weights to train, and return them."""
        parts = set(nn.ModuleList(stage.trains).train().parameters())
        for name, weight in self._model.named_parameters():
            weight.requires_grad_(weight in parts and name in self._trainable)
        return {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}

    def _draw(self, stage: Stage, update: int) -> tuple[int, Any]:
        """An update's seed and batch depend on its number alone, so no random state needs saving."""
        random = np.random.default_rng([self._settings.seed, self._position.stage, update])
        return int(random.integers(2**63)), send_to_device(stage.draw(random, update), self._team.device)

    def _log(self, stage: Stage, totals: list[Figures], progress: float, score: bool) -> dict[str, Any]:
        position, team = self._position, self._team
        own = torch.stack([torch.stack([row[name] for row in totals]).mean() for name in totals[0]])
        means = dict(zip(totals[0], (team.total(own) / team.size).tolist(), strict=True))
        totals.clear()
        if not all(map(math.isfinite, means.values())):
            with team.together():
                raise UserError(f"The {stage.name} stage diverged. Train again with a lower --learning-rate.")
        row = {"stage": stage.name, "update": position.update, "seconds": round(position.seconds, 2)}
        row |= {"learning_rate": stage.rate * learning_rate(self._settings, progress), "train": means}
        if score and stage.held_out:
            with self._frozen():
                row["held_out"] = {name: value.item() for name, value in stage.held_out(progress).items()}
            nn.ModuleList(stage.trains).train()
        if score and not console.is_terminal:
            say(f"{progress:4.0%} {_describe(row)}")
        position.metrics.append(row)
        self._track(row, position.earlier_updates + position.update)
        return row

    def _save(self, stage_state: dict[str, Tensor]) -> None:
        began = self._tick()
        self._checkpoints.save(stage_state, self._position)
        self._saved_at = self._tick()
        self._saving_took = self._saved_at - began
        if self._stopping:
            command = ["dejavla", "train", *self._run.config.data, "--out", str(self._run.path), "--resume"]
            say(f"Stopped and saved. To go on: {shlex.join(command)}")
            raise KeyboardInterrupt

    def _between_updates(self, work: Callable[[], None]) -> None:
        """Every process does it, for its own corpus. The leader's banks and statistics then hold for all."""
        with self._team.together(), self._frozen():
            work()
        self._team.copy_leaders(self._model.buffers())

    @contextmanager
    def _frozen(self) -> Iterator[None]:
        self._model.eval()
        torch.manual_seed(self._settings.seed)
        with torch.no_grad(), computing_in(self._dtype, self._team.device):
            yield

    def clock(self) -> float:
        """The run's seconds so far, in this process."""
        return time.monotonic() - self._started

    def _tick(self) -> float:
        """Agree on the time, and on whether to stop, so that all processes decide alike."""
        seconds, stopping = self._team.largest(self.clock(), self._asked_to_stop.is_set())
        self._position.seconds, self._stopping = seconds, bool(stopping)
        return seconds


def _updates_of(stage: Stage, stages: Sequence[Stage], steps: int) -> int:
    """The policy's stages share `steps`, and the others get as many for their shares."""
    counted = [each for each in stages if each.is_policy] or stages
    updates = steps * (stage.share / sum(each.share for each in counted))
    return max(round(updates), 1) if stage.is_policy else math.ceil(updates)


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

    def handle(number: int, _: object) -> None:
        if asked.is_set() and number == signal.SIGINT:  # A launcher repeats a scheduler's SIGTERM.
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
