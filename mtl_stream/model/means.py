"""The means of subgroups whose members are known only by their probabilities."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mtl_stream.mixed.gls import Membership, indicator
from mtl_stream.model.solution import Units
from mtl_stream.summaries.moments import Moments, pair_places

_FEWEST = 0.5  # units, by their probabilities, that a subgroup needs for a mean
_RANGED = 5000  # units that tell the usual range of a column
_OVERSHOOT = 0.27  # an exponential's low end, as a share of its high one, were it evenly spread
_BEYOND = 0.05  # the share of units whose values may pass either end of that range


class Estimate(NamedTuple):
    mean: np.ndarray  # (S,) NaN for a subgroup in which no unit has a value
    error: np.ndarray  # (S,) NaN unless there are two units
    units: np.ndarray  # (S,) the number of sure units that would tell as much
    explained: float  # the sum of squares that the membership accounts for, beyond chance


class Averager:
    """Averages over the units that are `known` (M,).

    A value that took part in placing the units is weighted by their probabilities. For any other
    that would pull the subgroups' means together, as the labels do. Its expectation, given a unit's
    rows, is those probabilities times the means, so `corrected` regresses it on them. This is the
    method of Bolck, Croon and Hagenaars (2004) with proportional assignment.
    """

    def __init__(self, membership: Membership, known: np.ndarray, *, corrected: bool) -> None:
        self._known, self._membership = known, membership * known
        sizes = self._membership.sum(axis=1)
        self._empty = sizes < _FEWEST
        self._corrected = corrected and isinstance(membership, np.ndarray)  # else it is certain
        if self._corrected:
            products = self._membership @ self._membership.T
            self._weights = np.linalg.pinv(products, hermitian=True) @ self._membership
        else:
            self._weights = self._membership * (1 / np.maximum(sizes, _FEWEST))[:, None]
        self._squares = self._weights * self._weights
        self._units = 1 / np.maximum(self._squares.sum(axis=1), 1e-300)
        self._spare = np.where(sizes >= 1 + _FEWEST, sizes / np.maximum(sizes - 1, 1e-9), np.nan)

    def __call__(self, values: np.ndarray) -> Estimate:
        count, n_subgroups = np.count_nonzero(self._known), np.count_nonzero(~self._empty)
        centre = values.sum(where=self._known) / max(count, 1)
        values = np.where(self._known, values - centre, 0.0)
        mean = self._weights @ values
        left = (values - mean @ self._membership) ** 2
        variance = self._squares @ left
        if not self._corrected:  # a unit that might be in another subgroup adds to the doubt
            variance = self._squares @ values**2 - 2 * mean * (self._squares @ values)
            variance += mean**2 / self._units
        explained = values @ values - left.sum() * (count - 1) / max(count - n_subgroups, 1)
        return Estimate(
            np.where(self._empty, np.nan, centre + mean),
            np.sqrt(np.maximum(variance, 0) * self._spare),
            np.where(self._empty, np.nan, self._units),
            max(float(explained), 0.0) * (count > n_subgroups > 1),
        )


@dataclass(frozen=True)
class Means:
    """Of the k columns z, x and y. A unit counts once, whatever its rows, and no outlier does."""

    mean: np.ndarray  # (S, k)
    error: np.ndarray  # (S, k)
    overall: np.ndarray  # (k,)
    ranges: np.ndarray  # (2, S, k) the ends between which most of a subgroup's rows lie

    @classmethod
    def of(cls, moments: Moments, units: Units, n_subgroups: int) -> "Means":
        usual, k = ~units.outlying, len(moments.columns)
        membership = units.membership(n_subgroups)
        features, response = (Averager(membership, usual, corrected=c) for c in (True, False))
        mean, error, overall = np.ones((n_subgroups, k)), np.zeros((n_subgroups, k)), np.ones(k)
        for j in np.flatnonzero(moments.columns >= 0):
            values = np.ascontiguousarray(moments.mean[:, moments.columns[j]])
            mean[:, j], error[:, j], *_ = (response if j == k - 1 else features)(values)
            overall[j] = values.mean(where=usual)
        drawn = np.flatnonzero(usual)[:: -(-len(usual) // _RANGED)]
        return cls(
            mean, error, overall, _ranges(moments.take(drawn), units.labels[drawn], len(mean))
        )


def _ranges(moments: Moments, labels: np.ndarray, n_subgroups: int) -> np.ndarray:
    """Summaries keep no extremes, so each unit's values are taken to be evenly spread."""
    columns = moments.columns
    mean = np.where(columns < 0, 1.0, moments.mean[:, columns])
    squares = moments.cross[:, np.diag(pair_places(columns, moments.mean.shape[1]))]
    variance = np.maximum(squares, 0) * (columns >= 0) / moments.weight[:, None]
    is_flag = np.isclose(variance, mean * (1 - mean)).all(axis=0)
    count = moments.count[:, None]
    reach, ends = np.sqrt(3 * variance * (count - 1) / (count + 1)), []
    for values, share in ((mean - reach, _BEYOND), (mean + reach, 1 - _BEYOND)):
        own = np.tile(np.quantile(values, share, axis=0), (n_subgroups, 1))
        for subgroup in np.unique(labels):
            own[subgroup] = np.quantile(values[labels == subgroup], share, axis=0)
        ends.append(np.where(is_flag, round(share), own))
    low, high = ends
    # A skewed time or amount would otherwise seem to start just below zero.
    return np.array([np.where((low < 0) & (-low < _OVERSHOOT * high), 0.0, low), high])


def by_labels(units: Units, n_subgroups: int, known: np.ndarray) -> Averager:
    """Return what averages as a cross-table with the labels would."""
    return Averager(indicator(units.labels, n_subgroups), known, corrected=False)
