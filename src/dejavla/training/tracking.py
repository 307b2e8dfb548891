"""Live curves in TensorBoard and Weights & Biases, beside the run's own metrics."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from accelerate import PartialState
from accelerate.tracking import GeneralTracker, TensorBoardTracker, WandBTracker

from dejavla.errors import UserError
from dejavla.policy.run import Run


def require_trackers(names: Sequence[str]) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise UserError(
            f"--track {missing[0]} needs the 'trackers' extra. "
            "In a clone of dejavla, run: pip install '.[trackers]'"
        )


@contextmanager
def tracking(
    run: Run, names: Sequence[str], identity: str, step: int
) -> Iterator[Callable[[dict[str, Any], int], None]]:
    """Yields what takes a row of the metrics and the run's updates so far. It goes on from `step`."""
    trackers: list[GeneralTracker] = []

    def log(row: dict[str, Any], step: int) -> None:
        held_out = {f"held_out_{name}": value for name, value in row.get("held_out", {}).items()}
        values = row["train"] | held_out | {"learning_rate": row["learning_rate"]}
        for tracker in trackers:
            tracker.log({f"{row['stage']}/{name}": value for name, value in values.items()}, step)

    with ExitStack() as stack:
        for name in dict.fromkeys(names):
            PartialState()  # The trackers' logging needs it.
            trackers.append(_wandb(run, identity) if name == "wandb" else _tensorboard(run, identity, step))
            stack.callback(trackers[-1].finish)
        yield log


def _tensorboard(run: Run, identity: str, step: int) -> GeneralTracker:
    tracker = TensorBoardTracker(identity, run.path / "tensorboard", purge_step=step + 1)
    tracker.start()
    return tracker


def _wandb(run: Run, identity: str) -> GeneralTracker:
    from wandb import Error

    config = run.config.to_json()
    tracker = WandBTracker(
        os.environ.get("WANDB_PROJECT", "dejavla"),
        name=os.environ.get("WANDB_NAME", run.path.resolve().name),
        id=identity,
        resume="allow",
        dir=run.path,
        config=config["policy"] | config["training"],
    )
    try:
        tracker.start()
    except Error as error:
        raise UserError(
            f"Weights & Biases did not start ({error}). Run `wandb login`, or set WANDB_MODE=offline."
        ) from None
    return tracker
