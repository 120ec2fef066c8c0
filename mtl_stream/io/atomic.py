"""Files and stores that are either whole or absent.

Each is written beside its destination and then moved there. A store that it replaces waits at
`<path>.mtl-replaced` until then, and `find_store` looks there if a move was cut short. Processes
take turns at moving. Paths are literal, so nothing here calls fsspec's generic `rm`, `copy` or
`mv`, which expand patterns.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

from fsspec import AbstractFileSystem

from mtl_stream.errors import StoreError
from mtl_stream.io.location import Location, concurrently
from mtl_stream.io.lock import locked

FORMAT_VERSION = 2
FILE = "file"  # the kind of a destination that is no store
MARKER = "zarr.json"  # the root's metadata: a folder without it is not a store
REPLACED = ".mtl-replaced"
_PREFIX = "mtl_stream."
_CLAIM = ".mtl-incomplete"  # in an object store, marks the files of an unfinished copy as ours


def stamp(kind: str) -> dict[str, Any]:
    """Return the root attributes that mark a store as ours, and differ at each write."""
    return {"kind": _PREFIX + kind, "format_version": FORMAT_VERSION, "revision": uuid.uuid4().hex}


def kind_in(attrs: Any) -> str | None:
    """Return the kind that a store's root attributes give, if it is one of ours."""
    kind = str(attrs.get("kind"))
    return kind.removeprefix(_PREFIX) if kind.startswith(_PREFIX) else None


def _root_attrs(store: Location) -> dict[str, Any]:
    store.fs.invalidate_cache((store / MARKER).path)
    try:
        return dict(json.loads(store.fs.cat_file((store / MARKER).path))["attributes"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}


def is_ours(store: Location) -> bool:
    return kind_in(_root_attrs(store)) is not None


def find_store(target: Location) -> tuple[Location, dict[str, Any]]:
    """Return where our store at `target` is and its root attributes, which are empty if none is."""
    with target.guard("read", StoreError):
        # Another process may finish its move between the first two looks.
        for store in (root := target.resolved(), root + REPLACED, root):
            if kind_in(attrs := _root_attrs(store)):
                return store, attrs
    return target, {}


def _delete_files(store: Location, spared: str = "") -> None:
    """Delete the objects of a remote store, the marker first."""
    paths = store.fs.find(store.path)
    if (marker := (store / MARKER).path) in paths:
        store.fs.rm_file(marker)
    concurrently(store.fs.rm_file, [path for path in paths if path not in (marker, spared)])


def remove(target: Location) -> None:
    """Delete a file or store that the caller knows to be its own, if it is there."""
    if not target.is_local:
        _delete_files(target)
        if not target.fs.async_impl:  # an object store has no folders
            for folder in sorted(target.fs.find(target.path, withdirs=True), reverse=True):
                target.at(folder).remove_if_empty()
    elif os.path.isfile(target.path):
        os.remove(target.path)
    else:
        with suppress(FileNotFoundError):
            os.remove((target / MARKER).path)
        with suppress(FileNotFoundError):
            shutil.rmtree(target.path)


def _copy_store(old: Location, new: Location, confirm: Callable[[], None]) -> None:
    """Copy a remote store so that `new` never holds a marker without all of its chunks."""
    fs, claim = old.fs, (new / _CLAIM).path
    confirm()
    fs.pipe_file(claim, b"")
    _delete_files(new, spared=claim)
    names = {path.removeprefix(f"{old.path}/") for path in old.files()} - {MARKER, _CLAIM}
    concurrently(lambda name: fs.cp_file((old / name).path, (new / name).path), list(names))
    confirm()
    fs.cp_file((old / MARKER).path, (new / MARKER).path)
    fs.rm_file(claim)


def _replace_file(staging: Location, target: Location) -> None:
    if target.is_local:
        os.replace(staging.path, target.path)
    elif type(target.fs).mv is AbstractFileSystem.mv:
        target.fs.cp_file(staging.path, target.path)
    else:  # a file system that can rename, as over SFTP, does so literally
        target.fs.mv(staging.path, target.path)


def _replace_store(staging: Location, target: Location, confirm: Callable[[], None]) -> None:
    def move(old: Location, new: Location) -> None:
        if old.is_local:
            remove(new)
            os.rename(old.path, new.path)
        else:
            _copy_store(old, new, confirm)

    if _root_attrs(target):
        move(target, target + REPLACED)
    move(staging, target)
    remove(target + REPLACED)


def check_destination(target: Location, kind: str = FILE, *, overwrite: bool) -> None:
    """Refuse a `target` that may not be written. Results never replace rows, nor rows results."""
    fs, root = target.fs, target.resolved()
    with target.guard("write", StoreError):
        fs.invalidate_cache()
        if (folder := fs.isdir(root.path)) and kind == FILE:
            raise StoreError(f"{target} is a folder. Give the name of a file.")
        if folder:
            taken = bool(inside := root.entries()) and (root / _CLAIM).path not in inside
        else:
            taken = fs.exists(root.path)
        # A move that was cut short left the store elsewhere, and in an object store some chunks.
        in_place = taken and root.is_local
        found = kind != FILE and kind_in(_root_attrs(root) if in_place else find_store(root)[1])
    if not taken and not found:
        return
    if not overwrite:
        raise StoreError(f"{target} exists. Choose another path, or ask to overwrite it.")
    if kind == FILE:
        return
    if found != kind and not {found, kind} <= {"summaries", "fit"}:
        raise StoreError(
            f"{target} is not a {kind} store written by mtl_stream, so it is not "
            "overwritten. Choose another path, or delete it yourself."
        )


@contextmanager
def atomic(
    target: Location,
    kind: str,
    *,
    overwrite: bool,
    approve: Callable[[dict[str, Any]], None] | None = None,
) -> Iterator[Location]:
    """Yield a location to write at, and move what is there to `target` on success.

    A store's root attributes must include `stamp(kind)`. `approve` gets those of the store that is
    about to be replaced, and may raise.
    """
    check_destination(target, kind, overwrite=overwrite)
    target = target.resolved()
    staging = replace(target, path=f"{target.path}.partial-{uuid.uuid4().hex[:8]}")
    try:
        with target.guard("write", StoreError):
            if target.is_local:
                os.makedirs(os.path.dirname(staging.path), exist_ok=True)
            yield staging
            # A delayed allocation can still fail on the way to the disk.
            for path in staging.files() if target.is_local and kind != FILE else ():
                with open(path, "rb+") as file:
                    os.fsync(file.fileno())
            with locked(target) as confirm:
                check_destination(target, kind, overwrite=overwrite)
                if approve:
                    approve(find_store(target)[1])
                confirm()
                if kind == FILE:
                    _replace_file(staging, target)
                else:
                    _replace_store(staging, target, confirm)
    finally:
        with suppress(Exception):  # file systems have errors of their own
            remove(staging)


@contextmanager
def atomic_file(target: Location, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """Yield a file to write, which becomes `target` on success."""
    with (
        atomic(target, FILE, overwrite=overwrite) as staging,
        (open if staging.is_local else staging.fs.open)(staging.path, "wb") as file,
    ):
        yield file
