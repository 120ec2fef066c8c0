"""Arrow tables and datasets, and Polars frames."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from mtl_stream.columns.blocks import Block, Roles, rows_across
from mtl_stream.columns.conversion import block_rows, from_batches
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Parts, Source, split_rows

# For a table that another library reads, from files that are not known here.
guard = Location(None, "", "the table").guard


def _table_blocks(table: pa.Table, roles: Roles) -> Iterator[Block]:
    return from_batches(table.to_batches(block_rows(table.schema.types)), roles)


def _dataset_blocks(dataset: Any, roles: Roles) -> Iterator[Block]:
    with guard():
        batches = dataset.to_batches(
            columns=list(roles),
            batch_size=rows_across(len(roles)),
            batch_readahead=2,
            fragment_readahead=1,
        )
        yield from from_batches(batches, roles)


def _query_blocks(query: Any, roles: Roles) -> Iterator[Block]:
    with guard():
        for frame in query.select(list(roles)).collect_batches(chunk_size=rows_across(len(roles))):
            yield from _table_blocks(frame.to_arrow(), roles)


class ArrowSource(Source):
    """An Arrow or Polars table. An Arrow dataset or a Polars LazyFrame is streamed as one part."""

    def __init__(self, data: Any) -> None:
        self._data, self._polars = data, hasattr(data, "collect_schema")
        with guard():
            self.names = data.collect_schema().names() if self._polars else data.schema.names
        self.n_rows = len(data) if hasattr(data, "__len__") else None

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        if self.n_rows is None:
            return [partial(_query_blocks if self._polars else _dataset_blocks, self._data, roles)]
        table = self._data.select(list(roles))
        table = table.to_arrow() if self._polars else table
        return [partial(_table_blocks, table[s], roles) for s in split_rows(self.n_rows, n_parts)]
