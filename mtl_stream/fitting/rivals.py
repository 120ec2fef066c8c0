"""Rival accounts of a level that few units are nested in.

Its effect may be higher by the gap between two subgroups, and each of its units in the subgroup
below. The effect's posterior then has several peaks, of which a joint fit sees one.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixture.likelihood import Mixture, Posterior, posterior
from mtl_stream.model.further import LevelEffects
from mtl_stream.model.solution import Solution

# The shifts of an effect that are tried. They pass the widest gap by half, so that the furthest
# peak is whole, and end at 6 deviations, since no level lies 3 on one side rather than the other.
_GRID, _PAST_THE_GAP, _DEVIATIONS = np.linspace(-1, 1, 65), 1.5, 6.0
_ROUNDS = 5  # of EM for the factor's variance, each of which leaves about a quarter of the error
_SLIGHT = 1e-6  # a chance of the rivals that changes no figure


class Nest(NamedTuple):
    """A random factor whose first column is an intercept, and the m units that speak of it."""

    number: int  # among the formula's further parts
    units: np.ndarray  # (m,) their places
    level: np.ndarray  # (m,) the place of each one's level


class Rivals:
    """`evidence` is less the `effects`. Arrays are (shifts, levels) unless they say otherwise."""

    def __init__(
        self, nest: Nest, effects: LevelEffects, evidence: Evidence, mixture: Mixture
    ) -> None:
        self.nest, self._mixture, basis = nest, mixture, evidence.basis
        self._up = basis.one_higher()[: basis.q]
        gap = np.ptp(basis.theta(mixture.alpha, mixture.beta)[:, basis.intercept])
        own, variance = effects.values[0], effects.variance.copy()
        self._shifts = _GRID * min(_PAST_THE_GAP * gap, _DEVIATIONS * np.sqrt(variance[0, 0]))
        self._forms, shifts = evidence.forms.take(nest.units), self._shifts[:, None]
        loglik = np.array(
            [np.bincount(nest.level, self._at(s).log_density, len(own)) for s in self._shifts]
        )
        for _ in range(_ROUNDS):
            row = np.linalg.inv(variance + np.diag(1e-9 * np.diag(variance) + 1e-100))[0]
            height = loglik - shifts * (row @ effects.values + row[0] * shifts / 2)
            rises = np.diff(height, axis=0, prepend=np.inf) > 0
            self._peak = np.cumsum(np.diff(rises, axis=0, append=False) & ~rises, axis=0)
            chances, is_rival = softmax(height, axis=0), self._peak != self._peak[len(_GRID) // 2]
            self._all, self._chances = chances, chances * is_rival
            self._moves = shifts - np.average(shifts + 0 * own, 0, (chances + 1e-300) * ~is_rival)
            self._mean, squares = ((self._chances * self._moves**n).sum(axis=0) for n in (1, 2))
            self._added = max(float(np.mean(2 * own * self._mean + squares)), 0.0)
            variance[0, 0] = effects.variance[0, 0] + self._added
        self._doubt = squares - self._mean**2

    def _at(self, shift: float) -> Posterior:
        alpha = self._mixture.alpha + shift * self._up
        return posterior(self._forms, replace(self._mixture, alpha=alpha))

    def jumps(self) -> np.ndarray:
        """Return (levels,) how far each effect is from its likeliest peak: 0 if it is on it."""
        mass = np.zeros_like(self._all)
        np.add.at(mass, (self._peak, np.arange(mass.shape[1])), self._all)
        chances = self._chances * (self._peak == mass.argmax(axis=0))
        return (chances * self._moves).sum(axis=0) / np.maximum(chances.sum(axis=0), 1e-300)

    def jumped(self, forms: Forms) -> Forms:
        """Return the forms of all units, less those `jumps`."""
        return forms.moved(self.nest.units, -np.outer(self._up, self.jumps()[self.nest.level]))

    def averaged(self, solution: Solution, portion: np.ndarray) -> Solution:
        """Return the solution with every account in it, by its chance.

        `portion` (D, D) is the part of the covariance that rests on the factor's variance. By
        Louis's identity, the doubt about the effects takes its share of that information.
        """
        (number, places, level), chance = self.nest, self._chances.sum(axis=0)
        if chance.max() < _SLIGHT:
            return solution
        units, population, effects = solution.units, solution.population, solution.further[number]
        assert units.probabilities is not None
        assert units.carried is not None
        other, kept = np.zeros_like(units.probabilities), np.ones((len(units.theta), 1))
        other[places] = sum(
            (self._at(shift).membership * chances[level]).T
            for shift, chances in zip(self._shifts, self._chances, strict=True)
        )
        kept[places, 0] -= chance[level]
        probabilities, components = kept * units.probabilities + other, units.components
        if components is not None:
            components = kept * components + solution.components.shares_given(other.T).T
        up, (mean, doubt) = solution.basis.one_higher()[: len(self._up)], np.zeros((2, len(kept)))
        mean[places], doubt[places] = self._mean[level], self._doubt[level]

        first, whole = np.eye(len(effects.values), 1), effects.variance[0, 0] + self._added
        growth = whole / effects.variance[0, 0] * whole / (whole - self._doubt.mean()) - 1
        effects = replace(
            effects,
            values=effects.values + first * self._mean,
            errors=np.sqrt(effects.errors**2 + first * self._doubt),
            spread=effects.spread + np.multiply.outer(first @ first.T, self._doubt),
            variance=effects.variance + first @ first.T * self._added,
        )
        kinds = {name: getattr(population, name) for name in ("errors", "model", "clustered")}
        kinds = {
            n: replace(e, covariance=e.covariance + growth * portion) for n, e in kinds.items()
        }
        return replace(
            solution,
            population=replace(population, **kinds),
            further=(*solution.further[:number], effects, *solution.further[number + 1 :]),
            units=replace(
                units,
                labels=probabilities.argmax(axis=1),
                probabilities=probabilities,
                components=components,
                theta=units.theta - np.outer(mean, up),
                own=units.own - np.outer(mean, up),
                carried=units.carried + np.multiply.outer(doubt, np.outer(up, up)),
            ),
        )
