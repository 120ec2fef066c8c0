"""From a grouping to estimates with their covariance."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from mtl_stream.mixed.effects import unit_effects
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.gls import indicator, solve_gls
from mtl_stream.mixed.noise import Noise, UnitNoise
from mtl_stream.mixed.reml import Known, fit_mixed
from mtl_stream.mixed.sandwich import Errors, Sandwich
from mtl_stream.mixture.likelihood import Mixture, posterior
from mtl_stream.mixture.uncertainty import label_covariance
from mtl_stream.model.solution import Population, Solution, Units

# Each unit's subgroup: (M,) certain labels from 0 to S - 1, or a mixture that gives probabilities.
Grouping: TypeAlias = np.ndarray | Mixture


class Weighing(NamedTuple):
    """How the units count, where their noise differs or some are wild."""

    law: Noise
    units: UnitNoise
    trusted: Evidence  # weighted by `units.trust` alone
    loglik: float  # what the law adds to a log-likelihood that takes the variances as known


class Estimate(NamedTuple):
    solution: Solution  # with the model's errors for all three kinds
    sandwich: Callable[[], Sandwich]  # gives the other two

    def finished(self) -> Solution:
        population = self.solution.population
        clustered, errors = self.sandwich().errors(population.sigma2, population.model)
        return replace(
            self.solution, population=replace(population, errors=errors, clustered=clustered)
        )


def estimate(
    evidence: Evidence, known: Known, grouping: Grouping, weighing: Weighing | None
) -> Estimate:
    """Fit the mixed model given each unit's membership. Subgroup 0 is the largest.

    Where membership is certain this is the oracle estimator, whatever found the subgroups.
    """
    forms, mixture = evidence.forms, grouping if isinstance(grouping, Mixture) else None
    if not isinstance(grouping, Mixture):
        labels = np.argsort(_by_size(grouping, grouping.max() + 1))[grouping]
        membership, start = indicator(labels, labels.max() + 1), None
    else:
        found = posterior(forms, grouping)
        order = _by_size(found.membership.argmax(axis=0), grouping.n_subgroups)
        mixture = replace(grouping, alpha=grouping.alpha[order], share=grouping.share[order])
        found = replace(found, membership=found.membership[order])
        membership, labels = found.membership, found.membership.argmax(axis=0)
        start = mixture.factor / np.sqrt(1 - 2 * mixture.tail)

    fitted = fit_mixed(forms, membership, known, start=start)
    gls, sizes = fitted.gls, membership.sum(axis=1)
    common = Weighing(Noise(), UnitNoise.common(forms.n_units), evidence, 0.0)
    law, noise, trusted, gain = weighing or common
    if weighing:
        # Weights of 1 / variance would bias alpha wherever noise follows a unit's level.
        gls = solve_gls(trusted.forms.weigh(fitted.factor), membership)
    covariance = fitted.sigma2 * gls.covariance()
    loglik = fitted.loglik(evidence.basis, forms.n_rows, evidence.log_weight)
    if mixture is not None:
        covariance += label_covariance(forms, known, mixture, found)
        loglik = forms.n_rows * np.log(evidence.basis.y_scale / np.sqrt(2 * np.pi))
        loglik += (evidence.log_weight - found.deviance) / 2

    effects = unit_effects(forms, membership, gls.alpha, gls.beta, fitted.factor)
    errors = Errors(covariance, _degrees_of_freedom(trusted, known, len(sizes)))
    population = Population(
        alpha=gls.alpha,
        beta=gls.beta,
        share=sizes / forms.n_units,
        factor=fitted.factor,
        sigma2=float(fitted.sigma2),
        errors=errors,
        model=errors,
        clustered=errors,
        noise=law,
        blind=gls.blind,
        precision=effects.precision.mean(axis=2) / fitted.sigma2,
    )
    plain = Mixture(gls.alpha, gls.beta, population.share, fitted.factor, population.sigma2)
    solution = Solution(
        basis=evidence.basis,
        population=population,
        mixture=mixture or plain,
        units=Units.of(forms, population, effects, labels, membership if mixture else None, noise),
        loglik=float(loglik + gain),
        singular=fitted.singular,
        converged=fitted.converged,
    )
    excess, shared = noise.ratio * noise.trust, np.einsum("maa->m", effects.borrowed) / forms.q
    spread = np.array([1 + shared * (excess - 1), excess])
    return Estimate(solution, partial(Sandwich, trusted, fitted.factor, gls, membership, spread))


def _by_size(labels: np.ndarray, n_subgroups: int) -> np.ndarray:
    """Return the subgroups from largest to smallest; of two equals, the one met first."""
    first = np.full(n_subgroups, len(labels))
    first[labels[::-1]] = np.arange(len(labels))[::-1]
    return np.lexsort((first, -np.bincount(labels, minlength=n_subgroups)))


def _degrees_of_freedom(evidence: Evidence, known: Known, n_subgroups: int) -> np.ndarray:
    """Count units for a term that is estimated between units, and rows for one within them."""
    forms = evidence.forms
    rows = np.inf if known.sigma2 else max(forms.within_rows - forms.p, 1.0)
    rows_of = evidence.basis.jacobian[forms.q : -1, forms.q : -1]
    within = np.einsum("ja,ab,jb->j", rows_of, forms.within[:-1, :-1], rows_of)
    between = within < 0.5 * forms.n_rows * (rows_of**2).sum(axis=1)
    if known.root is not None or n_subgroups == forms.n_units:
        return np.full(n_subgroups * forms.q + forms.p, rows)
    units = max(forms.n_units - n_subgroups - int(between.sum()), 1)
    return np.append(np.full(n_subgroups * forms.q, units), np.where(between, units, rows)) * 1.0
