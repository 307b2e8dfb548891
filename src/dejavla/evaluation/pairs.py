"""The difference between two policies that played the same episodes."""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
import scipy

_Z = NormalDist().inv_cdf(0.975)


def paired_difference(outcomes: Sequence[tuple[bool, bool]]) -> dict[str, Any]:
    """The first's success rate less the second's. Only the episodes in which they differ tell them apart."""
    won, lost = outcomes.count((True, False)), outcomes.count((False, True))
    return {
        "pairs": len(outcomes),
        "won": won,
        "lost": lost,
        "difference": (won - lost) / len(outcomes) if outcomes else None,
        "interval": [-_upper_end(lost, won, len(outcomes)), _upper_end(won, lost, len(outcomes))]
        if outcomes
        else None,
        # McNemar's test, exact.
        "p_value": float(scipy.stats.binomtest(won, won + lost).pvalue) if won + lost else 1.0,
    }


def _upper_end(won: int, lost: int, pairs: int) -> float:
    """Of Tango's 95% score interval. Unlike the normal one, it has a width when no episode differs."""
    if won == pairs:
        return 1.0

    def excess(difference: float) -> float:
        linear = (2 * pairs - won + lost) * difference - won - lost
        root = math.sqrt(max(linear**2 + 8 * pairs * lost * difference * (1 - difference), 0))
        losing = (root - linear) / (4 * pairs)  # The likeliest share of lost episodes, given the difference.
        variance = pairs * (2 * losing + difference * (1 - difference))
        return pairs * difference - (won - lost) - _Z * math.sqrt(max(variance, 0))

    return float(scipy.optimize.brentq(excess, (won - lost) / pairs + 1e-9, 1))


def holm(p_values: Sequence[float]) -> list[float]:
    """Raised, so that the chance of any false finding among them all stays at the level that they state."""
    order = np.argsort(p_values)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(np.sort(p_values) * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1).tolist()
