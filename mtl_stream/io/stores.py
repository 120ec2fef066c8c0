"""Results as Zarr stores, with a checksum on every array."""

import zlib
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mtl_stream.errors import StoreError
from mtl_stream.io.atomic import FORMAT_VERSION, atomic, find_store, kind_in, stamp
from mtl_stream.io.location import Location

if TYPE_CHECKING:
    import xarray as xr

_CHUNK_BYTES = 8 << 20  # few requests to an object store, and little memory for each
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


class ConflictError(StoreError):
    """A store was updated by someone else, between our reading and our saving it."""


def time_units(dtype: np.dtype) -> str:
    """Return the CF units of times or durations stored as their 64 bits, which xarray decodes."""
    return _TIME_UNITS[np.datetime_data(dtype)[0]] + " since 1970-01-01" * (dtype.kind == "M")


def open_group(store: Location, **options: Any) -> Any:
    """Open the zarr group at `store`."""
    import zarr

    if store.is_local:
        return zarr.open_group(store.path, **options)
    mapper, read_only = store.fs.get_mapper(store.path), options.get("mode") == "r"
    return zarr.open_group(zarr.storage.FsspecStore.from_mapper(mapper, read_only), **options)


def stored_kind(store: Location) -> str | None:
    """Return the kind of `store`, or None if it is not one of ours."""
    return kind_in(find_store(store)[1])


def check_version(store: Location, attrs: Any) -> None:
    if (version := attrs.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise StoreError(
            f"{store} has format version {version}, and this mtl_stream reads up to "
            f"{FORMAT_VERSION}. Upgrade mtl_stream."
        )


def _checksum(values: np.ndarray) -> int:
    if values.dtype.kind in "OUT":
        return zlib.crc32("\0".join(values.ravel().tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)


def _write_array(group: Any, name: str, variable: "xr.Variable") -> None:
    values, attrs = np.asarray(variable.values), dict(variable.attrs)
    if values.dtype.kind in "Mm":
        attrs |= {"units": time_units(values.dtype), "time_type": values.dtype.name}
        values = values.view(np.int64)
    text = values.dtype.kind in "OUT"
    if text and pd.api.types.infer_dtype(values.ravel(), skipna=False) not in ("string", "empty"):
        raise StoreError(f"Cannot save {name!r}: it holds objects other than text.")
    rows = max(1, _CHUNK_BYTES // max(1, values[:1].nbytes)) if values.ndim else 1
    array = group.create_array(
        name,
        shape=values.shape,
        dtype=str if text else values.dtype,
        chunks=tuple(max(1, n if i else min(n, rows)) for i, n in enumerate(values.shape)),
        compressors=None if values.dtype.kind == "f" else "auto",
        dimension_names=variable.dims,
        attributes=attrs | {"crc32": _checksum(values)},
        config={"write_empty_chunks": True},
    )
    array[...] = values


def save(
    target: Location,
    dataset: "xr.Dataset",
    kind: str,
    *,
    overwrite: bool = False,
    keeps: str | None = None,
) -> None:
    """Write `dataset` atomically. Its attributes are JSON; indexes go through `encode_index`.

    `keeps` names an attribute that is a list. The store that is replaced may have no entry there
    that `dataset` lacks.
    """

    def approve(replaced: dict[str, Any]) -> None:
        if keeps and not set(replaced.get(keeps, ())) <= set(dataset.attrs[keeps]):
            raise ConflictError(
                f"{target} was saved again after it was read, and what was added would be lost. "
                "Merge with it again and save that, or delete it first to replace it anyway."
            )

    listing = {"variables": list(dataset.data_vars), "coordinates": " ".join(dataset.coords)}  # type: ignore[arg-type]
    with atomic(target, kind, overwrite=overwrite, approve=approve) as staging:
        attrs = dataset.attrs | listing | stamp(kind)
        group = open_group(staging, mode="w-", zarr_format=3, attributes=attrs)
        for name, variable in dataset.variables.items():
            _write_array(group, str(name), variable)


def _read_array(group: Any, name: str, store: Location) -> tuple[Any, ...]:
    damaged = f"{store} is damaged: part of {name!r} is lost or changed. Restore or recompute it."
    try:
        array = group[name]
        values, attrs = np.asarray(array[...]), dict(array.attrs)
    except (KeyError, ValueError, RuntimeError, TypeError) as error:
        raise StoreError(damaged) from error
    if attrs.pop("crc32", None) != _checksum(values):
        raise StoreError(damaged)
    if values.dtype.kind == "T":
        values = values.astype(object)
    if time_type := attrs.pop("time_type", None):
        del attrs["units"]
        values = values.view(time_type)
    return array.metadata.dimension_names or (), values, attrs


def load(target: Location, kind: str) -> "xr.Dataset":
    """Read what `save` wrote, and check every array against its checksum.

    A store that is replaced meanwhile is read again, so that no result mixes two saves.
    """
    found = find_store(target)
    while True:
        outcome: xr.Dataset | StoreError
        try:
            outcome = _load(target, *found, kind)
        except StoreError as error:
            outcome = error
        before, found = found, find_store(target)
        if (before[0].path, before[1].get("revision")) == (found[0].path, found[1].get("revision")):
            if isinstance(outcome, StoreError):
                raise outcome
            return outcome


def _load(target: Location, store: Location, attrs: dict[str, Any], kind: str) -> "xr.Dataset":
    import xarray as xr

    if not attrs:
        raise StoreError(f"{target} is missing, or is not a result saved by mtl_stream.")
    if kind_in(attrs) != kind:
        raise StoreError(f"{target} is a {kind_in(attrs)} store, and a {kind} store is needed.")
    check_version(target, attrs)
    attrs = {name: attrs[name] for name in attrs.keys() - stamp(kind)}
    with target.guard("read", StoreError):
        group = open_group(store, mode="r", zarr_format=3)
        variables, coords = (
            {name: _read_array(group, name, target) for name in names}
            for names in (attrs.pop("variables"), attrs.pop("coordinates").split())
        )
    return xr.Dataset(variables, coords, attrs)
