"""Sampled history: the policy reads timestamped frames of the episode so far."""

from dejavla.methods.history.method import History

METHOD = History
