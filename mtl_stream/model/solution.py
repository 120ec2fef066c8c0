"""The numbers of a finished fit, in working coordinates."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mtl_stream.drift.states import Belief, Drift
from mtl_stream.mixed.basis import Basis, square_root
from mtl_stream.mixed.effects import Effects, own_estimates, unit_effects
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Gls, Membership, indicator
from mtl_stream.mixed.noise import Noise, UnitNoise
from mtl_stream.mixed.sandwich import Errors
from mtl_stream.mixture.covariates import Regression
from mtl_stream.mixture.joining import find_outliers
from mtl_stream.mixture.likelihood import Mixture, posterior
from mtl_stream.model.further import LevelEffects

_FREE = 1e6  # an outlier's prior variance, in those of a usual unit's estimate


@dataclass(frozen=True)
class Population:
    """The subgroups and what all units share. D = S q + p, with alpha before beta."""

    alpha: np.ndarray  # (S, q)
    beta: np.ndarray  # (p,)
    share: np.ndarray  # (S,) expected share of the units
    factor: np.ndarray  # (q, q) factor factor' = Psi / sigma2
    sigma2: float
    errors: Errors  # the default
    model: Errors  # as the model has them
    clustered: Errors  # by unit
    noise: Noise
    blind: np.ndarray  # (S, q, q) projection on the directions of alpha_s that no row informs
    precision: np.ndarray  # (q, q) (Psi + V)^-1 of the average unit
    spreads: np.ndarray  # (S, q, q) each subgroup's own Psi
    boundaries: np.ndarray  # as in `Partition`; empty unless the subgroups were found

    @property
    def psi(self) -> np.ndarray:
        return self.sigma2 * self.factor @ self.factor.T

    @property
    def free_psi(self) -> np.ndarray:
        """An outlier's Psi: so wide that it shrinks nothing that its rows tell."""
        return _FREE * np.linalg.pinv(self.precision, hermitian=True)

    def as_mixture(self) -> Mixture:
        return Mixture(self.alpha, self.beta, self.share, self.factor, self.sigma2)

    def alpha_covariance(self) -> np.ndarray:
        """Return (S, q, q) the covariance of each subgroup's mean."""
        n_subgroups, q = self.alpha.shape
        places = np.arange(n_subgroups * q).reshape(n_subgroups, q)
        return self.errors.covariance[places[:, :, None], places[:, None, :]]

    def distances(self) -> np.ndarray:
        """Return (S, S) how far apart the subgroups are, in deviations of a unit's estimate."""
        squares = self.alpha @ self.precision @ self.alpha.T
        return np.sqrt(np.maximum(np.diag(squares)[:, None] + np.diag(squares) - 2 * squares, 0))


@dataclass(frozen=True)
class Components:
    """The K normals that describe how theta is spread. One or more make a subgroup."""

    alpha: np.ndarray  # (K, q)
    share: np.ndarray  # (K,)
    psi: np.ndarray  # (q, q)
    error: np.ndarray  # (K, q, q) the covariance of each alpha's estimate
    subgroup: np.ndarray  # (K,)

    @classmethod
    def of(cls, population: Population) -> "Components":
        """Return one for each subgroup."""
        error, subgroup = population.alpha_covariance(), np.arange(len(population.alpha))
        return cls(population.alpha, population.share, population.psi, error, subgroup)

    def shares_given(self, membership: Membership) -> Membership:
        """Return (K, m) the probabilities of units that are known only by `membership` (S, m)."""
        if membership.shape[0] == len(self.share):
            return membership
        whole = np.bincount(self.subgroup, self.share)[self.subgroup]
        return (self.share / whole)[:, None] * membership[self.subgroup]

    def theta_covariance(
        self, membership: Membership, borrowed: np.ndarray, *, exact_alpha: bool = False
    ) -> np.ndarray:
        """Return (m, q, q) the covariance of units' theta about its estimate.

        It adds the random effect, the doubt about the component, and the error of alpha.
        `membership` is (K, m) and `borrowed` (m, q, q), the identity for a unit without rows.
        """
        size, q = self.alpha.shape
        centred = self.alpha - self.share @ self.alpha
        squares = centred[:, :, None] * centred[:, None, :]
        if not exact_alpha:
            squares += self.error
        means = membership.T @ centred
        spread = (membership.T @ squares.reshape(size, -1)).reshape(-1, q, q)
        spread -= means[:, :, None] * means[:, None, :]
        return borrowed @ self.psi + borrowed @ spread @ borrowed.mT


