"""What files were like when reading began, so that a change is noticed."""

import hashlib
import itertools
import math
import os
import posixpath
import stat
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple

from mtl_stream.errors import DataError, StoreError
from mtl_stream.io.atomic import MARKER, is_ours
from mtl_stream.io.location import Location, concurrently
from mtl_stream.io.stores import open_group

_ROOTS = (MARKER, ".zgroup", ".zmetadata")
# What file systems call a tag of the content, and else the time of its last change.
_TAGS = ("ETag", "etag", "generation", "Content-MD5", "Digest", "CRC")
_TIMES = ("Last-Modified", "LastModified", "last_modified", "mtime", "modify", "created")
_LISTED = 8  # from this many files of one remote folder, a listing is quicker than asking for each
_TICK_SECONDS = 2.0  # of the coarsest clock that stamps files, FAT's


class ChangedError(DataError):
    """A file is not what it was when reading began."""


class Version(NamedTuple):
    """One state of a file."""

    size: int | None
    mark: Any  # changes with the content; None where the file system tells nothing
    second: float = 0.0  # of the last change, where the mark knows no finer time
    inode: Any = None


def _local(path: str) -> Version | None:
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    if stat.S_ISDIR(found.st_mode):
        return None
    # Tools such as `cp -p` set the time of modification, but none can set that of the last change.
    mark = found.st_mtime_ns, found.st_ctime_ns
    second = 0.0 if found.st_ctime_ns % 10**9 else found.st_ctime
    return Version(found.st_size, mark, second, found.st_ino and (found.st_dev, found.st_ino))


def _remote(details: Mapping[str, Any] | None) -> Version | None:
    # A web server answers for a folder with a page.
    if details is None or details["type"] == "directory" or details.get("mimetype") == "text/html":
        return None
    key = next((key for key in _TAGS + _TIMES if details.get(key)), "")
    mark, second = details.get(key), 0.0
    if isinstance(mark, datetime):
        mark = mark.timestamp()
    if isinstance(mark, float) and mark.is_integer():
        second = mark
    elif "Last-Modified" in details:  # many servers make their ETag of this and the size
        with suppress(ValueError):
            second = parsedate_to_datetime(details["Last-Modified"]).timestamp()
    # A listing and a question about one file must give the same, and some differ in the quotes.
    return Version(details["size"], mark and str(mark).strip('"'), second)


def _ask(files: Sequence[Location]) -> list[Version | None]:
    """Return the versions of one remote file, or of several in one folder."""
    first = files[0]
    with first.guard():
        if len(files) > 1:
            listed = first.at(posixpath.dirname(first.path)).entries()
            return [_remote(listed.get(file.path)) for file in files]
        try:
            first.fs.invalidate_cache(first.path)
            return [_remote(first.fs.info(first.path))]
        except FileNotFoundError:
            return [None]


def versions_of(files: Iterable[Location]) -> list[Version | None]:
    """Return each file's version, or None for a folder and for what is not there."""
    found: list[Version | None] = []
    folders = defaultdict(list)
    for file in files:
        if not file.is_local:
            folders[id(file.fs), posixpath.dirname(file.path)].append((len(found), file))
        try:
            found.append(_local(file.path) if file.is_local else None)
        except OSError:
            with file.guard():
                raise
    groups = [
        group
        for own in folders.values()
        for group in ([own] if len(own) >= _LISTED and not own[0][1].is_web else zip(own))
    ]
    answers = concurrently(lambda group: _ask([file for _, file in group]), groups)
    for group, versions in zip(groups, answers, strict=True):
        for (place, _), version in zip(group, versions, strict=True):
            found[place] = version
    return found


def _holds(array: str, columns: Collection[str] | None) -> bool:
    """Return whether reading `columns` may read `array`, as `X_0` reads `X`."""
    return columns is None or any(f"{name}_".startswith(f"{array}_") for name in columns)


def _web_chunks(store: Location, columns: Collection[str] | None) -> Iterator[str]:
    """Yield the names of a store's files, which a web server may not list."""
    group = open_group(store, mode="r")
    listed = group.metadata.consolidated_metadata
    for name in listed.metadata if listed else (store.at(path).name for path in store.entries()):
        if _holds(name, columns) and hasattr(array := group.get(name), "chunks"):
            steps = zip(array.shape, array.shards or array.chunks, strict=True)
            indexes = itertools.product(*(range(math.ceil(size / step)) for size, step in steps))
            yield from (f"{name}/{array.metadata.encode_chunk_key(index)}" for index in indexes)


def _below(folder: Location) -> dict[str, Version]:
    if folder.is_local:
        found = {path: _local(path) for path in folder.walk()}
    else:
        found = {path: _remote(details) for path, details in folder.files().items()}
    return {path: version for path, version in found.items() if version}


