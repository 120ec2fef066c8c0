"""The sign, in the summaries, that a bar without an intercept misleads, and what to write."""

from dataclasses import replace

import numpy as np
from scipy.special import fdtrc

from mtl_stream.errors import ModelError
from mtl_stream.formula.design import Design
from mtl_stream.formula.features import INTERCEPT
from mtl_stream.formula.spelling import spell
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.summaries.moments import Moments

CHANCE = 1e-3  # of a caution about a formula that is right
_LEAST_SHARE = 0.05  # of the noise that units' levels must explain
_SAMPLE = 2000  # units, which show any difference in level that matters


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
    if fdtrc(more - dof, dof, (without * more / within - dof) / (more - dof)) > CHANCE:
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
