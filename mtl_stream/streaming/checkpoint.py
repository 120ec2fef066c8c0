"""Keep each finished task's summaries, so that a pass that is killed can resume."""

import hashlib
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict

from mtl_stream.columns.blocks import Block
from mtl_stream.errors import StoreError
from mtl_stream.io import atomic, stores
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Source
from mtl_stream.streaming.rows import Request
from mtl_stream.summaries.summaries import Summaries

_MIN_PARTS, _MAX_PARTS = 16, 1024
_PART_ROWS = 50_000_000


class Checkpoint:
    """A store that says which pass it belongs to, and holds a saved `Summaries` for each part."""

    def __init__(self, folder: Location, source: Source, request: Request, n_parts: int) -> None:
        import xarray as xr

        self._folder = folder
        if (fingerprint := source.fingerprint()) is None:
            raise StoreError(
                "A checkpoint needs data given by path or URL, so that a change to them is "
                "noticed. Pass the path, or leave the checkpoint out."
            )
        wanted = {
            "model": asdict(request),
            "data": hashlib.sha256(fingerprint.encode()).hexdigest(),
        }
        if stores.stored_kind(folder) != "checkpoint":
            by_size = min((source.n_rows or 0) // _PART_ROWS, _MAX_PARTS)
            # Parts carry the token, so that none left by another pass is taken for this one's.
            run = {"n_parts": max(n_parts, _MIN_PARTS, by_size), "token": uuid.uuid4().hex}
            manifest = xr.Dataset(attrs=wanted | run)
            try:
                atomic.check_destination(folder, "checkpoint", overwrite=False)
            except StoreError:
                raise StoreError(
                    f"{folder} exists and is not a checkpoint. Choose another path."
                ) from None
            stores.save(folder, manifest, "checkpoint")
        found = stores.load(folder, "checkpoint").attrs
        for subject, value in wanted.items():
            if found[subject] != value:
                raise StoreError(
                    f"The {subject} changed since the checkpoint {folder} was "
                    "written. Delete it to start again, or choose another path."
                )
        self._prefix = f"part-{found['token']}-"
        self.n_parts: int = found["n_parts"]  # the first run's, whatever the workers are now

    def resume(
        self, function: Callable[[Iterator[Block]], Summaries], part: str, blocks: Iterator[Block]
    ) -> Summaries:
        """Return the saved summaries of a part, or else compute and save them."""
        store = self._folder / (self._prefix + part)
        try:
            return Summaries.load(store)
        except StoreError:
            result = function(blocks)
        with store.guard("delete", StoreError):
            atomic.remove(store)
        stores.save(store, result.to_xarray(), "summaries", overwrite=True)
        return result

    def remove(self) -> None:
        """Delete the checkpoint, but nothing that someone else has put in its folder."""
        fs, root = self._folder.fs, self._folder.path
        fs.invalidate_cache()
        for entry in fs.ls(root, detail=False):
            if self._prefix in entry:
                atomic.remove(self._folder.at(entry))
        fs.rm_file(f"{root}/{atomic.MARKER}")
        with suppress(OSError):
            if not fs.ls(root):
                fs.rmdir(root)
