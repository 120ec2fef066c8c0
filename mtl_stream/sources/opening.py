"""From whatever a user passes as data to the source that reads it."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from mtl_stream.columns.conversion import from_numpy
from mtl_stream.errors import DataError
from mtl_stream.io.location import Location, locate
from mtl_stream.sources.arrow_table import ArrowSource, guard
from mtl_stream.sources.base import Opening, Source
from mtl_stream.sources.file_bytes import text_options
from mtl_stream.sources.many import UNIT, ManySource, Member
from mtl_stream.sources.pandas_frame import DaskFrameSource, PandasSource
from mtl_stream.sources.paths import member_at, open_path


def _is(data: Any, library: str, *classes: str) -> bool:
    """Return whether `data` is of one of a library's classes, without importing the library."""
    return any(
        kind.__module__.partition(".")[0] == library and kind.__name__ in classes
        for kind in type(data).__mro__
    )


def _is_column(data: Any) -> bool:
    return (
        isinstance(data, list | tuple | range | pa.Array | pa.ChunkedArray)
        or (getattr(data, "ndim", None) is not None and not hasattr(data, "columns"))
        or _is(data, "polars", "Series")
        or _is(data, "dask", "Series")
    )


def _open_tables(tables: Sequence[Any], units: Sequence[Any] | None, opening: Opening) -> Source:
    if not tables:
        raise DataError("There are no rows: the collection of tables is empty.")
    members = [
        member_at(locate(table, opening.storage_options), opening)
        if isinstance(table, str | os.PathLike)
        else Member(partial(open_source, table, opening), f"The table {key!r}")
        for key, table in zip(units or range(len(tables)), tables, strict=True)
    ]
    labels = {UNIT: partial(from_numpy, np.fromiter(units, object), UNIT)} if units else {}
    return ManySource(members, labels)


def _open_mapping(data: Mapping[Any, Any], opening: Opening) -> Source:
    values = list(data.values())
    if any(isinstance(value, Number) for value in values):
        raise DataError(
            "The mapping holds single values, not columns. For rows given as dicts, pass "
            "pandas.DataFrame([row, ...])."
        )
    if not values or not all(map(_is_column, values)):
        return _open_tables(values, list(data), opening)
    if all(_is(value, "pandas", "Series") for value in values):
        if not all(value.index.equals(values[0].index) for value in values):
            # Aligning leaves gaps, which would turn plain integers into floats.
            data = {
                name: value.convert_dtypes() if value.dtype.kind in "iub" else value
                for name, value in data.items()
            }
        with guard():
            return open_source(pd.DataFrame(data))
    from mtl_stream.sources.xarray_data import from_arrays

    return from_arrays(data)


def open_source(data: Any, opening: Opening = Opening()) -> Source:
    """Return the source for a path, a glob, a URL, an object in memory, or several of them."""
    text_options(opening.read_options)  # a mistake is refused whatever the format
    if isinstance(data, Source):
        return data
    if isinstance(data, str | os.PathLike | Location):
        return open_path(locate(data, opening.storage_options), opening)
    if _is(data, "pandas", "DataFrame") or _is(data, "dask", "DataFrame"):
        return DaskFrameSource(data) if _is(data, "dask", "DataFrame") else PandasSource(data)
    if _is(data, "xarray", "Dataset", "DataArray"):
        from mtl_stream.sources.xarray_data import XarraySource

        if _is(data, "xarray", "DataArray"):
            data = data.to_dataset(name=data.name or "value")
        return XarraySource(data, opening=opening)
    if _is(data, "pyarrow", "Dataset") or _is(data, "polars", "DataFrame", "LazyFrame"):
        return ArrowSource(data)
    if hasattr(data, "__arrow_c_stream__") and type(data).__name__ != "Series":
        with guard():
            return ArrowSource(pa.table(data))
    if _is(data, "zarr", "Group") and hasattr(data.store, "root"):
        return open_source(data.store.root / data.path, opening)
    if isinstance(data, Mapping):
        return _open_mapping(data, opening)
    if isinstance(data, list | tuple):
        return _open_tables(data, None, opening)
    if _is(data, "numpy", "ndarray") or _is(data, "dask", "Array"):
        if data.dtype.names:
            return _open_mapping({name: data[name] for name in data.dtype.names}, opening)
        if data.ndim == 2:
            return _open_mapping({f"X_{j}": data[:, j] for j in range(data.shape[1])}, opening)
    raise DataError(
        f"Cannot read rows from an object of type {type(data).__name__}. Give a path, a glob or "
        "a URL; a pandas, Polars, Arrow, Dask or xarray table; or a mapping of columns or tables."
    )
