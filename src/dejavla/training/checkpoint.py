"""All that a run needs in order to go on, in one file that is replaced atomically."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import Tensor, nn

from dejavla import files
from dejavla.policy.run import Run, load_strictly, read_tensors, write_tensors

_OPTIMIZER = "optimizer/"


@dataclass
class Position:
    stage: int = 0
    update: int = 0  # Updates done in this stage.
    seconds: float = 0.0  # On the run's clock.
    stage_began: float = 0.0  # The clock after this stage's first update.
    metrics: list[dict[str, Any]] = field(default_factory=list)


def save_checkpoint(run: Run, model: nn.Module, optimizer: Mapping[str, Tensor], position: Position) -> None:
    tensors = model.state_dict() | {_OPTIMIZER + name: tensor for name, tensor in optimizer.items()}
    write_tensors(run.checkpoint, tensors, asdict(position))
    write_metrics(run, position)


def write_metrics(run: Run, position: Position) -> None:
    files.write_text(run.metrics, "".join(json.dumps(row) + "\n" for row in position.metrics))


def load_checkpoint(run: Run, model: nn.Module) -> tuple[Position, dict[str, Tensor]]:
    """Load the weights into `model`, and return the position and the optimisers' state."""
    tensors, notes = read_tensors(run.checkpoint)
    optimizer = {
        name.removeprefix(_OPTIMIZER): tensors.pop(name)
        for name in list(tensors)
        if name.startswith(_OPTIMIZER)
    }
    load_strictly(model, tensors, run.checkpoint)
    return Position(**notes), optimizer
