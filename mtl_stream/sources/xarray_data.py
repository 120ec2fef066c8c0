"""xarray Datasets, NetCDF files, and mappings of arrays."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import dask
import numpy as np
import pandas as pd
import pyarrow as pa
import xarray as xr
from dask.delayed import delayed

from mtl_stream.columns.blocks import Coded, ModelDates, Ordered, Roles
from mtl_stream.columns.conversion import from_arrow, from_pandas
from mtl_stream.errors import DataError
from mtl_stream.extras import import_extra
from mtl_stream.io.atomic import kind_in
from mtl_stream.io.location import Location, locate
from mtl_stream.sources.arrays import (
    BOUNDS,
    ArraySource,
    Field,
    Reader,
    Region,
    Tiling,
    Variable,
    read_tiles,
)
from mtl_stream.sources.base import Opening, Part, Parts, StoredSource
from mtl_stream.sources.cf import APPLIED, PACKING, with_defaults
from mtl_stream.sources.levels import with_levels


@dataclass(frozen=True, eq=False)
class XarrayVariable(Variable):
    """An `xarray.Variable`, or the piece of one that starts at `origin`."""

    data: Any
    origin: Mapping[str, int] = field(default_factory=dict)
    location: Location | None = None

    def _read(self, region: Region) -> np.ndarray:
        starts = (self.origin.get(dim, 0) for dim in self.dims)
        own = tuple(slice(s.start - o, s.stop - o) for s, o in zip(region, starts, strict=True))
        if self.location is None:
            return self.data[own].values
        with self.location.guard():
            return self.data[own].values

    def reader(self) -> Reader:
        return self._read

    def within(self, bounds: Mapping[str, slice]) -> Variable:
        own = {dim: span for dim, span in bounds.items() if dim in self.dims}
        origin = {dim: span.start for dim, span in own.items()}
        return replace(self, data=self.data.isel(own), origin=origin)


def _cf_attrs(name: str, data: xr.Variable, *, ours: bool) -> Mapping[str, Any]:
    """Return the attributes that are still to be applied. xarray moves the rest to `encoding`."""
    encoding = data.encoding
    attrs = {key: encoding[key] for key in BOUNDS if key in encoding} | data.attrs
    if "dtype" in encoding and (dtype := np.dtype(encoding["dtype"])).kind in "iuf":
        # xarray overlooks a `missing_value` that is not of the variable's own type.
        applied = {key: encoding[key] for key in (*PACKING, "missing_value") if key in encoding}
        masked = {"_FillValue": None} if encoding.get("_FillValue") is not None else {}
        attrs[APPLIED] = applied | masked | {"dtype": dtype}
    if ours:
        return attrs
    # Of xarray's readers, only those for NetCDF-4 name each variable's file.
    return with_defaults(attrs, data.dtype, axis=data.dims == (name,), netcdf="source" in encoding)


def _variable(
    name: str, data: xr.Variable, attrs: Mapping[str, Any], location: Location | None = None
) -> XarrayVariable:
    dims = tuple(map(str, data.dims))
    if data.chunks is not None:
        chunks = tuple(max(1, *sizes) for sizes in data.chunks)
    elif (stored := data.encoding.get("preferred_chunks")) and not data._in_memory:
        chunks = tuple(int(np.max(stored.get(dim, 1))) for dim in dims)
    else:
        chunks = None
    return XarrayVariable(
        name, dims, data.shape, chunks, attrs, data.to_base_variable(), {}, location
    )


def without_values(variable: Variable) -> XarrayVariable:
    """Return what a task needs to decode the piece of `variable` that Dask hands it."""
    if (levels := variable.levels) is not None:
        levels = _variable(levels.name, xr.Variable("level", levels.whole()), {})
    return XarrayVariable(
        variable.name, variable.dims, variable.shape, None, variable.attrs, None, levels=levels
    )


def _computed_part(
    fields: dict[str, Field], roles: Roles, tiling: Tiling, number: int, *pieces: Any
) -> Part:
    """Return the part for one tile, given the tile's piece of each variable."""
    tile = tiling.tile(number)
    variables: dict[Any, None] = dict.fromkeys(item.variable for item in fields.values())
    filled = {
        v: replace(
            v,
            data=xr.Variable(v.dims, piece),
            origin={dim: span.start for dim, span in tile.items()},
        )
        if piece is not None
        else v
        for v, piece in zip(variables, pieces, strict=True)
    }
    own = {name: Field(filled[item.variable], item.fixed) for name, item in fields.items()}
    return partial(read_tiles, own, roles, tiling, range(number, number + 1))