@dataclass(frozen=True)
class Units:
    """What the fit says of each unit."""

    labels: np.ndarray  # (M,) the most probable subgroup
    probabilities: np.ndarray | None  # (M, S), or None where the labels are taken as certain
    components: np.ndarray | None  # (M, K) probabilities, or None where each subgroup has one
    outlying: np.ndarray  # (M,) far from its subgroup, in whose estimates it has no say
    theta: np.ndarray  # (M, q) its component's mean plus BLUP
    borrowed: np.ndarray  # (M, q, q) the weight that theta puts on that mean
    own: np.ndarray  # (M, q) from the unit's rows alone; NaN where they do not determine it
    information: np.ndarray  # (M,) what the unit tells its subgroup; the average is 1
    noise: np.ndarray  # (M,) its variance over sigma2
    noise_df: np.ndarray  # (M,) the degrees of freedom behind that
    carried: np.ndarray | None = None  # (M, q, q) what further effects add to theta's covariance

    @classmethod
    def of(
        cls,
        forms: Forms,
        beta: np.ndarray,
        effects: Effects,
        membership: Membership,
        within: Membership,
        noise: UnitNoise,
    ) -> "Units":
        """`membership` (S, M) is of the subgroups, and `within` (K, M) of the components."""
        average = np.linalg.pinv(effects.precision.mean(axis=2), hermitian=True) / forms.q
        return cls(
            np.ravel(membership.argmax(axis=0)),
            membership.T,
            within.T if within.shape != membership.shape else None,
            np.zeros(forms.n_units, bool),
            effects.theta,
            effects.borrowed,
            own_estimates(forms, beta),
            np.einsum("ab,abm->m", average, effects.precision),
            noise.ratio,
            noise.df,
        )

    def with_outliers(self, forms: Forms, population: Population, far: np.ndarray) -> "Units":
        """Let the units that are `far` (M,) keep their own coefficients, where rows tell them."""
        if not far.any():
            return self
        own, theta, borrowed = (
            forms.take(np.flatnonzero(far)),
            self.theta.copy(),
            self.borrowed.copy(),
        )
        membership = indicator(self.labels[far], len(population.alpha))
        factor = square_root(population.free_psi / population.sigma2)
        effects = unit_effects(own, membership, population.alpha, population.beta, factor)
        theta[far], borrowed[far] = effects.theta, effects.borrowed
        information = self.information * ~far
        return replace(self, theta=theta, borrowed=borrowed, outlying=far, information=information)

    def membership(self, n_subgroups: int) -> Membership:
        """Return (S, M) the probabilities."""
        if self.probabilities is None:
            return indicator(self.labels, n_subgroups)
        return self.probabilities.T

    def within(self, n_components: int) -> Membership:
        """Return (K, M) the probabilities of the components."""
        return self.membership(n_components) if self.components is None else self.components.T


