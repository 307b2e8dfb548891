"""What UAOR did in a set of rollouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from dejavla.console import say
from dejavla.evaluation.rollouts import Rollout
from dejavla.uaor.settings import TRACE_KEY, UAORSettings


def summarise_uaor(rollouts: Sequence[Rollout], settings: UAORSettings) -> dict[str, Any]:
    """Each read layer's mean entropy and rate of firing, and whether entropy foretells failure."""
    scored = [rollout for rollout in rollouts if rollout.error is None]
    notes = [[note[TRACE_KEY] for note in rollout.trace if TRACE_KEY in note] for rollout in scored]
    chunks = [note for episode in notes for note in episode]
    rates = np.mean([note["fired"] for note in chunks], axis=0)
    if not rates.any() and settings.trigger in ("entropy", "confident"):
        say("UAOR never fired, so the policy ran as without it. Raise --uaor.rate, or calibrate it again.")
    # Failures last longer and end in strange states, so only the chunks that every episode has count.
    early = min(map(len, notes))
    entropies = np.array([np.mean([note["entropy"] for note in episode[:early]]) for episode in notes])
    won = np.array([rollout.success for rollout in scored])
    ranked = None
    if 0 < won.sum() < len(won):
        ranked = float(
            scipy.stats.mannwhitneyu(entropies[~won], entropies[won]).statistic / (won.sum() * (~won).sum())
        )
    return {
        "settings": settings.changed,
        "layers": chunks[0]["layers"],
        "entropy": np.mean([note["entropy"] for note in chunks], axis=0).tolist(),
        "rates": rates.tolist(),
        "failure_auroc": ranked,
    }
