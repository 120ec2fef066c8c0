"""A Parquet file, read row group by row group."""

from collections.abc import Iterator, Sequence
from functools import partial

import pyarrow.parquet as pq

from mtl_stream.columns.blocks import Block, Roles
from mtl_stream.columns.conversion import block_rows, from_batches, is_text
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Parts, StoredSource, split


def _blocks(location: Location, roles: Roles, text: list[str], groups: range) -> Iterator[Block]:
    with location.guard(), location.open() as stream:
        file = pq.ParquetFile(
            stream,
            read_dictionary=text,
            pre_buffer=False,
            buffer_size=1 << 20,
            page_checksum_verification=True,
        )
        rows = block_rows(file.schema_arrow.field(name).type for name in roles)
        batches = (
            batch
            for group in groups
            for batch in file.iter_batches(rows, [group], list(roles), use_threads=False)
        )
        yield from from_batches(batches, roles)


class ParquetSource(StoredSource):
    """One Parquet file. Text is read as dictionary codes."""

    def __init__(self, location: Location, opening: Opening) -> None:
        super().__init__(location, opening)
        with location.guard(), location.open() as stream:
            file = pq.ParquetFile(stream)
            self._schema, self._n_groups = file.schema_arrow, file.num_row_groups
            self.n_rows = file.metadata.num_rows
        self.names = self._schema.names

    def table_names(self) -> Sequence[str]:
        return [name for name in self.names if not name.startswith("__index_level_")]

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        text = [name for name in roles if is_text(self._schema.field(name).type)]
        read = partial(_blocks, self.location, roles, text)
        return [partial(read, groups) for groups in split(self._n_groups, n_parts)]
