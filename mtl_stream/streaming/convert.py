"""Any source, streamed into a Zarr store that is laid out for speed."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import dask

from mtl_stream.errors import DataError
from mtl_stream.sources import Source, open_source
from mtl_stream.sources.base import Block, Verbatim, length, require
from mtl_stream.sources.location import Location, locate, refuse_overlap
from mtl_stream.storage import Options, Path, atomic_directory, stamp
from mtl_stream.streaming.column_writer import ColumnWriter
from mtl_stream.streaming.store_layout import ArrayFiles, chunk_rows, write_lookup, write_root

_PARTS_AT_ONCE = 4
_CHUNKS_IN_FLIGHT = 12


def convert(
    data: Any,
    path: Path,
    *,
    columns: Sequence[str] | None = None,
    ids: Sequence[str] = (),
    overwrite: bool = False,
    storage_options: Options = None,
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
    progress
        Called with the rows written so far and their total, which is None until it is known.
    """
    source = open_source(data, storage_options=storage_options)
    columns, ids = ([names] if isinstance(names, str) else names for names in (columns, ids))  # type: ignore[assignment]
    names = list(dict.fromkeys(source.table_names() if columns is None else columns))
    if not names:
        raise DataError("There are no columns to convert.")
    require([*names, *ids], source.names, "The data")
    target = locate(path, storage_options)
    refuse_overlap(target, source.locations())
    with atomic_directory(
        path, kind="rows", overwrite=overwrite, storage_options=storage_options
    ) as staging:
        root = replace(target, path=target.fs._strip_protocol(staging))
        _write(
            source,
            names,
            Verbatim(frozenset(ids), columns is None),
            root,
            progress or (lambda *_: None),
        )
    return os.fspath(path)


def _blocks(source: Source, names: Sequence[str], ids: Verbatim) -> Iterator[Block]:
    parts = source.parts(names, ids=ids, n_parts=1)
    for start in range(0, len(parts), _PARTS_AT_ONCE):
        batch = parts[start : start + _PARTS_AT_ONCE]
        for part in dask.compute(*batch, traverse=False):
            yield from part()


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


def _write(
    source: Source,
    names: Sequence[str],
    ids: Verbatim,
    root: Location,
    progress: Callable[[int, int | None], None],
) -> None:
    namer, n_rows, chunk = _Namer(), 0, chunk_rows(len(names), source.n_rows)
    with ThreadPoolExecutor(2 if root.is_local else 8) as pool:
        writes = _Writes(pool)
        writers = [
            ColumnWriter(name, ArrayFiles(root / namer(name)), chunk, writes.run) for name in names
        ]
        for block in _blocks(source, names, ids):
            for writer in writers:
                writer.append(block[writer.name], writes.wait)
            n_rows += length(block[names[0]])
            progress(n_rows, source.n_rows)
        finished = [writer.finish() for writer in writers]
        writes.wait()

    arrays, dim, grid = {}, namer("row"), {}
    for writer, (dtype, attrs, levels) in zip(writers, finished, strict=True):
        if levels is not None:
            attrs["levels"] = lookup = namer(f"{writer.files.place.name}_levels")
            arrays[lookup] = write_lookup(root / lookup, levels)
        arrays[writer.files.place.name] = writer.files.describe(
            dtype, dim, n_rows, min(n_rows, chunk), attrs
        )
    for name in names:
        for axis, coordinate in (source.grid([name]) or {}).items():
            grid[axis] = lookup = namer(f"{axis}_axis")
            arrays[lookup] = write_lookup(root / lookup, coordinate)
    write_root(root, stamp("rows") | {"column_names": list(names), "grid": grid}, arrays)
    progress(n_rows, n_rows)
