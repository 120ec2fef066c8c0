"""The effect that all units share, as a Gaussian process over the periods.

Its covariance adds a shock of each period alone, rough and smooth drifts of several reaches, and a
season.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.linalg import cho_factor, cho_solve, solve_triangular

WINDOW = 400  # periods that are solved at once. Those further away add nothing to the nearest
_AT_ONCE = 2000  # times, whose covariances with a window take 6 MB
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
    # (2,) the variance and the reach of the mean of the units' drifts, which the values hold too
    own: np.ndarray

    @property
    def times(self) -> np.ndarray:
        return self.spans.mean(axis=0)

    @property
    def df(self) -> float:
        """The degrees of freedom behind the variances."""
        return max(min(len(self.values), WINDOW) - 2.0, 2.0)

    @property
    def is_none(self) -> bool:
        return not self.shock

    @property
    def apart(self) -> "Shared":
        """The process without the units' own part."""
        return replace(self, own=self.own * [0, 1])

    def kernel(self, times: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return the covariance of two sets of times, less the shock."""
        lags = np.abs(times[:, None] - others)
        # Even steps have few lags, however many the pairs.
        places, distinct = pd.factorize(lags.ravel())
        scaled, (length, step, variance) = distinct / self.reaches[:, None], self.season
        found = self.drifts[0] @ np.exp(-scaled)
        found += self.drifts[1] @ ((1 + 3**0.5 * scaled) * np.exp(-(3**0.5) * scaled))
        found += self.own[0] * np.exp(-distinct / self.own[1])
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
        found, half = [], WINDOW // 2
        for start in range(0, max(len(self.values) - half, 1), half):
            window = slice(start, start + WINDOW)
            root = np.linalg.cholesky(self._covariance(window))
            found.append(
                solve_triangular(root, columns[:, window].T, lower=True)[half * (start > 0) :]
            )
        return np.vstack(found).T

    def _solve(self, times: np.ndarray, periods: np.ndarray, part: "Shared") -> np.ndarray:
        """Return (2, n) the mean and variance of a `part` at `times`, in these `periods` or -1."""
        half, found = WINDOW // 2, np.empty((2, len(times)))
        firsts = (self.times.searchsorted(times) - half // 2) // half * half
        firsts = firsts.clip(0, max(len(self.values) - WINDOW, 0))
        whole = part.kernel(np.zeros(1), np.zeros(1)).item() + self.shock
        for first in np.unique(firsts).tolist():
            window, level = slice(first, first + WINDOW), _UNKNOWN * whole
            root = cho_factor(self._covariance(window) + level)
            near = np.flatnonzero(firsts == first)
            for rows in np.array_split(near, 1 + len(near) // _AT_ONCE):
                cross = part.kernel(self.times[window], times[rows]) + level
                cross += self.shock * (np.arange(len(cross))[:, None] == periods[rows] - first)
                weights = cho_solve(root, cross)
                found[:, rows] = (
                    self.values[window] @ weights,
                    whole + level - (weights * cross).sum(0),
                )
        found[1] = np.maximum(found[1], 0.0)
        return found

    @cached_property
    def known(self) -> np.ndarray:
        """(2, T) the mean and the variance of each period's effect, as predictions add it."""
        return self._solve(self.times, np.arange(len(self.values)), self)

    @cached_property
    def known_apart(self) -> np.ndarray:
        """The same without the mean of the units' drifts."""
        return self._solve(self.times, np.arange(len(self.values)), self.apart)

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
            found[:, new] = self._solve(times[new], periods[new], self)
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
