"""Exact facts about a whole column, from parts of bounded size that add up in any order."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtl_stream.errors import DataError

MAX_BINS = 1 << 16  # 1.5 MB; two passes then find a quantile among some 100 million values
_MAX_POINTS = 256  # far above any degree, so that a column of few values is known to be one
_SAMPLE = 1000  # values that mostly show a block to have enough different ones, without a sort


class Points(NamedTuple):
    """Weighted points with the column's moments up to order 2 degree + 1."""

    degree: int
    x: np.ndarray
    weight: np.ndarray

    def plus(self, x: np.ndarray) -> "Points":
        if len(np.unique(x[:: 1 + len(x) // _SAMPLE])) > self.degree + 1:
            return self.joined([Points(self.degree, x, np.ones(len(x))).condensed()])
        values, size = np.unique(x, return_counts=True)
        return self.joined([Points(self.degree, values, 1.0 * size)])

    def joined(self, others: Sequence["Points"]) -> "Points":
        x, places = np.unique(np.concatenate([p.x for p in (self, *others)]), return_inverse=True)
        weight = np.bincount(places, np.concatenate([p.weight for p in (self, *others)]))
        points = Points(self.degree, x, weight)
        return points if len(x) <= _MAX_POINTS else points.condensed()

    def recurrence(self) -> tuple[np.ndarray, np.ndarray]:
        """Return R's alpha and norm2 of the orthogonal polynomials."""
        from mtl_stream.formula.kernels import recurrence

        alpha, norm2 = recurrence(self.x, np.sqrt(self.weight), self.degree)
        if not np.isfinite(alpha + norm2).all():
            raise DataError(
                f"The powers of values such as {np.abs(self.x).max():.3g} are out of range for a "
                f"polynomial of degree {self.degree}. Rescale the column, or lower the degree."
            )
        return alpha, norm2

    def condensed(self) -> "Points":
        """Return Gauss's quadrature: the nodes are the eigenvalues of the recurrence's matrix."""
        alpha, norm2 = self.recurrence()
        matrix = np.diag(alpha - alpha[0]) + np.diag(np.sqrt(norm2[1:] / norm2[:-1]), -1)
        nodes, vectors = np.linalg.eigh(matrix)
        return Points(self.degree, nodes + alpha[0], norm2[0] * vectors[0] ** 2)


def _run_starts(values: np.ndarray, shift: int) -> tuple[np.ndarray, int]:
    """Return where each bin of the rising `values` starts, at the first shift that has room."""
    bits = values.view(np.uint64)
    changes = bits[1:] ^ bits[:-1]
    while np.count_nonzero(apart := changes >= np.uint64(1 << shift)) >= MAX_BINS:
        shift += 1
    return np.append(0, 1 + np.flatnonzero(apart)), shift


class Bins(NamedTuple):
    """The values within `ends`, counted by all but their last `shift` bits, in rising order."""

    ends: tuple[float, float]
    shift: int = 0
    low: np.ndarray = np.empty(0)  # (bins,) the least value in each
    high: np.ndarray = np.empty(0)
    size: np.ndarray = np.empty(0, np.int64)

    def plus(self, x: np.ndarray) -> "Bins":
        if np.isfinite(self.ends).any():
            x = x[(self.ends[0] <= x) & (x <= self.ends[1])]
        if not len(x):
            return self
        x = x + 0.0  # a copy, in which -0.0 is 0.0
        x.sort()
        starts, shift = _run_starts(x, self.shift)
        stops = np.append(starts[1:], len(x))
        return self.joined([Bins(self.ends, shift, x[starts], x[stops - 1], stops - starts)])

    def joined(self, others: Sequence["Bins"]) -> "Bins":
        parts = [self, *others]
        low, high, size = (np.concatenate(arrays) for arrays in list(zip(*parts, strict=True))[2:])
        if not len(low):
            return self
        low = low[order := np.argsort(low, kind="stable")]
        starts, shift = _run_starts(low, max(part.shift for part in parts))
        high, size = np.maximum.reduceat(high[order], starts), np.add.reduceat(size[order], starts)
        return Bins(self.ends, shift, low[starts], high, size)

    def find(self, rank: int) -> tuple[tuple[float, float], int]:
        """Return the ends of the bin with the value of this rank, from 0, and its rank there."""
        totals = self.size.cumsum()
        place = int(np.searchsorted(totals, rank, side="right"))
        return (self.low[place], self.high[place]), int(rank - totals[place] + self.size[place])
