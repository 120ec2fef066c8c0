"""Psi and sigma2 by restricted maximum likelihood, given each unit's membership."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from mtl_stream.mixed.basis import Basis, square_root
from mtl_stream.mixed.forms import Forms, Weighted, unit_products
from mtl_stream.mixed.gls import Gls, Membership, solve_gls
from mtl_stream.mixed.minimise import EXACT, factor_metric, minimise


class Pattern:
    """The factors of a Psi that is zero outside `mask` (q, q), in the user's terms."""

    def __init__(self, mask: np.ndarray, basis: Basis) -> None:
        self._mask, self._basis, q = mask, basis, len(mask)
        entries = np.kron(np.linalg.inv(basis.jacobian[:q, :q]), np.eye(q))[:, mask.ravel()]
        self.span = np.linalg.qr(entries)[0]  # (q^2, n)

    def nearest(self, factor: np.ndarray) -> np.ndarray:
        """Return the n coordinates of a factor with the same variances."""
        psi = self._basis.psi(factor @ factor.T) * self._mask
        return self._basis.working_root(psi).ravel() @ self.span


@dataclass(frozen=True)
class Known:
    """What is given and not estimated, in working coordinates."""

    root: np.ndarray | None = None  # (q, q) root root' = Psi
    sigma2: float | None = None
    restricted: bool = True  # False asks for plain maximum likelihood
    pattern: Pattern | None = None  # where some of the terms are uncorrelated

    def coordinates(self, factor: np.ndarray) -> np.ndarray:
        return factor.ravel() if self.pattern is None else self.pattern.nearest(factor)


@dataclass(frozen=True)
class MixedFit:
    """The mixed model at its best variance components."""

    gls: Gls
    factor: np.ndarray  # (q, q) factor factor' = Psi / sigma2
    sigma2: float
    deviance: float  # -2 times the (restricted) log-likelihood
    full_deviance: float  # -2 times the unrestricted log-likelihood at the same parameters
    singular: bool  # Psi is estimated on the boundary
    converged: bool
    restricted: bool

    @property
    def psi(self) -> np.ndarray:
        return self.sigma2 * self.factor @ self.factor.T

    def loglik(self, basis: Basis, n_rows: float, log_weight: float) -> float:
        """Return the log-likelihood of the user's response, on lme4's scale."""
        logs = np.log(np.diag(basis.matrix))
        value = -self.deviance / 2 + n_rows * logs[-1] + log_weight / 2
        if self.restricted:
            value += len(self.gls.alpha) * logs[: basis.q].sum() + logs[basis.q : -1].sum()
            value -= self.gls.n_coefficients * logs[-1]
        return float(value)


class Point:
    """The deviance and its gradient at F, or at log sigma2 where Psi is known."""

    def __init__(
        self, x: np.ndarray, forms: Forms, membership: Membership, known: Known, buffer: np.ndarray
    ) -> None:
        self.forms, self.known = forms, known
        sigma2 = known.sigma2
        if known.root is None:
            self.factor = (x if known.pattern is None else known.pattern.span @ x).reshape(
                forms.q, -1
            )
        else:
            sigma2 = sigma2 or float(np.exp(x[0]))
            self.factor = known.root / np.sqrt(sigma2)
        weighted = self._given_the_rest(forms.weigh(self.factor, buffer))
        self.gls = gls = solve_gls(weighted, membership)
        dof = forms.n_rows - known.restricted * gls.n_coefficients
        self.sigma2 = sigma2 = sigma2 or max(gls.rss, 1e-300) / dof

        log_scale = np.log(2 * np.pi * sigma2)
        self.full_deviance = forms.n_rows * log_scale + weighted.log_det + gls.rss / sigma2
        self.deviance = self.full_deviance
        if known.restricted:
            self.deviance += gls.log_det - gls.n_coefficients * log_scale

        self.cancelled = (
            weighted.pooled[-1, -1] / sigma2 + np.sum(self.factor**2) * forms.n_rows / 50
        )

        total = weighted.precision.sum(axis=2)
        self.precision = total / forms.n_units
        # The derivative with respect to Psi / sigma2.
        self.slope = total - self._spread(weighted, membership)
        self.gradient = (2 * self.slope @ self.factor).ravel()
        if known.root is not None:
            change = dof - gls.rss / sigma2 - self.gradient @ self.factor.ravel() / 2
            self.gradient = np.full(len(x), change)
        elif known.pattern:
            self.gradient = self.gradient @ known.pattern.span

    def _given_the_rest(self, weighted: Weighted) -> Weighted:
        """A model with further effects takes them out here."""
        return weighted

    def _spread(self, weighted: Weighted, membership: Membership) -> np.ndarray:
        """Return the sum of E[g g'] / sigma2 for g = sigma2 z'W (y - x beta - z alpha_s).

        The expectation is over the subgroup s and, for REML, over the error of the estimates.
        """
        gls, q, p = self.gls, self.forms.q, self.forms.p
        restricted = self.known.restricted
        mix = np.zeros((p + 1, p * restricted + 1))
        mix[:, -1] = np.append(-gls.beta, 1.0) / np.sqrt(self.sigma2)
        if restricted:
            mix[:-1, :-1] = gls.beta_root
        fitted = gls.slopes @ mix
        # Raw second moments would cancel badly where subgroups lie far apart, so the spread
        # between them is taken about each unit's own mean, where it is zero for a certain unit.
        squares = np.einsum("saj,sbj->sab", fitted, fitted).reshape(len(fitted), -1).T
        own_error = restricted * gls.inverse.reshape(len(fitted), -1).T
        total = np.zeros((q, q))
        for block in self.forms.blocks():
            # With one subgroup, one unit's shares stand for all and broadcast.
            shares = membership[:, block] if len(fitted) > 1 else np.ones((1, 1))
            precision = weighted.precision[:, :, block]
            mean = (fitted.reshape(len(fitted), -1).T @ shares).reshape(q, mix.shape[1], -1)
            scores = mix.T @ weighted.units[:, q:, block]
            scores -= np.einsum("abm,bjm->ajm", precision, mean)
            total += scores.reshape(q, -1) @ scores.reshape(q, -1).T
            inner = (own_error @ shares).reshape(q, q, -1)
            if np.any(unsure := (shares * shares).sum(axis=0) < 1):
                second = (squares @ shares).reshape(q, q, -1)
                inner += unsure * (second - np.einsum("ajm,bjm->abm", mean, mean))
            outer = unit_products(precision, inner)
            total += outer.reshape(q, -1) @ precision.reshape(q, -1).T
        return total

    def metric(self) -> np.ndarray:
        known, n_units = self.known, self.forms.n_units
        if known.root is not None:
            return np.eye(int(not known.sigma2)) / max(self.forms.within_rows, n_units)
        metric = factor_metric(self.factor, self.precision, n_units)
        if known.pattern is None:
            return metric
        return np.linalg.inv(known.pattern.span.T @ np.linalg.solve(metric, known.pattern.span))

    def way_out(self) -> np.ndarray | None:
        """Return a better start where F has lost rank at a saddle, and not at the boundary."""
        n_units = self.forms.n_units
        root = np.linalg.inv(square_root(self.precision))
        values, vectors = np.linalg.eigh(root @ self.slope @ root / n_units)
        if values[0] > -1e-3 / np.sqrt(n_units):
            return None
        growth = root @ vectors * np.sqrt(np.maximum(-values, 0.0))
        return self.known.coordinates(square_root(self.factor @ self.factor.T + growth @ growth.T))


