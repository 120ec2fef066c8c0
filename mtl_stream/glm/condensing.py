"""A few stand-in rows for a unit of many.

A pass sorts the unit's rows into bins by their eta, and sums each bin's moments with the rows'
curvatures as weights. A bin is then replaced by a row at its mean, and a pair on either side for
each direction in which eta or z varies. They have the real rows' score and curvature in theta, and
since they are rows of the same family they bend as those do when theta moves far. What those leave
unexplained of x and the scores does not depend on theta, and stays a quadratic in beta.

Averaged over the unit's posterior, a row's score is lower by b''' var(eta) / 2. The real rows carry
that term and the stand-ins have theirs taken off, so the marginal score is right to that order too.
"""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from mtl_stream.families import BINOMIAL, DISPERSED, FAMILIES, GAUSSIAN, NEGATIVE_BINOMIAL, POISSON
from mtl_stream.glm import kernels
from mtl_stream.glm.estimates import Centre
from mtl_stream.glm.panel import Block, Condensed, Panel
from mtl_stream.glm.response import Tally, by_family
from mtl_stream.mixed.kernels import factor_units
from mtl_stream.streaming.records import storable
from mtl_stream.streaming.sums import Sums
from mtl_stream.summaries.moments import pair_places

_STEP = 0.01  # in log phi, for its derivatives
_FURTHEST = 20.0  # a stand-in's eta. Further out, its curvature would be lost in rounding
_LARGEST_COUNT = 100.0  # of a negative binomial stand-in, in its means
# A normal stand-in pulls eta by about this much, until it has this share of the curvature.
_PULL, _MOST_NORMAL = 3.0, 0.9
_MOVED = 0.3  # b''' / b'' is at most 1, and only a part of that term is missed


@storable
@dataclass(frozen=True)
class Bins:
    """The moments of eta, z, x and the working residual, in the n bins that have rows."""

    keys: np.ndarray  # (n,) rising: N_BINS times the unit's slot, plus the bin
    weight: np.ndarray  # (n,)
    mean: np.ndarray  # (n, c)
    cross: np.ndarray  # (n, pairs)
    exact: np.ndarray  # as in `Condensed`

    @classmethod
    def pooled(cls, parts: list["Bins"]) -> "Bins":
        if len(parts) == 1:
            return parts[0]
        keys, c = np.unique(np.concatenate([part.keys for part in parts])), parts[0].mean.shape[1]
        (a, b), weight, mean = np.triu_indices(c), np.zeros(len(keys)), np.zeros((len(keys), c))
        cross = np.zeros((len(keys), len(a)))
        for part in parts:
            at = np.searchsorted(keys, part.keys)
            gap, share = part.mean - mean[at], part.weight / (weight[at] + part.weight)
            cross[at] += part.cross + (share * weight[at])[:, None] * gap[:, a] * gap[:, b]
            mean[at] += share[:, None] * gap
            weight[at] += part.weight
        return cls(keys, weight, mean, cross, np.sum([part.exact for part in parts], axis=0))


class Binner:
    """Sums one task's rows. `slot` (M,) numbers the units that are condensed."""

    def __init__(self, names: list[str], family: np.ndarray, slot: np.ndarray, at: Centre) -> None:
        self._sums, self._exact = Sums(["eta", *names], "weight"), np.zeros((len(FAMILIES), 3))
        self._family, self._keys, self._centre = family, kernels.N_BINS * slot, at
        self._n_keys = int(self._keys.max()) + kernels.N_BINS
        self._only = family[:1] if (family == family[0]).all() else family

    def add(self, rows: Block) -> None:
        centre, (y, weight) = self._centre, rows.values[:2]
        eta, variance = rows.at(centre)
        found = np.empty((4, len(eta)))
        for code, at in by_family(self._only, rows.unit):
            own = eta[at], y[at], weight[at]
            out = found if isinstance(at, slice) else np.empty((4, len(at)))
            self._exact[code] += _loglik(code, centre.phi[code], *own, out)
            if out is not found:
                found[:, at] = out
        curve, response, skew, bins = found
        response -= skew * variance / 2
        keys = self._keys.take(rows.unit) + bins.astype(np.int32)
        self._sums.add(keys, self._n_keys, [eta, *rows.columns, response], curve)

    def finish(self) -> Bins:
        keys, sums = self._sums.finish()
        return Bins(keys, sums["weight"], sums["mean"], sums["cross"], self._exact)


