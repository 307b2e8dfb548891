"""Importing this registers `--policy.type=dejavla`. LeRobot finds the other modules by their names.

`client`, `control`, `errors` and `schema` are taken from dejavla at build time.
"""

from lerobot_policy_dejavla.configuration_dejavla import DejaVLAConfig

__all__ = ["DejaVLAConfig"]
