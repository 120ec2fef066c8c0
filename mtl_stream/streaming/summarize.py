"""The one pass over the rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from mtl_stream import storage
from mtl_stream.errors import DataError, FormulaError
from mtl_stream.formula.terms import parse_formula
from mtl_stream.sources import open_source
from mtl_stream.sources.base import Block, Source
from mtl_stream.streaming.accumulate import CrowdedError, Request, accumulate
from mtl_stream.streaming.checkpoint import Checkpoint
from mtl_stream.streaming.plan import Plan, Progress, open_plan, require_columns
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.merge import digest
from mtl_stream.summaries.summaries import Summaries


def _summarize_part(
    request: Request, concurrent: int, _: int, blocks: Iterator[Block]
) -> Summaries:
    return accumulate(request, blocks, concurrent)


def _run(
    plan: Plan,
    source: Source,
    request: Request,
    checkpoint: Checkpoint | None,
    progress: Progress | None,
) -> Summaries:
    n_parts = checkpoint.n_parts if checkpoint else None
    parts = plan.split(source, request.columns(), ids=request.ids(), n_parts=n_parts)
    task = partial(_summarize_part, request, min(plan.concurrent, len(parts)))
    if checkpoint:
        task = partial(checkpoint.resume, task, len(parts))
    try:
        return plan.map_reduce(task, combine, parts, n_rows=source.n_rows, progress=progress)
    except CrowdedError:
        pass
    return _run(
        replace(plan, threads=max(1, plan.threads // 4)), source, request, checkpoint, progress
    )


def no_rows(request: Request, n_dropped: int) -> DataError:
    if n_dropped:
        return DataError(
            f"There are no rows to use: all {n_dropped:,} have a missing value or zero weight. "
            f"Look for an empty column among {', '.join(request.columns())}."
        )
    if request.where:
        return DataError(f"There are no rows to use: none passes the filter {request.where!r}.")
    return DataError("The data have no rows. Check the path, or the step that made them.")


def summarize(
    data: Any,
    formula: str,
    *,
    weights: str | None = None,
    where: str | None = None,
    checkpoint: storage.Path | None = None,
    storage_options: storage.Options = None,
    scheduler: Any = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Summaries:
    """Read the rows once, and return each unit's count, means and cross-products.

    Parameters
    ----------
    data
        A path, glob or URL, or an xarray, pandas, Polars, Arrow or Dask object.
    formula
        As in lme4: `y ~ x + (1 + z | unit)`. A row with a missing value is dropped and counted.
    weights
        A column of precision weights. A row of weight zero is dropped and counted.
    where
        A row filter, such as `year <= 2016 and state != 'AK'`.
    checkpoint
        A path or URL for finished work. The same call resumes from it, and success deletes it.
    storage_options
        Passed to fsspec for URLs.
    scheduler
        A `distributed` Client, a scheduler's address, or "threads". The default is the caller's
        Client if there is one, and otherwise threads.
    threads
        How many tasks run at once on this machine. The default is one for each core.
    progress
        Called with (done, total) as the pass advances, possibly from another thread.
    """
    parsed = parse_formula(formula)
    if parsed.failures is not None:
        raise FormulaError("A response cbind(successes, failures) needs the binomial family.")
    request = Request(formula, weights, where)
    columns = request.columns()
    source = open_source(data, storage_options=storage_options)
    require_columns(source, columns)

    with open_plan(scheduler, threads) as plan:
        saved = None
        if checkpoint is not None:
            n_parts = plan.n_parts(source.n_rows)
            saved = Checkpoint(checkpoint, source, request, n_parts, storage_options)
        result = _run(plan, source, request, saved, progress)
    if saved:
        saved.remove()
    if not result.n_units:
        raise no_rows(request, result.n_dropped)
    return replace(result, grid=source.grid(parsed.units), digests=(digest(result),))