def _loglik(
    code: int, phi: float, eta: np.ndarray, y: np.ndarray, weight: np.ndarray, out: np.ndarray
) -> list[float]:
    """Return the log-likelihood with two derivatives in log phi, and fill `out` at `phi`."""
    if code not in DISPERSED:
        return [kernels.linearise(code, phi, eta, y, weight, out), 0.0, 0.0]
    tally = Tally(code, y, weight)
    low, high, value = (
        kernels.linearise(code, each, eta, y, weight, out) + tally.normalising(each)
        for each in phi * np.exp([-_STEP, _STEP, 0.0])
    )
    return [value, (high - low) / (2 * _STEP), (high + low - 2 * value) / _STEP**2]


def condense(bins: Bins, units: np.ndarray, family: np.ndarray, centre: Centre) -> Condensed:
    """Return the stand-ins of the `units` (m,) whose rows gave `bins`."""
    (n, c), q = bins.mean.shape, centre.theta.shape[1] + 1  # the directions are eta and z
    roots, rests = np.zeros((q, c, n)), np.empty((n, (c - q) * (c - q + 1) // 2))
    places = pair_places(np.arange(c), c)
    factor_units(bins.cross, places, np.zeros((c, n)), bins.weight, roots, rests)
    varies = np.einsum("aan->na", roots[:, :q]) > 0
    rank = varies.sum(axis=1)
    far = np.maximum(rank, 3)  # the squared distance that gives a normal's kurtosis, if it can
    cell, slot = np.nonzero(np.column_stack([varies, varies, rank < far]))
    reach = np.sqrt(far / bins.weight)[cell] * np.repeat([1, -1, 0], [q, q, 1])[slot]
    points = (bins.mean[cell] + reach[:, None] * roots[slot % q, :, cell]).T.copy()
    curve = (bins.weight / far)[cell] * np.where(slot < 2 * q, 0.5, (far - rank)[cell])
    unit = units[bins.keys[cell] // kernels.N_BINS].astype(np.int32)

    rows = Block(unit, points[1:-1], np.zeros(len(cell)), np.zeros((3, len(cell))))
    (fitted, variance), (eta, response) = rows.at(centre), points[[0, -1]]
    normal = Block(unit, rows.columns, -fitted, np.ones((3, len(cell))))
    for code, at in by_family(family, unit):
        own = eta[at] if code == GAUSSIAN else np.clip(eta[at], -_FURTHEST, _FURTHEST)
        rows.offset[at] = own - fitted[at]
        rows.values[:2, at], normal.values[:2, at] = _match(
            code, centre.phi[code], own, curve[at], response[at], variance[at]
        )
    rows = Block.join([rows, normal.take(np.flatnonzero(normal.values[1]))])

    # The quadratic in beta gets the posterior mean of the curvature, and keeps its score. That
    # mean comes from the last stand-ins, so it counts only as far as eta's variance can explain it.
    starts = np.flatnonzero(np.diff(bins.keys // kernels.N_BINS, prepend=-1))
    rests, total = np.add.reduceat(rests, starts), np.add.reduceat(bins.weight, starts)
    spread = np.bincount(unit, curve * variance)[units] / total
    gain = np.log(centre.curve[units] / total)
    gain = np.exp(np.clip(gain, -np.log1p(spread / 4), spread / 2))[:, None]
    (a, b), p = np.triu_indices(c - q), len(centre.beta)
    rests[:, b < p] *= gain
    rests[:, (a == p) & (b == p)] /= gain

    # The model in log phi is concave, and moves log phi by at most 1 in a pass.
    exact = bins.exact.copy()
    exact[:, 2] = np.minimum(exact[:, 2], -np.abs(exact[:, 1]))
    return Condensed(units, rows, _about_zero(rests, centre), centre, exact)


def _match(
    code: int,
    phi: float,
    eta: np.ndarray,
    curve: np.ndarray,
    response: np.ndarray,
    variance: np.ndarray,
) -> tuple[tuple[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]:
    """Return y and weight of rows with this curvature and working residual at `eta`.

    A y outside its family's range would make a likelihood without a bound. So y stops there, and a
    normal row at eta = 0 takes over the rest: its y and weight are the second pair.
    """
    if code == GAUSSIAN:
        return (eta + response, curve * phi), (0 * eta, 0 * eta)
    shift, found = np.log(phi) * (code == NEGATIVE_BINOMIAL), np.empty((4, len(eta)))
    if code == POISSON:
        mean, slope, skew, most = np.exp(eta), np.exp(eta), 1.0, np.inf
    else:
        mean, other = expit(eta + shift), expit(-eta - shift)
        slope, skew = mean * other, other - mean
        most = 1.0 if code == BINOMIAL else 1 - other / _LARGEST_COUNT
    wanted = response + skew * variance / 2
    y = np.clip(mean + slope * wanted, 0, most)
    reached = np.clip(wanted, -mean / slope, (most - mean) / slope)
    if code == NEGATIVE_BINOMIAL:  # that was y / (y + 1 / phi)
        y /= phi * (other - slope * reached)
    share = np.minimum(np.abs(wanted - reached) / _PULL, _MOST_NORMAL)
    kernels.linearise(code, phi, eta, y, np.ones(len(eta)), found)
    rest = reached + (wanted - reached) / np.maximum(share, 1e-300) - skew * variance / 2
    return (y, (1 - share) * curve / found[0]), (rest, share * curve)


def _about_zero(rests: np.ndarray, centre: Centre) -> np.ndarray:
    """From triangles of (x, the working residual), return those of (x, it + x'beta)."""
    tail = np.append(centre.beta, 1.0)
    places = pair_places(np.arange(len(tail)), len(tail))
    products = np.column_stack([rests[:, row] @ tail for row in places])
    products[:, -1] = products @ tail
    rests[:, places[-1]] = products
    return rests


def moves(panel: Panel, curve: np.ndarray, to: Centre) -> np.ndarray:
    """Return (M,) each unit's squared distance from its stand-ins' centre, in its own errors."""
    assert panel.condensed is not None
    (eta, variance), (before, old_variance) = map(panel.rows.at, (to, panel.condensed.centre))
    squares = curve * panel.stands_in * ((eta - before) ** 2 + np.abs(variance - old_variance))
    return np.add.reduceat(squares, panel.first[:-1])


def drift(panel: Panel, curve: np.ndarray, to: Centre, ranges: np.ndarray) -> float:
    """Return about how many standard errors the stand-ins are off, once the fit is at `to`.

    Their error is of the second order in the move. `curve` (N,) is the panel's curvature there, and
    `ranges` (p,) are those of x.
    """
    if (condensed := panel.condensed) is None:
        return 0.0
    start, squares = condensed.centre, moves(panel, curve, to).sum()
    curve = curve * panel.stands_in
    step, log_phi = to.beta - start.beta, np.abs(np.log(to.phi / start.phi))
    # A column spans about four deviations. The square follows a separated term, whose every step
    # spans 1, until it can be told from one that is only poorly known.
    span = np.max(np.abs(step) * ranges, initial=0.0)
    bend = span / 4 + 3 * span**2 + np.sqrt(squares / curve.sum())
    in_beta = np.sqrt(max(step @ panel.rests.sum(axis=0)[:-1, :-1] @ step, 0.0)) * bend
    errors = log_phi * np.sqrt(-condensed.exact[:, 2])
    in_phi = np.minimum(errors, log_phi).sum() + errors @ log_phi
    return float(_MOVED * (squares / np.sqrt(curve.sum() + 1) + in_beta + in_phi))
