"""What to tell a user whose training does not fit."""

from collections.abc import Iterator
from contextlib import contextmanager

from dejavla.errors import UserError
from dejavla.training.settings import TrainSettings
from dejavla.training.team import Team

_SIGNS = ("out of memory", "allocate memory", "not enough memory", "ALLOC_FAILED", "bad_alloc")


@contextmanager
def explaining_memory(settings: TrainSettings, team: Team) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:  # Only CUDA's allocator has a type of its own for it.
        if isinstance(error, RuntimeError) and not any(sign in str(error) for sign in _SIGNS):
            raise
        raise UserError(_advice(settings, team)) from None


def _advice(settings: TrainSettings, team: Team) -> str:
    finer = min(2 * settings.accumulate, settings.batch_size // team.size)
    harmless = {
        f"--accumulate {finer}": finer > settings.accumulate,
        "--gradient-checkpointing": not settings.gradient_checkpointing,
        "--fsdp": team.size > 1 and not settings.fsdp,
        "more GPUs, with torchrun and --fsdp": team.size == 1 or settings.fsdp,
    }
    others = {
        "--lora 16": not settings.lora,
        "--freeze PART": True,
        "no --average": bool(settings.average),
        f"--batch-size below {settings.batch_size}": settings.batch_size > team.size,
        f"--draws below {settings.draws}": settings.draws > 1,
        "fewer --cameras": True,
        "a lower --image-size": True,
    }
    same, changed = ("; ".join(name for name, helps in each.items() if helps) for each in (harmless, others))
    return (
        f"Training on {team.device} ran out of memory. These need less, and can be added to --resume "
        f"without changing the result: {same}. These need a new run: {changed}."
    )
