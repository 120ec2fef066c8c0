"""Notice a global term whose effect within the levels of a bar is not that between them.

A random effect is taken as unrelated to the terms. This is the score test of one more column, which
is each level's mean of a term. The means are plain ones: under a link's weights they would follow
the response.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import stdtr

from mtl_stream.fitting.cautions import CHANCE
from mtl_stream.formula.design import Design
from mtl_stream.formula.terms import Further, key_name
from mtl_stream.further.errors import covariance
from mtl_stream.further.joint import Joint
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.mixed.gls import Gls, solve_gls
from mtl_stream.model.departures import Departures
from mtl_stream.model.solution import Solution
from mtl_stream.summaries.moments import Moments

_LEAST_GAP = 0.5  # between two effects, as a share of the larger
_ROUNDING = 1e-6  # of a term's information: less means that it varies only within, or only between


class Contrast(NamedTuple):
    """The products under V^-1 of p columns of means, beside a fit of D coefficients."""

    own: np.ndarray  # (p,) of each with itself
    across: np.ndarray  # (p, D + 1) with the working columns of alpha and beta, and the response
    gls: Gls
    covariance: np.ndarray  # (D, D) over sigma2
    df: int  # the levels, less the means that are fitted to them
    part: Further | None  # or None for the unit's bar


def of_units(evidence: Evidence, solution: Solution, plain: Moments) -> list[Contrast]:
    """Return the contrast of the unit's bar, if it has an intercept."""
    forms, basis, q = evidence.forms, evidence.basis, evidence.forms.q
    if not forms.p or not 0 <= basis.intercept < q:
        return []
    weighted = forms.weigh(solution.population.factor)
    membership = solution.units.membership(len(solution.population.alpha))
    one = np.linalg.inv(basis.matrix[:q, :q])[:, basis.intercept]  # the intercept, in working z
    products = np.tensordot(one, weighted.units, 1)  # (k, M)
    precision, means = one @ products[:q], plain.mean[:, plain.columns[q:-1]].T
    # A unit that has lost its say may have a wild mean.
    used = precision * (evidence.weight > _ROUNDING * np.median(evidence.weight))
    means = (means - (means @ used / used.sum())[:, None]) * (used > 0)
    by_alpha = [(membership @ (products[:q] * each).T).ravel() for each in means]
    across, gls = np.hstack([by_alpha, means @ products[q:].T]), solve_gls(weighted, membership)
    df = forms.n_units - len(gls.alpha)
    return [Contrast(means**2 @ precision, across, gls, gls.covariance(), df, None)]


def of_levels(point: Joint, number: int, part: Further, means: np.ndarray) -> Contrast:
    """Return the contrast of a further bar, whose levels have these `means` (p, levels)."""
    # A column that is constant in each level is W F t, and W'V^-1 W is S - I in those coordinates.
    t = np.zeros((len(means), len(point.table.free)))
    intercept = np.linalg.inv(point.system.scales[number])[:, :1]
    point.table.split(t)[number][:] = intercept * (means - means.mean(axis=1)[:, None])[:, None]
    own = np.einsum("jl,jl->j", t, t - point.system.precondition(t))
    across = t @ point.solved.effects.T
    return Contrast(own, across, point.gls, covariance(point), means.shape[1] - 1, part)


def about_contrasts(design: Design, solution: Solution, contrasts: list[Contrast]) -> list[str]:
    """Return the findings. The `contrasts` are in the basis of `solution`."""
    return [note for each in contrasts for note in _findings(design, solution, each)]


def _findings(design: Design, solution: Solution, contrast: Contrast) -> list[str]:
    own, across, gls, fixed, df, part = contrast
    population, basis, split = solution.population, solution.basis, gls.alpha.size
    score = across @ np.append(-np.append(gls.alpha, gls.beta), 1.0)
    moved = fixed @ across[:, :-1].T  # (D, p) what a coefficient of 1 takes from the others
    information = own - np.einsum("jd,dj->j", across[:, :-1], moved)
    whole = 1 / np.diag(basis.covariance(fixed))[split:] / basis.y_scale**2
    seen = information > _ROUNDING * np.maximum(own, whole)
    information, own = (np.where(seen, each, 1.0) for each in (information, own))
    step = score / information
    inside = basis.beta(gls.beta) + Departures(design, solution).shift
    inside -= step * np.diag(basis.errors(moved)[split:])
    gap = step / basis.y_scale

    default, model = (
        np.diag(basis.covariance(each.covariance))[split:]
        for each in (population.errors, population.model)
    )
    # Serial correlation inflates the error of the part within levels only.
    inflation = 1 + (own / information - 1) * np.maximum(default / model - 1, 0)
    statistic = np.abs(score) / np.sqrt(information * population.sigma2 * inflation)
    chance = 2 * stdtr(max(df - seen.sum(), 1), -statistic) * seen.sum()
    large = np.abs(gap) > _LEAST_GAP * np.maximum(np.abs(inside), np.abs(inside + gap))
    return [
        _worded(design.common[j], inside[j], gap[j], part)
        for j in np.flatnonzero(seen & large & (chance < CHANCE))
    ]


def _worded(name: str, inside: float, gap: float, part: Further | None) -> str:
    factor = key_name(part.key) if part else "unit"
    remedy = (
        f"For the effect within them, write absorb({factor}) in place of {part.text}."
        if part and part.terms == ((),)
        else f"To part them, add each {factor}'s mean of {name} to the data, and write it as a "
        "further term."
    )
    return (
        f"The effect of {name} is {inside:.3g} within {f'levels of {factor}' if part else 'units'} "
        f"and clearly {'higher' if gap > 0 else 'lower'} between them, and its estimate blends the "
        f"two. {remedy}"
    )
