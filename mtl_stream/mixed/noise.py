"""A noise variance for each unit, shrunk towards the rest.

The variances are taken to follow a scaled inverse chi-square, which is fitted by the moments of
their logarithms. A unit's rows are then Student's t, with the degrees of freedom of both.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.special import digamma, gammaln, zeta

from mtl_stream.mixed.evidence import Evidence

# How far a fence lies above the median logarithm, in steps from there to the upper quartile. That
# is 5.4 standard deviations of a normal tail, and one in 500 of an exponential one passes it.
_STEPS = 8.0
_LEAST_FENCE = 25.0  # times the median variance. Noise that is nearer does no harm
_FENCE_SAMPLE = 5000  # values: enough for a median and a quartile
_QUIETEST = 1e-3  # times the median. A constant response counts as this, having no logarithm
_SIGNIFICANT = 3.0  # standard errors by which variances must differ more than chance makes them
_MOST_ROUNDS = 10  # of iterations that settle in three or four
_ROUNDING = 1e-20  # a variance this far below the pooled one is zero
LEAST_TRUST = 1e-12  # keeps a weight's logarithm finite


def fence(squares: np.ndarray, least: float) -> float:
    """Return the value past which one of these mean squares is wild, if most of them are not.

    It is the first that a value passes, as the smaller half grows to take in the rest. It is at
    least `least` times their median.
    """
    squares = squares[:: 1 + len(squares) // _FENCE_SAMPLE]
    if not len(logs := np.sort(np.log(squares[squares > 0]))):
        return np.inf
    sizes = np.arange(len(logs) // 2 + 1, len(logs) + 1)
    median, upper = logs[(sizes - 1) // 2], logs[(3 * sizes - 1) // 4]
    fences = median + np.maximum(_STEPS * (upper - median), np.log(least))
    return float(np.exp(min(fences[np.argmax(np.append(logs, np.inf)[sizes] > fences)], 700)))


class UnitNoise(NamedTuple):
    """Arrays (M,)."""

    ratio: np.ndarray  # of the unit's variance to sigma2
    df: np.ndarray  # behind it
    trust: np.ndarray  # its weight in alpha and beta: 1, unless its noise is past the fence

    @classmethod
    def common(cls, n_units: int) -> "UnitNoise":
        return cls(np.ones(n_units), np.full(n_units, np.inf), np.ones(n_units))


@dataclass(frozen=True)
class Noise:
    """How units' variances are spread, as ratios to sigma2. The default is one for all."""

    scale: float = 1.0
    df: float = np.inf
    fence: float = np.inf

    def of(self, squares: np.ndarray, dof: np.ndarray) -> UnitNoise:
        """Return the noise of units with these sums of `squares` (M,), relative to sigma2."""
        own = np.where(dof > 0, squares / np.maximum(dof, 1), 0.0)
        trust = _trust(own, self.fence)
        shrunk = self.scale + dof / (self.df + dof) * (own - self.scale)
        # A wild unit is not of the population, and keeps its own variance.
        return UnitNoise(np.maximum(shrunk, (1 - trust) * own), self.df + dof, trust)


def _trust(variance: np.ndarray, limit: float) -> np.ndarray:
    """Past the limit, fall faster than the variance grows, so that a wild unit's pull fades."""
    return np.maximum(np.maximum(variance / limit, 1.0) ** -2, LEAST_TRUST)


def log_density(
    squares: np.ndarray, dof: np.ndarray, ratio: np.ndarray, df: np.ndarray
) -> np.ndarray:
    """Return the log density of `dof` residuals of each unit, where sigma2 is 1."""
    scaled, finite = squares / ratio, np.where(np.isfinite(df), df, 1.0)
    student = gammaln((finite + dof) / 2) - gammaln(finite / 2) - dof * np.log(finite / 2) / 2
    student -= (finite + dof) * np.log1p(scaled / finite) / 2
    return np.where(np.isfinite(df), student, -scaled / 2) - dof * np.log(2 * np.pi * ratio) / 2


def fit_noise(
    evidence: Evidence, start: np.ndarray, *, always: bool
) -> tuple[float, Noise, np.ndarray]:
    """Return sigma2, the spread of the variances, and (M,) the squares relative to sigma2.

    `start` (M,) is 0 for units that must not steer the first beta, and else 1. Without `always`,
    variances that differ no more than by chance are taken as one.
    """
    forms, dof, trust = evidence.forms, evidence.within_dof, start
    for _ in range(_MOST_ROUNDS):
        within = replace(forms, within=evidence.pooled_within(trust))
        beta, unseen = within.within_beta(1e-10)
        squares = np.where(dof > 0, evidence.within_squares(beta), 0.0)
        own = squares / np.maximum(dof, 1)
        own[own < _ROUNDING * forms.within[-1, -1] / forms.n_rows] = 0.0
        last, trust = trust, _trust(own, limit := fence(own, _LEAST_FENCE))
        if np.abs(trust - last).max() < 0.01:
            break
    left = trust @ dof - forms.p + unseen.shape[1]
    if left <= 2 or not own.any():
        return 1.0, Noise(), np.zeros(len(dof))
    sigma2, used = trust @ squares / left, (dof > 0) & (own <= limit)
    own = np.maximum(own[used], _QUIETEST * np.median(own[own > 0])) * (trust @ dof) / left
    scale, df = _fit_law(own / sigma2, dof[used], 0.0 if always else _SIGNIFICANT)
    return float(sigma2), Noise(scale, df, float(limit / sigma2)), squares / sigma2


def _fit_law(variances: np.ndarray, dof: np.ndarray, significant: float) -> tuple[float, float]:
    """Return the scale and degrees of freedom of the true variances behind these estimates."""
    sizes, place = np.unique(dof, return_inverse=True)
    half = sizes / 2
    logs = np.log(variances) - (digamma(half) - np.log(half))[place]
    # zeta(2, .) is the trigamma function.
    chance, kurtosis = zeta(2, half)[place], 6 * zeta(4, half)[place]
    spread = 0.0  # the variance of the true logarithms
    for step in range(_MOST_ROUNDS):
        mean = np.average(logs, weights=1 / (chance + spread))
        precision = 1 / (2 * (chance + spread) ** 2 + kurtosis)
        squares = (logs - mean) ** 2 * len(logs) / max(len(logs) - 1, 1)
        last, spread = spread, np.average(squares - chance, weights=precision)
        if spread <= (significant / np.sqrt(precision.sum()) if step == 0 else 0):
            return 1.0, np.inf
        if abs(spread - last) < 0.01 * spread:
            break
    # Newton's method on 1 / trigamma(df / 2), which is nearly linear.
    half_df = 0.5 + 1 / spread
    for _ in range(_MOST_ROUNDS):
        trigamma = zeta(2, half_df)
        half_df += trigamma * (1 - trigamma / spread) / (-2 * zeta(3, half_df))
    return float(np.exp(mean + digamma(half_df) - np.log(half_df))), float(2 * half_df)
