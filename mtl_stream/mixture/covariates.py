"""What features of whole units tell of their subgroup, or where there is one, of their theta.

Both are regressions on standardised features f. Each is fitted twice: freely, for its table, and
under a sparse prior that the data choose, for predictions, where useless ones fade.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.special import logsumexp, softmax

from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixture.likelihood import Mixture

# The prior precision of a free coefficient: a deviation of 10 keeps one finite where a feature
# tells the subgroup perfectly, or repeats another.
_WEAK = 0.01
# The priors that are averaged: the share of useful features, and the variance of their coefficients
# as a multiple of the variance of an estimate.
_SHARES, _SPREADS = np.linspace(0.02, 0.98, 9), np.logspace(-2, 8, 31)
_PRIOR_STEPS = 12  # each halves the log of a precision's error, which may start at 20
_MOST_STEPS, _CLOSE = 100, 1e-8  # of Newton's method; the gain in log-likelihood at which it ends
_RIDGE = 1e-6  # of Psi: in a direction where features tell less, they tell nothing
_SAMPLE = 20_000  # units from which the prior is chosen

# The log-likelihood at some coefficients (1 + F, n), its gradient, and its information.
Objective: TypeAlias = Callable[[np.ndarray], tuple[float, np.ndarray, np.ndarray]]


@dataclass(frozen=True, eq=False)
class Regression:
    """Arrays (1 + F, n), with the intercept first: n is S - 1 log odds against subgroup 0, or q."""

    shrunk: np.ndarray
    free: np.ndarray
    covariance: np.ndarray  # of `free`, flattened
    left: np.ndarray  # (q, q) the Psi that `shrunk` leaves; empty for log odds

    def chances(self, features: np.ndarray) -> np.ndarray:
        """Return (S, m) the probabilities of units with these `features` (1 + F, m)."""
        return np.exp(_log_chances(self.shrunk, features))

    def shift(
        self, features: np.ndarray, psi: np.ndarray, effects: np.ndarray, doubt: np.ndarray
    ) -> np.ndarray:
        """Return (m, q) how far features move what rows have told of units.

        That is `effects` (m, q), theta less its mean, with covariance `doubt` (m, q, q). What the
        features predict is one more measure of an effect, whose spread over units is `psi`.
        """
        told = psi - self.left
        gain = told @ np.linalg.pinv(psi, hermitian=True)
        error = told - gain @ told + _RIDGE * (np.trace(psi) or 1.0) * np.eye(len(psi))
        surprise = features.T @ self.shrunk - effects @ gain.T
        weights = np.linalg.solve(gain @ doubt @ gain.T + error, surprise[:, :, None])
        return (doubt @ gain.T @ weights)[:, :, 0]

    def reordered(self, order: np.ndarray) -> "Regression":
        """Return the log odds for the subgroups in this `order` (S,)."""
        odds = np.eye(len(order))[1:, order]
        change = odds[:, 1:] - odds[:, :1]
        whole = np.kron(np.eye(len(self.free)), change)
        covariance = whole.T @ self.covariance @ whole
        return Regression(self.shrunk @ change, self.free @ change, covariance, self.left)


class _Mode(NamedTuple):
    at: np.ndarray
    covariance: np.ndarray


def _mode(objective: Objective, start: np.ndarray, precision: np.ndarray) -> _Mode:
    """Climb the posterior, where each coefficient has a prior `precision` (1 + F, n)."""

    def posterior(at: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        value, gradient, information = objective(at)
        value -= np.sum(precision * at**2) / 2
        return value, (gradient - precision * at).ravel(), information + np.diag(precision.ravel())

    at, (value, gradient, information) = start, posterior(start)
    for _ in range(_MOST_STEPS):
        # Where units are unsure, the likelihood can bend the wrong way far from its maximum.
        scale = np.sqrt(np.abs(np.diag(information)))
        values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
        root = vectors / scale[:, None] / np.sqrt(np.maximum(np.abs(values), 1e-12))
        step = root @ (gradient @ root)
        if (gain := step @ gradient / 2) < _CLOSE:
            break
        while (trial := posterior(at + step.reshape(at.shape)))[0] < value and gain > _CLOSE:
            step, gain = step / 2, gain / 2
        at, (value, gradient, information) = at + step.reshape(at.shape), trial
    return _Mode(at, root @ root.T)


def _prior_precision(mode: _Mode, precision: np.ndarray) -> np.ndarray:
    """Return (F, n) the precisions that shrink each coefficient as a sparse prior would.

    In each column, an unknown share of the features is useless, and the rest are normal.
    """
    variance = np.diag(mode.covariance).reshape(precision.shape)[1:]
    # What the data tell of each coefficient, with its own prior taken out.
    told, pull = np.maximum(1 / variance - precision[1:], _WEAK), mode.at[1:] / variance
    spread, share = _SPREADS[:, None, None, None] / told.max(axis=0), _SHARES[:, None, None]
    useful = np.log(share) + (pull**2 / (told + 1 / spread) - np.log1p(told * spread)) / 2
    either = np.logaddexp(useful, np.log1p(-share))
    weights = softmax(either.sum(axis=2, keepdims=True), axis=(0, 1))
    kept = np.sum(weights * np.exp(useful - either) / (told + 1 / spread), axis=(0, 1))
    return np.clip(1 / kept - told, _WEAK, None)


def _fit(objective: Objective, sampled: Objective, shape: tuple[int, int]) -> tuple[_Mode, _Mode]:
    """Return the shrunk fit and the free one."""
    weak = np.full(shape, _WEAK)
    mode, precision = _mode(sampled, np.zeros(shape), weak), weak.copy()
    free = _mode(objective, mode.at, weak)
    for _ in range(_PRIOR_STEPS):  # half steps, since features that are alike compete
        precision[1:] = np.sqrt(precision[1:] * _prior_precision(mode, precision))
        mode = _mode(sampled, mode.at, precision)
    return _mode(objective, mode.at, precision), free


def _log_chances(coefficients: np.ndarray, features: np.ndarray) -> np.ndarray:
    odds = np.vstack([np.zeros(features.shape[1]), coefficients.T @ features])
    return odds - logsumexp(odds, axis=0)


def _weighted_products(features: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the sum over units of the Kronecker product of f f' and `weights` (n, n, M)."""
    n = len(weights)
    blocks = np.empty((len(features), n, len(features), n))
    for a, b in zip(*np.triu_indices(n), strict=True):
        blocks[:, a, :, b] = blocks[:, b, :, a] = features * weights[a, b] @ features.T
    return blocks.reshape(len(features) * n, -1)