def _chunks(store: Location, columns: Collection[str] | None) -> dict[str, Version]:
    if store.is_web:
        chunks = [store / name for name in _web_chunks(store, columns)]
        return {c.path: v for c, v in zip(chunks, versions_of(chunks), strict=True) if v}
    arrays = (array for array in map(store.at, store.entries()) if _holds(array.name, columns))
    return {path: version for array in arrays for path, version in _below(array).items()}


def _folder(folder: Location, columns: Collection[str] | None, lasting: bool) -> dict[str, Version]:
    """Return the versions of the files in `folder` that decide what `columns` hold, by path."""
    found: dict[str, Version] = {}
    for root in (folder / name for name in _ROOTS):
        if version := versions_of([root])[0]:
            found[root.path] = version
            if root.name == MARKER:
                break
    if columns is not None and not columns:
        return found
    with folder.guard():
        if not found:
            return {} if folder.is_web else _below(folder)
        if not is_ours(folder):
            return found | _chunks(folder, columns)
        # Ours is replaced whole, with a new root. Its arrays may have other names than its columns.
        return found | _chunks(folder, None) if lasting else found


def _states(
    tables: Sequence[Location], columns: Collection[str] | None, lasting: bool
) -> list[dict[str, Version]]:
    return [
        {table.path: version} if version else _folder(table, columns, lasting)
        for table, version in zip(tables, versions_of(tables), strict=True)
    ]


def hashed(*facts: Any) -> str:
    """Return 128 bits that stand for `facts`, which must print the same in every process."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@dataclass(frozen=True, repr=False)
class Snapshot:
    """The versions of the files of some tables, each of which is a file, a store or a folder.

    In a store, only the files that hold `columns` count: all for None, and the root for none.
    A `lasting` snapshot can be compared with one of another day.
    """

    tables: Sequence[Location]
    states: Sequence[Mapping[str, Version]]  # for each table, by path; empty if it is not there
    columns: Collection[str] | None = ()
    lasting: bool = False

    @classmethod
    def take(cls, tables: Sequence[Location]) -> "Snapshot":
        """Return the versions of files, and of the roots of stores."""
        return cls(tables, _states(tables, (), False))

    def widened(self, columns: Collection[str] | None, *, lasting: bool = False) -> "Snapshot":
        """Return this snapshot with the chunks of `columns` too, as they are now."""
        states = [
            then if table.path in then else {**_folder(table, columns, lasting), **then}
            for table, then in zip(self.tables, self.states, strict=True)
        ]
        return Snapshot(self.tables, states, columns, lasting)

    def split(self) -> list["Snapshot"]:
        """Return a snapshot for each table."""
        pairs = zip(self.tables, self.states, strict=True)
        return [Snapshot([table], [state], self.columns, self.lasting) for table, state in pairs]

    def refuse_repeats(self) -> None:
        """Refuse two tables that are one file, whatever links lead to it."""
        seen: dict[Any, Location] = {}
        for table, state in zip(self.tables, self.states, strict=True):
            inode = next((version.inode for version in state.values()), None)
            if (identity := inode or table.address) in seen:
                first = seen[identity]
                alias = f", once as {first}" * (first.shown != table.shown)
                raise DataError(
                    f"{table} is in the data twice{alias}, so its rows would count twice. Leave "
                    "one out."
                )
            seen[identity] = table

    def token(self) -> str:
        """Return a hash of the files' names and versions."""
        return hashed(
            [
                (
                    table.path if table.is_local else table.address,
                    sorted((path[len(table.path) :], v.size, v.mark) for path, v in state.items()),
                )
                for table, state in zip(self.tables, self.states, strict=True)
            ]
        )

    def require_lasting(self, user: str) -> None:
        """Make sure, for a cache or a checkpoint, that any later change will show."""
        for table, state in zip(self.tables, self.states, strict=True):
            if not state or any(version.mark is None for version in state.values()):
                raise StoreError(
                    f"{table} comes with no ETag or time of last change, so a {user} could not "
                    f"notice a change to it. Download it first, or leave the {user} out."
                )
        # A second change within one tick of the clock would leave the same time.
        latest = max((v.second for state in self.states for v in state.values()), default=0)
        if (wait := latest + _TICK_SECONDS - time.time()) > 0:
            time.sleep(min(wait, _TICK_SECONDS))

    def check(self) -> None:
        """Refuse to go on if a file has changed, come or gone."""
        states = _states(self.tables, self.columns, self.lasting)
        for table, then, now in zip(self.tables, self.states, states, strict=True):
            if then == now:
                continue
            for path in sorted(then.keys() | now.keys(), key=lambda name: (name.count("/"), name)):
                # Some network file systems number a file anew from time to time.
                if then.get(path, ())[:2] != now.get(path, ())[:2]:
                    raise ChangedError(
                        f"{table + path[len(table.path) :]} changed while it was being read. Run "
                        "again once it is written, or read a copy."
                    )

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """Check on leaving, also after an error, whose true cause may be a change."""
        try:
            yield
        except ChangedError:
            raise
        except Exception:
            try:
                self.check()
            except ChangedError as changed:
                raise changed from None
            except DataError:
                pass
            raise
        self.check()
