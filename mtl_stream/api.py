"""The entry points that join streaming, fusion and results."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream import storage
from mtl_stream.errors import ModelError, MtlError, check_options, keywords
from mtl_stream.formula.design import Design
from mtl_stream.formula.matching import find_units
from mtl_stream.fusion.estimate import Evidence, gather_evidence
from mtl_stream.fusion.paper import check_memory
from mtl_stream.fusion.solution import Solution
from mtl_stream.fusion.solve import Options, check_size, solve
from mtl_stream.given import known_components, subgroup_codes
from mtl_stream.mixed.forms import build_forms
from mtl_stream.results.fit import Fit
from mtl_stream.results.transfer import held_out
from mtl_stream.stages import Stages
from mtl_stream.summaries.aligned import aligned_moments
from mtl_stream.summaries.summaries import Summaries


def fuse(
    summaries: Summaries,
    *,
    formula: str | None = None,
    penalty: str = "mcp",
    method: str = "refined",
    n_subgroups: int | None = None,
    max_subgroups: int | None = None,
    min_subgroup_size: int = 1,
    labels: Mapping[Any, Any] | pd.Series | None = None,
    lam: float | None = None,
    psi: Any = None,
    sigma2: float | None = None,
    holdout: Summaries | None = None,
) -> Fit:
    """Find the subgroups and estimate the model, from summaries alone.

    Parameters
    ----------
    summaries
        From `summarize`, `merge`, `from_estimates` or `load`.
    formula
        Any subset of the summarised terms, or another split into global and heterogeneous.
    penalty
        "mcp", "scad", "tlp" or "l1".
    method
        "refined" settles the fusion path's groupings under a mixture, and gives membership
        probabilities. "paper" is the published procedure, over all pairs of units.
    n_subgroups, lam
        Either fixes the number of subgroups: directly, or as fusion at this lambda leaves it.
    max_subgroups, min_subgroup_size
        Bounds on the search. The refined method looks for up to 40 subgroups unless told.
    labels
        Each unit's subgroup, where it is known. This gives the oracle estimator.
    psi, sigma2
        Variance components to treat as known: a q x q matrix (or one variance for all terms),
        and a number.
    holdout
        Summaries of other rows. The number of subgroups is then one that predicts them best.
    """
    if not isinstance(summaries, Summaries):
        raise MtlError(
            f"fuse takes Summaries, not a {type(summaries).__name__}. For rows call "
            "fit(data, formula), and for saved summaries call load(path) first."
        )
    options = Options(penalty, method, n_subgroups, max_subgroups, min_subgroup_size, lam)
    options.check_labels(labels, holdout)
    if summaries.estimates:
        if sigma2 not in (None, 1):
            raise ModelError("The sites' covariances hold their noise already. Leave out sigma2.")
        sigma2 = 1.0
    design, stages = summaries.design(formula), Stages()
    check_size(summaries.n_units, len(design.heterogeneous), ":".join(design.units))
    if method == "paper" and labels is None and n_subgroups != 1:
        check_memory(summaries.n_units, len(design.heterogeneous))

    with stages.measure("variance components"):
        evidence = gather_evidence(summaries.moments(formula))
    solution = solve(
        evidence,
        known_components(evidence, psi, sigma2),
        options,
        stages,
        labels=None if labels is None else subgroup_codes(labels, summaries.units),
        judge=None if holdout is None else _judge(holdout, summaries, design, evidence),
    )
    fitted = Fit.of(
        solution, design, summaries, options, labelled=labels is not None, stages=stages.records
    )
    held_out_chose = holdout is not None and fitted.chosen_by == "criterion"
    return replace(fitted, chosen_by="holdout") if held_out_chose else fitted


def _judge(
    holdout: Summaries, summaries: Summaries, design: Design, evidence: Evidence
) -> Callable[[Solution], np.ndarray]:
    """Return the function that gives a solution's deviance on each held-out unit."""
    if not isinstance(holdout, Summaries):
        raise MtlError("holdout takes Summaries. Call summarize on the held-out rows first.")
    forms, _ = build_forms(aligned_moments(holdout, design), evidence.basis)
    places = find_units(summaries.units, holdout.units)
    return lambda solution: -2 * held_out(solution, places, forms)[0]


def fit(data: Any, formula: str, *, family: Any = "gaussian", **options: Any) -> Fit:
    """Summarise the rows and fuse the summaries. `options` are those of both steps.

    `family` is "gaussian", "binomial" or "poisson", or a mapping from each unit to one of them.
    """
    from mtl_stream.streaming.summarize import summarize

    check_options(options, "fit", summarize, fuse)
    reading, fusing = keywords(summarize), keywords(fuse)
    for_reading = {name: value for name, value in options.items() if name in reading}
    for_fusing = {name: value for name, value in options.items() if name in fusing}
    # A mistake in these should not wait for the pass.
    search = Options(**{name: options[name] for name in options.keys() & keywords(Options)})
    if not (isinstance(family, str) and family == "gaussian"):
        from mtl_stream.glm.models import fit_glm

        return Fit.of(**fit_glm(data, formula, family, search, for_reading, for_fusing))

    stages = Stages()
    with stages.measure("stream"):
        summaries = summarize(data, formula, **for_reading)
    fitted = fuse(summaries, **for_fusing)
    return replace(fitted, stages=stages.records | dict(fitted.stages))


def load(path: storage.Path, *, storage_options: storage.Options = None) -> Summaries | Fit:
    """Read a saved `Summaries` or `Fit`."""
    is_fit = storage.stored_kind(path, storage_options=storage_options) == "fit"
    return (Fit if is_fit else Summaries).load(path, storage_options=storage_options)
