"""From a path, a glob or a URL to the files that it means, and their formats."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from glob import has_magic
from urllib.parse import unquote

import pyarrow as pa

from mtl_stream.columns.blocks import Column, Role
from mtl_stream.errors import DataError, StoreError, suggest
from mtl_stream.io.atomic import REPLACED
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Source
from mtl_stream.sources.cells import CellError, kind_of, read_cells
from mtl_stream.sources.csv_file import CsvSource
from mtl_stream.sources.many import UNIT, Label, ManySource, Member

_FORMATS = {
    **dict.fromkeys(["csv", "tsv", "tab"], "CSV"),
    **dict.fromkeys(["parquet", "parq", "pq"], "Parquet"),
    **dict.fromkeys(["nc", "nc3", "nc4", "cdf", "netcdf"], "NetCDF"),
}
_SIGNATURES = {b"PAR1": "Parquet", b"\x89HDF": "NetCDF", b"CDF\x01": "NetCDF", b"CDF\x02": "NetCDF"}
_ZARR_MARKERS = ("zarr.json", ".zgroup", ".zarray", ".zmetadata")
_ZARR_CHUNK = re.compile(r"/c(/\d+)+$")
_SUFFIX = re.compile(r"(?:\.([a-z]\w*))??(?:\.(?:gz|bz2|zst|lz4|xz|zip))?$", re.IGNORECASE)


def _stem_and_suffix(name: str) -> tuple[str, str]:
    match = _SUFFIX.search(name)
    assert match is not None
    return name[: match.start()], (match[1] or "").lower()


def names_a_table(location: Location) -> bool:
    """Return whether the name ends as that of a CSV, Parquet or NetCDF file does."""
    return _stem_and_suffix(location.name)[1] in _FORMATS


def _is_zarr(location: Location) -> bool:
    return any(location.fs.isfile((location / marker).path) for marker in _ZARR_MARKERS)


def _open_file(location: Location, opening: Opening) -> Source:
    suffix = _stem_and_suffix(location.name)[1]
    if suffix in ("xls", "xlsx", "ods", "json", "jsonl", "pkl", "pickle", "feather", "arrow"):
        raise DataError(
            f"{location} is not Zarr, Parquet, CSV or NetCDF. Save it as one of these, or read it "
            "yourself and pass the table."
        )
    with location.guard():
        form = _FORMATS.get(suffix) or _SIGNATURES.get(location.fs.cat_file(location.path, 0, 4))
    if form == "Parquet":
        from mtl_stream.sources.parquet_file import ParquetSource

        return ParquetSource(location, opening)
    if form == "NetCDF":
        from mtl_stream.sources.xarray_data import NetcdfSource

        return NetcdfSource(location, opening)
    return CsvSource(location, opening)


def _is_hidden(relative: str) -> bool:
    """Return whether a path is a tool's own, such as `_SUCCESS`, `.crc` or `_temporary/`."""
    *folders, name = relative.split("/")
    if any(part.startswith(("_", ".")) and "=" not in part for part in folders):
        return True
    unnamed = _stem_and_suffix(name)[1] not in _FORMATS
    return name.startswith((".", "~$")) or (name.startswith("_") and unnamed)


def _tables_in(folder: Location) -> list[str]:
    """Return the paths of the tables at any depth below `folder`."""
    found = [path.removeprefix(f"{folder.path}/") for path in folder.files()]
    if any(name.startswith("_delta_log/") or name.endswith(".metadata.json") for name in found):
        raise DataError(
            f"{folder} is a Delta or Iceberg table, whose files include deleted rows. Open it "
            "with its own library, and pass the Arrow dataset or the Polars LazyFrame."
        )
    stores = {match[0] for name in found if (match := re.match(r".*?\.zarr(?=/)", name))}
    names = [name for name in found if not re.search(r"\.zarr[/.]", name) and not _is_hidden(name)]
    if not stores and any(n.endswith(_ZARR_MARKERS) or _ZARR_CHUNK.search(n) for n in found):
        raise StoreError(
            f"{folder} holds Zarr chunks but no zarr.json or .zgroup of its own, so it is not a "
            "whole store. If its writing was interrupted, write it again."
        )
    suffixes = {name: _stem_and_suffix(name)[1] for name in names}
    tables = [name for name in names if suffixes[name] in _FORMATS]
    if len(forms := {_FORMATS[suffixes[name]] for name in tables}) > 1:
        raise DataError(
            f"{folder} holds both {' and '.join(sorted(forms))} files. Choose some with a glob "
            f"such as {folder}/*.{suffixes[tables[0]]}"
        )
    tables = tables or [*stores] or [name for name in names if suffixes[name] in ("txt", "")]
    if not tables:
        raise DataError(f"{folder} is not a Zarr store, and holds no Parquet, CSV or NetCDF file.")
    return [f"{folder.path}/{name}" for name in tables]


