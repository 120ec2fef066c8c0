"""Keep each finished task's summaries, so that a pass that is killed can resume."""

import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict

import fsspec

from mtl_stream import storage
from mtl_stream.errors import StoreError
from mtl_stream.sources.base import Block, Source
from mtl_stream.streaming.accumulate import Request
from mtl_stream.summaries.summaries import Summaries

_MIN_PARTS, _MAX_PARTS = 16, 1024
_PART_ROWS = 50_000_000


class Checkpoint:
    """A store that says which pass it belongs to, and holds a saved `Summaries` for each part."""

    def __init__(
        self,
        path: storage.Path,
        source: Source,
        request: Request,
        n_parts: int,
        storage_options: storage.Options,
    ) -> None:
        import xarray as xr

        remote = "://" in os.fspath(path)
        # Workers have working directories of their own.
        self._path = (
            os.fspath(path).rstrip("/") if remote else os.path.abspath(os.path.expanduser(path))
        )
        self._options = storage_options if remote else None
        if (fingerprint := source.fingerprint()) is None:
            raise StoreError(
                "A checkpoint needs data given by path or URL, so that a change to them is "
                "noticed. Pass the path, or leave the checkpoint out."
            )
        wanted = {
            "model": asdict(request),
            "data": hashlib.sha256(fingerprint.encode()).hexdigest(),
        }
        if storage.stored_kind(self._path, storage_options=self._options) != "checkpoint":
            by_size = min((source.n_rows or 0) // _PART_ROWS, _MAX_PARTS)
            # Parts carry the token, so that none left by another pass is taken for this one's.
            run = {"n_parts": max(n_parts, _MIN_PARTS, by_size), "token": uuid.uuid4().hex}
            manifest = xr.Dataset(attrs=wanted | run)
            try:
                storage.check_destination(
                    self._path, kind="checkpoint", overwrite=False, storage_options=self._options
                )
            except StoreError:
                raise StoreError(
                    f"{storage.display(path)} exists and is not a checkpoint. Choose another path."
                ) from None
            storage.save(self._path, manifest, kind="checkpoint", storage_options=self._options)
        found = storage.load(self._path, kind="checkpoint", storage_options=self._options).attrs
        for subject, value in wanted.items():
            if found[subject] != value:
                raise StoreError(
                    f"The {subject} changed since the checkpoint {storage.display(path)} was "
                    "written. Delete it to start again, or choose another path."
                )
        self._prefix = f"part-{found['token']}-"
        self.n_parts: int = found["n_parts"]  # the first run's, whatever the workers are now

    def resume(
        self,
        function: Callable[[int, Iterator[Block]], Summaries],
        n_parts: int,
        number: int,
        blocks: Iterator[Block],
    ) -> Summaries:
        """Return the saved summaries of a part, or else compute and save them."""
        path = f"{self._path}/{self._prefix}{number}-of-{n_parts}"
        try:
            return Summaries.load(path, storage_options=self._options)
        except StoreError:
            result = function(number, blocks)
        storage.remove(path, storage_options=self._options)
        result.save(path, overwrite=True, storage_options=self._options)
        return result

    def remove(self) -> None:
        """Delete the checkpoint, but nothing that someone else has put in its folder."""
        fs, root = fsspec.url_to_fs(self._path, **(self._options or {}))
        fs.invalidate_cache()
        for entry in fs.ls(root, detail=False):
            if self._prefix in entry:
                storage.remove(fs.unstrip_protocol(entry), storage_options=self._options)
        fs.rm_file(f"{root}/zarr.json")
        with suppress(OSError):
            if not fs.ls(root):
                fs.rmdir(root)
