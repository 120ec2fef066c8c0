"""Exact facts about a whole column, from parts of bounded size that add up in any order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtl_stream.formula.bases import recurrence

MAX_BINS = 1 << 16  # 1.5 MB; two passes then find a quantile among some 100 million values
_MAX_POINTS = 256  # far above any degree, so that a column of few values is known to be one


class Points(NamedTuple):
    """Weighted points with the column's moments up to order 2 degree + 1."""

    degree: int
    x: np.ndarray
    weight: np.ndarray

    def plus(self, x: np.ndarray) -> "Points":
        return self.joined([Points(self.degree, x, np.ones(len(x)))])

    def joined(self, others: Sequence["Points"]) -> "Points":
        x, places = np.unique(np.concatenate([p.x for p in (self, *others)]), return_inverse=True)
        weight = np.bincount(places, np.concatenate([p.weight for p in (self, *others)]))
        if len(x) <= _MAX_POINTS:
            return Points(self.degree, x, weight)
        # Gauss's quadrature: the nodes are the eigenvalues of the recurrence's matrix.
        alpha, norm2 = recurrence(x, weight, self.degree)
        matrix = np.diag(alpha - alpha[0]) + np.diag(np.sqrt(norm2[1:] / norm2[:-1]), -1)
        nodes, vectors = np.linalg.eigh(matrix)
        return Points(self.degree, nodes + alpha[0], norm2[0] * vectors[0] ** 2)


class Bins(NamedTuple):
    """The values within `ends`, counted by all but their last `shift` bits, in rising order."""

    ends: tuple[float, float]
    shift: int = 0
    low: np.ndarray = np.empty(0)  # (bins,) the least value in each
    high: np.ndarray = np.empty(0)
    size: np.ndarray = np.empty(0, np.int64)

    def plus(self, x: np.ndarray) -> "Bins":
        inside = x[(self.ends[0] <= x) & (x <= self.ends[1])] + 0.0  # -0.0 is 0.0
        values, size = np.unique(inside, return_counts=True)
        return self.joined([Bins(self.ends, 0, values, values, size)])

    def joined(self, others: Sequence["Bins"]) -> "Bins":
        parts = [self, *others]
        low, high, size = (np.concatenate(arrays) for arrays in list(zip(*parts, strict=True))[2:])
        if not len(low):
            return self
        order, shift = np.argsort(low, kind="stable"), max(part.shift for part in parts)
        bits = low[order].view(np.uint64)
        changes = bits[1:] ^ bits[:-1]
        while np.count_nonzero(changes >> np.uint64(shift)) >= MAX_BINS:
            shift += 1
        starts = np.append(0, 1 + np.flatnonzero(changes >> np.uint64(shift)))
        high, size = np.maximum.reduceat(high[order], starts), np.add.reduceat(size[order], starts)
        return Bins(self.ends, shift, low[order][starts], high, size)

    def find(self, rank: int) -> tuple[tuple[float, float], int]:
        """Return the ends of the bin with the value of this rank, from 0, and its rank there."""
        totals = self.size.cumsum()
        place = int(np.searchsorted(totals, rank, side="right"))
        return (self.low[place], self.high[place]), int(rank - totals[place] + self.size[place])
