"""A run's report, as one self-contained page."""

from dejavla.evaluation.html.page import report

__all__ = ["report"]
