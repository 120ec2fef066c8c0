"""Results as Zarr stores that are either whole or absent.

A store is written beside its destination and then moved into place. The store that it replaces
waits at `<path>.mtl-replaced` until then, and `load` looks there if a move was cut short.
"""

import json
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias
from urllib.parse import unquote

import fsspec
import numpy as np
import pandas as pd
from fsspec.implementations.local import LocalFileSystem

from mtl_stream.errors import MtlError, StoreError
from mtl_stream.extras import import_extra

if TYPE_CHECKING:
    import xarray as xr

Path: TypeAlias = str | os.PathLike[str]
Options: TypeAlias = Mapping[str, Any] | None

FORMAT_VERSION = 1
_MARKER = "zarr.json"  # the root's metadata: a folder without it is not a store
REPLACED = ".mtl-replaced"
_CHUNK_BYTES = 8 << 20
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def display(path: Path) -> str:
    """Return `path` without the parts of a URL that can hold credentials.

    >>> display("s3://key:secret@bucket/fit.zarr?token=1")
    's3://bucket/fit.zarr'
    """
    text = os.fspath(path)
    return re.sub(r"(?<=://)[^?]*@|\?.*", "", text) if "://" in text else text


def _texts(option: Any) -> Iterator[str]:
    if isinstance(option, Mapping):
        for value in option.values():
            yield from _texts(value)
    elif isinstance(option, str):
        yield option


def secrets_of(path: Path, storage_options: Options) -> tuple[str, ...]:
    """Return the texts that no message about `path` may hold, the longest first."""
    text, hidden = os.fspath(path), list(_texts(storage_options))
    if "://" in text:
        hidden += re.findall(r"(?<=[?&])[^=&]+=([^&]+)", text)
        hidden += ":".join(re.findall(r"://([^?]*)@", text)).split(":")
    secrets = {form for secret in hidden for form in (secret, unquote(secret)) if len(form) > 3}
    return tuple(sorted(secrets, key=len, reverse=True))


def describe(error: Exception, secrets: tuple[str, ...]) -> str:
    """Return a library's error in its own words, less any credentials that it quotes."""
    if isinstance(error, FileNotFoundError):
        return "no such file or folder"
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    for secret in secrets:
        cause = cause.replace(secret, "***")
    return re.sub(r"\w+://[^\s'\"]+", lambda url: display(url[0]), cause)


@contextmanager
def _guard(verb: str, path: Path, storage_options: Options, comfort: str = "") -> Iterator[None]:
    try:
        yield
    except (MtlError, MemoryError):
        raise
    except Exception as error:
        cause = describe(error, secrets_of(path, storage_options)).rstrip(".")
        origin = None if "://" in os.fspath(path) else error
        raise StoreError(f"Cannot {verb} {display(path)}: {cause}.{comfort}") from origin


def file_system(path: Path, storage_options: Options) -> tuple[Any, str]:
    """Return the fsspec file system of a path or URL, and the path within it."""
    if re.search(r"\bs3a?://", os.fspath(path)):
        import_extra("s3fs", extra="s3", purpose="S3")
    return fsspec.url_to_fs(os.fspath(path), **(storage_options or {}))


def _locate(path: Path, storage_options: Options) -> tuple[Any, str]:
    fs, root = file_system(path, storage_options)
    return fs, (os.path.realpath(root) if isinstance(fs, LocalFileSystem) else root.rstrip("/"))


def _root_attrs(fs: Any, root: str) -> dict[str, Any] | None:
    """Return the attributes of the store at `root`, if it is one of ours."""
    try:
        attrs = json.loads(fs.cat_file(f"{root}/{_MARKER}"))["attributes"]
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return None
    return attrs if str(attrs.get("kind")).startswith("mtl_stream.") else None


def _remove(fs: Any, root: str) -> None:
    with suppress(FileNotFoundError):
        fs.rm_file(f"{root}/{_MARKER}")
    with suppress(FileNotFoundError):
        # fsspec would read the brackets in a local name as a pattern.
        shutil.rmtree(root) if isinstance(fs, LocalFileSystem) else fs.rm(root, recursive=True)


def remove(path: Path, *, storage_options: Options = None) -> None:
    """Delete a store that the caller knows to be its own, if it is there."""
    with _guard("delete", path, storage_options):
        _remove(*_locate(path, storage_options))


def _move(fs: Any, old: str, new: str) -> None:
    """Move a store so that neither place ever holds a marker without all of its chunks."""
    _remove(fs, new)
    if isinstance(fs, LocalFileSystem):
        os.rename(old, new)
        return
    fs.invalidate_cache()
    names = [name.removeprefix(old) for name in fs.find(old) if name != f"{old}/{_MARKER}"]
    if names:
        fs.copy([old + name for name in names], [new + name for name in names])
    fs.cp_file(f"{old}/{_MARKER}", f"{new}/{_MARKER}")
    _remove(fs, old)


