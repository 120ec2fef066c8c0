"""Signs, in the summaries, that a formula is likely to mislead. Each says what to write instead."""

from dataclasses import replace

import numpy as np
from scipy.special import fdtrc, stdtr

from mtl_stream.errors import ModelError
from mtl_stream.formula.design import Design
from mtl_stream.formula.features import INTERCEPT
from mtl_stream.formula.spelling import spell
from mtl_stream.mixed.evidence import Evidence, gather_evidence
from mtl_stream.mixed.gls import solve_gls
from mtl_stream.model.solution import Solution
from mtl_stream.summaries.moments import Moments

_CHANCE = 1e-3  # of a caution about a formula that is right
_LEAST_SHARE = 0.05  # of the noise that units' levels must explain
_LEAST_GAP = 0.5  # between two effects, as a share of the larger
_SAMPLE = 2000


def about_levels(design: Design, moments: Moments, trust: np.ndarray) -> list[str]:
    """Notice units whose levels differ, where the bar gives them no intercept of their own."""
    parsed, q = design.parsed, len(moments.heterogeneous)
    if () in parsed.heterogeneous:
        return []
    units = np.flatnonzero(trust == 1)
    moments, keep = moments.take(units[:: 1 + len(units) // _SAMPLE]), moments.columns >= 0
    common = tuple(name for name, kept in zip(moments.common, keep[q:], strict=False) if kept)
    names, columns = (INTERCEPT, *moments.heterogeneous), np.append(-1, moments.columns[keep])
    fits = []
    for each in (moments, replace(moments, heterogeneous=names, common=common, columns=columns)):
        try:
            evidence = gather_evidence(each)
        except ModelError:  # the terms hold an intercept already, as all levels of a category do
            return []
        forms = evidence.forms
        variance, dof = forms.within_variance, forms.within_rows - forms.p
        if variance is None or dof < 1:
            return []
        fits.append((variance / evidence.basis.y_scale**2, dof))
    (without, more), (within, dof) = fits
    if more <= dof or not 0 < within < (1 - _LEAST_SHARE) * without:
        return []
    if fdtrc(more - dof, dof, (without * more / within - dof) / (more - dof)) > _CHANCE:
        return []
    response = (
        f"cbind({parsed.response.text}, {parsed.failures.text})"
        if parsed.failures
        else parsed.response.text
    )
    outside = [term for term in parsed.common if term]
    inside = [(), *parsed.heterogeneous]
    better = spell(response, outside, inside, parsed.units, parsed.offsets, parsed.further)
    return [
        "The units differ in level, and the bar has no intercept, so their slopes stand in for "
        f"their levels. Write {better}"
    ]


def about_contrasts(evidence: Evidence, solution: Solution, shift: np.ndarray) -> list[str]:
    """Notice a global term whose effect within units is not that between them.

    This is the score test of one more column, which is the term as it varies between units.
    That column also holds what the term shares with z within units, which understates the gap.
    """
    population, forms, basis = solution.population, evidence.forms, evidence.basis
    if not forms.p or not 0 <= basis.intercept < forms.q:
        return []
    weighted, split = forms.weigh(population.factor), population.alpha.size
    gls = solve_gls(weighted, solution.units.membership(len(population.alpha)))
    inverse, within, beta = gls.beta_root @ gls.beta_root.T, forms.within[:-1, :-1], gls.beta
    # By the normal equations, the score between units is minus that within them.
    score = within @ beta - forms.within[-1, :-1]
    to_user = basis.jacobian[forms.q : -1, forms.q : -1]
    columns = np.linalg.inv(to_user)  # the user's terms, in working columns
    between = np.linalg.inv(inverse) - within
    information = np.einsum("aj,ab,bj->j", columns, between @ inverse @ within, columns)
    whole = np.einsum("aj,ab,bj->j", columns, within + between, columns)
    seen = information > 1e-6 * whole
    gap = np.where(seen, score @ columns, 0.0) / np.where(seen, information, 1.0)
    inside = basis.beta(beta) + shift - gap * np.diag(to_user @ inverse @ between @ columns)

    default, model = (
        np.diag(basis.covariance(e.covariance))[split:]
        for e in (population.errors, population.model)
    )
    share = np.einsum("aj,ab,bj->j", columns, between, columns) / whole
    # Serial correlation inflates the error of the part within units only.
    inflation = 1 + share * np.maximum(default / model - 1, 0) / np.maximum(1 - share, 1e-6)
    statistic = np.abs(gap) * np.sqrt(np.maximum(information, 0) / (population.sigma2 * inflation))
    df = max(forms.n_units - len(population.alpha) - seen.sum(), 1)
    chance = 2 * stdtr(df, -statistic) * seen.sum()
    large = np.abs(gap) > _LEAST_GAP * np.maximum(np.abs(inside), np.abs(inside + gap))
    return [
        f"The effect of {name} is {inside[j]:.3g} within units and clearly "
        f"{'higher' if gap[j] > 0 else 'lower'} between them, and its estimate blends the two. To "
        f"part them, add each unit's mean of {name} to the data, and write it as a further term."
        for j, name in enumerate(evidence.terms[forms.q :])
        if seen[j] and large[j] and chance[j] < _CHANCE
    ]
