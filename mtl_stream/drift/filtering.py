"""From cells in time to moments of independent rows, which every estimator can take as they are.

The effects of the periods are first taken out of each column of x and y, as if they were fixed.
Each unit's rows are then filtered for its drift. A term that varies only between periods is then
estimated from the series of their effects, which comes back as a prior. Any other is estimated
within periods alone, so that it may follow the shared effect without bias.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from mtl_stream.drift.law import fit_law
from mtl_stream.drift.shared import Shared, fit_shared
from mtl_stream.drift.timeline import Law, Timeline
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.reml import Known, MixedFit, fit_mixed
from mtl_stream.summaries.moments import Moments, mixed_pairs

# The law is estimated from about this many rows, but from at least this many units.
_SAMPLE_ROWS, _FEWEST_UNITS = 50_000, 40
# Of a column's squares. It holds those that only periods tell apart, until their series does.
_RIDGE = 1e-9
_BETWEEN = 1e-7  # a combination of columns with less of its squares within periods has none there
_CLOSE = 1e-3  # in the deviance


class Filtered(NamedTuple):
    """In the user's columns, centred."""

    moments: Moments
    law: Law
    shared: Shared  # without its values, which depend on beta
    effects: np.ndarray  # (p + 1, L) what was taken out of x and y
    shift: np.ndarray  # (q, q) what the effects add to the covariance of every alpha, over sigma2


