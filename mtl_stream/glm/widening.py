"""What the standard errors of the last pass's quadratic forms leave out."""

from dataclasses import replace

import numpy as np

from mtl_stream.mixed.basis import square_root
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import dense, solve_gls
from mtl_stream.model.solution import Population, Solution


def for_overdispersion(forms: Forms, solution: Solution, unmodelled: float) -> Population:
    """Give the model's own errors for a dispersion `unmodelled` times the forms'."""
    population = solution.population
    weighted = forms.weigh(population.factor / np.sqrt(unmodelled))
    gls = solve_gls(weighted, solution.units.membership(len(population.alpha)))
    covariance = unmodelled * population.sigma2 * gls.covariance()
    return replace(population, model=replace(population.model, covariance=covariance))


def for_unknown_psi(forms: Forms, solution: Solution) -> Population:
    """Allow for the error of Psi, which a skewed likelihood passes on to alpha.

    Alpha loses the part of its information that the units' scores for Psi explain.
    """
    population, (a, b) = solution.population, np.triu_indices(forms.q)
    weighted, n_alpha = forms.weigh(population.factor), population.alpha.size
    membership = solution.units.membership(len(population.alpha))
    crossed, information = [], np.zeros((len(a), len(a)))
    for subgroup, alpha in enumerate(population.alpha):
        share = dense(membership[[subgroup]])[0]
        g = weighted.scores(alpha[:, None], population.beta) / population.sigma2
        by_psi = g[a] * g[b] - weighted.precision[a, b] / population.sigma2
        crossed.append((share * g) @ by_psi.T)
        information += (share * by_psi) @ by_psi.T
    cross = np.vstack(crossed)
    lost = np.zeros_like(population.model.covariance)
    lost[:n_alpha, :n_alpha] = cross @ np.linalg.pinv(information, hermitian=True) @ cross.T

    root = square_root(population.sigma2 * solve_gls(weighted, membership).covariance())
    fractions, directions = np.linalg.eigh(root @ lost @ root)
    # Among few units, chance alone explains up to about this much.
    chance = (np.sqrt(len(a)) + np.sqrt(n_alpha)) ** 2 / forms.n_units
    fractions = np.clip(fractions - chance, 0.0, 0.8)
    extra = root @ directions * np.sqrt(fractions / (1 - fractions))
    model = replace(population.model, covariance=population.model.covariance + extra @ extra.T)
    return replace(population, model=model)
