"""The estimator of equations (5) and (6): all rows in memory, and the usual solver."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import pandas as pd
from threadpoolctl import threadpool_limits

from mtl_stream import storage
from mtl_stream.errors import ModelError
from mtl_stream.formula.terms import parse_formula
from mtl_stream.fusion.solve import Options, check_size, solve
from mtl_stream.given import known_components, subgroup_codes
from mtl_stream.ipd.rows import load_rows
from mtl_stream.ipd.system import form_evidence
from mtl_stream.results.fit import Fit
from mtl_stream.sources import open_source
from mtl_stream.stages import Stages
from mtl_stream.streaming.accumulate import Request
from mtl_stream.streaming.plan import open_plan


def require_gaussian(formula: str, family: Any) -> None:
    is_gaussian = isinstance(family, str) and family.lower() == "gaussian"
    if not is_gaussian or parse_formula(formula).failures is not None:
        raise ModelError(
            "The full-data method is for the gaussian family only. Fit a binomial or Poisson "
            "response with fit, whose result has the time and memory of each stage."
        )


def fit_ipd(
    data: Any,
    formula: str,
    *,
    family: Any = "gaussian",
    weights: str | None = None,
    where: str | None = None,
    storage_options: storage.Options = None,
    threads: int | None = None,
    labels: Mapping[Any, Any] | pd.Series | None = None,
    psi: Any = None,
    sigma2: float | None = None,
    **search: Any,
) -> Fit:
    """Fit the model from all rows at once. The options mean what they do for `mtl_stream.fit`.

    `search` holds those of `fusion.solve.Options`.
    """
    require_gaussian(formula, family)
    options, stages = Options(**search), Stages()
    source = open_source(data, storage_options=storage_options)
    with open_plan("threads", threads) as plan, ThreadPoolExecutor(plan.threads) as pool:
        with stages.measure("load"):
            table = load_rows(source, Request(formula, weights, where), plan, pool)
        design = table.design
        check_size(len(table.units), len(design.heterogeneous), ":".join(design.units))
        # BLAS threads under ours would slow the baseline. `compare` gives it a process of its own.
        with threadpool_limits(1, "blas"), stages.measure("weighted system"):
            evidence = form_evidence(table, pool, plan.threads)
    codes = None if labels is None else subgroup_codes(labels, table.units)
    known = known_components(evidence, psi, sigma2)
    solution = solve(evidence, known, options, stages, labels=codes)
    held = sum(piece.values.nbytes + piece.unit.nbytes for piece in table.pieces)
    return Fit(
        solution=solution,
        design=design,
        units=table.units,
        count=table.count,
        method=options.method if labels is None else "labels",
        penalty=options.penalty.lower(),
        chosen_by=options.chosen_by(len(solution.population.alpha)) if labels is None else "user",
        n_dropped=table.n_dropped,
        bytes_read=held,
        bytes_kept=held,
        grid=source.grid(design.units),
        stages=stages.records,
    )
