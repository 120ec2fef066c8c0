"""A Parquet file, read row group by row group."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import pyarrow.parquet as pq

from mtl_stream.columns.blocks import Block, Roles, rows_across
from mtl_stream.columns.conversion import block_rows, from_batches, is_text
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Parts, StoredSource, split
from mtl_stream.sources.file_bytes import random_access, serves_ranges
from mtl_stream.sources.stored_index import named_ranges, with_ranges, without_unnamed


def _blocks(
    location: Location, roles: Roles, text: list[str], ranges: Mapping[str, range], groups: range
) -> Iterator[Block]:
    with random_access(location) as stream:
        file = pq.ParquetFile(
            stream,
            read_dictionary=text,
            pre_buffer=False,
            buffer_size=8 * rows_across(len(roles)),  # for each column: a block's floats
            page_checksum_verification=True,
            coerce_int96_timestamp_unit="us",  # as Spark means them; nanoseconds end in 2262
        )
        columns = [name for name in roles if name not in ranges]
        rows = block_rows(file.schema_arrow.field(name).type for name in columns)
        batches = (
            batch
            for group in groups
            for batch in file.iter_batches(rows, [group], columns, use_threads=False)
        )
        above = range(groups.start if ranges else 0)
        row = sum(file.metadata.row_group(group).num_rows for group in above)
        yield from from_batches(with_ranges(batches, ranges, row), roles)


class ParquetSource(StoredSource):
    """One Parquet file. Text is read as dictionary codes."""

    def __init__(self, location: Location, opening: Opening) -> None:
        super().__init__(location, opening)
        with random_access(location) as stream:
            file = pq.ParquetFile(stream)
            self._schema, self._n_groups = file.schema_arrow, file.num_row_groups
            self.n_rows = file.metadata.num_rows
            self._ranges = named_ranges(self._schema, lambda: file.metadata.num_rows)
        self.names = [*self._schema.names, *self._ranges]

    def table_names(self) -> Sequence[str]:
        return without_unnamed(self.names)

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        ranges = {name: values for name, values in self._ranges.items() if name in roles}
        text = [n for n in roles if n not in ranges and is_text(self._schema.field(n).type)]
        read = partial(_blocks, self.location, roles, text, ranges)
        n_parts = n_parts if serves_ranges(self.location) else 1
        return [partial(read, groups) for groups in split(self._n_groups, n_parts)]