def _label(name: str, cells: Sequence[str | None], role: Role) -> Column:
    kind = kind_of(filter(None, cells))
    try:
        return read_cells(pa.array(cells, pa.string()), name, role, kind or "text")
    except CellError as error:
        raise DataError(f"The paths give column {name!r} the value {error}.") from None


def _open_many(root: Location, paths: Sequence[str], opening: Opening) -> Source:
    """Read files in their natural order, with the columns that their paths below `root` give."""

    def natural(path: str) -> list[tuple[int, str]]:
        return [(int(p) if p.isdecimal() else -1, p) for p in re.split(r"(\d+)", path)]

    locations = [root.at(path) for path in sorted(paths, key=natural)]
    relative = [location.path.removeprefix(root.path).lstrip("/") for location in locations]
    stems = [_stem_and_suffix(name)[0] for name in relative]
    if (twice := Counter(stems).most_common(1)[0])[1] > 1:
        raise DataError(
            f"{root / twice[0]} is there twice, with different endings. Remove one, or choose "
            "with a glob."
        )
    keys = [
        {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in re.findall(r"([^/=]+)=([^/]*)/", name)
        }
        for name in relative
    ]
    names = dict.fromkeys(name for own in keys for name in own)
    cells = {name: [own.get(name) for own in keys] for name in names}
    if not cells:
        cells[UNIT] = list(stems)
    labels: dict[str, Label] = {name: partial(_label, name, cells[name]) for name in cells}
    return ManySource([member_at(location, opening) for location in locations], labels)


def member_at(location: Location, opening: Opening) -> Member:
    """Return a table that is opened when it is read."""
    return Member(partial(open_path, location, opening), str(location), location)


def _absent(location: Location) -> Exception:
    folder = posixpath.dirname(location.path)
    hint = "Check the path."
    if location.is_local and location.fs.isdir(folder):
        names = [posixpath.basename(path) for path in location.fs.ls(folder)]
        if location.name + REPLACED in names:
            hint = f"A write was interrupted; the earlier store is at {location}{REPLACED}."
        elif any(name.startswith(f"{location.name}.partial-") for name in names):
            hint = "Its writing was interrupted, or is still going on."
        elif (nearest := suggest(location.name, names)).startswith("Did"):
            hint = nearest
    return DataError(f"{location} does not exist. {hint}")


def open_path(location: Location, opening: Opening) -> Source:
    """Return the source for a file, a store, a folder or a glob."""
    with location.guard():
        location.fs.invalidate_cache(location.path)
        if names_a_table(location) and location.fs.isfile(location.path):
            return _open_file(location, opening)
        if _is_zarr(location):
            from mtl_stream.sources.zarr_store import ZarrSource

            return ZarrSource(location, opening)
        if location.fs.isfile(location.path):
            return _open_file(location, opening)
        if location.fs.isdir(location.path):
            return _open_many(location, _tables_in(location), opening)
        if not has_magic(location.path):
            location.is_local or location.fs.info(location.path)  # raises the store's own reason
            raise _absent(location)
        root = location.at(posixpath.dirname(re.split(r"[*?\[]", location.path)[0]))
        found = location.fs.glob(location.path, detail=True)
        paths: list[str] = []
        for path, details in found.items():
            if _is_hidden(path.removeprefix(root.path).lstrip("/")):
                continue
            whole = details["type"] != "directory" or _is_zarr(root.at(path))
            paths += [path] if whole else _tables_in(root.at(path))
        if not paths:
            raise DataError(f"No file matches {location}. Check the pattern.")
        return _open_many(root, list(dict.fromkeys(paths)), opening)
