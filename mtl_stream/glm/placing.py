"""What a fitted model says of units, from their rows, with nothing refitted."""

from dataclasses import replace

import numpy as np

from mtl_stream.glm.climber import Climber
from mtl_stream.glm.estimates import Centre, Estimates
from mtl_stream.glm.integral import Integral, Pairs
from mtl_stream.glm.passes import Passes
from mtl_stream.mixed.basis import Basis, square_root
from mtl_stream.mixed.effects import Effects, unit_effects
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import Membership, indicator
from mtl_stream.mixed.noise import UnitNoise
from mtl_stream.mixture.likelihood import Mixture, posterior
from mtl_stream.model.solution import Solution, Units
from mtl_stream.summaries.moments import Moments


def first_centre(
    first: Moments, forms: Forms, basis: Basis, one: Mixture, phi: np.ndarray
) -> Centre:
    """Return the posteriors that the `first` pass's `forms` give, under `one` component."""
    effects = unit_effects(forms, np.ones((1, 1)), one.alpha, one.beta, one.factor)
    covariance = basis.psi(one.sigma2 * effects.borrowed @ one.factor @ one.factor.T)
    theta = np.ascontiguousarray(basis.theta(effects.theta, one.beta))
    return Centre(theta, covariance, first.weight, basis.beta(one.beta), phi)


def components_of(solution: Solution) -> Mixture:
    components, population = solution.components, solution.population
    factor = square_root(components.psi / population.sigma2)
    return Mixture(components.alpha, population.beta, components.share, factor, population.sigma2)


def posterior_effects(
    integral: Integral, forms: Forms, solution: Solution, within: Membership
) -> Effects:
    """Return the units' effects, from the `integral` under the components that gave `forms`."""
    at = components_of(solution)
    effects = unit_effects(forms, within, at.alpha, at.beta, at.factor)
    return replace(effects, theta=integral.estimates.working_theta(integral.theta, solution.basis))


def pooled_components(solution: Solution) -> Mixture:
    """Return the one normal that has the mean and the spread of the components."""
    components = components_of(solution)
    mean = components.share @ components.alpha
    gaps = components.alpha - mean
    spread = solution.components.psi + (gaps.T * components.share) @ gaps
    factor = square_root(spread / components.sigma2)
    return replace(components, alpha=mean[None], share=np.ones(1), factor=factor)


def hold_others(passes: Passes, first: Moments, solution: Solution, phi: np.ndarray) -> Climber:
    """Return the first panel of rows that the `solution` was not fitted to."""
    basis, one = solution.basis, pooled_components(solution)
    forms = gather_evidence(first, basis).forms
    return Climber(passes, first_centre(first, forms, basis, one, phi))


def place_units(
    passes: Passes, first: Moments, solution: Solution, phi: np.ndarray, power: np.ndarray
) -> tuple[Units, str]:
    """Return new units' places, and the iteration that did not converge, if there is one.

    Their membership is judged on the likelihood to the `power` that the fit's own was.
    """
    basis, components, mixture = solution.basis, components_of(solution), solution.mixture
    climber, one = hold_others(passes, first, solution, phi), pooled_components(solution)

    # A view says nothing of the free terms, so there the forms decide, as they did in the fit.
    judge = Estimates.of(one if mixture.view.size else mixture, basis, phi)
    pairs = Pairs.every(len(first.count), len(judge.alpha))
    found, unconverged = climber.follow(lambda: Integral(climber.problem(pairs, power), judge))
    within = found.membership()
    if mixture.view.size:
        within = posterior(gather_evidence(found.moments(first), basis).forms, mixture).membership

    estimates, pairs = Estimates.of(components, basis, phi), Pairs.given(within)
    found, last = climber.follow(lambda: Integral(climber.problem(pairs), estimates))
    forms = gather_evidence(found.moments(first), basis).forms
    membership = indicator(solution.components.subgroup, len(solution.population.alpha)) @ within
    effects, noise = (
        posterior_effects(found, forms, solution, within),
        UnitNoise.common(forms.n_units),
    )
    return Units.of(forms, components.beta, effects, membership, within, noise), unconverged or last
