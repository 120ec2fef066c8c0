"""The mixed model with unknown labels: each unit comes from subgroup s with probability pi_s."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from scipy.special import digamma, gammaln

from mtl_stream.cores import Sums, summed
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Membership
from mtl_stream.mixed.minimise import MAX_ITERATIONS, Minimum, factor_metric, minimise
from mtl_stream.mixed.reml import Known, MixedFit
from mtl_stream.mixture.kernel import sweep
from mtl_stream.mixture.view import EVERYTHING, look

# Student's degrees of freedom stay between 2.2, where Psi is still finite, and 100.
_LIGHTEST, _HEAVIEST = 1 / 100, 1 / 2.2
_NO_UNITS = np.empty((0, 0))


@dataclass(frozen=True)
class Mixture:
    """Parameters, in working coordinates."""

    alpha: np.ndarray  # (S, q)
    beta: np.ndarray  # (p,)
    share: np.ndarray  # (S,) pi
    factor: np.ndarray  # (q, q) factor factor' = Psi / sigma2
    sigma2: float
    tail: float = 0.0  # one over Student's degrees of freedom; 0 for normal tails
    view: np.ndarray = field(default_factory=lambda: EVERYTHING)  # whose coordinates these are

    @classmethod
    def of(cls, fitted: MixedFit, membership: Membership) -> "Mixture":
        """Return the normal one that was fitted, given the `membership` (S, M)."""
        gls, share = fitted.gls, membership.sum(axis=1) / membership.shape[1]
        return cls(gls.alpha, gls.beta, share, fitted.factor, float(fitted.sigma2))

    @property
    def n_subgroups(self) -> int:
        return len(self.alpha)

    def sees(self, forms: Forms) -> Forms:
        """Return the forms in this mixture's view."""
        return look(forms, self.view, self.alpha.shape[1])


@dataclass(frozen=True)
class Posterior:
    """What a mixture says of each unit."""

    membership: np.ndarray  # (S, M)
    distance: np.ndarray  # (M,) squared Mahalanobis distance from its subgroup
    log_density: np.ndarray  # (M,) up to terms that the subgroups share
    deviance: float  # -2 loglik, less N log(2 pi)


class Likelihood:
    """A mixture with its deviance on some units, and the sums that proposals start from."""

    def __init__(
        self, forms: Forms, known: Known, mixture: Mixture, units: np.ndarray = _NO_UNITS
    ) -> None:
        self.forms, self.known, self.mixture = forms, known, mixture
        n_subgroups, q = mixture.alpha.shape
        # Up to q columns, their products cost less in every sweep than in a pass for `metric`.
        shapes = (n_subgroups, 2 * q + 2, q), (forms.p,), (forms.p if forms.p <= q else 0,) * 2
        given = (
            forms.rows,
            forms.tile,
            forms.rank,
            np.ascontiguousarray(mixture.factor),
            mixture.sigma2,
            np.ascontiguousarray(mixture.alpha),
            np.ascontiguousarray(mixture.beta),
            np.log(np.maximum(mixture.share, 1e-300)),
            mixture.tail,
        )

        def add_up(start: int, stop: int) -> Sums:
            sums, score, gram = map(np.zeros, shapes)
            return *sweep(start, stop, *given, sums, score, gram, units), sums, score, gram

        loglik, self._squares, self._logs, sums, self._beta_score, self._gram = summed(
            add_up, forms.n_units, q * (forms.rows.shape[1] + n_subgroups * q)
        )
        self.outer = sums[:, :q]  # (S, q, q) sums of g g'
        self.precision = sums[:, q : 2 * q]  # (S, q, q)
        self.score = sums[:, 2 * q]  # (S, q)
        self.size = sums[:, -1, 0]  # (S,) expected numbers of units

        self._pull = forms.within[-1] - mixture.beta @ forms.within[:-1]
        self._rss = (self._pull[-1] - self._pull[:-1] @ mixture.beta) / mixture.sigma2
        self.deviance = forms.n_rows * np.log(mixture.sigma2) + self._rss - 2 * loglik
        self.cancelled = forms.within[-1, -1] / mixture.sigma2
        if mixture.tail:
            half, ranks = 0.5 / mixture.tail, np.arange(q + 1) / 2
            constants = gammaln(half + ranks) - gammaln(half) - ranks * np.log(half)
            self.deviance -= 2 * forms.rank_counts @ constants

    @cached_property
    def mean_precision(self) -> np.ndarray:
        """(q, q) sigma2 (Psi + V)^-1 for the average unit."""
        return self.precision.sum(axis=0) / self.forms.n_units

    @cached_property
    def gradient(self) -> np.ndarray:
        """The gradient of the deviance, in the order of `pack`."""
        mixture, forms, sigma2 = self.mixture, self.forms, self.mixture.sigma2
        factor = 2 * (self.precision - self.outer / sigma2).sum(axis=0) @ mixture.factor
        parts = [
            self.score.ravel() * (-2 / sigma2),
            (self._beta_score + self._pull[:-1]) * (-2 / sigma2),
            2 * (forms.n_units * mixture.share - self.size),
        ]
        log_sigma2 = forms.n_rows - self._rss - self._squares
        if self.known.root is None:
            parts.append(factor.ravel())
        else:
            log_sigma2 -= np.sum(factor * mixture.factor) / 2
        if self.known.sigma2 is None:
            parts.append([log_sigma2])
        if mixture.tail:
            half, ranks = 0.5 / mixture.tail, np.arange(forms.q + 1) / 2
            constants = digamma(half + ranks) - digamma(half) - ranks / half
            by_df = forms.rank_counts @ constants - self._logs + self._squares * mixture.tail
            parts.append([by_df / mixture.tail**2])
        return np.concatenate(parts)

    def metric(self) -> np.ndarray:
        """Return the inverse information that known labels would give, block by block."""
        mixture, forms = self.mixture, self.forms
        q, half = forms.q, mixture.sigma2 / 2
        own = half * np.linalg.inv(self.precision + 0.05 * self.mean_precision)
        blocks = [np.einsum("st,sab->satb", np.eye(len(own)), own).reshape(len(own) * q, -1)]
        if self._gram.size:
            blocks.append(half * np.linalg.inv(self._gram + forms.within[:-1, :-1]))
        elif forms.p:
            blocks.append(half * np.linalg.inv(forms.weigh(mixture.factor).pooled[:-1, :-1]))
        blocks.append(np.diag(1 / (self.size + forms.n_units * mixture.share + 0.1)))
        if self.known.root is None:
            blocks.append(factor_metric(mixture.factor, self.mean_precision, forms.n_units))
        scalars = [1 / forms.n_rows] * (self.known.sigma2 is None)
        blocks.append(np.diag(scalars + [2 / (q * forms.n_units)] * bool(mixture.tail)))
        metric, start = np.zeros((len(self.gradient),) * 2), 0
        for block in blocks:  # scipy's `block_diag` takes a tenth of a small fit's time
            metric[start : start + len(block), start : start + len(block)] = block
            start += len(block)
        return metric


