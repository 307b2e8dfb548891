"""Drive a robot from a dejavla server. The modules beside this one are taken from dejavla at build time."""

from .client import RemotePolicy, connect
from .control import Controller
from .errors import UserError

__all__ = ["Controller", "RemotePolicy", "UserError", "connect"]
