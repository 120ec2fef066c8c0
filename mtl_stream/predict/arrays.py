"""Lazy predictions for variables that Dask holds, chunk by chunk."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import dask
import numpy as np


def is_lazy(source: Any, columns: Sequence[str]) -> bool:
    fields = source.cells(columns)[0].values()
    return any(dask.is_dask_collection(getattr(item.variable, "data", None)) for item in fields)


def _chunk(
    function: Callable[[Any], np.ndarray],
    dims: Sequence[str],
    described: Mapping[str, tuple[tuple[str, ...], Mapping[str, Any]]],
    *pieces: np.ndarray,
) -> np.ndarray:
    """Return (outputs, *shape) for the columns' pieces, given their dimensions and attributes."""
    import xarray as xr

    own = [xr.Variable(d, piece) for (d, _), piece in zip(described.values(), pieces, strict=True)]
    found = {dim: size for variable in own for dim, size in variable.sizes.items()}
    sizes = {dim: found[dim] for dim in dims}
    table = {
        name: ("__row__", variable.set_dims(sizes).values.ravel(), attrs)
        for (name, (_, attrs)), variable in zip(described.items(), own, strict=True)
    }
    values = function(xr.Dataset(table))
    return values.reshape(len(values), *sizes.values())


def lazy_outputs(
    source: Any,
    columns: Sequence[str],
    function: Callable[[Any], np.ndarray],
    n_outputs: int,
) -> tuple[list[str], Any]:
    """Return the rows' dimensions, and the Dask array (outputs, *dims) of `function` on them."""
    import dask.array as da

    fields, sizes = source.cells(columns)
    arguments: list[Any] = []
    for item in fields.values():
        if hasattr(item.variable, "data"):
            array = item.variable.data.isel(item.fixed).chunk().data
        else:  # a dimension without a coordinate
            array = da.arange(item.variable.shape[0], chunks=-1)
        arguments += [array, item.dims]
    described = {name: (item.dims, item.variable.attrs) for name, item in fields.items()}
    return list(sizes), da.blockwise(
        partial(_chunk, function, list(sizes), described),
        ("__output__", *sizes),
        *arguments,
        new_axes={"__output__": n_outputs},
        meta=np.empty((0,) * (1 + len(sizes))),
        token="predict",
    )
