"""One model's view of the per-unit statistics: the arrays that the estimators start from."""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, replace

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
    curves: Mapping[str, float] = field(default_factory=dict)  # as in `Design`
    # Where rows were filtered, the intercept is a stored column, and these say what `Basis` would.
    origin: tuple[np.ndarray, int] | None = None
    prior: np.ndarray | None = None  # (p + 1, p + 1) products of x and y that belong to no unit

    def take(self, units: np.ndarray | slice) -> "Moments":
        """Return the moments of some units, without their `log_weight`."""
        arrays = {name: getattr(self, name)[units] for name in ("count", "weight", "mean", "cross")}
        return replace(self, log_weight=0.0, **arrays)

    def without(self, names: Container[str]) -> "Moments":
        """Return the view that lacks these columns."""
        sides = self.heterogeneous, self.common
        gone = [j for j, name in enumerate(sides[0] + sides[1]) if name in names]
        z, x = (tuple(name for name in side if name not in names) for side in sides)
        return replace(self, heterogeneous=z, common=x, columns=np.delete(self.columns, gone))


def pair_places(columns: np.ndarray, n_stored: int) -> np.ndarray:
    """Return (k, k) the place in `cross` of each pair of `columns`, or -1 if either is -1."""
    places = np.full((n_stored + 1, n_stored + 1), -1)
    first, second = np.triu_indices(n_stored)
    places[first, second] = places[second, first] = np.arange(len(first))
    return np.ascontiguousarray(places[np.ix_(columns, columns)])


def unpacked(triangles: np.ndarray) -> np.ndarray:
    """Return (..., c, c) the symmetric matrices with these upper `triangles`."""
    size = math.isqrt(2 * triangles.shape[-1])
    return triangles[..., pair_places(np.arange(size), size)]


def packed(matrix: np.ndarray) -> np.ndarray:
    """Return the vector whose product with the upper triangle of any A is tr(A `matrix`)."""
    return (2 * matrix - np.diag(np.diag(matrix)))[np.triu_indices(len(matrix))]


def mixed_pairs(gram: np.ndarray, mix: np.ndarray) -> np.ndarray:
    """Return the triangles (M, pairs) of the columns times `mix`, from those of the columns."""
    first, second = np.triu_indices(mix.shape[1])
    change = np.zeros((gram.shape[1], len(first)))
    np.add.at(
        change, pair_places(np.arange(len(mix)), len(mix)), mix[:, None, first] * mix[:, second]
    )
    return gram @ change
