"""A policy that runs in a `dejavla serve`, used like a local one."""

from ..errors import UserError

try:
    from .remote import RemotePolicy, connect
except ModuleNotFoundError as error:
    raise UserError(
        f"Serving and connecting need the 'serve' extra, and {error.name} cannot be found. "
        "In a clone of dejavla, run: pip install '.[serve]'"
    ) from None

__all__ = ["RemotePolicy", "connect"]
