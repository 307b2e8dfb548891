"""Sizes that no recording reaches. A file that declares more is damaged, and is refused before it is read."""

from numbers import Real

from dejavla.errors import UserError

MAX_EPISODES = 10**8
MAX_FRAMES = 10**10  # Of a dataset: ten years at 30 Hz.
MAX_STEPS = 10**7  # Of one episode: four days at 30 Hz.
MAX_NUMBERS = 10**9  # In one of an episode's columns.
MAX_SIDE = 16384


def require_within(limit: int, declared: object, what: str, place: object) -> None:
    """`what` names the declaration. Anything but a number passes."""
    if isinstance(declared, Real) and not declared <= limit:
        raise UserError(
            f"{place} declares {declared} as {what}, and the limit is {limit:,}. "
            "Correct that number, or restore the file."
        )


def require_sane(steps: int, width: int, name: str, place: object) -> None:
    require_within(MAX_STEPS, steps, f"the rows of one episode's {name!r}", place)
    require_within(MAX_NUMBERS, steps * width, f"the count of numbers in one episode's {name!r}", place)
