"""Lazy predictions for variables that Dask holds, chunk by chunk."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import numpy as np

from mtl_stream.sources.arrays import ArraySource, Field


def is_lazy(source: Any, columns: Sequence[str]) -> bool:
    fields = source.cells(columns)[0].values()
    return any(dask.is_dask_collection(getattr(item.variable, "data", None)) for item in fields)


def _chunk(
    function: Callable[[Any], np.ndarray],
    dims: Sequence[str],
    fields: Mapping[str, Field],
    *pieces: np.ndarray,
) -> np.ndarray:
    """Return (outputs, *shape) for the pieces of the `fields`."""
    import xarray as xr

    own = [xr.Variable(f.dims, piece) for f, piece in zip(fields.values(), pieces, strict=True)]
    found = {dim: size for variable in own for dim, size in variable.sizes.items()}
    sizes = {dim: found[dim] for dim in dims}
    rows = (math.prod(sizes.values()),)
    columns = [
        replace(
            item.variable,
            name=name,
            dims=("__row__",),
            shape=rows,
            data=xr.Variable("__row__", piece.set_dims(sizes).values.ravel()),  # type: ignore[call-arg]
        )
        for (name, item), piece in zip(fields.items(), own, strict=True)
    ]
    values = function(ArraySource(columns, "The Dataset"))
    return values.reshape(len(values), *sizes.values())


def lazy_outputs(
    source: Any,
    columns: Sequence[str],
    function: Callable[[Any], np.ndarray],
    n_outputs: int,
) -> tuple[list[str], Any]:
    """Return the rows' dimensions, and the Dask array (outputs, *dims) of `function` on them."""
    import dask.array as da

    from mtl_stream.sources.xarray_data import without_values

    fields, sizes = source.cells(columns)
    arguments: list[Any] = []
    for item in fields.values():
        if hasattr(item.variable, "data"):
            array = item.variable.data.isel(item.fixed).chunk().data
        else:  # a dimension without a coordinate
            array = da.arange(item.variable.shape[0], chunks=-1)
        arguments += [array, item.dims]
    described = {
        n: replace(item, variable=without_values(item.variable)) for n, item in fields.items()
    }
    return list(sizes), da.blockwise(
        partial(_chunk, function, list(sizes), described),
        ("__output__", *sizes),
        *arguments,
        new_axes={"__output__": n_outputs},
        meta=np.empty((0,) * (1 + len(sizes))),
        token="predict",
    )
