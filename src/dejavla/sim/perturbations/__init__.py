"""LIBERO-Plus's seven kinds of change, for the table-top suites. They are for evaluation only."""

from dejavla.sim.perturbations.env import KINDS, PerturbedEnv

__all__ = ["KINDS", "PerturbedEnv"]
