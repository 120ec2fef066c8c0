"""Bar terms that depart from written global columns, and so have a mean of zero.

In `y ~ ns(t, 3) + (1 + t | u)` the spline makes `t`. The estimators give `t` a mean and drop a
column of the spline. Moving that mean back to the spline changes the coordinates, not the model.
"""

import numpy as np

from mtl_stream.formula.design import Design
from mtl_stream.mixed.basis import NEGLIGIBLE
from mtl_stream.mixed.sandwich import Errors
from mtl_stream.model.solution import Solution


def _less(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return the difference, with exact zeros where the two cancel."""
    return np.where(np.abs(left - right) > NEGLIGIBLE * np.abs(left), left - right, 0.0)


def _spanned(design: Design) -> dict[int, np.ndarray]:
    """Find the places among z of the unwritten terms that written columns make.

    Each has the combination of z and all global columns that is zero in every row, and that
    holds this term once and no other unwritten one.
    """
    names = [*design.heterogeneous, *(feature.name for feature in design.global_features)]
    places, unwritten = {name: j for j, name in enumerate(names)}, design.unwritten
    relations: dict[str, np.ndarray] = {}
    pivots: dict[int, np.ndarray] = {}
    for alias, others in design.aliases.items():
        if others.keys() - places.keys():  # absorbed effects make it
            continue
        relation = np.zeros(len(names))
        relation[[places[name] for name in (alias, *others)]] = -1, *others.values()
        for name in relations.keys() & others:  # it became an alias once wild rows had gone
            relation = _less(relation, -others[name] * relations[name])
        relations[alias] = relation
        # Gauss and Jordan's elimination: of aliases that tell the same, the first is used.
        for j, pivot in pivots.items():
            relation = _less(relation, relation[j] * pivot)
        if found := [j for j in unwritten if relation[j]]:
            relation = relation / relation[j := found[0]]
            pivots = {i: _less(pivot, pivot[j] * relation) for i, pivot in pivots.items()}
            pivots[j] = relation
    return {j: pivots[j] for j in sorted(pivots) if np.count_nonzero(pivots[j][unwritten]) == 1}


class Departures:
    """The map from a solution to the coefficients that a fit reports. Most fits have r = 0."""

    def __init__(self, design: Design, solution: Solution) -> None:
        spanned, basis, population = _spanned(design), solution.basis, solution.population
        features, self._basis, self._beta = design.global_features, basis, population.beta
        places = np.array(list(spanned), int)
        self._rows = basis.q * np.arange(len(population.alpha))[:, None] + places  # (S, r) in D
        self.terms = [design.heterogeneous[j] for j in spanned]  # r names
        relations = np.reshape([*spanned.values()], (len(spanned), basis.q + len(features))).T
        self._z, x = np.split(relations, [basis.q])
        fitted = np.array([feature.name not in design.aliases for feature in features], bool)
        shown = fitted | x.any(axis=1)
        self.features = [features[j] for j in np.flatnonzero(shown)]  # the first rows of beta
        self._x, self._fitted = x[shown], fitted[shown]

        # (S, r) each subgroup's share in a term's mean: none if its rows do not tell that term.
        shares = population.share[:, None] * ~solution.unidentified()[:, places]
        self._shares = shares / np.maximum(shares.sum(axis=0), 1e-300)
        alpha = basis.theta(population.alpha, population.beta)[:, places]
        self._mean = (self._shares * alpha).sum(axis=0)
        # (r, r) the means' variance from the chance in how many units each subgroup drew.
        gaps = np.sqrt(self._shares) * (alpha - self._mean)
        self._chance = gaps.T @ gaps / np.count_nonzero(solution.units.information)

    @property
    def log_jacobian(self) -> float:
        """What these coordinates add to a restricted log-likelihood."""
        return float(np.log(np.linalg.svdvals(self._x[~self._fitted])).sum())

    @property
    def shift(self) -> np.ndarray:
        """(p,) what the global coefficients that were fitted gain."""
        return -self._x[self._fitted] @ self._mean

    @property
    def beta(self) -> np.ndarray:
        """The coefficients of `features`."""
        beta = -self._x @ self._mean
        beta[self._fitted] += self._basis.beta(self._beta)
        return beta

    def theta(self, theta: np.ndarray) -> np.ndarray:
        """Return working heterogeneous coefficients (..., q) as they are reported."""
        values = self._basis.theta(theta, self._beta)
        return values - self._z @ self._mean if self.terms else values

    def _means(self, errors: np.ndarray) -> np.ndarray:
        """Return (r, n) the errors of the terms' means, from those (D, n) in the user's terms."""
        return np.einsum("sr,srn->rn", self._shares, errors[self._rows])

    def covariance(self, errors: Errors) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariance of alpha and beta as reported, and their degrees of freedom."""
        covariance = self._basis.covariance(errors.covariance)
        if not self.terms:
            return covariance, errors.df
        # Satterthwaite's, for each mean. A subgroup of one unit has none to give, and counts one.
        parts = self._shares**2 * np.diag(covariance)[self._rows] + 1e-100
        squares = parts**2 / np.fmax(errors.df[self._rows], 1) + 1e-300
        of_means = parts.sum(axis=0) ** 2 / squares.sum(axis=0)

        moves = np.vstack([*[self._z] * len(self._shares), self._x])
        split, df = len(moves) - len(self._x), np.full(len(moves), np.inf)
        df[fitted := np.append(np.ones(split, bool), self._fitted)] = errors.df
        df[split:] = np.minimum(df[split:], np.where(self._x != 0, of_means, np.inf).min(axis=1))
        for _ in range(2):
            moved = -moves @ self._means(covariance)
            moved[fitted] += covariance
            covariance = moved.T
        return covariance + moves @ self._chance @ moves.T, df

    def unit_variance(self, solution: Solution) -> np.ndarray | float:
        """Return (M, q) what the errors of the terms' means add to the variances of `theta`."""
        if not self.terms:
            return 0.0
        basis, population, units = self._basis, solution.population, solution.units
        q, split, jacobian = basis.q, population.alpha.size, basis.jacobian
        # (D, r) the covariance of the working coefficients with the means.
        cross = self._means(basis.errors(population.errors.covariance)).T
        variance = self._means(basis.errors(cross)) + self._chance
        of_alpha = units.membership(split // q).T @ cross[:split].reshape(split // q, -1)
        of_theta = jacobian[:q, :q] @ units.borrowed @ of_alpha.reshape(len(of_alpha), q, -1)
        of_theta += jacobian[:q, q:-1] @ cross[split:]
        return ((self._z @ variance - 2 * of_theta) * self._z).sum(axis=2)
