"""What the standard errors of the working response leave out."""

from dataclasses import replace

import numpy as np

from mtl_stream.families import BINOMIAL, FAMILIES, POISSON
from mtl_stream.glm.integral import Integral
from mtl_stream.glm.objective import Objective, Point, directions
from mtl_stream.glm.sampled import sample
from mtl_stream.mixed.basis import Basis, change_of
from mtl_stream.mixed.effects import unit_effects
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.forms import Forms
from mtl_stream.mixed.gls import solve_gls
from mtl_stream.mixed.sandwich import Errors, Sandwich
from mtl_stream.mixture.search import CLOSE
from mtl_stream.model.solution import Solution

# A step for a difference of gradients: in standard errors, and at the most in eta.
_STEP, _LONGEST = 0.02, 1e-3
_LEAST_CURVATURE = 0.02  # as a share of the working response's. Less is a ridge, as where Psi is 0
_CLEARLY, _SLIGHT = 3.0, 0.05  # a dispersion must exceed 1 by both: in standard errors, and at all


def pearson(integral: Integral, evidence: Evidence, proportions: bool) -> np.ndarray:
    """Return, by family code, the dispersion of binomial and Poisson rows if it is clearly above 1.

    Rows of 0 and 1 cannot vary more than their family says, so a binomial needs `proportions`.
    """
    forms, basis, panel = evidence.forms, evidence.basis, integral.problem.panel
    at = integral.estimates.working(basis)
    units = unit_effects(forms, np.ones((1, 1)), at.alpha, at.beta, at.factor)
    errors = np.append(-at.beta, 1.0) @ forms.rows[:, basis.q :]
    errors -= np.einsum("abm,mb->am", forms.rows[:, : basis.q], units.theta)
    squares = (evidence.within_squares(at.beta) + (errors**2).sum(axis=0)) / at.sigma2
    free = panel.count - basis.q + np.einsum("maa->m", units.borrowed)
    free *= 1 - min(forms.p / free.sum(), 0.5)
    # The square of a Pearson residual has a variance of about 2 + 1 / (its working weight).
    variance = 2 * panel.count + panel.count**2 / integral.centre.curve
    total, free, variance = (
        np.bincount(panel.family, part, len(FAMILIES)) for part in (squares, free, variance)
    )
    raised = np.isin(np.arange(len(FAMILIES)), [POISSON, *[BINOMIAL] * proportions])
    raised &= total > free + np.maximum(_CLEARLY * np.sqrt(variance), _SLIGHT * free)
    return np.where(raised, total / np.maximum(free, 1e-9), 1.0)


def _curvature(point: Point) -> np.ndarray:
    """Return the observed information, along the `directions` of the working response's.

    The labels are given, so the subgroups' alphas have no curvature in common, and one difference
    of gradients serves them all.
    """
    objective, (n_subgroups, q) = point.objective, point.objective.shape
    steps, n_alpha = directions(point.information()), n_subgroups * q
    curvature, places = np.zeros_like(steps), np.arange(n_alpha).reshape(n_subgroups, q)
    for moved in [*places.T, *np.arange(n_alpha, len(steps))[:, None]]:
        lengths = np.minimum(_STEP, _LONGEST / np.abs(steps[:, moved]).max(axis=0))
        change = (objective(point.x + steps[:, moved] @ lengths).gradient - point.gradient) @ steps
        if moved[0] < n_alpha:
            curvature[places, moved[:, None]] = change[places] / lengths[:, None] / 2
        else:
            curvature[:, moved[0]] = change / lengths / 2
    curvature[n_alpha:, :n_alpha] = curvature[:n_alpha, n_alpha:].T
    return (curvature + curvature.T) / 2


def _missed(point: Point, labels: np.ndarray, basis: Basis) -> tuple[np.ndarray, np.ndarray]:
    """Return what the model's covariance lacks, and what a sandwich does, in `basis`.

    A unit's likelihood is flatter than its working response says, and its skew passes the error of
    Psi on to the coefficients. Both are ratios, which a sample of the units tells.
    """
    objective, frame = point.objective, point.objective.frame
    size, problem = objective.ends[1], objective.problem.take(sample(labels))
    curvature = _curvature(Objective(problem, frame, point.estimates).best)
    values, vectors = np.linalg.eigh(curvature)
    inverse = (vectors / np.maximum(np.abs(values), _LEAST_CURVATURE)) @ vectors.T
    change = change_of(frame.basis, basis)
    steps = change.errors(directions(point.information()[:size, :size]))
    lacks = (np.eye(size), curvature[:size, :size])
    model, sandwich = (steps @ (inverse[:size, :size] - each) @ steps.T for each in lacks)
    return model, sandwich


def _bias(point: Point, excess: np.ndarray, basis: Basis) -> np.ndarray:
    """Return (D,) how far the coefficients lie from those that allow for the `excess` dispersion.

    The family's own likelihood takes the excess for random effects, which shifts alpha a little.
    No number of units shrinks that, so it counts as an error.
    """
    problem = replace(point.objective.problem, power=1 / excess)
    (tempered := Objective(problem, point.objective.frame, point.estimates)).climb(CLOSE)
    own, other = (each.estimates.working(basis) for each in (point, tempered.best))
    return np.append(own.alpha - other.alpha, own.beta - other.beta)


def with_errors(
    solution: Solution,
    sandwich: Sandwich,
    point: Point,
    forms: Forms,
    excess: np.ndarray,
    loose: np.ndarray,
) -> Solution:
    """Return the solution with its three kinds of errors.

    `point` is its optimum, `excess` the dispersion by family that its likelihood leaves out, and
    `loose` marks the separated coefficients.
    """
    basis, population, model = solution.basis, solution.population, solution.population.model
    for_model, for_sandwich = _missed(point, solution.units.labels[~solution.units.outlying], basis)
    if (phi := excess.max()) > 1:
        bias = _bias(point, excess, basis)
        for_model, for_sandwich = (
            each + np.outer(bias, bias) for each in (for_model, for_sandwich)
        )
    widened = replace(model, covariance=model.covariance + for_sandwich)
    clustered, errors = sandwich.errors(population.sigma2, widened)
    covariance = model.covariance + for_model
    if phi > 1:
        membership = solution.units.membership(len(population.alpha))
        plain, wide = (
            each
            * solve_gls(forms.weigh(population.factor / np.sqrt(each)), membership).covariance()
            for each in (1.0, phi)
        )
        covariance += population.sigma2 * (wide - plain)

    # A separated term has scores of zero, whose spread says nothing: it keeps the model's error.
    through = basis.errors(covariance)[loose]
    own = basis.errors(through.T)[loose]
    scale = np.sqrt(np.abs(np.diag(own))) + 1e-150
    through, own = through / scale[:, None], own / np.outer(scale, scale)
    kept = through.T @ np.linalg.pinv(own, rtol=1e-10, hermitian=True) @ through
    clustered, errors = (
        Errors(each.covariance + kept, np.where(loose, model.df, each.df))
        for each in (clustered, errors)
    )
    return solution.with_errors(
        model=replace(model, covariance=covariance), errors=errors, clustered=clustered
    )