def first_guess(forms: Forms, known: Known) -> tuple[np.ndarray, float]:
    """Return a start for F and sigma2.

    What the rows within units leave is put down to Psi, and one EM step then gives it its shape.
    """
    sigma2 = known.sigma2 or forms.within_variance or 0.5
    if known.root is not None:
        return known.root / np.sqrt(sigma2), sigma2
    size, identity = max(1 - sigma2, 0.01 * sigma2) / forms.q / sigma2, np.eye(forms.q)
    weighted = forms.weigh(np.sqrt(size) * identity)
    scores = weighted.scores(np.zeros((forms.q, 1)), forms.within_beta(1e-8)[0])
    scores -= scores.mean(axis=1, keepdims=True)
    spread = (scores @ scores.T / sigma2 - weighted.precision.sum(axis=2)) / forms.n_units
    return square_root(size * (identity + size * spread) + 1e-13 * size * identity), sigma2


def fit_mixed(
    forms: Forms,
    membership: Membership,
    known: Known,
    *,
    start: np.ndarray | None = None,
    tolerance: float | None = None,
) -> MixedFit:
    """Fit the mixed model from the factor `start`, to `tolerance` in the deviance."""
    buffer = np.empty_like(forms.rows)
    return descend(
        lambda x, known: Point(x, forms, membership, known, buffer),
        forms,
        membership.shape[0],
        known,
        start,
        tolerance,
        EXACT * forms.n_units,
    )[0]


P = TypeVar("P", bound=Point)


def descend(
    evaluate: Callable[[np.ndarray, Known], P],
    forms: Forms,
    n_subgroups: int,
    known: Known,
    start: np.ndarray | None,
    tolerance: float | None,
    exact: float,
    others: Sequence[np.ndarray] = (),
) -> tuple[MixedFit, P]:
    """Minimise to `tolerance`, or else to `exact`. `others` start any further parameters."""
    estimated = known.root is None
    if estimated and n_subgroups == forms.n_units:
        # With a subgroup for each unit, nothing is left for a random effect to explain.
        known = replace(known, root=np.zeros((forms.q, forms.q)))
    if known.root is None:
        x = known.coordinates(first_guess(forms, known)[0] if start is None else start)
    else:
        x = np.log([] if known.sigma2 else [first_guess(forms, known)[1]])

    x, least = np.concatenate([x, *others]), np.inf
    for _ in range(forms.q + 1):
        found = minimise(
            lambda x: evaluate(x, known), x, tolerance=tolerance or exact, far=forms.n_units / 20
        )
        point = found.point
        if tolerance or known.root is not None or point.deviance > least - 1e-6:
            break
        if (better := point.way_out()) is None:
            break
        x, least = better, point.deviance
    reliability = np.linalg.eigvalsh(point.factor.T @ point.precision @ point.factor)
    fitted = MixedFit(
        gls=point.gls,
        factor=point.factor,
        sigma2=point.sigma2,
        deviance=float(point.deviance),
        full_deviance=float(point.full_deviance),
        singular=estimated and bool(reliability[0] < 1e-8),
        converged=found.converged,
        restricted=known.restricted,
    )
    return fitted, point
