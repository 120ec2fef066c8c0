"""How much of each part the shared effect has, from the series of the periods' effects.

The amounts are averaged over a grid by their likelihood, since a panel often has too few periods to
choose one point of it.
"""

from dataclasses import replace

import numpy as np
from scipy.special import fdtrc

from mtl_stream.drift.shared import WINDOW, Shared

_N_REACHES, _LONGEST = 6, 3.0  # from one step to this many times the periods' span
# Variances, as multiples of that of the series: of a drift and of the shock; then of the season,
# as a multiple of the drift's.
_DRIFTS, _SHOCKS, _SEASONS = np.logspace(-3, 2, 16), np.logspace(-4, 0.3, 14), (0.3, 3, 30)
_CHANCE = 1e-3  # of finding a season where there is none
_SIGNIFICANT = 6.0  # the gain in deviance over no shared effect at all


def _usual_step(times: np.ndarray) -> float:
    """Return the step between sorted times, so that months make a year however long each is."""
    gaps = np.diff(times)
    return float(gaps.sum() / np.rint(gaps / np.median(gaps)).sum())


def _season(times: np.ndarray, values: np.ndarray, step: float) -> float:
    """Return the length of the cycle whose phases best explain the changes, or 0 if none does."""
    steps, changes = np.rint((times[1:] - times[0]) / step).astype(int), np.diff(values)
    changes, lengths = changes - changes.mean(), range(2, 1 + len(changes) // 2)
    best = _CHANCE / max(len(lengths), 1), 0.0, 0
    for length in lengths:
        counts = np.bincount(phases := steps % length)
        sums = np.bincount(phases, changes)[counts > 0]
        explained, used = np.sum(sums**2 / counts[counts > 0]), max(len(sums) - 1, 1)
        left = len(changes) - 1 - used
        statistic = explained / used / max((changes @ changes - explained) / left, 1e-300)
        best = min(best, (fdtrc(used, left, statistic), -statistic, length))
    return best[2] * step


def _deviances(variances: np.ndarray, columns: np.ndarray, within: np.ndarray) -> np.ndarray:
    """Return the restricted deviance of independent `columns`, for each of `variances` (n, T)."""
    pairs = (columns[:, None] * columns).reshape(-1, columns.shape[1])
    products = within + ((1 / variances) @ pairs.T).reshape(-1, *within.shape)
    pivots = np.einsum("naa->na", np.linalg.cholesky(products)) ** 2
    return pivots[:, -1] + np.log(pivots[:, :-1]).sum(axis=1) + np.log(variances).sum(axis=1)


def fit_shared(
    spans: np.ndarray, columns: np.ndarray, noise: np.ndarray, own: np.ndarray, within: np.ndarray
) -> Shared:
    """Return the process of the last of `columns` (r, T), less a multiple of each of the others.

    `within` (r, r) is what the rows tell of those multiples apart from the periods, and `noise`
    (T,) the variance of each period's estimate. `own` is as in `Shared`.
    """
    times, latest = spans.mean(axis=0)[-WINDOW:], columns[:, -WINDOW:]
    step, usual = _usual_step(times), float(np.median(noise[-WINDOW:]))
    products = within + latest @ latest.T / (np.var(latest[-1]) + usual)
    rest = np.append(-np.linalg.solve(products[:-1, :-1], products[:-1, -1]), 1.0) @ latest
    size, length = np.var(rest) + usual, _season(times, rest, step)
    reaches = np.geomspace(step, _LONGEST * (times[-1] - times[0]), _N_REACHES)
    none = Shared(
        spans,
        0 * noise,
        noise,
        reaches,
        np.zeros((2, _N_REACHES)),
        np.array([length, step, 0]),
        0.0,
        own * [0, 1],
    )
    given = replace(none, own=own).kernel(times, times) + np.diag(noise[-WINDOW:])

    drifts, shocks = (each.ravel() for each in np.meshgrid(size * _DRIFTS, size * _SHOCKS))
    kinds = np.eye(2 * _N_REACHES)
    shapes = [(kind, share) for kind in kinds for share in (_SEASONS if length else [0])]
    deviances = np.empty((len(shapes), len(drifts)))
    for row, (shape, share) in zip(deviances, shapes, strict=True):
        one = replace(none, drifts=shape.reshape(2, -1), season=np.array([length, step, share]))
        values, vectors = np.linalg.eigh(one.kernel(times, times) / (1 + share))
        # What is given counts as if it had these eigenvectors, as stationary series nearly do.
        variances = drifts[:, None] * np.maximum(values, 0.0) + shocks[:, None]
        variances += np.einsum("ta,ta->a", vectors, given @ vectors)
        row[:] = _deviances(variances, latest @ vectors, within)
    values, vectors = np.linalg.eigh(given)
    if _deviances(values[None], latest @ vectors, within)[0] < deviances.min() + _SIGNIFICANT:
        return none

    weights = np.exp((deviances.min() - deviances) / 2)
    weights /= weights.sum()
    amounts = weights @ drifts
    shares = np.array([share for _, share in shapes], float)
    amounts /= 1 + shares
    return replace(
        none,
        drifts=(amounts @ np.array([shape for shape, _ in shapes])).reshape(2, -1),
        season=np.array([length, step, amounts @ shares]),
        shock=float(weights.sum(axis=0) @ shocks),
        own=own,
    )
