"""Files and folders on any file system, whose credentials stay out of messages."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, TypeAlias
from urllib.parse import unquote

import fsspec
import pyarrow as pa
from fsspec.implementations.local import LocalFileSystem

from mtl_stream.errors import DataError, MtlError, StoreError
from mtl_stream.extras import import_extra

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_REQUESTS_AT_ONCE = 16  # they wait on the network, so the cores do not matter
_FOLDER_MARKERS = ("/", "_$folder$")  # end the empty objects that consoles and Hadoop make


def display(path: PathLike) -> str:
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


def _secrets_of(path: PathLike, storage_options: StorageOptions) -> tuple[str, ...]:
    """Return the texts that no message about `path` may hold, the longest first."""
    text, hidden = os.fspath(path), list(_texts(storage_options))
    if "://" in text:
        hidden += re.findall(r"(?<=[?&])[^=&]+=([^&]+)", text)
        hidden += ":".join(re.findall(r"://([^?]*)@", text)).split(":")
    secrets = {form for secret in hidden for form in (secret, unquote(secret)) if len(form) > 3}
    return tuple(sorted(secrets, key=len, reverse=True))


def _describe(error: Exception, secrets: tuple[str, ...]) -> str:
    """Return a library's error in its own words, less any credentials that it quotes."""
    if isinstance(error, FileNotFoundError):
        return "no such file or folder"
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    for secret in secrets:
        cause = cause.replace(secret, "***")
    return re.sub(r"\w+://[^\s'\"]+", lambda url: display(url[0]), cause)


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
    def is_web(self) -> bool:
        return "http" in self.fs.protocol

    @property
    def name(self) -> str:
        """The last part of the path."""
        return self.shown.rstrip("/").rpartition("/")[2]

    @property
    def address(self) -> str:
        """The same text however the path was spelt. It can hold a URL's query, but no password."""
        if self.is_local:
            return os.path.realpath(self.path)
        return re.sub(r"(?<=://)[^/]*@", "", self.fs.unstrip_protocol(self.path))

    def at(self, path: str) -> "Location":
        """Return another path on the same file system."""
        shown = path if self.is_local else display(self.fs.unstrip_protocol(path))
        return Location(self.fs, path, shown, self.secrets)

    def __truediv__(self, name: str) -> "Location":
        return Location(self.fs, f"{self.path}/{name}", f"{self.shown}/{name}", self.secrets)

    def __add__(self, ending: str) -> "Location":
        return replace(self, path=self.path + ending, shown=self.shown + ending)

    def resolved(self) -> "Location":
        """Return what a local link points to, shown as before."""
        return replace(self, path=os.path.realpath(self.path)) if self.is_local else self

    @contextmanager
    def guard(self, verb: str = "read", kind: type[MtlError] = DataError) -> Iterator[None]:
        """Turn a library's failure into an error that names this location and holds no secret."""
        try:
            yield
        except (MtlError, MemoryError):
            raise
        except Exception as error:
            cause = _describe(error, self.secrets).rstrip(".")
            raise kind(f"Cannot {verb} {self}: {cause}.") from (error if self.is_local else None)

    def open(self) -> pa.NativeFile:
        """Open the file for Arrow to read."""
        if self.is_local:
            return pa.OSFile(self.path)
        return pa.PythonFile(self.fs.open(self.path, block_size=8 << 20), "r")

    def size(self) -> int | None:
        """Return the file's size in bytes, which a web server may not tell."""
        with self.guard():
            return self.fs.size(self.path)

    def walk(self) -> Iterator[str]:
        """Yield the path of every file below a local folder."""
        for folder, _, names in os.walk(self.path, followlinks=True):
            prefix = os.path.join(folder, "").replace(os.sep, "/")
            yield from (prefix + name for name in names)

    def files(self) -> dict[str, dict[str, Any]]:
        """Return the details of every file at or below this path."""
        with self.guard():
            self.fs.invalidate_cache()
            if self.fs.isfile(self.path):
                return {self.path: self.fs.info(self.path)}
            if self.is_local:
                return {path: found for path in self.walk() if (found := _local_details(path))}
            return _without_markers(self.fs.find(self.path, detail=True))

    def entries(self) -> dict[str, dict[str, Any]]:
        """Return the details of the files and folders directly in this folder, if it is there."""
        self.fs.invalidate_cache(self.path)
        try:
            listed = self.fs.ls(self.path, detail=True)
        except FileNotFoundError:
            return {}
        return _without_markers({details["name"]: details for details in listed})

    def make_folder(self) -> None:
        """Make this folder, except in an object store, where that would make a bucket."""
        if not self.fs.async_impl:
            self.fs.makedirs(self.path, exist_ok=True)

    def remove_if_empty(self) -> None:
        """Undo `make_folder`."""
        if not self.fs.async_impl:
            with suppress(OSError):
                self.fs.rmdir(self.path)


def _local_details(path: str) -> dict[str, Any] | None:
    try:
        return {"name": path, "type": "file", "size": os.stat(path).st_size}
    except FileNotFoundError:
        if os.path.islink(path):
            raise DataError(f"{path} is a link to nothing. Mend or remove it.") from None
        return None  # such as another process's lock, which is gone since the listing


def _without_markers(listed: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    return {
        path: details
        for path, details in listed.items()
        if details["type"] == "directory" or details["size"] or not path.endswith(_FOLDER_MARKERS)
    }


def addresses(locations: Iterable[Location]) -> Iterator[str]:
    """Yield each one's `address`, and follow the links to a local folder only once."""
    real = cache(os.path.realpath)
    for location in locations:
        if location.is_local and not os.path.islink(location.path):
            folder, name = os.path.split(location.path)
            yield os.path.join(real(folder), name)
        else:
            yield location.address


def concurrently(request: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Return the answer to `request` for each of `items`, with several under way at a time."""
    if len(items) < 2:
        return list(map(request, items))
    with ThreadPoolExecutor(_REQUESTS_AT_ONCE, "mtl_stream") as pool:
        return list(pool.map(request, items))


def locate(path: PathLike | Location, storage_options: StorageOptions = None) -> Location:
    """Return the location of a path, a glob or a URL."""
    if isinstance(path, Location):
        return path
    location = Location(None, os.fspath(path), display(path), _secrets_of(path, storage_options))
    if re.search(r"\bs3a?://", location.path):
        import_extra("s3fs", extra="s3", purpose="S3")
    with location.guard():
        fs, root = fsspec.url_to_fs(location.path, **(storage_options or {}))
        if "http" in fs.protocol:
            from mtl_stream.io.web import WebFileSystem

            fs = WebFileSystem(**fs.storage_options)
    return replace(location, fs=fs, path=root.rstrip("/") or "/")


def refuse_overlap(target: Location, inputs: Iterable[Location]) -> None:
    """Refuse an output that is one of the `inputs`, holds one, or lies inside one."""
    written = f"{target.address}/"
    for location in inputs:
        if (read := f"{location.address}/").startswith(written) or written.startswith(read):
            raise StoreError(f"{target} overlaps the input {location}. Choose another path.")
