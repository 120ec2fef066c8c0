"""The numbers of a finished fit, in working coordinates."""

from dataclasses import dataclass

import numpy as np

from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.effects import Effects, own_estimates, unit_effects
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Membership, indicator
from mtl_stream.mixed.noise import Noise, UnitNoise
from mtl_stream.mixed.sandwich import Errors
from mtl_stream.mixture.likelihood import Mixture, posterior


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

    @property
    def psi(self) -> np.ndarray:
        return self.sigma2 * self.factor @ self.factor.T

    def alpha_covariance(self) -> np.ndarray:
        """Return (S, q, q) the covariance of each subgroup's mean."""
        n_subgroups, q = self.alpha.shape
        places = np.arange(n_subgroups * q).reshape(n_subgroups, q)
        return self.errors.covariance[places[:, :, None], places[:, None, :]]

    def distances(self) -> np.ndarray:
        """Return (S, S) how far apart the subgroups are, in deviations of a unit's estimate."""
        squares = self.alpha @ self.precision @ self.alpha.T
        return np.sqrt(np.maximum(np.diag(squares)[:, None] + np.diag(squares) - 2 * squares, 0))

    def theta_covariance(
        self, membership: Membership, borrowed: np.ndarray, *, exact_alpha: bool = False
    ) -> np.ndarray:
        """Return (m, q, q) the covariance of units' theta about its estimate.

        It adds the random effect, the doubt about the subgroup, and the error of alpha.
        `membership` is (S, m) and `borrowed` (m, q, q), the identity for a unit without rows.
        """
        n_subgroups, q = self.alpha.shape
        centred = self.alpha - self.share @ self.alpha
        squares = centred[:, :, None] * centred[:, None, :]
        if not exact_alpha:
            squares += self.alpha_covariance()
        means = membership.T @ centred
        spread = (membership.T @ squares.reshape(n_subgroups, -1)).reshape(-1, q, q)
        spread -= means[:, :, None] * means[:, None, :]
        return borrowed @ self.psi + borrowed @ spread @ borrowed.mT


@dataclass(frozen=True)
class Units:
    """What the fit says of each unit."""

    labels: np.ndarray  # (M,) the most probable subgroup
    probabilities: np.ndarray | None  # (M, S), or None where the labels are taken as certain
    theta: np.ndarray  # (M, q) subgroup mean plus BLUP
    borrowed: np.ndarray  # (M, q, q) the weight that theta puts on the subgroup's mean
    own: np.ndarray  # (M, q) from the unit's rows alone; NaN where they do not determine it
    information: np.ndarray  # (M,) what the unit tells its subgroup; the average is 1
    noise: np.ndarray  # (M,) its variance over sigma2
    noise_df: np.ndarray  # (M,) the degrees of freedom behind that

    @classmethod
    def of(
        cls,
        forms: Forms,
        population: Population,
        effects: Effects,
        labels: np.ndarray,
        membership: np.ndarray | None,
        noise: UnitNoise,
    ) -> "Units":
        average = np.linalg.inv(population.precision * population.sigma2).ravel() / forms.q
        return cls(
            labels,
            None if membership is None else membership.T,
            effects.theta,
            effects.borrowed,
            own_estimates(forms, population.beta),
            average @ effects.precision.reshape(len(average), -1),
            noise.ratio,
            noise.df,
        )

    def membership(self, n_subgroups: int) -> Membership:
        """Return (S, M) the probabilities."""
        if self.probabilities is None:
            return indicator(self.labels, n_subgroups)
        return self.probabilities.T


@dataclass(frozen=True)
class Solution:
    basis: Basis
    population: Population
    mixture: Mixture  # gives the membership of a unit from its rows
    units: Units
    loglik: float
    singular: bool
    converged: bool

    def unidentified(self) -> np.ndarray:
        """Return (S, q) whether a subgroup's rows leave one of its coefficients undetermined."""
        unseen = np.einsum("saa->sa", self.basis.psi(self.population.blind))
        return unseen > 1e-10 * np.diag(self.basis.psi(np.eye(self.basis.q)))

    def assign(self, evidence: Evidence) -> Units:
        """Return the membership and coefficients of further units, with nothing refitted."""
        population, forms = self.population, evidence.forms
        squares = evidence.within_squares(population.beta) / population.sigma2
        noise = population.noise.of(squares, evidence.within_dof)
        forms = forms if (noise.ratio == 1).all() else evidence.reweigh(1 / noise.ratio).forms
        membership = posterior(forms, self.mixture).membership
        effects = unit_effects(
            forms, membership, population.alpha, population.beta, population.factor
        )
        return Units.of(forms, population, effects, membership.argmax(axis=0), membership, noise)
