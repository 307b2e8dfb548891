"""The one error that users are meant to read, and text made safe for their terminal."""


class UserError(ValueError):
    """A fault in the user's input or set-up. The message names the cause and the remedy."""


def visible(text: str) -> str:
    """Spell out control characters, which a terminal would obey. Line breaks stay."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
