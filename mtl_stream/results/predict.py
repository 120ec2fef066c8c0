"""Predictions for any source, in the shape of that source."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import IO, TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mtl_stream.errors import MtlError
from mtl_stream.results.predictor import Predictor
from mtl_stream.sources import Source, open_source
from mtl_stream.sources.base import POSITION, Block
from mtl_stream.storage import Options, Path
from mtl_stream.streaming.accumulate import slices
from mtl_stream.streaming.plan import Plan, Progress, open_plan, require_columns

if TYPE_CHECKING:
    from mtl_stream.results.fit import Fit

# The outputs for one block, and the places of its rows if they are cells of a grid.
_Piece = tuple[list[np.ndarray], np.ndarray | None]


def predict(
    fit: "Fit",
    data: Any,
    *,
    level: str = "unit",
    interval: float | None = None,
    scale: str = "response",
    out: Path | IO[bytes] | None = None,
    keep: Sequence[str] = (),
    where: str | None = None,
    overwrite: bool = False,
    storage_options: Options = None,
    scheduler: Any = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Any:
    """Return one prediction a row, in order. A row that lacks a feature or its id gets NaN.

    pandas, Polars, Arrow, Dask and xarray data give their own kind back, lazily if they are lazy.
    A path gives a pandas Series, or a DataArray if it holds a grid.

    Parameters
    ----------
    level
        "unit" uses the unit's own coefficients, "subgroup" its subgroup's, and "population" the
        mean over subgroups. A unit that the fit has not seen always gets the population's.
    interval
        A probability such as 0.95. The result is then a table: `prediction`, `lower`, `upper`.
        For a Gaussian fit the interval is for a new response, and otherwise for its mean.
    scale
        "response", or "link" for the linear predictor.
    out
        Stream to a .csv, .csv.gz, .parquet or .zarr path, or as CSV to a binary file, in bounded
        memory. The result is then the counts `n_rows`, `n_missing` and `n_unseen`.
    keep, where, overwrite
        For `out`: columns to copy beside the unit's, a row filter, and leave to replace the path.
    storage_options, scheduler, threads, progress
        As for `summarize`. `out` is always written by this machine's threads.
    """
    predictor = Predictor(fit, level, interval, scale)
    source = open_source(data, storage_options=storage_options)
    columns = predictor.columns(source.names)
    require_columns(source, columns)
    if out is not None:
        from mtl_stream.results.predict_stream import PredictedRows

        if scheduler is not None:
            raise MtlError("out= is written by this machine. For a cluster, pass Dask data.")
        with open_plan("threads", threads) as plan:
            rows = PredictedRows(source, predictor, keep, where, plan.threads, progress)
        return rows.write(out, overwrite=overwrite, storage_options=storage_options)
    if len(keep) or where is not None:
        raise MtlError("keep and where shape a written file. Give out=, or select the rows first.")

    library = type(data).__module__.partition(".")[0]
    if hasattr(data, "map_partitions"):
        return _lazy_frame(predictor, data, columns)
    if library == "polars" and source.n_rows is None:
        return _lazy_query(predictor, data, columns)
    if library == "xarray" or _holds_dask_arrays(data):
        from mtl_stream.results.predict_arrays import is_lazy, lazy_outputs

        if is_lazy(source, columns):
            function = partial(_in_memory, predictor)
            dims, outputs = lazy_outputs(source, columns, function, len(predictor.outputs))
            return _as_xarray(predictor, data, dims, outputs)

    layout = source.layout(columns)
    with open_plan(scheduler, threads) as plan:
        values = _gather(predictor, source, layout, plan, progress)
    if library == "xarray":
        from mtl_stream.results.predict_arrays import row_dims

        return _as_xarray(predictor, data, row_dims(source, columns), values)
    if layout:
        return _as_xarray(predictor, layout, list(layout), values)
    if library in ("polars", "pyarrow"):
        return _as_arrow(predictor, values, polars=library == "polars", table=interval is not None)
    if isinstance(data, Mapping) and all(isinstance(v, pd.Series) for v in data.values()):
        data = pd.DataFrame(data)
    return _as_pandas(predictor, values, data.index if isinstance(data, pd.DataFrame) else None)


def _holds_dask_arrays(data: Any) -> bool:
    arrays = data.values() if isinstance(data, Mapping) else [data]
    return all(hasattr(a, "ndim") and not hasattr(a, "columns") for a in arrays) and any(
        hasattr(array, "dask") for array in arrays
    )


def _pieces(predictor: Predictor, _: int, blocks: Iterator[Block]) -> list[_Piece]:
    return [
        (predictor(piece)[0], piece.get(POSITION))  # type: ignore[misc]
        for block in blocks
        for piece in slices(block)
    ]


def _joined(lists: list[list[_Piece]]) -> list[_Piece]:
    return list(chain.from_iterable(lists))


def _gather(
    predictor: Predictor,
    source: Source,
    layout: Mapping[str, np.ndarray] | None,
    plan: Plan,
    progress: Progress | None,
) -> np.ndarray:
    """Return (outputs, rows), or (outputs, *grid) for a `layout`."""
    columns = predictor.columns(source.names) + [POSITION] * bool(layout)
    parts = source.parts(columns, ids=predictor.design.ids, n_parts=plan.n_parts(source.n_rows))
    pieces = plan.map_reduce(
        partial(_pieces, predictor), _joined, parts, n_rows=source.n_rows, progress=progress
    )
    shape = [*map(len, layout.values())] if layout else [sum(len(p[0][0]) for p in pieces)]
    values = np.empty((len(predictor.outputs), math.prod(shape)))
    stop = values.shape[1]
    while pieces:  # each is freed once it is copied
        outputs, position = pieces.pop()
        rows = slice(stop - len(outputs[0]), stop)
        for line, output in zip(values, outputs, strict=True):
            line[rows if position is None else position] = output
        stop = rows.start
    return values.reshape(len(values), *shape)


def _in_memory(predictor: Predictor, data: Any) -> np.ndarray:
    """Return (outputs, rows) for one chunk of a lazy table, in the calling thread."""
    source = open_source(data)
    parts = source.parts(predictor.columns(source.names), ids=predictor.design.ids, n_parts=1)
    blocks = (outputs for part in parts for outputs, _ in _pieces(predictor, 0, part()))
    return np.concatenate([np.empty((len(predictor.outputs), 0)), *blocks], axis=1)


def _as_pandas(predictor: Predictor, values: np.ndarray, index: pd.Index | None) -> Any:
    if len(values) == 1:
        return pd.Series(values[0], index, name=predictor.outputs[0], copy=False)
    return pd.DataFrame(values.T, index, predictor.outputs, copy=False)


def _as_arrow(predictor: Predictor, values: np.ndarray, *, polars: bool, table: bool) -> Any:
    import pyarrow as pa

    result = pa.table([pa.array(line, from_pandas=True) for line in values], predictor.outputs)
    if polars:
        import polars as pl

        result = pl.DataFrame(result)
    return result if table else result[predictor.outputs[0]]


def _as_xarray(predictor: Predictor, like: Any, dims: Sequence[str], values: Any) -> Any:
    """`like` is xarray data or a layout, and lends the coordinates that lie along `dims`."""
    import xarray as xr

    if isinstance(like, xr.Dataset | xr.DataArray):
        coords: Any = like.coords.to_dataset()
        coords = coords.drop_dims([dim for dim in coords.dims if dim not in dims]).coords
    elif len(dims) > 1:
        coords = like
    else:
        coords, dims = None, ["row"]
    variables = {name: (dims, values[place]) for place, name in enumerate(predictor.outputs)}
    result = xr.Dataset(variables, coords)
    return result if len(variables) > 1 else result[predictor.outputs[0]]


def _partition(predictor: Predictor, frame: pd.DataFrame) -> Any:
    return _as_pandas(predictor, _in_memory(predictor, frame), frame.index)


def _lazy_frame(predictor: Predictor, frame: Any, columns: list[str]) -> Any:
    used = frame[[name for name in frame.columns if str(name) in columns]]
    meta = _as_pandas(predictor, np.empty((len(predictor.outputs), 0)), frame._meta.index)
    return used.map_partitions(partial(_partition, predictor), meta=meta)


def _lazy_query(predictor: Predictor, query: Any, columns: list[str]) -> Any:
    import polars as pl

    def batch(frame: Any) -> Any:
        return _as_arrow(
            predictor, _in_memory(predictor, frame.to_arrow()), polars=True, table=True
        )

    return query.select(columns).map_batches(
        batch,
        schema=dict.fromkeys(predictor.outputs, pl.Float64),
        streamable=True,
        predicate_pushdown=False,
        projection_pushdown=False,
    )
