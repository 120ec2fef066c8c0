"""Fit a model from summaries and from all rows, and compare cost and answers."""

import warnings
from dataclasses import fields
from typing import Any

from mtl_stream.errors import MtlError, keywords, suggest
from mtl_stream.fusion.solve import Options
from mtl_stream.ipd.child import Job
from mtl_stream.ipd.comparison import Comparison
from mtl_stream.ipd.estimator import fit_ipd, require_gaussian
from mtl_stream.ipd.process import run_apart
from mtl_stream.ipd.rows import check_source
from mtl_stream.sources import open_source
from mtl_stream.streaming.accumulate import Request
from mtl_stream.streaming.plan import Plan, Progress, open_plan


def _check(data: Any, formula: str, options: dict[str, Any]) -> None:
    """Refuse at once what either process would refuse before reading a row."""
    search = {field.name for field in fields(Options)}
    allowed = keywords(fit_ipd) | search | {"scheduler", "progress"}
    for name in options.keys() - allowed:
        raise MtlError(f"compare has no option {name!r}. {suggest(name, sorted(allowed))}")
    require_gaussian(formula, options.get("family", "gaussian"))
    Options(**{name: options[name] for name in options.keys() & search})
    source = open_source(data, storage_options=options.get("storage_options"))
    check_source(source, Request(formula, options.get("weights"), options.get("where")))


def _streamed_job(data: Any, formula: str, options: dict[str, Any], plan: Plan) -> Job:
    if plan.client is None:
        return Job("streamed", data, formula, options | {"scheduler": plan.get})
    address = plan.client.scheduler.address
    if address.startswith("inproc:"):
        raise MtlError(
            "A fresh process cannot reach a Dask cluster that lives inside this one. Start the "
            "cluster with processes=True, or give scheduler='threads'."
        )
    cluster = {"address": address, "security": plan.client.security}
    return Job("streamed", data, formula, options, cluster)


def compare(
    data: Any,
    formula: str,
    *,
    scheduler: Any = None,
    progress: Progress | None = None,
    **options: Any,
) -> Comparison:
    """Fit the model by streaming and by the full-data (IPD) method, each in a fresh process.

    The result prints as a table of wall time, peak resident memory and agreement, and holds both
    fits. Data in memory are copied to each process, and count in its peak.

    Parameters
    ----------
    data, formula, options
        As for `fit`, except `checkpoint` and `holdout`. The family must be gaussian.
    scheduler
        Where the streamed method runs. The full-data method uses this machine's threads.
    progress
        Called with (done, 2) as the two fits finish.
    """
    options = {name: value for name, value in options.items() if value is not None}
    _check(data, formula, options)
    report = progress or (lambda done, total: None)
    report(0, 2)
    with open_plan(scheduler, options.get("threads")) as plan:
        if plan.client is None:
            options["threads"] = plan.threads
        # Streaming goes first, so that it is never the one to find the files in the cache.
        streamed = run_apart(_streamed_job(data, formula, options, plan), plan.client)
    report(1, 2)
    full = run_apart(Job("ipd", data, formula, options))
    report(2, 2)
    for message, category in dict.fromkeys(streamed.warnings + full.warnings):
        warnings.warn(message, category, stacklevel=2)
    return Comparison(streamed.run, full.run)
