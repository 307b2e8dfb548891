"""Taking hold of a run's folder without losing what is in it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from filelock import FileLock, Timeout

from dejavla.errors import UserError
from dejavla.evaluation.saving import is_evaluation
from dejavla.files import is_draft
from dejavla.policy.run import Run
from dejavla.training.checkpoint import remove_checkpoint
from dejavla.training.team import Team

_LOCK = ".lock"
_SAFETENSORS_DRAFT = re.compile(r"\.tmp[A-Za-z0-9]{6}")


def check_free(run: Run, overwrite: bool) -> None:
    if run.path.exists() and not run.path.is_dir():
        raise UserError(f"{run.path} is a file. Give --out a folder.")
    if not run.path.exists() or all(entry.name == _LOCK or is_draft(entry) for entry in run.path.iterdir()):
        return
    if not (run.config_file.is_file() and b'"dejavla_format"' in run.config_file.read_bytes()):
        raise UserError(f"{run.path} holds files that are not a run. Give --out a new or empty folder.")
    if not overwrite:
        raise UserError(
            f"{run.path} already holds a run. Add --resume or --overwrite, or choose another --out."
        )


def check_shared(run: Run, team: Team) -> None:
    """Only the leader writes, but on resuming all read, and must find the same."""
    sizes = [file.stat().st_size if file.exists() else 0 for file in (run.checkpoint, run.weights)]
    largest = team.largest(*sizes)
    with team.together():
        if sizes != largest:
            raise UserError(
                f"The machines find different files in {run.path}. Give --out a folder that they share."
            )


@contextmanager
def holding(run: Run) -> Iterator[None]:
    """Keep other trainings out of the folder."""
    run.path.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(run.path / _LOCK, timeout=0):
            _remove_leftovers(run)
            yield
    except Timeout:
        raise UserError(
            f"Another training is writing to {run.path}. Stop it, or choose another --out."
        ) from None


def _remove_leftovers(run: Run) -> None:
    """Those of a killed training, which may be as large as a checkpoint."""
    for entry in (*run.path.iterdir(), *run.evaluations.glob(".*")):
        if is_draft(entry) or _SAFETENSORS_DRAFT.fullmatch(entry.name):
            entry.unlink()
    if run.weights.exists():
        remove_checkpoint(run)


def clear(run: Run) -> None:
    """Remove what a run writes, and nothing that the user put beside it."""
    remove_checkpoint(run)
    for file in (run.weights, run.calibration, run.statistics, run.metrics, run.exhibits, run.report):
        file.unlink(missing_ok=True)
    for record in run.evaluations.glob("*.json"):
        if is_evaluation(record):
            for file in (record, *run.evaluations.glob(f"{record.stem}.*.mp4")):
                file.unlink()
    for file in (*run.backbone_files.rglob("*.json"), *run.backbone_files.glob("*/model.safetensors")):
        file.unlink()
    for emptied in (run.evaluations, run.backbone_files):
        with suppress(OSError):
            emptied.rmdir()