def _between_only(series: np.ndarray, weight: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return `series` (r, T) with each coefficient that `within` tells held at its estimate."""
    whole = within[:-1, :-1] + series[:-1] * weight @ series[:-1].T
    shares, vectors = eigh(within[:-1, :-1], whole)
    told, rest = vectors[:, shares > _BETWEEN], vectors[:, shares <= _BETWEEN]
    held = told @ (within[-1, :-1] @ told / shares[shares > _BETWEEN])
    return np.vstack([whole @ rest @ rest.T @ series[:-1], series[-1] - held @ series[:-1]])


class Filter:
    """`solved` (k, L) has the effects in each centred column of z, x and y, were they all fixed.

    `penalty` (k, k) is what the random ones among them, but the periods, cost by their variances.
    Only the effects in z that they span are left free, as columns e. A unit counts by its `weight`,
    and `sigma2` may be known.
    """

    def __init__(
        self,
        timeline: Timeline,
        moments: Moments,
        basis: Basis,
        solved: np.ndarray,
        penalty: np.ndarray,
        weight: np.ndarray,
        sigma2: float | None,
    ) -> None:
        self._sigma2 = sigma2
        self._timeline, self._moments, self._basis, self._weight = timeline, moments, basis, weight
        q, k = basis.q, len(solved)
        scaled = basis.matrix[:q, :q].T @ solved[:q]
        values, vectors = np.linalg.eigh(scaled @ scaled.T)
        kept = values > 1e-10 * max(values[-1], 1.0)
        free = (basis.matrix[:q, :q] @ vectors[:, kept] / np.sqrt(values[kept])).T
        # From [z x y] to [x e y].
        order = np.insert(
            np.eye(k)[q:], [k - q - 1] * len(free), np.pad(free, ((0, 0), (0, k - q))), 0
        )
        self._is_e = np.count_nonzero(order[:, :q], axis=1) > 0
        self._taken, self._penalty = order @ solved, order @ penalty @ order.T
        mix = np.vstack([np.eye(q, k), ~self._is_e[:, None] * order])
        self._loadings = mix @ timeline.table.centred(basis)
        self._effects = np.vstack([0 * solved[:q], -self._taken])
        self._series = timeline.table.split(self._taken)[-1][:, 0]
        self._folded = timeline.lost_in_folding(moments, basis, mix.T)

    def _evidence(self, gram: np.ndarray, units: np.ndarray, weight: np.ndarray) -> Evidence:
        r, own = len(self._loadings), self._moments.take(units)
        squares = (
            self._series**2
            @ self._timeline.sizes[1]
            * own.weight.sum()
            / self._moments.weight.sum()
        )
        moments = replace(
            own,
            common=own.common + ("the periods",) * int(self._is_e.sum()),
            columns=np.arange(r),
            mean=np.zeros((len(units), r)),
            cross=(gram + self._folded[units]) * weight[:, None],
            prior=np.diag(np.append(_RIDGE * squares[:-1], 0.0)),
        )
        return gather_evidence(moments)

    def _fit(self, evidence: Evidence, membership: np.ndarray) -> MixedFit:
        known = Known(None, self._sigma2 and self._sigma2 * evidence.basis.y_scale**2, False)
        return fit_mixed(evidence.forms, membership, known, tolerance=_CLOSE)

    def fit_law(
        self, precision: np.ndarray, membership: np.ndarray, start: Law | None = None
    ) -> Law:
        """`precision` (M,) is one over each unit's noise, and `membership` is (S, M)."""
        usable = np.flatnonzero(self._weight == 1)
        size = max(int(_SAMPLE_ROWS / self._timeline.unit_rows().mean()), _FEWEST_UNITS)
        units = np.sort(np.random.default_rng(0).permutation(usable)[:size])

        def deviance(gram: np.ndarray) -> float:
            evidence = self._evidence(gram, units, precision[units])
            fitted = self._fit(evidence, membership[:, units])
            return -2 * fitted.loglik(evidence.basis, evidence.forms.n_rows, 0.0)

        return fit_law(self._timeline.sample(self._loadings, self._effects, units), deviance, start)

    def apply(self, law: Law) -> Filtered:
        timeline, moments, is_e, q = self._timeline, self._moments, self._is_e, self._basis.q
        gram, units = (
            timeline.gram(law, self._loadings, self._effects),
            np.flatnonzero(self._weight > 0),
        )
        evidence = self._evidence(gram[units], units, self._weight[units])
        forms, basis = evidence.forms, evidence.basis
        fitted = self._fit(evidence, np.ones((1, len(units))))
        weighted, back = forms.weigh(fitted.factor), np.linalg.inv(basis.matrix)
        products = np.zeros((len(back),) * 2)
        products[:q], products[q:, q:] = weighted.units.sum(axis=2), weighted.pooled
        products[q:, :q] = products[:q, q:].T
        products = back.T @ products @ back
        slopes = np.linalg.solve(products[:q, :q], products[:q, q:])
        within = products[q:, q:] - products[q:, :q] @ slopes

        rows, weight = timeline.sizes
        left = max(1 - len(rows) * self._series.any() / forms.n_rows, 1 / forms.n_rows)
        sigma2 = self._sigma2 or fitted.sigma2 / basis.y_scale**2 / left
        # A period that only some of the units are in also holds how their drifts differ from all.
        noise = sigma2 * (1 / weight + law.ratio * np.maximum(1 / rows - 1 / len(gram), 0))
        within += self._penalty * sigma2
        series = _between_only(self._series, weight, within)
        shared = fit_shared(timeline.spans, series, noise, within / sigma2)
        white = shared.whitened(series)
        within += (prior := sigma2 * white @ white.T)

        inverse, mix = np.linalg.inv(within[np.ix_(is_e, is_e)]), np.eye(len(is_e))[:, ~is_e]
        mix[is_e] = -inverse @ within[np.ix_(is_e, ~is_e)]
        k, whole = len(moments.columns), np.zeros((len(back), len(moments.columns)))
        whole[:q, :q], whole[q:, q:] = np.eye(q), mix
        filtered = replace(
            moments,
            columns=np.arange(k),
            mean=np.zeros((len(gram), k)),
            cross=mixed_pairs(gram + self._folded, whole),
            origin=(self._basis.centre, self._basis.intercept),
            prior=mix.T @ (prior + self._penalty * sigma2) @ mix,
        )
        shift = slopes[:, is_e] @ inverse @ slopes[:, is_e].T
        return Filtered(filtered, law, shared, mix.T @ self._taken, shift)
