"""How much and how fast the units drift, by the likelihood of a sample of them."""

from collections.abc import Callable

import numpy as np

from mtl_stream.drift.periods import Shocks, weighed
from mtl_stream.drift.timeline import Chunk, Ends, Law, Timeline, whiten

# The reach is at least this share of a step, below which drift is noise, and at most this many
# spans of the data, beyond which it could stand in for the differences between units.
_SHORTEST, _LONGEST = 1 / 3, 5.0
_LEAST, _MOST = 1e-3, 1e4  # of the drift's variance, over that of a period's mean noise
STRIDE = 0.7  # of the search's first steps, in logarithms: it doubles or halves a number
_SHORTEST_STRIDE = 0.02  # about the standard error of those in a full sample
_MOST_TIED = 0.9  # a lone unit would lose all
_CLOSE = 0.01  # in the deviance: a tenth of a standard error


class Visits:
    """A sample's units in each of their periods, and what the periods' effects take from them.

    The effects add log |W'V^-1 W + P| - log |P| to the restricted deviance, without which the drift
    that they take in would be missed. It has a part from each visit's precision given the unit's
    others, and one from pairs of periods that hold the same units. For a balanced panel this is
    exact, and for any other it is right to second order in the ties between periods.
    """

    def __init__(
        self, timeline: Timeline, sample: Chunk, q: int, shocks: Shocks, precision: np.ndarray
    ) -> None:
        unit, period = sample.places.repeat(np.diff(sample.starts)), timeline.period(sample)
        firsts = np.flatnonzero(np.diff(unit, prepend=-1) | np.diff(period, prepend=-1))
        weight = np.add.reduceat(sample.one**2, firsts)
        self._chunk = Chunk(
            sample.places,
            firsts.searchsorted(sample.starts),
            np.sqrt(weight),
            sample.times[firsts],
            np.add.reduceat(sample.columns[:q] * sample.one, firsts, axis=1) / np.sqrt(weight),
        )
        held, self._period = np.unique(period[firsts], return_inverse=True)
        self._share, self._weight = (
            weight / timeline.sizes[1, period[firsts]],
            timeline.sizes[1, held],
        )
        self._shares, self._shocks = np.bincount(self._period, self._share), shocks.variance
        self._random = shocks.random[held]
        self.n_fixed = float(self._shares @ (1 - self._random))
        leverage = shocks.leverage(precision)[period[firsts]]
        following = np.roll(self._share, -1)
        following += (1 - following) * _together(unit[firsts], period[firsts])
        self._tied = self._share * leverage * following * np.roll(leverage, -1)
        # The share of the determinant of the units' lines that those ties leave.
        self.kept = 1 - min(float(self._tied.mean()), _MOST_TIED)

    def log_det(self, law: Law, root: np.ndarray) -> float:
        """Return all of it but the part in `kept`. `root` is that of Psi / sigma2."""
        chunk, m, q = self._chunk, len(self._chunk.places), len(root)
        alone = chunk._replace(columns=chunk.columns[:0])
        earlier = whiten(alone, law, Ends.fresh(m, 0), np.empty((0, 0)))[2] ** 2
        others = weighed(chunk._replace(columns=root.T @ chunk.columns), law, q, np.ones(m))[1]
        precision = np.bincount(self._period, self._share * others) / self._shares * self._weight
        periods = np.log(precision) + self._random * np.log(self._shocks + 1 / precision)
        return float(self._shares @ periods + self._tied @ np.log(earlier / others))


def _together(unit: np.ndarray, period: np.ndarray) -> float:
    """Return the share of the others at a unit's visit that are there at its next one too."""
    from scipy.sparse import csr_array

    present, size = csr_array((np.ones(len(unit)), (period, unit))), int(period.max()) + 1
    pairs, counts = np.unique(
        (period[:-1] * size + period[1:])[np.diff(unit) == 0], return_counts=True
    )
    first, then = (present[each] for each in np.divmod(pairs, size))
    return counts @ ((first * then).sum(axis=1) - 1) / max(counts @ (first.sum(axis=1) - 1), 1)


def stride_after(first: Law, then: Law) -> float:
    """Return that of a search which follows a move between these laws, and so goes less far."""
    move = np.abs(np.log(np.divide(then, first))).max() if first.ratio and then.ratio else STRIDE
    return float(np.clip(move, _SHORTEST_STRIDE, STRIDE))


def likeliest(sample: Chunk, deviance: Callable[[Law], float], start: Law, stride: float) -> Law:
    """Return the best law that has some drift."""
    from scipy.optimize import minimize

    gaps = np.diff(sample.times)
    gaps[sample.starts[1:-1] - 1] = 0.0
    if not (gaps > 0).any():
        return Law()
    step, span = float(np.median(gaps[gaps > 0])), float(np.ptp(sample.times))
    weight = float(sample.one @ sample.one) / (np.count_nonzero(gaps) + len(sample.places))

    def at(x: np.ndarray) -> float:
        return deviance(Law(*np.exp(x).tolist()))

    bounds = np.log([(_LEAST / weight, _MOST / weight), (_SHORTEST * step, _LONGEST * span)])
    # Slight and quick, as large as the noise and slow, then large and either.
    tries = [(0.3, 2 * step), (1, span / 3), (30, span), (30, 2 * step)]
    starts = np.log([start] if start.ratio else np.divide(tries, [weight, 1])).clip(*bounds.T)
    first = min(starts, key=at) if len(starts) > 1 else starts[0]
    # The other corners lie towards the middle, so that the bounds do not flatten the simplex.
    inward = np.where(first < bounds.mean(axis=1), stride, -stride)
    simplex = first + np.vstack([[0, 0], np.diag(inward)])
    options = {"initial_simplex": simplex, "fatol": _CLOSE, "xatol": np.inf}
    found = minimize(at, first, method="Nelder-Mead", bounds=bounds, options=options)
    return Law(*np.exp(found.x).tolist())