@dataclass(frozen=True)
class Solution:
    basis: Basis
    population: Population
    components: Components
    mixture: Mixture  # gives a unit's probabilities of the components, from its rows
    units: Units
    loglik: float
    singular: bool
    converged: bool
    seeks_outliers: bool  # among new units too
    further: tuple[LevelEffects, ...] = ()  # for each of the formula's further parts
    drift: Drift | None = None  # where the rows have a time
    regression: Regression | None = None  # on the units' features

    def with_errors(self, **errors: Any) -> "Solution":
        """Return the solution with other errors in its population."""
        population, components = replace(self.population, **errors), self.components
        if len(components.alpha) == len(population.alpha):
            components = Components.of(population)
        return replace(self, population=population, components=components)

    def given_the_effects(self, gls: Gls) -> "Solution":
        """Give the components the errors that alpha would have, were the further effects known.

        Predictions add those effects, whose own errors are mostly alpha's with the other sign.
        """
        if len(self.components.alpha) > len(gls.alpha):
            return self
        through = gls.slopes[:, :, :-1] @ gls.beta_root
        error = self.population.sigma2 * (gls.inverse + through @ through.mT)
        return replace(self, components=replace(self.components, error=error))

    def outlier_noise(self) -> np.ndarray:
        """Return (M, q, q) the variance that noise gives an outlier's theta, and 0 for the rest.

        Outliers borrow next to nothing, so `theta_covariance` gives them next to none.
        """
        far, noise = self.units.outlying, np.zeros_like(self.units.borrowed)
        borrowed = self.units.borrowed[far]
        noise[far] = borrowed @ self.population.free_psi @ (np.eye(self.basis.q) - borrowed).mT
        return noise

    def belief(self, *, exact_alpha: bool = False) -> Belief:
        """Return what is known of the units."""
        units, components = self.units, self.components
        within = units.within(len(components.alpha))
        covariance = components.theta_covariance(within, units.borrowed, exact_alpha=exact_alpha)
        arrays = (
            units.theta,
            covariance + self.outlier_noise(),
            self.population.sigma2 * units.noise,
        )
        return Belief(*map(np.ascontiguousarray, arrays))

    def from_features(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return theta (m, q) and its covariance, of units known only by `features` (1 + F, m)."""
        regression, components, alpha = self.regression, self.components, self.population.alpha
        assert regression is not None
        if len(alpha) > 1:
            chances, whole = regression.chances(features), np.eye(self.basis.q)[None]
            return chances.T @ alpha, components.theta_covariance(
                components.shares_given(chances), whole
            )
        covariance = regression.left + self.population.alpha_covariance()
        return alpha + features.T @ regression.shrunk, covariance.repeat(features.shape[1], axis=0)

    def informed(self, units: Units, features: np.ndarray) -> Units:
        """Return units that rows alone have placed, given also their `features` (1 + F, m)."""
        regression, components, population = self.regression, self.components, self.population
        assert regression is not None
        if len(population.alpha) == 1:
            psi = population.sigma2 * population.factor @ population.factor.T
            effects, doubt = units.theta - population.alpha, units.borrowed @ components.psi
            return replace(
                units, theta=units.theta + regression.shift(features, psi, effects, doubt)
            )
        before = units.probabilities if units.components is None else units.components
        after = before * (regression.chances(features).T / population.share)[:, components.subgroup]
        after /= after.sum(axis=1, keepdims=True)
        probabilities = after @ indicator(components.subgroup, len(population.alpha)).T
        return replace(
            units,
            labels=probabilities.argmax(axis=1),
            probabilities=probabilities,
            components=None if units.components is None else after,
            theta=units.theta
            + np.einsum("mab,mb->ma", units.borrowed, (after - before) @ components.alpha),
        )

    def unidentified(self) -> np.ndarray:
        """Return (S, q) whether a subgroup's rows leave one of its coefficients undetermined."""
        unseen = np.einsum("saa->sa", self.basis.psi(self.population.blind))
        return unseen > 1e-10 * np.diag(self.basis.psi(np.eye(self.basis.q)))

    def assign(self, evidence: Evidence, labels: np.ndarray | None = None) -> Units:
        """Return the membership and coefficients of further units, with nothing refitted.

        Where `labels` (m,) has a subgroup and not -1, that is certain.
        """
        population, forms = self.population, evidence.forms
        squares = evidence.within_squares(population.beta) / population.sigma2
        noise = population.noise.of(squares, evidence.within_dof)
        forms = forms if (noise.ratio == 1).all() else evidence.reweigh(1 / noise.ratio).forms
        within, components = posterior(forms, self.mixture).membership, self.components
        if labels is not None:
            within = np.where(labels < 0, within, components.subgroup[:, None] == labels)
        factor = square_root(components.psi / population.sigma2)
        effects = unit_effects(forms, within, components.alpha, population.beta, factor)
        membership = indicator(components.subgroup, len(population.alpha)) @ within
        units = Units.of(forms, population.beta, effects, membership, within, noise)
        if not self.seeks_outliers:
            return units
        far = find_outliers(
            self.mixture.sees(forms), self.mixture, units.labels, components.subgroup
        )
        return units.with_outliers(forms, population, far)