def _flush(root: str) -> None:
    """Force the files to disk, where a delayed allocation can still fail."""
    for folder, _, names in os.walk(root):
        for name in names:
            with open(os.path.join(folder, name), "rb+") as file:
                os.fsync(file.fileno())


def stamp(kind: str) -> dict[str, Any]:
    """Return the root attributes that mark a store as ours."""
    return {"kind": f"mtl_stream.{kind}", "format_version": FORMAT_VERSION}


def check_destination(
    path: Path, *, kind: str, overwrite: bool, storage_options: Options = None
) -> None:
    """Refuse a `path` that may not be written. Results never replace rows, nor rows results."""
    with _guard("write", path, storage_options):
        fs, root = _locate(path, storage_options)
        fs.invalidate_cache()
        if not fs.exists(root) or (fs.isdir(root) and not fs.ls(root)):
            return
        attrs = _root_attrs(fs, root)
        if attrs is None and not isinstance(fs, LocalFileSystem):  # a copy that was cut short
            attrs = _root_attrs(fs, root + REPLACED)
    if not overwrite:
        raise StoreError(f"{display(path)} exists. Choose another path, or ask to overwrite it.")
    results = {"summaries", "fit"}
    found = attrs["kind"].removeprefix("mtl_stream.") if attrs else None
    if found != kind and not {found, kind} <= results:
        raise StoreError(
            f"{display(path)} is not a {kind} store written by mtl_stream, so it is not "
            "overwritten. Choose another path, or delete it yourself."
        )


@contextmanager
def atomic_directory(
    path: Path, *, kind: str, overwrite: bool = False, storage_options: Options = None
) -> Iterator[str]:
    """Yield a path or URL to write a Zarr v3 store at, and move it to `path` on success.

    The store's root attributes must include `stamp(kind)`.
    """
    check_destination(path, kind=kind, overwrite=overwrite, storage_options=storage_options)
    fs, root = _locate(path, storage_options)
    local = isinstance(fs, LocalFileSystem)
    staging, previous = f"{root}.partial-{uuid.uuid4().hex[:8]}", root + REPLACED
    try:
        with _guard("write", path, storage_options, " What was saved there before is kept."):
            if local:
                os.makedirs(staging)
            yield staging if local else fs.unstrip_protocol(staging)
            if local:
                _flush(staging)
            check_destination(path, kind=kind, overwrite=overwrite, storage_options=storage_options)
            if _root_attrs(fs, root) is not None:
                _move(fs, root, previous)
            _move(fs, staging, root)
            _remove(fs, previous)
    finally:
        with suppress(Exception):  # file systems have errors of their own
            _remove(fs, staging)


def _checksum(values: np.ndarray) -> int:
    if values.dtype.kind in "OUT":
        return zlib.crc32("\0".join(values.ravel().tolist()).encode())
    return zlib.crc32(np.ascontiguousarray(values, values.dtype.newbyteorder("<")).data)


def _open_group(fs: Any, root: str, storage_options: Options, **options: Any) -> Any:
    import zarr

    if isinstance(fs, LocalFileSystem):
        return zarr.open_group(root, **options)
    remote = dict(storage_options) if storage_options else None
    return zarr.open_group(fs.unstrip_protocol(root), storage_options=remote, **options)


def _write_array(group: Any, name: str, variable: "xr.Variable") -> None:
    values, attrs = np.asarray(variable.values), dict(variable.attrs)
    if values.dtype.kind in "Mm":  # CF time, which xarray decodes too
        unit = _TIME_UNITS[np.datetime_data(values.dtype)[0]]
        origin = " since 1970-01-01" if values.dtype.kind == "M" else ""
        attrs |= {"units": unit + origin, "time_type": values.dtype.name}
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
    path: Path,
    dataset: "xr.Dataset",
    *,
    kind: str,
    overwrite: bool = False,
    storage_options: Options = None,
) -> None:
    """Write `dataset` atomically. Its attributes are JSON; indexes go through `encode_index`."""
    with atomic_directory(
        path, kind=kind, overwrite=overwrite, storage_options=storage_options
    ) as staging:
        listing = {"variables": list(dataset.data_vars), "coordinates": " ".join(dataset.coords)}  # type: ignore[arg-type]
        group = _open_group(
            *_locate(staging, storage_options),
            storage_options,
            mode="w",
            zarr_format=3,
            attributes=dataset.attrs | listing | stamp(kind),
        )
        for name, variable in dataset.variables.items():
            _write_array(group, str(name), variable)


