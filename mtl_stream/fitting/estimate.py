"""From a grouping to estimates with their covariance."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from mtl_stream.fitting.members import Members
from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.effects import own_spread, unit_effects
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import solve_gls
from mtl_stream.mixed.noise import Noise, UnitNoise
from mtl_stream.mixed.reml import Known, MixedFit, fit_mixed
from mtl_stream.mixed.sandwich import Beyond, Errors, Sandwich
from mtl_stream.mixture.covariates import fit_theta
from mtl_stream.mixture.likelihood import Mixture
from mtl_stream.mixture.uncertainty import label_covariance
from mtl_stream.model.solution import Components, Population, Solution, Units

_ROUGH = 0.01  # the tolerance, in the deviance, of a fit that only predictions use


class Weighing(NamedTuple):
    """How the units count, where their noise differs or some are wild."""

    law: Noise
    units: UnitNoise
    trusted: Evidence  # weighted by `units.trust` alone
    loglik: float  # what the law adds to a log-likelihood that takes the variances as known


class Estimate(NamedTuple):
    solution: Solution  # with the model's errors for all three kinds
    finish: Callable[[Solution], Solution]  # gives it the other two

    def finished(self) -> Solution:
        return self.finish(self.solution)


class Fitted(NamedTuple):
    """The mixed model, given each unit's membership."""

    mixed: MixedFit
    evidence: Evidence  # less any further effects
    covariance: np.ndarray  # (D, D) of alpha and beta, over sigma2
    loglik: float
    # Puts the other errors in a solution, given the `noise` of a `Sandwich`.
    finish: Callable[[np.ndarray, Solution], Solution]
    price: float = 0.0  # what any further effects add to a deviance that takes them as known


Fitter: TypeAlias = Callable[[Evidence, Evidence, Known, Members], Fitted]


def fit_units(
    evidence: Evidence, trusted: Evidence, known: Known, members: Members, leverage: float = 0.0
) -> Fitted:
    """Fit the variances to `evidence`, and alpha and beta to `trusted`.

    `leverage` is that of any effects which have been taken out of the rows.
    """
    mixture, membership, start = members.mixture, members.membership, None
    if members.is_plain and mixture is not None:
        start = mixture.factor / np.sqrt(1 - 2 * mixture.tail)
    mixed = fit_mixed(evidence.without(members.outliers).forms, membership, known, start=start)
    differs, trusted = trusted is not evidence, trusted.without(members.outliers)
    if differs:  # weights of 1 / variance would bias alpha wherever noise follows a unit's level
        mixed = replace(mixed, gls=solve_gls(trusted.forms.weigh(mixed.factor), membership))

    def finish(noise: np.ndarray, solution: Solution) -> Solution:
        beyond = Beyond(0.0, leverage, trusted.from_prior(mixed.gls))
        sandwich = Sandwich(trusted, mixed.factor, mixed.gls, membership, noise, beyond)
        clustered, errors = sandwich.errors(mixed.sigma2, solution.population.model)
        return solution.with_errors(errors=errors, clustered=clustered)

    loglik = mixed.loglik(evidence.basis, evidence.forms.n_rows, evidence.log_weight)
    return Fitted(mixed, evidence, mixed.gls.covariance(), loglik, finish)


def estimate(
    evidence: Evidence,
    known: Known,
    weighing: Weighing | None,
    members: Members,
    fitter: Fitter = fit_units,
) -> Estimate:
    """Fit the mixed model given each unit's membership.

    Where membership is certain this is the oracle estimator, whatever found the subgroups.
    """
    mixture, membership = members.mixture, members.membership
    common = Weighing(Noise(), UnitNoise.common(len(evidence.count)), evidence, 0.0)
    law, noise, trusted, gain = weighing or common
    fitted, evidence, covariance, loglik, finish, price = fitter(evidence, trusted, known, members)
    forms, inliers = evidence.forms, evidence.without(members.outliers).forms
    trusted = trusted.without(members.outliers)
    gls, plain = fitted.gls, Mixture.of(fitted, membership)

    covariance = fitted.sigma2 * covariance
    if members.found is not None:
        found = replace(members.found, membership=membership)
        covariance += label_covariance(
            inliers, known, mixture if mixture and members.is_plain else plain, found
        )
        if members.is_described:
            loglik = forms.n_rows * np.log(evidence.basis.y_scale / np.sqrt(2 * np.pi))
            loglik += (evidence.log_weight - found.deviance - price) / 2

    errors = Errors(covariance, _degrees_of_freedom(trusted, known, plain.n_subgroups))
    effects = unit_effects(forms, membership, gls.alpha, gls.beta, fitted.factor)
    population = Population(
        alpha=gls.alpha,
        beta=gls.beta,
        share=plain.share,
        factor=fitted.factor,
        sigma2=plain.sigma2,
        errors=errors,
        model=errors,
        clustered=errors,
        noise=law,
        blind=gls.blind,
        precision=effects.precision.mean(axis=2) / fitted.sigma2,
        spreads=own_spread(inliers, fitted, members.labels),
        boundaries=members.boundaries,
    )
    excess, shared = noise.ratio * noise.trust, np.einsum("maa->m", effects.borrowed) / forms.q
    spread = np.array([1 + shared * (excess - 1), excess])

    components = Components.of(population)
    if members.is_joined:
        components = _fit_components(inliers, known, members, population)
        factor = square_root(components.psi / population.sigma2)
        effects = unit_effects(forms, members.within, components.alpha, gls.beta, factor)
    regression = members.regression
    if members.features is not None and regression is None:
        regression = fit_theta(members.features, inliers, plain)
    units = Units.of(forms, gls.beta, effects, membership, members.within, noise)
    solution = Solution(
        basis=evidence.basis,
        population=population,
        components=components,
        mixture=mixture or plain,
        units=replace(
            units.with_outliers(forms, population, members.outliers),
            labels=members.labels,
            probabilities=None if members.found is None else membership.T,
        ),
        loglik=float(loglik + gain),
        singular=fitted.singular,
        converged=fitted.converged,
        # In other families (which use no REML) a free unit with one outcome would run off.
        seeks_outliers=members.seeks_outliers and known.restricted,
        regression=regression,
    )
    return Estimate(with_features(solution, members), partial(finish, spread))


def with_features(solution: Solution, members: Members) -> Solution:
    """Let any features inform the units, unless their membership holds them already."""
    if members.features is None or members.regression:
        return solution
    return replace(solution, units=solution.informed(solution.units, members.features))


def _fit_components(
    forms: Forms, known: Known, members: Members, population: Population
) -> Components:
    """Return the components at the subgroups' beta, so that one beta serves every level."""
    mixture = members.mixture
    start = mixture.factor if mixture is not None and not mixture.view.size else None
    fitted = fit_mixed(forms, members.within, known, start=start, tolerance=_ROUGH)
    return Components(
        fitted.gls.slopes @ np.append(-population.beta, 1.0),
        members.within.mean(axis=1),
        fitted.psi,
        fitted.sigma2 * fitted.gls.inverse,
        members.subgroup,
    )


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
