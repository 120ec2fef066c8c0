"""Arrow tables and datasets, and Polars frames."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa
from dask.delayed import Delayed

from mtl_stream.sources.base import BLOCK_ROWS, Block, Part, Role, Source, require, roles_of, split
from mtl_stream.sources.columns import block_rows, from_batches


def _table_blocks(table: pa.Table, roles: dict[str, Role]) -> Iterator[Block]:
    return from_batches(table.to_batches(block_rows(table.schema.types)), roles)


def _table_parts(table: pa.Table, roles: dict[str, Role], n_parts: int) -> list[Part | Delayed]:
    spans = split(table.num_rows, min(n_parts, -(-table.num_rows // BLOCK_ROWS)))
    return [partial(_table_blocks, table[rows.start : rows.stop], roles) for rows in spans]


def _dataset_blocks(dataset: Any, roles: dict[str, Role]) -> Iterator[Block]:
    batches = dataset.to_batches(
        columns=list(roles), batch_size=BLOCK_ROWS, batch_readahead=2, fragment_readahead=1
    )
    return from_batches(batches, roles)


class ArrowSource(Source):
    """An Arrow table, or a `pyarrow.dataset.Dataset`, which is scanned as one part."""

    def __init__(self, data: Any) -> None:
        self._data = data
        self.names = data.schema.names
        self.n_rows = data.num_rows if isinstance(data, pa.Table) else None

    def parts(
        self, columns: Sequence[str], *, ids: Collection[str], n_parts: int
    ) -> list[Part | Delayed]:
        require(columns, self.names, "The Arrow table")
        roles = roles_of(columns, ids)
        if isinstance(self._data, pa.Table):
            return _table_parts(self._data.select(list(roles)), roles, n_parts)
        return [partial(_dataset_blocks, self._data, roles)]


def _query_blocks(query: Any, roles: dict[str, Role]) -> Iterator[Block]:
    for frame in query.collect_batches(chunk_size=BLOCK_ROWS):
        yield from _table_blocks(frame.to_arrow(), roles)


class PolarsSource(Source):
    """A Polars DataFrame, or a LazyFrame, which Polars streams as one part."""

    def __init__(self, frame: Any) -> None:
        self._frame = frame
        self.names = frame.collect_schema().names()
        self.n_rows = getattr(frame, "height", None)

    def parts(
        self, columns: Sequence[str], *, ids: Collection[str], n_parts: int
    ) -> list[Part | Delayed]:
        require(columns, self.names, "The Polars frame")
        roles = roles_of(columns, ids)
        used = self._frame.select(list(roles))
        if self.n_rows is None:
            return [partial(_query_blocks, used, roles)]
        return _table_parts(used.to_arrow(), roles, n_parts)
