"""The one error that users are meant to read, and text made safe for their terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class UserError(ValueError):
    """A fault in the user's input or set-up. The message names the cause and the remedy."""


def visible(text: str) -> str:
    """Spell out control characters, which a terminal would obey. Line breaks stay."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


@contextmanager
def reading(path: Path, *faults: type[Exception]) -> Iterator[Path]:
    """Turn what goes wrong while a saved file is read into a UserError that names it."""
    damage: tuple[type[Exception], ...] = (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        *faults,
    )
    try:
        yield path
    except UserError:
        raise
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Copy the whole folder, or train it again.") from None
    except damage as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(f"{path} is damaged ({cause}). Restore it from a copy.") from None
