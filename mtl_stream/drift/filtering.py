"""From cells in time to moments of independent rows, which every estimator can take as they are.

The effects of the periods are taken out of each column of x and y, and each unit's rows are then
filtered for its drift. A term that varies only between periods is estimated from the series of
their effects, which comes back as a prior. Any other is estimated within periods alone, so that it
may follow the shared effect without bias.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag, eigh

from mtl_stream.drift.columns import Columns, in_columns
from mtl_stream.drift.doubt import with_doubt
from mtl_stream.drift.search import Found
from mtl_stream.drift.series import fit_shared
from mtl_stream.drift.shared import Shared
from mtl_stream.drift.timeline import Law
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.reml import MixedFit
from mtl_stream.summaries.moments import Moments, mixed_pairs

# A combination of columns with less of its squares within periods, as a trend has, would have over
# 30 times the error if it were estimated from those alone.
_BETWEEN = 1e-3
_FIRM = 100.0  # times the weight of all rows holds the effect's mean, and adds 1% to their variance


class Filtered(NamedTuple):
    """In the user's columns, centred."""

    moments: Moments
    law: Law
    shared: Shared  # without its values, which depend on beta
    effects: np.ndarray  # (p + 1, L) in x and y, with the periods' as the rows show them
    shift: np.ndarray  # (q, q) what the effects add to the covariance of every alpha, over sigma2


def _between_only(series: np.ndarray, weight: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return `series` (r, T) with each coefficient that `within` tells held at its estimate."""
    whole = within[:-1, :-1] + series[:-1] * weight @ series[:-1].T
    shares, vectors = eigh(within[:-1, :-1], whole)
    told, rest = vectors[:, shares > _BETWEEN], vectors[:, shares <= _BETWEEN]
    held = told @ (within[-1, :-1] @ told / shares[shares > _BETWEEN])
    return np.vstack([whole @ rest @ rest.T @ series[:-1], series[-1] - held @ series[:-1]])


def _fit(columns: Columns, gram: np.ndarray) -> tuple[Evidence, MixedFit]:
    units = np.flatnonzero(columns.weight > 0)
    evidence = columns.evidence(gram[units], units, columns.weight[units], 0.0)
    return evidence, columns.fit(evidence, np.ones((1, len(units))))


def _within(evidence: Evidence, fitted: MixedFit) -> tuple[np.ndarray, np.ndarray]:
    """Return the products of x, e and y less their regressions on z, and those slopes."""
    q, basis = evidence.forms.q, evidence.basis
    weighted, back = evidence.forms.weigh(fitted.factor), np.linalg.inv(basis.matrix)
    products = np.zeros((len(back),) * 2)
    products[:q], products[q:, q:] = weighted.units.sum(axis=2), weighted.pooled
    products[q:, :q] = products[:q, q:].T
    products = back.T @ products @ back
    slopes = np.linalg.solve(products[:q, :q], products[:q, q:])
    return products[q:, q:] - products[q:, :q] @ slopes, slopes


def _less(columns: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Return `columns` (r, T) less their regressions on `others` (s, T)."""
    return columns - np.linalg.lstsq(others.T, columns.T)[0].T @ others


def _from_series(
    columns: Columns, shared: Shared, series: np.ndarray, sigma2: float, used: float
) -> np.ndarray:
    """Return (r, r) the products of `series` (r, T), to be added to those of the rows."""
    (rows, weight), prior = columns.timeline.sizes, np.zeros((len(series),) * 2)
    white = shared.whitened(np.vstack([series, np.ones(len(rows))]))
    white, level = white[:-1], white[-1:]
    if columns.basis.intercept >= 0:
        # A slow drift cannot be told from the level, so the effect averages zero over the rows.
        white, mean = _less(white, level), series @ rows / rows.sum()
        prior = _FIRM * weight.sum() * np.outer(mean, mean)
    # What shrinking the effects left in the rows must not count twice.
    white[-1:] -= (1 - np.sqrt(used / len(rows))) * _less(white[-1:], white[:-1])
    return prior + sigma2 * white @ white.T


def filtered(columns: Columns, found: Found, penalty: np.ndarray) -> Filtered:
    """`penalty` (k, k) is what the random effects, but the periods', cost by their variances."""
    timeline, is_e, q, law = columns.timeline, columns.is_e, columns.basis.q, found.law
    gram = timeline.gram(law, columns.loadings, columns.effects(found.solved))
    gram += columns.folded
    evidence, fitted = _fit(columns, gram)
    left = max(1 - found.used / evidence.forms.n_rows, 1 / evidence.forms.n_rows)
    sigma2 = columns.sigma2 or fitted.sigma2 / evidence.basis.y_scale**2 / left
    used = found.used
    if found.doubt is not None:
        gram = with_doubt(columns, law, gram, found.doubt / left, *in_columns(evidence, fitted))
        evidence, fitted = _fit(columns, gram)
        # That gave the units' lines back their share of the rows that the effects used.
        used *= 1 - timeline.absent.mean() * evidence.forms.rank.sum() / evidence.forms.n_rows
    within, slopes = _within(evidence, fitted)
    penalty = sigma2 * columns.order @ penalty @ columns.order.T
    within += penalty

    (rows, weight), n_units, solved = timeline.sizes, len(gram), found.solved.copy()
    solved[-1, timeline.periods] += found.shown
    # A period that only some of the units are in also holds how their drifts differ from all.
    drifts = law.ratio / rows if found.drifts is None else found.drifts / left
    noise = sigma2 * (1 / weight + drifts * timeline.absent)
    own = np.array([sigma2 * law.ratio / n_units, law.reach])
    series = _between_only(columns.series(solved), weight, within)
    shared = fit_shared(timeline.spans, series, noise, own, within / sigma2)
    prior = _from_series(columns, shared, series, sigma2, used)
    within += prior
    among = np.ix_(is_e, is_e)
    mix = np.eye(len(is_e))[:, ~is_e]
    mix[is_e] = -np.linalg.solve(within[among], within[np.ix_(is_e, ~is_e)])
    k = len(solved)
    moments = replace(
        columns.moments,
        columns=np.arange(k),
        mean=np.zeros((n_units, k)),
        cross=mixed_pairs(gram, block_diag(np.eye(q), mix)),
        origin=(columns.basis.centre, columns.basis.intercept),
        prior=mix.T @ (prior + penalty) @ mix,
    )
    shift = slopes[:, is_e] @ np.linalg.solve(within[among], slopes[:, is_e].T)
    return Filtered(moments, law, shared, mix.T @ columns.order @ solved, shift)
