"""Any source, streamed into a Zarr store that is laid out for speed."""

import os
import re
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from mtl_stream.columns.blocks import Roles, length
from mtl_stream.errors import DataError
from mtl_stream.io.atomic import atomic, stamp
from mtl_stream.io.location import Location, PathLike, StorageOptions, locate, refuse_overlap
from mtl_stream.options import checked, pick
from mtl_stream.sources.base import Opening, Source
from mtl_stream.sources.column_writer import ColumnWriter
from mtl_stream.sources.opening import open_source
from mtl_stream.sources.store_layout import ArrayFiles, chunk_rows, write_lookup, write_root

_CHUNKS_IN_FLIGHT = 12  # keeps the writing threads busy, in about 12 MB


@checked
def convert(
    data: Any,
    path: PathLike,
    *,
    columns: Sequence[str] | None = None,
    ids: Sequence[str] = (),
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    read_options: Mapping[str, str] | None = None,
    absent_chunks: str = "error",
    progress: Callable[[int, int | None], None] | None = None,
) -> str:
    """Write `data` as a Zarr store at `path`, in bounded memory, and return the path.

    The store appears only when it is whole. Rows keep their order.

    Parameters
    ----------
    data
        Anything that `summarize` reads.
    columns
        The columns to keep. All of them by default.
    ids
        Columns of a text file to keep as they are spelt even if they look like fractions, such
        as `1.1` and `1.10`. Other ids need no mention.
    overwrite
        Replace a store that `convert` wrote earlier. Nothing else is ever replaced.
    storage_options
        Passed to fsspec for `data` and `path`, where they are URLs.
    read_options, absent_chunks
        As for `summarize`.
    progress
        Called with the rows written so far and their total, which is None until it is known.

    >>> convert({"unit": [1, 1, 2], "y": [0.5, 0.7, 0.1]}, "rows.zarr")
    'rows.zarr'
    """
    source = open_source(data, pick(Opening, locals()))
    columns, ids = ([names] if isinstance(names, str) else names for names in (columns, ids))  # type: ignore[assignment]
    names = list(dict.fromkeys(source.table_names() if columns is None else columns))
    if not names:
        raise DataError("There are no columns to convert.")
    source.require([*names, *ids])
    if columns is None:
        source.require_whole()
    roles: Roles = {name: "id" if name in ids else "copy" for name in names}
    write_store(source, roles, locate(path, storage_options), overwrite, progress)
    return os.fspath(path)


def write_store(
    source: Source, roles: Roles, target: Location, overwrite: bool, progress: Any = None
) -> None:
    refuse_overlap(target, source.locations())
    with atomic(target, "rows", overwrite=overwrite) as staging, source.snapshot(roles).unchanged():
        _write(source, roles, staging, progress or (lambda *_: None))


class _Writes:
    """Chunks being written behind the reader, of which only a few wait in memory."""

    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool
        self._pending: deque[Future[None]] = deque()

    def run(self, *call: Any) -> None:
        self._pending.append(self._pool.submit(*call))
        self.wait(leave=_CHUNKS_IN_FLIGHT)

    def wait(self, leave: int = 0) -> None:
        while len(self._pending) > leave:
            self._pending.popleft().result()


class _Namer:
    """Gives array names that are safe as folder names, also where case is ignored."""

    def __init__(self) -> None:
        self._taken = {"zarr.json"}

    def __call__(self, wish: str) -> str:
        name = re.sub(r"^[_.]{2,}|^\.|[^\w .()%-]|[ .]$", "_", wish[:60]) or "_"
        while name.casefold() in self._taken or name.startswith("__"):
            name = f"x{name}" if name.startswith("_") else f"{name}_"
        self._taken.add(name.casefold())
        return name


def _write(source: Source, roles: Roles, root: Location, progress: Any) -> None:
    names = list(roles)
    namer, n_rows, chunk = _Namer(), 0, chunk_rows(len(names), source.n_rows)
    with ThreadPoolExecutor(2 if root.is_local else 8) as pool:
        writes = _Writes(pool)
        writers = [
            ColumnWriter(name, ArrayFiles(root / namer(name)), chunk, writes.run) for name in names
        ]
        for block in source.blocks(roles):
            for writer in writers:
                writer.append(block[writer.name], writes.wait)
            n_rows += length(block)
            progress(n_rows, source.n_rows)
        finished = [writer.finish() for writer in writers]
        writes.wait()

    arrays, dim, grid = {}, namer("row"), {}
    for writer, (dtype, attrs, levels) in zip(writers, finished, strict=True):
        if levels is not None:
            attrs["levels"] = lookup = namer(f"{writer.files.location.name}_levels")
            arrays[lookup] = write_lookup(root / lookup, levels)
        arrays[writer.files.location.name] = writer.files.describe(
            dtype, dim, n_rows, min(n_rows, chunk), attrs
        )
    for name in names:
        for axis, coordinate in (source.grid([name]) or {}).items():
            grid[axis] = lookup = namer(f"{axis}_axis")
            arrays[lookup] = write_lookup(root / lookup, coordinate)
    write_root(root, stamp("rows") | {"column_names": names, "grid": grid}, arrays)
    progress(n_rows, n_rows)
