"""Which files of a folder or a glob are data. None that may be is left out in silence."""

import posixpath
import re
from collections.abc import Mapping

from mtl_stream.errors import DataError, StoreError
from mtl_stream.io.location import Location, concurrently
from mtl_stream.io.stores import stored_kind
from mtl_stream.sources.file_names import FORMATS, ZARR_MARKERS, endings, is_hidden, is_note
from mtl_stream.sources.formats import JSON, PROSE, READABLE, UNKNOWN, format_of
from mtl_stream.sources.lakes import delta_tables, kind_of_lake, refuse_parts_of_lakes

_ZARR_CHUNK = re.compile(r"/c(/\d+)+$")
_STORE = re.compile(r".*?\.zarr(?=/)")


def is_zarr(location: Location) -> bool:
    return any(location.fs.isfile((location / marker).path) for marker in ZARR_MARKERS)


def _formats(root: Location, sizes: Mapping[str, int | None]) -> dict[str, str]:
    """Return the format of each path in `sizes`, less those that are plainly no table."""
    named = {path: FORMATS.get(endings(posixpath.basename(path))[1]) for path in sizes}
    forms = {path: form for path, form in named.items() if form}
    others = [path for path in sizes if not named[path] and sizes[path] != 0 and not is_note(path)]
    forms |= zip(others, concurrently(format_of, [*map(root.at, others)]), strict=True)
    # JSON or irregular text is a note beside another format, and may be data among its like.
    if set(forms.values()) <= {"JSON Lines", JSON, PROSE}:
        forms = {path: "JSON Lines" if form == JSON else form for path, form in forms.items()}
    suffixes = {endings(path)[1] for path, form in forms.items() if form == "CSV"}
    for path, form in forms.items():
        if form == PROSE and endings(path)[1] in suffixes:
            forms[path] = "CSV"
    return {path: form for path, form in forms.items() if form not in (JSON, PROSE)}


def _stores(folder: Location, names: list[str]) -> set[str]:
    """Return the Zarr stores among the files `names` of `folder`."""
    stores = {match[0] for name in names if (match := _STORE.match(name))}
    marked = {posixpath.dirname(name) for name in names if name.endswith(ZARR_MARKERS)}
    stores |= {name for name in marked if not _STORE.match(name + "/") and _is_ours(folder / name)}
    inside = tuple(f"{store}/" for store in stores)
    loose = (name for name in names if not name.startswith(inside))
    if any(name.endswith(ZARR_MARKERS) or _ZARR_CHUNK.search(name) for name in loose):
        raise StoreError(
            f"{folder} holds Zarr chunks but no zarr.json or .zgroup of its own, so it is not a "
            "whole store. If its writing was interrupted, write it again."
        )
    return stores


def _is_ours(store: Location) -> bool:
    return stored_kind(store) is not None


def _holds_results(store: Location) -> bool:
    return stored_kind(store) not in (None, "rows")


def _tables_below(folder: Location) -> dict[str, str]:
    """Return the format of each table at any depth below `folder`, by its path."""
    files = {path.removeprefix(f"{folder.path}/"): info for path, info in folder.files().items()}
    wholes = dict.fromkeys(delta_tables(folder, files), "Delta")
    inside = tuple(f"{name}/" for name in wholes)
    hidden = set(filter(is_hidden, set(map(_folder_of, files))))
    names = [n for n in files if not n.startswith(inside) and _folder_of(n) not in hidden]
    wholes |= dict.fromkeys(_stores(folder, names), "Zarr")
    inside = tuple(f"{name}/" for name in wholes)
    sizes = {
        f"{folder.path}/{name}": files[name].get("size")
        for name in names
        if not name.startswith(inside) and not is_hidden(name)
    }
    forms = _formats(folder, sizes) | {
        (folder / name).path: form
        for name, form in wholes.items()
        if not _holds_results(folder / name)
    }
    examples = {form: path.removeprefix(f"{folder.path}/") for path, form in sorted(forms.items())}
    if UNKNOWN in examples:
        raise DataError(
            f"{folder} holds {examples[UNKNOWN]}, which is not {READABLE}. Move it away, or "
            "choose the data with a glob."
        )
    if len(examples) > 1:
        (one, first), (other, second) = sorted(examples.items())[:2]
        raise DataError(
            f"{folder} holds both {one} and {other} files, such as {first} and {second}. Choose "
            f"some with a glob such as {folder}/*{posixpath.splitext(first)[1]}"
        )
    return forms


def _folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def tables_in(folder: Location) -> list[str]:
    """Return the paths of the tables at any depth below `folder`."""
    refuse_parts_of_lakes(folder, {folder.path, folder.resolved().path})
    if not (paths := list(_tables_below(folder))):
        raise DataError(f"{folder} holds no table. The formats are {READABLE}.")
    return paths


def tables_matching(pattern: Location, root: Location) -> list[str]:
    """Return the paths of the tables that a glob below `root` names, and of those in folders."""
    wanted = pattern.path.removeprefix(root.path).lstrip("/").split("/")
    # As in a shell, a pattern that spells the mark of a hidden name asks for such names.
    marks = tuple(mark for mark in "_." if not any(part.startswith(mark) for part in wanted))
    found = {
        path: info
        for path, info in pattern.fs.glob(pattern.path, detail=True).items()
        if not is_hidden(path.removeprefix(root.path).strip("/"), marks)
    }
    folders = {p.rstrip("/") for p in found if p.endswith("/") or found[p]["type"] == "directory"}
    sizes = {p: found[p].get("size") for p in found if p.rstrip("/") not in folders}
    refuse_parts_of_lakes(root, [*sizes, *folders])
    # A pattern that spells the ending has chosen the files.
    paths = list(_formats(root, sizes) if pattern.path.endswith("*") else sizes)
    for folder in map(root.at, folders - {root.path}):
        if is_zarr(folder) or kind_of_lake(folder) == "Delta":
            paths += [folder.path] * (not _holds_results(folder))
        else:
            paths += _tables_below(folder)
    if not paths:
        raise DataError(f"No file matches {pattern}. Check the pattern.")
    return list(dict.fromkeys(paths))
