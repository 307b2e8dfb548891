"""The one error that users are meant to read."""


class UserError(ValueError):
    """A fault in the user's input or set-up. The message names the cause and the remedy."""
