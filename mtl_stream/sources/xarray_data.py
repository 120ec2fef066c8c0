"""xarray Datasets, NetCDF files, and mappings of NumPy or Dask arrays."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import dask
import numpy as np
import xarray as xr
from dask.delayed import delayed

from mtl_stream.columns.blocks import Roles
from mtl_stream.errors import DataError
from mtl_stream.extras import import_extra
from mtl_stream.io.atomic import kind_in
from mtl_stream.io.location import Location, locate
from mtl_stream.sources.arrays import (
    ArraySource,
    Care,
    Field,
    Reader,
    Region,
    Tiling,
    Variable,
    read_tiles,
)
from mtl_stream.sources.base import Opening, Part, Parts, StoredSource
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

    def reader(self, care: Care) -> Reader:
        return self._read

    def within(self, bounds: Mapping[str, slice]) -> Variable:
        own = {dim: span for dim, span in bounds.items() if dim in self.dims}
        origin = {dim: span.start for dim, span in own.items()}
        return replace(self, data=self.data.isel(own), origin=origin)


def _variable(name: str, data: xr.Variable, location: Location | None) -> XarrayVariable:
    dims = tuple(map(str, data.dims))
    if data.chunks is not None:
        chunks = tuple(max(1, *sizes) for sizes in data.chunks)
    elif (stored := data.encoding.get("preferred_chunks")) and not data._in_memory:
        chunks = tuple(stored.get(dim, 1) for dim in dims)
    else:
        chunks = None
    # Attributes that xarray has applied are no longer among `attrs`, but for our unit of time.
    attrs = {k: v for k, v in data.attrs.items() if data.dtype.kind != "M" or k == "column"}
    return XarrayVariable(
        name, dims, data.shape, chunks, attrs, data.to_base_variable(), {}, location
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


class XarraySource(ArraySource):
    """A Dataset in memory, on disk or backed by Dask."""

    def __init__(
        self, dataset: xr.Dataset, location: Location | None = None, opening: Opening = Opening()
    ) -> None:
        self._dataset, self.opening = dataset, opening
        # A MultiIndex is there through its levels.
        stacked = {dim for dim, index in dataset.indexes.items() if index.nlevels > 1}
        self._stacked = stacked & set(dataset.dims)
        variables: list[Variable] = [
            _variable(str(name), data, location)
            for name, data in dataset.variables.items()
            if name not in self._stacked
        ]
        self._ours = kind_in(dataset.attrs) == "rows"
        if self._ours:
            variables = with_levels(variables, dataset.attrs)
        super().__init__(variables, str(location or "The Dataset"))

    def _parts(self, fields: dict[str, Field], roles: Roles, tiling: Tiling, n_parts: int) -> Parts:
        for name in fields:
            # Its places 0, 1, 2 ... would mean other cells in any other selection.
            if name in self._stacked and roles[name] == "id":
                levels = ":".join(map(str, self._dataset.indexes[name].names))
                raise DataError(f"{name!r} is a stacked dimension. Write {levels} in its place.")
        for store in self.locations() if self._ours else ():
            if store.fs.isdir(store.path):  # xarray would read an absent chunk as the fill value
                from mtl_stream.sources.zarr_store import ZarrSource

                ZarrSource(store, self.opening).require_chunks(fields)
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
        bare = {v: replace(v, data=None) if v in pieces else v for v in variables}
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

    def locations(self) -> Sequence[Location]:
        path = self._dataset.encoding.get("source")
        return [locate(path)] if isinstance(path, str) and os.path.exists(path) else []


class NetcdfSource(StoredSource, XarraySource):
    """One NetCDF file. Values are decoded block by block, so that ids never become floats."""

    def __init__(self, location: Location, opening: Opening) -> None:
        StoredSource.__init__(self, location, opening)
        with location.guard():
            classic = location.fs.cat_file(location.path, 0, 3) == b"CDF"
            if not classic and not (location.is_local and find_spec("netCDF4")):
                for module in ("h5netcdf", "h5py"):
                    import_extra(module, extra="netcdf", purpose="Reading NetCDF-4")
            dataset = xr.open_dataset(
                location.path if location.is_local else location.fs.open(location.path),
                mask_and_scale=False,
                decode_times=False,
                decode_timedelta=False,
                cache=False,
                create_default_indexes=False,
            )
        XarraySource.__init__(self, dataset, location, opening)


def from_arrays(arrays: Mapping[Any, Any]) -> XarraySource:
    """Return the source for 1-D columns and 2-D feature arrays of equal length."""
    variables = {}
    for name, array in arrays.items():
        if not dask.is_dask_collection(array):
            if np.ma.is_masked(array):
                array = np.where(
                    array.mask, np.nan if array.dtype.kind == "f" else None, array.data
                )  # type: ignore[arg-type]
            array = np.asarray(array, object if isinstance(array, list) else None)
        elif hasattr(array, "to_dask_array"):
            array = array.to_dask_array(lengths=True)
        elif np.isnan(array.shape).any():
            array = array.copy().compute_chunk_sizes()
        if array.ndim not in (1, 2):
            raise DataError(
                f"{name!r} has {array.ndim} dimensions. Give columns, 2-D arrays of features, or "
                "an xarray Dataset."
            )
        variables[str(name)] = xr.Variable(("__row__", f"__{name}__")[: array.ndim], array)
    if len(set((lengths := {name: v.shape[0] for name, v in variables.items()}).values())) > 1:
        raise DataError(f"The columns differ in length: {lengths}. Give each a value a row.")
    return XarraySource(xr.Dataset(variables))
