"""The one pass over the rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from mtl_stream.errors import CrowdedError, FormulaError
from mtl_stream.formula.absorbing import MOST_EXPANDED, ManyLevelsError
from mtl_stream.formula.bases import Constants
from mtl_stream.formula.terms import parse_formula
from mtl_stream.io.location import PathLike, StorageOptions
from mtl_stream.options import checked, pick
from mtl_stream.streaming.accumulate import accumulate
from mtl_stream.streaming.checkpoint import finishing
from mtl_stream.streaming.collecting import with_cells
from mtl_stream.streaming.passes import Pass, Reading, open_model
from mtl_stream.streaming.rows import Fences, Request, RowReader
from mtl_stream.streaming.tasks import Progress
from mtl_stream.summaries.absorbing import joint_formula
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.merge import digest, origins
from mtl_stream.summaries.summaries import Summaries


@checked
def summarize(
    data: Any,
    formula: str,
    *,
    weights: str | None = None,
    where: str | None = None,
    time: str | None = None,
    clustered: str | Sequence[str] | None = None,
    checkpoint: PathLike | None = None,
    cache: PathLike | None = None,
    storage_options: StorageOptions = None,
    read_options: Mapping[str, str] | None = None,
    absent_chunks: str = "error",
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
    time
        A column of numbers or dates, or a grid's time axis. The fit then lets each unit's level
        drift, gives all units a shared effect in each period, and forecasts.
    clustered
        A column, or a list of two, by which the fit's errors are to be clustered.
    checkpoint
        A path or URL for finished work. The same call resumes from it, and success deletes it.
    cache
        A path or URL that keeps each file's summaries. The next call reads only new and changed
        files, and gives what a fresh pass would.
    storage_options
        Passed to fsspec for URLs.
    read_options
        For text files, the `encoding` and the separator `sep`, where they are not found unaided.
    absent_chunks
        "fill" reads a chunk that someone else's Zarr store lacks as the fill value.
    scheduler
        A `distributed` Client, a scheduler's address, or "threads". The default is the caller's
        Client if there is one, and otherwise threads.
    threads
        How many tasks run at once on this machine. The default is one for each core.
    progress
        Called with (done, total) as the pass advances, possibly from another thread.

    >>> summarize(rows, "y ~ x1 + (1 + z1 | unit)", where="unit < 10").n_units
    10
    """
    reading = pick(Reading, locals())
    with finishing(checkpoint, storage_options):
        return summarize_rows(data, formula, reading)


def summarize_rows(
    data: Any, formula: str, reading: Reading, constants: Constants | None = None
) -> Summaries:
    """Return the summaries, and leave any checkpoint for the caller's `finishing` to delete."""
    with open_rows(data, formula, reading, constants) as read:
        return read(())


@contextmanager
def open_rows(
    data: Any,
    formula: str,
    reading: Reading,
    constants: Constants | None = None,
    cell_bytes: float = np.inf,
) -> Iterator[Callable[[Fences], Summaries]]:
    """Yield the function that summarises the rows, less those outside some fences.

    Cells that take more than `cell_bytes` are gathered in a second pass. With a fit's
    `constants` the formula is that fit's, and nothing more is absorbed.
    """
    if parse_formula(formula).failures is not None:
        raise FormulaError("A response cbind(successes, failures) needs the binomial family.")
    with open_absorbing(data, formula, reading, constants, MOST_EXPANDED) as attempt:
        yield lambda fences: attempt(
            lambda rows, request: _read(rows, replace(request, fences=fences), cell_bytes)
        )


@contextmanager
def open_absorbing(
    data: Any, formula: str, reading: Reading, constants: Constants | None, most: int
) -> Iterator[Callable[[Callable[[Pass, Request], Any]], Any]]:
    """Yield what calls a function of the pass and its request, and returns the result.

    Where that meets a category of over `most` levels, it is called again with the category
    absorbed. With a fit's `constants`, nothing more is absorbed.
    """
    with ExitStack() as stack:
        opening = partial(open_model, data, reading=reading, summarised=True)
        rows, request = stack.enter_context(opening(formula, constants=constants))
        request = replace(request, absorbs=most * (constants is None))

        def attempt(function: Callable[[Pass, Request], Any]) -> Any:
            nonlocal rows, request
            while True:
                before = rows.count
                try:
                    return function(rows, request)
                except ManyLevelsError as error:
                    stack.close()
                    request = replace(request, formula=error.args[0])
                    again = opening(request.formula, constants=request.constants)
                    rows = stack.enter_context(again)[0]
                    rows.count = before

        yield attempt


def add_parts(request: Request, cell_bytes: float, parts: list[Summaries]) -> Summaries:
    """Return the sum of a pass's parts, unless together they make a category too wide."""
    formula = joint_formula(parts, request.absorbs) if request.absorbs else parts[0].formula
    if any(part.formula != formula for part in parts):
        raise ManyLevelsError(formula)
    return combine(parts, cell_bytes)


def _read(rows: Pass, request: Request, cell_bytes: float) -> Summaries:
    source, n_passes = rows.source, rows.count + 1
    if request.fences:  # what is kept is of all the rows
        rows = Pass(source, rows.roles, rows.plan, rows.progress, rows.snapshot)
    grid = source.grid(parse_formula(request.formula).units)
    while True:
        concurrent = min(rows.plan.concurrent, rows.plan.n_parts(source.n_rows))
        try:
            task = partial(accumulate, request, concurrent, cell_bytes)
            result = rows.run(task, partial(add_parts, request, cell_bytes))
            break
        except CrowdedError:
            if concurrent == 1:
                raise
            rows.plan = replace(rows.plan, threads=max(1, rows.plan.threads // 4))
    if not result.n_units:
        raise request.no_rows(result.losses)
    # What was kept may absorb more.
    request, levels = replace(request, formula=result.formula), result.levels
    n_passes += bool(result.cells and result.cells.pieces is None)
    result = with_cells(rows, lambda: RowReader(request, levels).usable, result, cell_bytes)
    files = origins(rows.snapshot, request.where) if source.stored else ()
    return replace(result, grid=grid, digests=(digest(result),), origins=files, n_passes=n_passes)
