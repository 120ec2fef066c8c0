"""Files and folders on any file system, whose credentials stay out of messages."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from mtl_stream.errors import DataError, MtlError, StoreError
from mtl_stream.sources.base import Source
from mtl_stream.storage import Options, Path, describe, display, file_system, secrets_of

# What file systems call a file's size and its last change.
_VERSION_KEYS = ("size", "mtime", "created", "ETag", "etag", "generation", "LastModified")


@dataclass(frozen=True, repr=False, eq=False)
class Location:
    """A path on a file system. It prints without credentials."""

    fs: Any
    path: str
    shown: str
    secrets: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return self.shown

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.shown.rstrip("/").rpartition("/")[2]

    def at(self, path: str) -> "Location":
        """Return another path on the same file system."""
        shown = path if self.is_local else display(self.fs.unstrip_protocol(path))
        return replace(self, path=path, shown=shown)

    def __truediv__(self, name: str) -> "Location":
        return replace(self, path=f"{self.path}/{name}", shown=f"{self.shown}/{name}")

    @contextmanager
    def guard(self, verb: str = "read") -> Iterator[None]:
        """Turn a library's failure into an error that names this place and holds no secret."""
        try:
            yield
        except (MtlError, MemoryError):
            raise
        except Exception as error:
            raise DataError(f"Cannot {verb} {self}: {describe(error, self.secrets)}") from (
                error if self.is_local else None
            )

    def open(self) -> pa.NativeFile:
        """Open the file for Arrow to read."""
        if self.is_local:
            return pa.OSFile(self.path)
        return pa.PythonFile(self.fs.open(self.path, block_size=8 << 20), "r")

    def size(self) -> int:
        """Return the file's size in bytes."""
        with self.guard():
            return self.fs.size(self.path)

    def files(self) -> dict[str, dict[str, Any]]:
        """Return the details of every file at or below this path."""
        with self.guard():
            self.fs.invalidate_cache()
            if self.fs.isfile(self.path):
                return {self.path: self.fs.info(self.path)}
            if not self.is_local:
                return self.fs.find(self.path, detail=True)
            walk = os.walk(self.path, followlinks=True)
            paths = (os.path.join(folder, name) for folder, _, names in walk for name in names)
            return {path.replace(os.sep, "/"): self.fs.info(path) for path in paths}


def locate(path: Path, storage_options: Options = None) -> Location:
    """Return the location of a path, a glob or a URL."""
    place = Location(None, os.fspath(path), display(path), secrets_of(path, storage_options))
    with place.guard():
        fs, root = file_system(path, storage_options)
    return replace(place, fs=fs, path=root.rstrip("/") or "/")


def refuse_overlap(target: Location, inputs: Iterable[Location]) -> None:
    """Refuse an output that is one of the `inputs`, holds one, or lies inside one."""

    def address(place: Location) -> str:
        path = os.path.realpath(place.path) if place.is_local else place.path
        return f"{type(place.fs).__name__}:{path}/"

    written = address(target)
    for place in inputs:
        if (read := address(place)).startswith(written) or written.startswith(read):
            raise StoreError(f"{target} overlaps the input {place}. Choose another path.")


def fingerprint_of(places: Iterable[Location]) -> str:
    """Return a token for the names, sizes and times of all the files in `places`."""
    digest = hashlib.sha256()
    for place in places:
        for path, details in sorted(place.files().items()):
            keys = (key for key in _VERSION_KEYS if key != "created" or "mtime" not in details)
            digest.update(repr([display(path), *(details.get(key) for key in keys)]).encode())
    return digest.hexdigest()


class StoredSource(Source):
    """The rows of one file or store."""

    def __init__(self, place: Location) -> None:
        self.place = place

    def fingerprint(self) -> str:
        return fingerprint_of([self.place])

    def locations(self) -> Sequence[Location]:
        return [self.place]
