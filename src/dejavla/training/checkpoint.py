"""All that a run needs in order to go on, in a file that is replaced atomically.

It holds whole tensors, so any number of processes can resume it. Frozen weights, which may be most, lie in a
second file that is written once.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from secrets import token_hex
from typing import Any

from torch import Tensor, nn

from dejavla import files
from dejavla.errors import UserError
from dejavla.policy.run import Run, load_strictly, read_tensors, write_tensors
from dejavla.training.parts import merged_weights
from dejavla.training.placing import whole
from dejavla.training.team import Team

_STAGE = "stage/"


@dataclass
class Position:
    stage: int = 0
    update: int = 0  # Updates done in this stage,
    earlier_updates: int = 0  # and in those before it.
    seconds: float = 0.0  # On the run's clock.
    stage_began: float = 0.0  # The clock after this stage's first update.
    metrics: list[dict[str, Any]] = field(default_factory=list)
    identity: str = field(default_factory=lambda: token_hex(4))  # By which trackers know the run again.


def frozen_file(run: Run) -> Path:
    return run.checkpoint.with_name("frozen.safetensors")


def remove_checkpoint(run: Run) -> None:
    for file in (run.checkpoint, frozen_file(run)):
        file.unlink(missing_ok=True)


class Checkpoints:
    def __init__(self, run: Run, model: nn.Module, team: Team) -> None:
        self._run, self._model, self._team = run, model, team
        weights = model.named_parameters(remove_duplicate=False)
        self._frozen = {name for name, weight in weights if not weight.requires_grad}
        self._has_frozen_file = False

    def load(self) -> tuple[Position, dict[str, Tensor]]:
        """Load the weights, before they are sharded. Returns the position and the stage's own state."""
        run = self._run
        if not run.checkpoint.exists():
            return Position(), {}
        tensors, notes = read_tensors(run.checkpoint)
        stage = {
            name.removeprefix(_STAGE): tensors.pop(name) for name in [*tensors] if name.startswith(_STAGE)
        }
        if self._frozen:
            tensors |= read_tensors(frozen_file(run))[0]
        load_strictly(self._model, tensors, run.checkpoint)
        self._has_frozen_file = True
        return Position(**notes), stage

    def save(self, stage: Mapping[str, Tensor], position: Position) -> None:
        state = self._model.state_dict()
        frozen = {name: state.pop(name) for name in sorted(self._frozen)}
        if frozen and not self._has_frozen_file:
            self._write(frozen_file(self._run), ((name, whole(each)) for name, each in frozen.items()))
            self._has_frozen_file = True
        state |= {_STAGE + name: tensor for name, tensor in stage.items()}
        self._write(self._run.checkpoint, ((name, whole(each)) for name, each in state.items()), position)

    def save_policy(self, position: Position) -> None:
        """It uses the model up, as adapters are merged in place."""
        with self._team.together():
            if self._team.leads:
                self._write_metrics(position)
        self._write(self._run.weights, merged_weights(self._model, whole))

    def _write(
        self, path: Path, tensors: Iterable[tuple[str, Tensor]], position: Position | None = None
    ) -> None:
        """Shards are joined a tensor at a time, and only the leader keeps them, in the host's memory."""
        kept = {name: tensor.cpu() for name, tensor in tensors if self._team.leads}
        with self._team.together():
            if not all(tensor.isfinite().all() for tensor in kept.values()):
                raise UserError("Training diverged. Train again with a lower --learning-rate.")
            if self._team.leads:
                write_tensors(path, kept, position and asdict(position))
                if position:
                    self._write_metrics(position)

    def _write_metrics(self, position: Position) -> None:
        files.write_text(self._run.metrics, "".join(json.dumps(row) + "\n" for row in position.metrics))
