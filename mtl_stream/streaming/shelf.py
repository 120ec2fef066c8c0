"""A folder of finished work, which any number of processes may use at once."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mtl_stream.errors import StoreError
from mtl_stream.io.bundle import Bundle, pack, unpack
from mtl_stream.io.location import Location, concurrently


@dataclass(frozen=True)
class Shelf:
    """Entries of one file each, whose keys say all that they depend on.

    It needs no lock. Two writers of one key write the same result, and an entry that is torn or
    gone is computed again. Names start with an underscore, which readers of data folders pass over.
    """

    folder: Location
    kind: str  # "cache" or "checkpoint"

    def _path(self, key: str) -> str:
        return f"{self.folder.path}/_{self.kind}-{key}"

    def _names(self) -> list[str]:
        folder = self.folder
        with folder.guard("read", StoreError):
            if folder.is_local and folder.fs.isdir(folder.path):  # spares each file's details
                return [f"{folder.path}/{name}" for name in os.listdir(folder.path)]
            return list(folder.entries())

    def _keys(self, paths: Iterable[str]) -> set[str]:
        prefix = self._path("")
        return {path.removeprefix(prefix) for path in paths if path.startswith(prefix)}

    def open(self) -> set[str]:
        """Return the keys, and refuse a path that holds only other things."""
        keys = self._keys(paths := self._names())
        if paths and not keys:
            raise StoreError(f"{self.folder} exists and is not a {self.kind}. Choose another path.")
        return keys

    def load(self, key: str) -> Bundle | None:
        with self.folder.guard("read", StoreError), suppress(FileNotFoundError):
            return unpack(self.folder.fs.cat_file(self._path(key)))
        return None

    def save(self, key: str, variables: Any, coords: Any, attrs: Any) -> None:
        with self.folder.guard("write", StoreError):
            self.folder.make_folder()
            self.folder.fs.pipe_file(self._path(key), pack(variables, coords, attrs))

    def discard(self, keys: Iterable[str]) -> None:
        def delete(key: str) -> None:
            with suppress(FileNotFoundError):
                self.folder.fs.rm_file(self._path(key))

        with self.folder.guard("delete from", StoreError):
            concurrently(delete, list(keys))

    def remove(self) -> None:
        """Delete every entry, but nothing that someone else has put in the folder."""
        self.discard(self._keys(self._names()))
        self.folder.remove_if_empty()