class _HeldSource(ArraySource):
    """Variables that xarray holds: in memory, on disk or backed by Dask."""

    def _parts(self, fields: dict[str, Field], roles: Roles, tiling: Tiling, n_parts: int) -> Parts:
        variables: list[Any] = list(dict.fromkeys(item.variable for item in fields.values()))
        if not any(dask.is_dask_collection(getattr(v, "data", None)) for v in variables):
            return super()._parts(fields, roles, tiling, n_parts)
        # A part for each tile, so that Dask holds few chunks at a time.
        stored = [v for v in variables if isinstance(v, XarrayVariable)]
        arrays = [
            v.data.chunk({dim: tiling.steps.get(dim, -1) for dim in v.dims}).data for v in stored
        ]
        # Optimised together, so that work that the variables share is done once.
        pieces = {
            v: array.to_delayed(optimize_graph=False)
            for v, array in zip(stored, dask.optimize(*arrays), strict=True)
        }
        bare = {v: without_values(v) if v in pieces else v for v in variables}
        empty = {name: Field(bare[item.variable], item.fixed) for name, item in fields.items()}
        to_part = delayed(partial(_computed_part, empty, roles, tiling), name="tile")
        parts: Parts = []
        for number in range(math.prod(tiling.counts)):
            at = {dim: s.start // tiling.steps[dim] for dim, s in tiling.tile(number).items()}
            own = (
                pieces[v][tuple(at.get(dim, 0) for dim in v.dims)] if v in pieces else None
                for v in variables
            )
            parts.append(to_part(number, *own))
        return parts


class XarraySource(_HeldSource):
    """A Dataset."""

    def __init__(
        self, dataset: xr.Dataset, location: Location | None = None, opening: Opening = Opening()
    ) -> None:
        self._dataset, self.opening = dataset, opening
        # A MultiIndex is there through its levels.
        stacked = {dim for dim, index in dataset.indexes.items() if index.nlevels > 1}
        self._stacked = stacked & set(dataset.dims)
        self._ours = kind_in(dataset.attrs) == "rows"
        path = dataset.encoding.get("source")
        file = location or (locate(path) if isinstance(path, str) and "://" not in path else None)
        variables: list[Variable] = [
            _variable(str(n), data, _cf_attrs(str(n), data, ours=self._ours), file)
            if isinstance(data.dtype, np.dtype)
            else _column(str(n), data.data, data.dims)  # one of pandas' own types
            for n, data in dataset.variables.items()
            if n not in self._stacked
        ]
        if self._ours:
            variables = with_levels(variables, dataset.attrs)
        super().__init__(variables, str(location or "The Dataset"))

    def _parts(self, fields: dict[str, Field], roles: Roles, tiling: Tiling, n_parts: int) -> Parts:
        for name in fields:
            # Its places 0, 1, 2 ... would mean other cells in any other selection.
            if name in self._stacked and roles[name] == "id":
                levels = ":".join(map(str, self._dataset.indexes[name].names))
                raise DataError(f"{name!r} is a stacked dimension. Write {levels} in its place.")
        self._require_files(fields)
        for store in self.locations() if self._ours else ():
            if store.fs.isdir(store.path):  # xarray would read an absent chunk as the fill value
                from mtl_stream.sources.zarr_store import ZarrSource

                ZarrSource(store, self.opening).require_chunks(fields)
        return super()._parts(fields, roles, tiling, n_parts)

    def _require_files(self, fields: Mapping[str, Field]) -> None:
        """Refuse Dask arrays whose file is gone. A persisted one needs none, so try a cell."""
        for variable in {item.variable for item in fields.values()}:
            if isinstance(variable, XarrayVariable) and dask.is_dask_collection(variable.data):
                path = variable.data.encoding.get("source") or self._dataset.encoding.get("source")
                if isinstance(path, str) and "://" not in path and not os.path.exists(path):
                    with locate(path).guard():
                        variable.data[(slice(1),) * len(variable.dims)].compute()

    def locations(self) -> Sequence[Location]:
        path = self._dataset.encoding.get("source")
        return [locate(path)] if isinstance(path, str) and os.path.exists(path) else []


def _netcdf_engine(location: Location) -> dict[str, Any]:
    """Return the options that choose xarray's reader for a file."""
    signature = location.fs.cat_file(location.path, 0, 4)
    if signature in (b"CDF\x01", b"CDF\x02"):
        return {"engine": "scipy"}  # the netCDF4 library reads zeros past the end of a cut file
    if location.is_local and find_spec("netCDF4"):
        return {"engine": "netcdf4"}
    if signature == b"CDF\x05":
        raise DataError(
            f"{location} is in NetCDF's 64-bit data format (CDF-5), which only the netCDF4 "
            "package reads, from a local file. Install it with: pip install netCDF4"
        )
    for module in ("h5netcdf", "h5py"):
        import_extra(module, extra="netcdf", purpose="Reading NetCDF-4")
    return {"engine": "h5netcdf", "phony_dims": "sort"}


class NetcdfSource(StoredSource, XarraySource):
    """One NetCDF file. Values are decoded block by block, so that ids never become floats."""

    def __init__(self, location: Location, opening: Opening) -> None:
        StoredSource.__init__(self, location, opening)
        with location.guard():
            engine = _netcdf_engine(location)
            file = location.path if location.is_local else location.fs.open(location.path)
        try:
            with location.guard():
                dataset = xr.open_dataset(
                    file,
                    mask_and_scale=False,
                    decode_times=False,
                    decode_timedelta=False,
                    cache=False,
                    create_default_indexes=False,
                    **engine,
                )
        except DataError as error:
            raise DataError(
                f"{error} It may be cut short, or no NetCDF file: copy or write it again."
            ) from None
        if not dataset.variables:
            raise DataError(
                f"{location} holds no variables. If they are in a group, pass "
                "xarray.open_dataset(path, group=...) in place of the path."
            )
        XarraySource.__init__(self, dataset, location, opening)


def _unmasked(array: np.ndarray) -> np.ndarray:
    """Return a masked array with NaN or None in its gaps."""
    kind = array.dtype.kind
    gap: Any = np.array("NaT" if kind in "Mm" else np.nan, array.dtype) if kind in "fMm" else None
    return np.where(np.ma.getmaskarray(array), gap, np.ma.getdata(array))


def _lazy_array(array: Any) -> Any:
    """Return a Dask array of known chunks. Integers with gaps become objects, not floats."""
    if hasattr(array, "to_dask_array"):
        plain = isinstance(array.dtype, np.dtype) or array.dtype.kind in "fM"
        return (array if plain else array.astype(object)).to_dask_array(lengths=True)
    if np.ma.isMaskedArray(array._meta):
        array = array.map_blocks(_unmasked, meta=_unmasked(array._meta))
    return array.copy().compute_chunk_sizes() if np.isnan(array.shape).any() else array


def _own_array(name: str, array: Any) -> Any:
    """Return any library's array as NumPy values, masked or not, or as codes into levels."""
    # NumPy would make floats of integers with gaps. A column of no use is refused only if used.
    with suppress(DataError):
        if isinstance(array, pd.Series | pd.Index):
            return from_pandas(array.array, name, "copy")
        if isinstance(array, pd.api.extensions.ExtensionArray):
            return from_pandas(array, name, "copy")
        if isinstance(array, pa.Array | pa.ChunkedArray):
            return from_arrow(array, name, "copy")
        if hasattr(array, "to_arrow"):
            return from_arrow(array.to_arrow(), name, "copy")
    if np.ma.isMaskedArray(array):
        return array
    try:
        return np.asarray(array, object if isinstance(array, list | tuple) else None)
    except (ValueError, TypeError) as error:
        raise DataError(f"{name!r} is no array ({error}). Give it one value a row.") from None


def _column(name: str, array: Any, dims: Sequence[Any] = ("__row__",)) -> XarrayVariable:
    array = _lazy_array(array) if dask.is_dask_collection(array) else _own_array(name, array)
    attrs: dict[str, Any] = (
        {"model_calendar": array.calendar}
        if isinstance(array, ModelDates)
        else {"ordered": isinstance(array, Ordered)}
    )
    levels = None
    if isinstance(array, Coded):
        array, levels = array.codes, _variable(name, xr.Variable("level", array.values), {})
    elif np.ma.isMaskedArray(array) and array.dtype.kind in "iu":
        array = array if array.itemsize == 8 else array.astype(np.int64)  # leaves a value free
        present, mark = array.compressed(), np.iinfo(array.dtype).max
        while mark in present:
            mark -= 1
        array, attrs = array.filled(mark), {"missing_value": mark}
    elif np.ma.isMaskedArray(array):
        array = _unmasked(array)
    if array.ndim not in (1, 2):
        raise DataError(
            f"{name!r} has {array.ndim} dimensions. Give columns, 2-D arrays of features, or "
            "an xarray Dataset."
        )
    data = xr.Variable((*dims, f"__{name}__")[: array.ndim], array)
    return replace(_variable(name, data, attrs), levels=levels)


def from_arrays(arrays: Mapping[Any, Any]) -> ArraySource:
    """Return the source for 1-D columns and 2-D feature arrays of equal length."""
    variables = [_column(str(name), array) for name, array in arrays.items()]
    if len(set((lengths := {v.name: v.shape[0] for v in variables}).values())) > 1:
        raise DataError(f"The columns differ in length: {lengths}. Give each a value a row.")
    return _HeldSource(variables, "The mapping")
