"""Zarr stores, v2 and v3: ours, xarray's and plain groups of arrays."""

import base64
import json
import posixpath
import struct
import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import zarr
from fsspec.core import OpenFile
from fsspec.implementations.zip import ZipFileSystem

from mtl_stream.errors import StoreError
from mtl_stream.io.atomic import MARKER, kind_in
from mtl_stream.io.location import Location
from mtl_stream.io.stores import check_version, open_group
from mtl_stream.sources.arrays import ArraySource, Variable
from mtl_stream.sources.base import Opening, StoredSource
from mtl_stream.sources.cf import with_defaults
from mtl_stream.sources.chunks import plain_chunks
from mtl_stream.sources.levels import with_levels
from mtl_stream.sources.zarr_chunks import ZarrVariable, edges_of

_METADATA = ("zarr.json", ".zgroup", ".zarray")
_SETTINGS = threading.Lock()  # zarr's are shared by all threads


class _Archive(ZipFileSystem):
    """A ZIP file that threads can share."""

    def __init__(self, file: OpenFile) -> None:
        super().__init__(file)
        # While one thread builds this listing, another would find its chunk absent.
        self.names = self.find("")


def _unzipped(file: Location) -> Location:
    """Return the store inside a ZIP file."""
    archive = _Archive(OpenFile(file.fs, file.path))
    found = (name for name in archive.names if posixpath.basename(name) in _METADATA)
    top = min(map(posixpath.dirname, found), key=len, default="")
    return replace(file, fs=archive, path=top)


def _dims(array: Any) -> tuple[str, ...] | None:
    dims = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(dims) if dims and all(dims) else None


def _variable(location: Location, array: Any, opening: Opening, *, ours: bool) -> Variable:
    attrs = {key: value for key, value in array.attrs.items() if value is not None}
    dims, dtype, fill, unclear_zero = _dims(array), array.dtype, array.fill_value, False
    axis = dims == (location.name,)
    if array.metadata.zarr_format == 2 and dims and fill is not None and "_FillValue" not in attrs:
        # This is where xarray keeps `_FillValue`, and where zarr puts a 0 unless told otherwise.
        if fill not in (0, "0"):
            attrs["_FillValue"] = fill
        elif dtype.kind != "b" and not axis and opening.absent_chunks == "error":
            unclear_zero = fill not in np.ravel(attrs.get("missing_value", ())).tolist()
    elif dtype.kind == "f" and str(attrs.get("_FillValue")).endswith("="):  # as xarray packs it
        attrs["_FillValue"] = struct.unpack("<d", base64.b64decode(attrs["_FillValue"]))[0]
    # A copy made by xarray keeps our attributes, adds this one, and leaves out chunks of NaN.
    complete = ours and "_FillValue" not in attrs
    edges = edges_of(array)
    return ZarrVariable(
        name=location.name,
        dims=dims or tuple(f"axis{i}_{size}" for i, size in enumerate(array.shape)),
        shape=array.shape,
        chunks=tuple(
            each.step if isinstance(each, range) else max(b - a for a, b in pairwise(each))
            for each in edges
        ),
        attrs=with_defaults(attrs, dtype, axis=axis, netcdf=False) if dims and not ours else attrs,
        edges=edges,
        location=location,
        array=array,
        plain=plain_chunks(array),
        absent="lost" if complete else "fill" if opening.absent_chunks == "fill" else "error",
        unclear_zero=unclear_zero,
    )


def _array_at(group: Any, location: Location) -> Any:
    """Return a v3 array, or None. `group[name]` takes thrice as long, on zarr's own threads."""
    metadata = json.loads(location.fs.cat_file((location / MARKER).path))
    if metadata["node_type"] != "array":
        return None
    return zarr.Array.from_dict(group.store_path / location.name, metadata)