def _find(path: Path, storage_options: Options) -> tuple[Any, str, dict[str, Any]] | None:
    with _guard("read", path, storage_options):
        fs, root = _locate(path, storage_options)
        for place in (root, root + REPLACED):
            if (attrs := _root_attrs(fs, place)) is not None:
                return fs, place, attrs
    return None


def stored_kind(path: Path, *, storage_options: Options = None) -> str | None:
    """Return the kind of the store at `path`, or None if it is not one of ours."""
    found = _find(path, storage_options)
    return found[2]["kind"].removeprefix("mtl_stream.") if found else None


def _read_array(group: Any, name: str, shown: str) -> "xr.Variable":
    import xarray as xr

    damaged = f"{shown} is damaged: part of {name!r} is lost or changed. Restore or recompute it."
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
    return xr.Variable(array.metadata.dimension_names or (), values, attrs)


def load(path: Path, *, kind: str, storage_options: Options = None) -> "xr.Dataset":
    """Read what `save` wrote, and check every array against its checksum."""
    import xarray as xr

    shown = display(path)
    if (found := _find(path, storage_options)) is None:
        raise StoreError(f"{shown} is missing, or is not a result saved by mtl_stream.")
    fs, root, attrs = found
    if (actual := attrs.pop("kind").removeprefix("mtl_stream.")) != kind:
        raise StoreError(f"{shown} is a {actual} store, and a {kind} store is needed.")
    if (version := attrs.pop("format_version", None)) not in range(1, FORMAT_VERSION + 1):
        raise StoreError(
            f"{shown} has format version {version}, and this mtl_stream reads up to "
            f"{FORMAT_VERSION}. Upgrade mtl_stream."
        )
    with _guard("read", path, storage_options):
        group = _open_group(fs, root, storage_options, mode="r", zarr_format=3)
        variables, coords = (
            {name: _read_array(group, name, shown) for name in names}
            for names in (attrs.pop("variables"), attrs.pop("coordinates").split())
        )
    return xr.Dataset(variables, coords, attrs)


def encode_index(index: pd.Index, dim: str) -> dict[str, "xr.Variable"]:
    """Return coordinates along `dim` from which `decode_index` rebuilds `index` exactly.

    One column is named `dim`; several are named `dim_0`, `dim_1` and so on.
    """
    import xarray as xr

    several = isinstance(index, pd.MultiIndex)
    coords: dict[str, xr.Variable] = {}
    for place, name in enumerate(index.names):
        level, attrs = index.get_level_values(place), {"column": name}
        if (zone := getattr(level, "tz", None)) is not None:
            level, attrs["timezone"] = level.tz_convert(None), str(zone)
        values = np.asarray(level)
        if values.dtype.kind == "O" and pd.api.types.infer_dtype(values) != "string":
            try:
                values = np.array([json.dumps(value) for value in values], object)
            except TypeError:
                raise StoreError(f"Cannot save the ids of {name!r}. Make them text.") from None
            attrs["json"] = True
        coords[f"{dim}_{place}" if several else dim] = xr.Variable(dim, values, attrs)
    return coords


def decode_index(dataset: "xr.Dataset", dim: str) -> pd.Index:
    """Return the index that `encode_index` put along `dim`."""
    several = f"{dim}_0" in dataset.variables
    names = [name for name in map(str, dataset.variables) if re.fullmatch(rf"{dim}_\d+", name)]
    levels = []
    for name in [f"{dim}_{place}" for place in range(len(names))] if several else [dim]:
        values, attrs = dataset[name].values, dataset[name].attrs
        if attrs.get("json"):
            values = np.array([json.loads(value) for value in values], object)
        level = pd.Index(values, name=attrs.get("column"))
        if zone := attrs.get("timezone"):
            level = level.tz_localize("UTC").tz_convert(zone)
        levels.append(level)
    return pd.MultiIndex.from_arrays(levels) if several else levels[0]


def encode_grid(grid: Mapping[str, np.ndarray] | None) -> dict[str, "xr.Variable"]:
    """Return the axes of a grid of units as coordinates named `grid0`, `grid1` and so on."""
    coords: dict[str, xr.Variable] = {}
    for place, (dim, axis) in enumerate((grid or {}).items()):
        coords |= encode_index(pd.Index(axis, name=dim), f"grid{place}")
    return coords


def decode_grid(dataset: "xr.Dataset") -> dict[str, np.ndarray] | None:
    """Return the grid that `encode_grid` put in `dataset`, if any."""
    n_axes = sum(bool(re.fullmatch(r"grid\d+", str(name))) for name in dataset.variables)
    axes = [decode_index(dataset, f"grid{place}") for place in range(n_axes)]
    return {axis.name: np.asarray(axis) for axis in axes} or None
