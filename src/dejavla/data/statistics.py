"""Exact statistics of rows. Those stored with a dataset are often averages over episodes, and never read."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from dejavla.errors import UserError


@dataclass(frozen=True, eq=False)
class Statistics:
    """Each field is float64 [D]."""

    min: NDArray[np.float64]
    max: NDArray[np.float64]
    mean: NDArray[np.float64]
    std: NDArray[np.float64]
    q01: NDArray[np.float64]
    q10: NDArray[np.float64]
    q50: NDArray[np.float64]
    q90: NDArray[np.float64]
    q99: NDArray[np.float64]


def statistics(rows: ArrayLike) -> Statistics:
    """Summarise rows [N, D]. Quantiles interpolate linearly between neighbouring values."""
    table = np.asarray(rows)
    if table.ndim != 2 or len(table) == 0:
        raise UserError(f"Statistics need a table of at least one row, not an array of shape {table.shape}.")
    summary = np.empty((9, table.shape[1]))
    # A column at a time, so that only one is ever held in float64.
    for dimension, column in enumerate(table.T):
        values = np.sort(column).astype(np.float64)
        quantiles = np.quantile(values, [0.01, 0.1, 0.5, 0.9, 0.99])
        summary[:, dimension] = [values[0], values[-1], values.mean(), values.std(), *quantiles]
    return Statistics(*summary)
