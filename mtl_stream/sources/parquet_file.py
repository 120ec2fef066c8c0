"""A Parquet file, read row group by row group."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import pyarrow.parquet as pq
from dask.delayed import Delayed

from mtl_stream.sources.base import Block, Part, Role, require, roles_of, split
from mtl_stream.sources.columns import block_rows, from_batches, is_text
from mtl_stream.sources.location import Location, StoredSource


def _blocks(
    place: Location, roles: dict[str, Role], text: list[str], groups: range
) -> Iterator[Block]:
    with place.guard(), place.open() as stream:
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

    def __init__(self, place: Location) -> None:
        super().__init__(place)
        with place.guard(), place.open() as stream:
            file = pq.ParquetFile(stream)
            self._schema, self._n_groups = file.schema_arrow, file.num_row_groups
            self.n_rows = file.metadata.num_rows
        self.names = self._schema.names

    def table_names(self) -> Sequence[str]:
        return [name for name in self.names if not name.startswith("__index_level_")]

    def parts(
        self, columns: Sequence[str], *, ids: Collection[str], n_parts: int
    ) -> list[Part | Delayed]:
        require(columns, self.names, str(self.place))
        text = [name for name in columns if is_text(self._schema.field(name).type)]
        read = partial(_blocks, self.place, roles_of(columns, ids), text)
        return [partial(read, groups) for groups in split(self._n_groups, n_parts)]
