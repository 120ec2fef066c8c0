"""One model's view of the per-unit statistics: the arrays that the estimators start from."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Moments:
    """Per-unit moments of c stored columns, and which of them a model uses.

    The weighted Gram matrix of unit i is `unpack(cross[i]) + weight[i] * outer(mean[i], mean[i])`.
    """

    heterogeneous: tuple[str, ...]  # q names of z; the intercept, if it is here, comes first
    common: tuple[str, ...]  # p names of x, the global terms; likewise
    response: str
    columns: np.ndarray  # (q + p + 1,) place of each of z, x, y among the c; -1 is the intercept
    count: np.ndarray  # (M,) rows, int64, all positive
    weight: np.ndarray  # (M,) sums of the row weights
    log_weight: float  # sum of the logarithms of all row weights
    mean: np.ndarray  # (M, c) weighted means
    cross: np.ndarray  # (M, c (c + 1) / 2) centred cross-products, in `np.triu_indices(c)` order


def pair_places(columns: np.ndarray, n_stored: int) -> np.ndarray:
    """Return (k, k) the place in `cross` of each pair of `columns`, or -1 if either is -1."""
    places = np.full((n_stored + 1, n_stored + 1), -1)
    first, second = np.triu_indices(n_stored)
    places[first, second] = places[second, first] = np.arange(len(first))
    return np.ascontiguousarray(places[np.ix_(columns, columns)])
