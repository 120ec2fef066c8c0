"""Fit a binomial, Poisson or mixed-family model, and place new units under one."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mtl_stream import storage
from mtl_stream.errors import ModelError, check_options, suggest
from mtl_stream.families import FAMILIES
from mtl_stream.formula.design import Design
from mtl_stream.formula.matching import find_units
from mtl_stream.formula.terms import parse_formula
from mtl_stream.fusion.solution import Units
from mtl_stream.fusion.solve import Options, check_size, warn_unconverged
from mtl_stream.given import by_unit, subgroup_codes
from mtl_stream.glm.fitting import MAX_PASSES, SETTLED, Fitting
from mtl_stream.glm.iteration import Iteration
from mtl_stream.glm.kernels import BINOMIAL, POISSON
from mtl_stream.glm.passes import Passes, working_formula
from mtl_stream.sources import open_source
from mtl_stream.stages import Stages
from mtl_stream.streaming.accumulate import Request
from mtl_stream.streaming.plan import Progress, open_plan
from mtl_stream.streaming.summarize import no_rows
from mtl_stream.summaries.aligned import aligned_moments
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries

if TYPE_CHECKING:
    from mtl_stream.results.fit import Fit

_NAMES = np.array(list(FAMILIES), object)


def _codes(family: Any, unit_columns: tuple[str, ...]) -> tuple[np.ndarray, pd.Index | None]:
    """Return the family's code (1,), or each unit's (M,) with the units' ids."""
    if isinstance(family, str):
        names, units = pd.Series([family]), None
    else:
        ids = pd.Series(family).index.unique()
        names = by_unit(family, ids, "family")
        if ids.nlevels != len(unit_columns):
            raise ModelError(f"The ids in family must each have {len(unit_columns)} parts.")
        units = ids.set_names(list(unit_columns))
    for name in names.unique():
        if name not in FAMILIES:
            raise ModelError(f"There is no family {name!r}. {suggest(str(name), FAMILIES)}")
    return np.array(names.map(lambda name: FAMILIES[name].code), np.int64), units


@contextmanager
def _first_pass(
    data: Any,
    formula: str,
    family: Any,
    stages: Stages,
    outcomes: Sequence[str] = (),
    *,
    weights: str | None = None,
    where: str | None = None,
    storage_options: storage.Options = None,
    scheduler: Any = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Iterator[tuple[Passes, Summaries, np.ndarray]]:
    """Yield the means of further passes, the first one's summaries, and each unit's family."""
    parsed, request = parse_formula(formula), Request(formula, weights, where)
    codes, units = _codes(family, parsed.units)
    if parsed.failures is not None and (codes != BINOMIAL).any():
        raise ModelError("A response cbind(successes, failures) needs the binomial family.")
    source = open_source(data, storage_options=storage_options)
    with open_plan(scheduler, threads) as plan:
        passes = Passes(source, plan, request, codes, units, progress, stages)
        first = passes.first(outcomes)
        if not first.n_units:
            raise no_rows(request, first.n_dropped)
        places = np.zeros(first.n_units, int) if units is None else find_units(units, first.units)
        yield passes, replace(first, grid=source.grid(parsed.units)), codes[places]


def _moments(design: Design, summaries: Summaries) -> Moments:
    working = Design(working_formula(design.formula), design.levels)
    same = summaries.levels == design.levels
    moments = summaries.moments() if same else aligned_moments(summaries, working)
    return replace(moments, response=design.response)


def fit_glm(
    data: Any,
    formula: str,
    family: Any,
    options: Options,
    reading: dict[str, Any],
    given: dict[str, Any],
) -> dict[str, Any]:
    """Fit in a few passes, and return the arguments of `Fit.of`.

    `reading` holds options of `summarize`, and `given` those of `fuse`.
    """
    for name, value in (reading | given).items():
        if name in ("checkpoint", "holdout", "sigma2") and value is not None:
            raise ModelError(f"{name} is for the gaussian family only. Leave it out.")
    options.check_labels(given.get("labels"))
    reading, stages = {name: reading[name] for name in reading.keys() - {"checkpoint"}}, Stages()
    with _first_pass(data, formula, family, stages, **reading) as (passes, first, codes):
        design = Design(formula, first.levels, reading.get("weights"))
        check_size(first.n_units, len(design.heterogeneous), ":".join(design.units))
        labels = given.get("labels")
        labels = None if labels is None else subgroup_codes(labels, first.units)
        passes.fix(design, first.units, codes)
        state = Iteration(passes, first, partial(_moments, design), codes)
        free = np.zeros(3, bool)
        free[POISSON], free[BINOMIAL] = True, passes.has_proportions
        solution, dispersion = Fitting(state, given.get("psi"), free, stages).run(options, labels)
    present = np.unique(codes)
    return {
        "solution": solution,
        "design": design,
        "summaries": first,
        "options": options,
        "labelled": labels is not None,
        "stages": stages.records,
        "family": _NAMES[present[0]] if isinstance(family, str) else "mixed",
        "unit_family": None if isinstance(family, str) else _NAMES[codes],
        "outcomes": passes.outcomes,
        "dispersion": {_NAMES[code]: float(dispersion[code]) for code in present},
        "n_passes": passes.count,
    }


def place_units(
    fit: "Fit", data: Any, options: dict[str, Any]
) -> tuple[Summaries, Units, np.ndarray | None]:
    """Return the new units' first summaries, what `fit` says of them, and their families."""
    options = {"weights": fit.design.weights} | options
    family = options.pop("family", fit.family)
    if fit.family == "mixed" and isinstance(family, str) and family == "mixed":
        raise ModelError("The fit has a family for each unit. Give family= for the new units.")
    check_options(options, "with_units", _first_pass)
    dispersion = np.array([fit.dispersion.get(name, 1.0) for name in FAMILIES])
    solution = fit.solution
    opened = _first_pass(data, fit.formula, family, Stages(), fit.outcomes, **options)
    with opened as (passes, first, codes):
        state = Iteration(passes, first, partial(_moments, fit.design), codes, solution.basis)
        passes.fix(fit.design, first.units, codes)
        for _ in range(MAX_PASSES):
            units = solution.place(state.evidence.forms)
            if state.aim(replace(solution, units=units), firth=False) < SETTLED / 3:
                break
            state.advance(solution.mixture, dispersion)
            if passes.count > 8:
                state.damp()
        else:
            warn_unconverged("Placing the new units")
    return first, units, _NAMES[codes] if fit.family == "mixed" else None
