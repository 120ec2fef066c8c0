"""Files and stores that are either whole or absent.

Each is written beside its destination and then moved there. A store that it replaces waits at
`<path>.mtl-replaced` until then, and `find_store` looks there if a move was cut short.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import IO, Any

from mtl_stream.errors import StoreError
from mtl_stream.io.location import Location

FORMAT_VERSION = 2
FILE = "file"  # the kind of a destination that is no store
MARKER = "zarr.json"  # the root's metadata: a folder without it is not a store
REPLACED = ".mtl-replaced"
_PREFIX = "mtl_stream."


def stamp(kind: str) -> dict[str, Any]:
    """Return the root attributes that mark a store as ours."""
    return {"kind": _PREFIX + kind, "format_version": FORMAT_VERSION}


def kind_in(attrs: Any) -> str | None:
    """Return the kind that a store's root attributes give, if it is one of ours."""
    kind = str(attrs.get("kind"))
    return kind.removeprefix(_PREFIX) if kind.startswith(_PREFIX) else None


def _root_attrs(store: Location) -> dict[str, Any]:
    try:
        return dict(json.loads(store.fs.cat_file((store / MARKER).path))["attributes"])
    except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
        return {}


def find_store(target: Location) -> tuple[Location, dict[str, Any]]:
    """Return where our store at `target` is and its root attributes, which are empty if none is."""
    with target.guard("read", StoreError):
        for store in (target.resolved(), target.resolved() + REPLACED):
            if kind_in(attrs := _root_attrs(store)):
                return store, attrs
    return target, {}


def remove(target: Location) -> None:
    """Delete a file or store that the caller knows to be its own, if it is there."""
    if target.fs.isfile(target.path):
        target.fs.rm_file(target.path)
        return
    with suppress(FileNotFoundError):
        target.fs.rm_file((target / MARKER).path)
    with suppress(FileNotFoundError):
        # fsspec would read the brackets in a local name as a pattern.
        shutil.rmtree(target.path) if target.is_local else target.fs.rm(target.path, recursive=True)


def _move_store(old: Location, new: Location) -> None:
    """Move a store so that neither location ever holds a marker without all of its chunks."""
    remove(new)
    if old.is_local:
        os.rename(old.path, new.path)
        return
    names = [name.removeprefix(old.path) for name in old.files() if name != (old / MARKER).path]
    if names:
        old.fs.copy([old.path + name for name in names], [new.path + name for name in names])
    old.fs.cp_file((old / MARKER).path, (new / MARKER).path)
    remove(old)


def check_destination(target: Location, kind: str = FILE, *, overwrite: bool) -> None:
    """Refuse a `target` that may not be written. Results never replace rows, nor rows results."""
    fs, root = target.fs, target.resolved()
    with target.guard("write", StoreError):
        fs.invalidate_cache()
        if (folder := fs.isdir(root.path)) and kind == FILE:
            raise StoreError(f"{target} is a folder. Give the name of a file.")
        if not fs.exists(root.path) or (folder and not fs.ls(root.path)):
            return
        if not overwrite:
            raise StoreError(f"{target} exists. Choose another path, or ask to overwrite it.")
        if kind == FILE:
            return
        # In an object store, a copy that was cut short has no marker yet.
        found = kind_in(_root_attrs(root) if root.is_local else find_store(root)[1])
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
            check_destination(target, kind, overwrite=overwrite)
            if kind == FILE:
                (os.replace if target.is_local else target.fs.mv)(staging.path, target.path)
                return
            if approve:
                approve(find_store(target)[1])
            if _root_attrs(target):
                _move_store(target, target + REPLACED)
            _move_store(staging, target)
            remove(target + REPLACED)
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