def fit_membership(
    features: np.ndarray, membership: np.ndarray
) -> tuple[Regression, np.ndarray, float]:
    """Return the regression, (S, M) what it multiplies each probability by, and its gain in loglik.

    A unit's likelihood in each subgroup is its `membership` (S, M) over that subgroup's share.
    """
    likelihood = np.log(membership + 1e-300) - np.log(membership.mean(axis=1))[:, None]

    def objective(units: slice) -> Objective:
        own, given = features[:, units], likelihood[:, units]

        def at(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
            joint = (prior := _log_chances(coefficients, own)) + given
            total = logsumexp(joint, axis=0)
            before, after = np.exp(prior[1:]), np.exp(joint[1:] - total)
            weights = after[:, None] * after - before[:, None] * before
            weights[np.diag_indices(len(before))] += before - after
            return total.sum(), own @ (after - before).T, _weighted_products(own, weights)

        return at

    step, shape = 1 + features.shape[1] // _SAMPLE, (len(features), len(membership) - 1)
    shrunk, free = _fit(objective(slice(None)), objective(slice(None, None, step)), shape)
    prior = _log_chances(shrunk.at, features)
    total = logsumexp(prior + likelihood, axis=0)
    change = np.exp(prior - total) / membership.mean(axis=1)[:, None]
    return (
        Regression(shrunk.at, free.at, free.covariance, np.empty((0, 0))),
        change,
        float(total.sum()),
    )


def _quadratic(
    slope: np.ndarray, information: np.ndarray, at: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    pull = (information @ at.ravel()).reshape(at.shape)
    return float(np.sum(at * (slope - pull / 2))), slope - pull, information


def fit_theta(features: np.ndarray, forms: Forms, one: Mixture) -> Regression:
    """Regress the units' theta about `one` subgroup's, by least squares on their forms."""
    sigma2, psi = one.sigma2, one.sigma2 * one.factor @ one.factor.T
    left, shape = psi, (len(features), forms.q)
    for _ in range(2):  # with the weights of Psi, and then with those of what is left of it
        weighted = forms.weigh(square_root(left / sigma2))
        scores, precision = (
            weighted.scores(one.alpha.T, one.beta) / sigma2,
            weighted.precision / sigma2,
        )
        slope, information = features @ scores.T, _weighted_products(features, precision)

        objective = partial(_quadratic, slope, information)
        shrunk, free = _fit(objective, objective, shape)
        means = shrunk.at.T @ features
        root = square_root(psi - np.cov(means, bias=True).reshape(psi.shape))
        left = root @ root.T
    rest = scores - np.einsum("abm,bm->am", precision, free.at.T @ features)
    middle = _weighted_products(features, rest[:, None] * rest)
    growth = forms.n_units / max(forms.n_units - len(features), 1)
    # The prior's part keeps an error for what the features cannot tell apart.
    covariance = free.covariance @ (growth * middle + _WEAK * np.eye(len(middle))) @ free.covariance
    return Regression(shrunk.at, free.at, covariance, left)