def posterior(forms: Forms, mixture: Mixture) -> Posterior:
    units = np.empty((mixture.n_subgroups + 2, forms.n_units))
    deviance = Likelihood(mixture.sees(forms), Known(), mixture, units).deviance
    return Posterior(units[:-2], units[-2], units[-1], deviance)


def maximise(
    forms: Forms,
    known: Known,
    start: Mixture,
    *,
    tolerance: float,
    max_iterations: int = MAX_ITERATIONS,
    rival: float = np.inf,
) -> Minimum[Likelihood]:
    """Climb from `start` to the nearest maximum of the likelihood, unless `rival` is too low."""
    n_subgroups, q = start.alpha.shape
    ends = np.cumsum([n_subgroups * q, forms.p, n_subgroups, q * q]).tolist()
    span = _HEAVIEST - _LIGHTEST

    def evaluate(x: np.ndarray) -> Likelihood:
        odds = np.exp(x[ends[1] : ends[2]] - x[ends[1] : ends[2]].max())
        sigma2 = known.sigma2 or float(np.exp(min(max(x[-1 - bool(start.tail)], -200), 200)))
        free = known.root is None
        mixture = Mixture(
            alpha=x[: ends[0]].reshape(n_subgroups, q),
            beta=x[ends[0] : ends[1]],
            share=odds / odds.sum(),
            factor=x[ends[2] : ends[3]].reshape(q, q) if free else known.root / np.sqrt(sigma2),
            sigma2=sigma2,
            tail=_LIGHTEST + span * float(np.sin(x[-1])) ** 2 if start.tail else 0.0,
        )
        point = Likelihood(forms, known, mixture)
        if start.tail:
            point.gradient[-1] *= span * np.sin(2 * x[-1])
        return point

    parts = [start.alpha.ravel(), start.beta, np.log(np.maximum(start.share, 1e-12))]
    if known.root is None:
        parts.append(start.factor.ravel())
    if known.sigma2 is None:
        parts.append(np.log([start.sigma2]))
    if start.tail:
        parts.append(np.arcsin(np.sqrt(np.clip([(start.tail - _LIGHTEST) / span], 0.01, 0.99))))
    return minimise(
        evaluate,
        np.concatenate(parts),
        tolerance=tolerance,
        far=forms.n_units / 20,
        max_iterations=max_iterations,
        rival=rival,
    )
