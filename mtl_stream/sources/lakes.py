"""Delta, Hudi and Iceberg tables, whose folders keep the files of rows that were deleted."""

import posixpath
import re
from collections.abc import Iterable
from contextlib import suppress

from mtl_stream.errors import DataError
from mtl_stream.io.location import Location
from mtl_stream.sources.file_names import is_hidden

# The folder that holds each kind's log, and the names of the files in it.
_LOGS = {
    "Delta": ("_delta_log", r"."),
    "Hudi": (".hoodie", r"."),
    "Iceberg": ("metadata", r"v?\d[^/]*\.metadata\.json"),
}
_LOG_FILES = {
    kind: re.compile(rf"(?:^|/){re.escape(log)}/{name}") for kind, (log, name) in _LOGS.items()
}


def _refusal(table: Location, kind: str) -> DataError:
    remedy = (
        "Give that folder itself, and choose rows with where=."
        if kind == "Delta"
        else "Open it with its own library, and pass the Arrow table or the Polars LazyFrame."
    )
    return DataError(f"The files of the {kind} table {table} include deleted rows. {remedy}")


def delta_tables(folder: Location, names: Iterable[str]) -> set[str]:
    """Return the Delta tables among the files `names` of `folder`, and refuse other kinds."""
    logs = {
        name[: match.start()]: kind
        for kind, pattern in reversed(_LOG_FILES.items())  # Delta can keep the others' logs too
        for name in names
        if (match := pattern.search(name))
    }
    tables = {table: kind for table, kind in logs.items() if not is_hidden(table)}
    for table, kind in tables.items():
        if kind != "Delta":
            raise _refusal(folder / table if table else folder, kind)
    return set(tables)


def kind_of_lake(folder: Location) -> str | None:
    """Return the kind of table whose root is `folder`, if any."""
    for kind, (log, _) in _LOGS.items():
        path = posixpath.join(folder.path, log)
        with suppress(OSError):  # leave to read a folder need not reach those above it
            names = folder.fs.ls(path, detail=False) if folder.fs.exists(path) else ()
            if any(map(_LOG_FILES[kind].search, names)):
                return kind
    return None


def refuse_parts_of_lakes(root: Location, paths: Iterable[str]) -> None:
    """Refuse files or folders that lie inside a table, on the file system of `root`."""
    seen = {""}
    for path in paths:
        while not is_hidden(posixpath.basename(path) + "/"):
            if (path := posixpath.dirname(path)) in seen or path.endswith(":"):
                break
            seen.add(path)
            if kind := kind_of_lake(folder := root.at(path).resolved()):
                raise _refusal(folder, kind)
