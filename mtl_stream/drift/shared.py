"""The effect that all units share, as a Gaussian process over the periods.

Its covariance adds a shock of each period alone, rough and smooth drifts of several reaches, and a
season. How much of each is averaged over a grid by its likelihood, since a panel often has too few
periods to choose one.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve, solve_triangular
from scipy.special import fdtrc

_WINDOW = 400  # periods that are solved at once. Those further away add nothing to the nearest
_AT_ONCE = 2000  # times, whose covariances with a window take 6 MB
_N_REACHES, _LONGEST = 6, 3.0  # from one step to this many times the periods' span
# Variances, as multiples of that of the series: of a drift and of the shock; then of the season,
# as a multiple of the drift's.
_DRIFTS, _SHOCKS, _SEASONS = np.logspace(-3, 2, 16), np.logspace(-4, 0.3, 14), (0.3, 3, 30)
_CHANCE = 1e-3  # of finding a season where there is none
_SIGNIFICANT = 6.0  # the gain in deviance over no shared effect at all
_UNKNOWN = 100.0  # the variance of the series' level, as a multiple of the rest


@dataclass(frozen=True, eq=False)
class Shared:
    """T periods, in the user's units."""

    spans: np.ndarray  # (2, T) each one's first and last time
    values: np.ndarray  # (T,) its effect as the rows show it
    noise: np.ndarray  # (T,) the variance of that
    reaches: np.ndarray  # (R,)
    drifts: np.ndarray  # (2, R) variances: rough, and smooth
    season: np.ndarray  # (3,) its length, the step between its phases, and its variance
    shock: float

    @property
    def times(self) -> np.ndarray:
        return self.spans.mean(axis=0)

    @property
    def df(self) -> float:
        """The degrees of freedom behind the variances."""
        return max(min(len(self.values), _WINDOW) - 2.0, 2.0)

    @property
    def is_none(self) -> bool:
        return not self.shock

    def kernel(self, times: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return the covariance of two sets of times, less the shock."""
        lags = np.abs(times[:, None] - others)
        # Even steps have few lags, however many the pairs.
        places, distinct = pd.factorize(lags.ravel())
        scaled, (length, step, variance) = distinct / self.reaches[:, None], self.season
        found = self.drifts[0] @ np.exp(-scaled)
        found += self.drifts[1] @ ((1 + 3**0.5 * scaled) * np.exp(-(3**0.5) * scaled))
        if variance:
            found += variance * np.exp(
                -2 * (length / step * np.sin(np.pi * distinct / length) / np.pi) ** 2
            )
        return found[places].reshape(lags.shape)

    def _covariance(self, window: slice) -> np.ndarray:
        times = self.times[window]
        return self.kernel(times, times) + np.diag(self.shock + self.noise[window])

    def whitened(self, columns: np.ndarray) -> np.ndarray:
        """Return `columns` (r, T) as independent innovations of variance 1."""
        found, half = [], _WINDOW // 2
        for start in range(0, max(len(self.values) - half, 1), half):
            window = slice(start, start + _WINDOW)
            root = np.linalg.cholesky(self._covariance(window))
            found.append(
                solve_triangular(root, columns[:, window].T, lower=True)[half * (start > 0) :]
            )
        return np.vstack(found).T

    def _solve(self, times: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """Return (2, n) the mean and variance at `times`, which lie in these `periods` or in -1."""
        half, found = _WINDOW // 2, np.empty((2, len(times)))
        firsts = (self.times.searchsorted(times) - half // 2) // half * half
        firsts = firsts.clip(0, max(len(self.values) - _WINDOW, 0))
        own = self.kernel(np.zeros(1), np.zeros(1)).item() + self.shock
        for first in np.unique(firsts).tolist():
            window, level = slice(first, first + _WINDOW), _UNKNOWN * own
            root = cho_factor(self._covariance(window) + level)
            near = np.flatnonzero(firsts == first)
            for rows in np.array_split(near, 1 + len(near) // _AT_ONCE):
                cross = self.kernel(self.times[window], times[rows]) + level
                cross += self.shock * (np.arange(len(cross))[:, None] == periods[rows] - first)
                weights = cho_solve(root, cross)
                found[:, rows] = (
                    self.values[window] @ weights,
                    own + level - (weights * cross).sum(0),
                )
        found[1] = np.maximum(found[1], 0.0)
        return found

    @cached_property
    def known(self) -> np.ndarray:
        """(2, T) the mean and the variance of each period's effect."""
        return self._solve(self.times, np.arange(len(self.values)))

    def period_of(self, times: np.ndarray) -> np.ndarray:
        """Return the period that holds each of `times`, or -1."""
        places = self.spans[1].searchsorted(times).clip(max=len(self.values) - 1)
        return np.where(
            (self.spans[0, places] <= times) & (times <= self.spans[1, places]), places, -1
        )

    def at(self, times: np.ndarray) -> np.ndarray:
        """Return (2, n) the mean and the variance of the effect at any finite times."""
        periods, found = self.period_of(times), np.empty((2, len(times)))
        if (new := periods < 0).any():
            found[:, new] = self._solve(times[new], periods[new])
        if not new.all():
            found[:, ~new] = self.known[:, periods[~new]]
        return found

    def extended(self, spans: np.ndarray, values: np.ndarray, noise: np.ndarray) -> "Shared":
        """Return the series with further periods."""
        order = np.argsort(np.append(self.spans[0], spans[0]), kind="stable")
        return replace(
            self,
            spans=np.hstack([self.spans, spans])[:, order],
            values=np.append(self.values, values)[order],
            noise=np.append(self.noise, noise)[order],
        )


def usual_step(times: np.ndarray) -> float:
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
    spans: np.ndarray, columns: np.ndarray, noise: np.ndarray, within: np.ndarray
) -> Shared:
    """Return the process of the last of `columns` (r, T), less a multiple of each of the others.

    `within` (r, r) is what the rows tell of those multiples apart from the periods, and `noise`
    (T,) the variance of each period's estimate.
    """
    times, latest = spans.mean(axis=0)[-_WINDOW:], columns[:, -_WINDOW:]
    step, usual = usual_step(times), float(np.median(noise[-_WINDOW:]))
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
    )

    drifts, shocks = (each.ravel() for each in np.meshgrid(size * _DRIFTS, size * _SHOCKS))
    kinds = np.eye(2 * _N_REACHES)
    shapes = [(kind, share) for kind in kinds for share in (_SEASONS if length else [0])]
    deviances = np.empty((len(shapes), len(drifts)))
    for row, (shape, share) in zip(deviances, shapes, strict=True):
        one = replace(none, drifts=shape.reshape(2, -1), season=np.array([length, step, share]))
        values, vectors = np.linalg.eigh(one.kernel(times, times) / (1 + share))
        variances = drifts[:, None] * np.maximum(values, 0.0) + shocks[:, None] + usual
        row[:] = _deviances(variances, latest @ vectors, within)
    if _deviances(noise[None, -_WINDOW:], latest, within)[0] < deviances.min() + _SIGNIFICANT:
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
    )
