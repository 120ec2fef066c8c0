"""Fit a model from summaries and from all rows, and compare cost and answers."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from mtl_stream.comparison.child import Job
from mtl_stream.comparison.process import run_apart
from mtl_stream.comparison.result import Comparison
from mtl_stream.errors import LimitError, ModelError, MtlError
from mtl_stream.families import is_gaussian
from mtl_stream.fitting.options import FitOptions
from mtl_stream.formula.features import MAX_LEVELS
from mtl_stream.formula.terms import key_name, parse_formula, require_one_bar
from mtl_stream.io.location import StorageOptions
from mtl_stream.ipd.rows import check_source
from mtl_stream.options import checked, pick
from mtl_stream.streaming.passes import Reading, open_model
from mtl_stream.streaming.plan import Plan
from mtl_stream.streaming.tasks import Progress


def _on_plan(job: Job, plan: Plan) -> Job:
    if plan.client is None:
        return replace(job, reading=replace(job.reading, scheduler=plan.get))
    address = plan.client.scheduler.address
    if address.startswith("inproc:"):
        raise MtlError(
            "A fresh process cannot reach a Dask cluster that lives inside this one. Start the "
            "cluster with processes=True, or give scheduler='threads'."
        )
    return replace(job, cluster={"address": address, "security": plan.client.security})


@checked
def compare(
    data: Any,
    formula: str,
    *,
    family: str = "gaussian",
    weights: str | None = None,
    where: str | None = None,
    penalty: str = "mcp",
    method: str = "refined",
    n_subgroups: int | None = None,
    max_subgroups: int | None = None,
    min_subgroup_size: int = 1,
    labels: Mapping[Any, Any] | pd.Series | None = None,
    lam: float | None = None,
    psi: Any = None,
    sigma2: float | None = None,
    noise: str = "auto",
    group_on: str | Sequence[str] | None = None,
    storage_options: StorageOptions = None,
    read_options: Mapping[str, str] | None = None,
    absent_chunks: str = "error",
    scheduler: Any = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Comparison:
    """Fit the model by streaming and by the full-data (IPD) method, each in a fresh process.

    The result prints as a table of wall time, peak resident memory and agreement, and holds both
    fits. Data in memory are copied to each process, and count in its peak.

    The options are those of `fit`, and the family must be gaussian. `scheduler` says where the
    streamed method runs; the full-data method uses this machine's threads. `progress` is called
    with (done, 2) as the two fits finish.

    >>> compare(rows, formula).same_labels
    True
    """
    reading, options = pick(Reading, locals()), pick(FitOptions, locals())
    if not is_gaussian(family) or parse_formula(formula).failures is not None:
        raise ModelError(
            "The full-data method is for the gaussian family only. Fit a binomial or Poisson "
            "response with fit, whose result has the time and memory of each stage."
        )
    require_one_bar(formula, "The full-data method")
    report = progress or (lambda done, total: None)
    with open_model(data, formula, reading) as (rows, request):
        check_source(rows.source, request)
        report(0, 2)
        threads = threads if rows.plan.client else rows.plan.threads
        apart = replace(reading, scheduler=None, threads=threads, progress=None)
        job = Job("streamed", data, formula, apart, options)
        # Streaming goes first, so that it is never the one to find the files in the cache.
        streamed = run_apart(_on_plan(job, rows.plan), rows.plan.client)
    for part, _, effects in streamed.run.fit.further:
        if len(effects.levels) > MAX_LEVELS:
            raise LimitError(
                f"The full-data method cannot absorb {key_name(part.named)}, and its "
                f"{len(effects.levels):,} levels are too many for a column each. Compare without "
                f"that term, or on at most {MAX_LEVELS} levels (where)."
            )
    report(1, 2)
    full = run_apart(replace(job, method="ipd"))
    report(2, 2)
    for message, category in dict.fromkeys(streamed.warnings + full.warnings):
        warnings.warn(message, category, stacklevel=2)
    return Comparison(streamed.run, full.run)
