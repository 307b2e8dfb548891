"""Trained policies: their folder, and running them."""

from dejavla.control import Controller
from dejavla.policy.policy import Policy, load
from dejavla.policy.run import Run

__all__ = ["Controller", "Policy", "Run", "load"]
