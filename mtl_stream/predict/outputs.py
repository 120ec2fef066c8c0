"""Predictions for any source, in the shape of that source."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mtl_stream.columns.blocks import Block, slices
from mtl_stream.errors import FormulaError, MtlError
from mtl_stream.io.location import PathLike, StorageOptions, locate
from mtl_stream.model.record import Model
from mtl_stream.options import checked, pick
from mtl_stream.predict.arrays import is_lazy, lazy_outputs
from mtl_stream.predict.predictor import Predictor, predictor_of
from mtl_stream.predict.stream import write_predictions
from mtl_stream.sources.base import POSITION
from mtl_stream.sources.opening import open_source
from mtl_stream.streaming.passes import Pass, Reading, joined, open_pass
from mtl_stream.streaming.tasks import Progress

# The outputs for one block, and the places of its rows if they are cells of a grid.
_Piece = tuple[list[np.ndarray], np.ndarray | None]


@checked
def predict(
    fit: Model,
    data: Any,
    *,
    level: str = "unit",
    interval: float | None = None,
    scale: str = "response",
    unit_features: Any = None,
    out: PathLike | IO[bytes] | None = None,
    keep: Sequence[str] = (),
    where: str | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    read_options: Mapping[str, str] | None = None,
    absent_chunks: str = "error",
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
        mean over subgroups. A unit that the fit has not seen gets the population's.
    interval
        A probability such as 0.95. The result is then a table: `prediction`, `lower`, `upper`.
        For a Gaussian fit the interval is for a new response, and otherwise for its mean.
    scale
        "response", or "link" for the linear predictor.
    unit_features
        A table like the fit's. An unseen unit that it lists gets what its features predict.
    out
        Stream to a .csv, .csv.gz, .parquet or .zarr path, or as CSV to a binary file, in bounded
        memory. The result is then the counts `n_rows`, `n_missing` and `n_unseen`.
    keep, where, overwrite
        For `out`: columns to copy beside the unit's, a row filter, and leave to replace the path.
    storage_options, read_options, absent_chunks, scheduler, threads, progress
        As for `summarize`. `out` is always written by this machine's threads.

    >>> fit.predict(rows, interval=0.95).columns.tolist()
    ['prediction', 'lower', 'upper']
    """
    reading = pick(Reading, locals())
    predictor = predictor_of(fit, level, interval, scale, unit_features)
    source = reading.open(data)
    roles = predictor.roles(source.names)
    source.require(columns := list(roles), FormulaError)
    if out is not None:
        if scheduler is not None:
            raise MtlError("out= is written by this machine. For a cluster, pass Dask data.")
        target = locate(out, storage_options) if isinstance(out, str | os.PathLike) else out
        return write_predictions(source, predictor, keep, reading, target, overwrite)
    if len(keep) or where is not None:
        raise MtlError("keep and where shape a written file. Give out=, or select the rows first.")

    library = type(data).__module__.partition(".")[0]
    if hasattr(data, "map_partitions"):
        return _lazy_frame(predictor, data, columns)
    if library == "polars" and source.n_rows is None:
        return _lazy_query(predictor, data, columns)
    if (library == "xarray" or _holds_dask_arrays(data)) and is_lazy(source, columns):
        function = partial(_in_memory, predictor)
        dims, outputs = lazy_outputs(source, columns, function, len(predictor.outputs))
        return _as_xarray(predictor, data, dims, outputs)

    layout = source.layout(columns)
    with open_pass(source, roles | ({POSITION: "value"} if layout else {}), reading) as rows:
        values = _gather(predictor, rows, layout)
    if library == "xarray":
        return _as_xarray(predictor, data, list(source.cells(columns)[1]), values)  # type: ignore[attr-defined]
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


def _pieces(predictor: Predictor, blocks: Iterator[Block]) -> list[_Piece]:
    return [(predictor(block)[0], block.get(POSITION)) for block in blocks]  # type: ignore[misc]


def _gather(
    predictor: Predictor, rows: Pass, layout: Mapping[str, np.ndarray] | None
) -> np.ndarray:
    """Return (outputs, rows), or (outputs, *grid) for a `layout`."""
    pieces = rows.run(partial(_pieces, predictor), joined)
    shape = [*map(len, layout.values())] if layout else [sum(len(p[0][0]) for p in pieces)]
    values = np.empty((len(predictor.outputs), math.prod(shape)))
    stop = values.shape[1]
    while pieces:  # each is freed once it is copied
        outputs, position = pieces.pop()
        span = slice(stop - len(outputs[0]), stop)
        for line, output in zip(values, outputs, strict=True):
            line[span if position is None else position] = output
        stop = span.start
    return values.reshape(len(values), *shape)


def _in_memory(predictor: Predictor, data: Any) -> np.ndarray:
    """Return (outputs, rows) for one chunk of a lazy table, in the calling thread."""
    source = open_source(data)
    blocks = chain.from_iterable(map(slices, source.blocks(predictor.roles(source.names))))
    return np.concatenate(
        [np.empty((len(predictor.outputs), 0)), *(predictor(b)[0] for b in blocks)], axis=1
    )


def _as_pandas(predictor: Predictor, values: np.ndarray, index: pd.Index | None) -> Any:
    if len(values) == 1:
        return pd.Series(values[0], index, name=predictor.outputs[0], copy=False)
    return pd.DataFrame(values.T, index, predictor.outputs, copy=False)


def _as_arrow(predictor: Predictor, values: np.ndarray, *, polars: bool, table: bool) -> Any:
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