def _member(group: Any, location: Location) -> Any:
    """Return the array or group at `location` inside `group`, or None if there is neither."""
    try:
        with location.guard("read", StoreError):
            try:
                if group.metadata.zarr_format == 3:
                    return _array_at(group, location)
                return group[location.name]
            except (
                KeyError,
                FileNotFoundError,
            ):  # also how zarr reports metadata that lack a field
                if any(location.fs.isfile((location / name).path) for name in _METADATA):
                    raise
                return None
    except StoreError as error:
        raise StoreError(
            f"{error} Restore its metadata or, if they name a codec or a type that zarr lacks, "
            "install the package that provides it."
        ) from None


def _open(store: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the attributes of a group, and its arrays by name."""
    try:
        # Consolidated metadata can be older than the arrays; a web server cannot list.
        consolidated = None if "http" in store.fs.protocol else False
        group = open_group(store, mode="r", use_consolidated=consolidated)
    except (zarr.errors.ContainsArrayError, zarr.errors.NodeTypeValidationError):
        raise StoreError(
            f"{store} is one Zarr array. Give the group that holds all the columns."
        ) from None
    if group.metadata.consolidated_metadata:
        return dict(group.attrs), dict(sorted(group.arrays()))
    # zarr's own listing warns of stray files such as .DS_Store.
    store.fs.invalidate_cache()
    entries = store.fs.ls(store.path, detail=True)
    folders = [e["name"] for e in entries if e["type"] != "file" or e.get("islink")]
    names = sorted(folder.rstrip("/").rpartition("/")[2] for folder in folders)
    nodes = {name: _member(group, store / name) for name in names}
    return dict(group.attrs), {n: node for n, node in nodes.items() if isinstance(node, zarr.Array)}


def _open_any_grid(store: Location) -> tuple[dict[str, Any], dict[str, Any]]:
    """As `_open`, also for chunks of unequal sizes, which zarr opens only behind a setting."""
    try:
        return _open(store)
    except ValueError as error:
        if "rectilinear" not in str(error).lower().replace(str(store).lower(), ""):
            raise
    if not hasattr(zarr.Array, "read_chunk_sizes"):
        raise StoreError(
            f"{store} has rectilinear chunks, which zarr {zarr.__version__} cannot read. Install "
            "zarr 3.2 or later, which needs Python 3.12."
        )
    with _SETTINGS, zarr.config.set({"array.rectilinear_chunks": True}):
        return _open(store)


class ZarrSource(StoredSource, ArraySource):
    """The arrays at the top of a Zarr group, in a folder or a ZIP file."""

    def __init__(self, location: Location, opening: Opening) -> None:
        StoredSource.__init__(self, location, opening)
        with location.guard():
            zipped = location.name.lower().endswith(".zip") and location.fs.isfile(location.path)
            store = _unzipped(location) if zipped else location
            attrs, arrays = _open_any_grid(store)
            if (kind := kind_in(attrs)) not in (None, "rows"):
                raise StoreError(f"{location} is a saved result and holds no rows. Use load().")
            if ours := kind == "rows":
                check_version(location, attrs)
            variables = [_variable(store / n, arrays[n], opening, ours=ours) for n in arrays]
        if not variables:
            raise StoreError(
                f"{location} holds no arrays. If they are in a subgroup, give its path."
            )
        grid = attrs.get("grid", {}) if ours else {}
        self._axes = {dim: v for v in variables for dim in grid if grid[dim] == v.name}
        variables = with_levels(variables, attrs) if ours else variables
        ArraySource.__init__(self, variables, str(location))
        if ours:
            self.names = [variable.name for variable in variables]

    def require_chunks(self, columns: Iterable[str]) -> None:
        """Refuse a store of ours that lacks a chunk of `columns`, without reading any."""
        for variable in map(self._variables.get, columns):
            if isinstance(variable, ZarrVariable) and variable.absent == "lost":
                stored = variable.location.files()
                for index, _ in variable.pieces(tuple(slice(0, n) for n in variable.shape)):
                    if (variable.location / variable.key(index)).path not in stored:
                        raise variable.absence(index)

    def grid(self, unit_columns: Sequence[str]) -> dict[str, np.ndarray] | None:
        if self._axes and set(unit_columns) <= set(self._axes):
            return {name: self._axes[name].whole() for name in unit_columns}
        return super().grid(unit_columns)
