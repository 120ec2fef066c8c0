"""From a path, a glob or a URL to the source that reads it."""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from glob import has_magic
from urllib.parse import unquote

import pyarrow as pa

from mtl_stream.columns.blocks import Column, Role
from mtl_stream.errors import DataError, suggest
from mtl_stream.io.atomic import REPLACED
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Source
from mtl_stream.sources.cells import CellError, kind_of, read_cells
from mtl_stream.sources.file_names import FORMATS, endings
from mtl_stream.sources.folders import is_zarr, tables_in, tables_matching
from mtl_stream.sources.formats import format_of, open_as
from mtl_stream.sources.lakes import kind_of_lake
from mtl_stream.sources.many import UNIT, Label, ManySource, Member

_DIGITS = re.compile(r"(\d+)")
_PARTITION = re.compile(r"([^/=]+)=([^/]*)/")


def names_a_table(location: Location) -> bool:
    """Return whether the name ends as that of a table in one file does."""
    return endings(location.name)[1] in FORMATS


def _label(name: str, cells: Sequence[str | None], role: Role) -> Column:
    kind = kind_of(filter(None, cells))
    try:
        return read_cells(pa.array(cells, pa.string()), name, role, kind or "text")
    except CellError as error:
        raise DataError(f"The paths give column {name!r} the value {error}.") from None


def _open_many(root: Location, paths: Sequence[str], opening: Opening) -> Source:
    """Read files in their natural order, with the columns that their paths below `root` give."""

    def natural(path: str) -> list[tuple[int, str]]:
        parts = _DIGITS.split(path.removeprefix(root.path))
        return [(int(part) if part.isdecimal() else -1, part) for part in parts]

    locations = [root.at(path) for path in sorted(paths, key=natural)]
    relative = [location.path.removeprefix(root.path).lstrip("/") for location in locations]
    stems = [endings(name)[0] for name in relative]
    if (twice := Counter(stems).most_common(1)[0])[1] > 1:
        raise DataError(
            f"{root / twice[0]} is there twice, with different endings. Remove one, or choose "
            "with a glob."
        )
    keys = [
        {
            unquote(key): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
            for key, value in _PARTITION.findall(name)
        }
        for name in relative
    ]
    names = dict.fromkeys(name for own in keys for name in own)
    cells = {name: [own.get(name) for own in keys] for name in names}
    if by_name := not cells:
        cells[UNIT] = list(stems)
    labels: dict[str, Label] = {name: partial(_label, name, cells[name]) for name in cells}
    return ManySource([member_at(location, opening) for location in locations], labels, by_name)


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
            return open_as(format_of(location), location, opening)
        if is_zarr(location):
            return open_as("Zarr", location, opening)
        if location.fs.isfile(location.path):
            return open_as(format_of(location), location, opening)
        if location.fs.isdir(location.path):
            if kind_of_lake(location) == "Delta":
                return open_as("Delta", location, opening)
            return _open_many(location, tables_in(location), opening)
        if not has_magic(location.path):
            location.is_local or location.fs.info(location.path)  # raises the store's own reason
            raise _absent(location)
        root = location.at(posixpath.dirname(re.split(r"[*?\[]", location.path)[0]))
        return _open_many(root, tables_matching(location, root), opening)
