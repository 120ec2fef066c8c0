"""A Feather or Arrow IPC file, read batch by batch."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from mtl_stream.columns.blocks import Block, Roles
from mtl_stream.columns.conversion import from_batches
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Parts, StoredSource, split
from mtl_stream.sources.file_bytes import random_access, serves_ranges
from mtl_stream.sources.stored_index import named_ranges, with_ranges, without_unnamed

_INDEXED = b"ARROW1"  # starts a file that lists its batches; a stream has no such list


def _reader(file: pa.NativeFile, fields: list[int] | None = None) -> Any:
    opener = pa.ipc.open_file if file.read(len(_INDEXED)) == _INDEXED else pa.ipc.open_stream
    file.seek(0)
    return opener(file, options=pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False))


def _batches(location: Location, fields: list[int], span: range | None) -> Iterator[pa.RecordBatch]:
    with random_access(location) as file:
        reader = _reader(file, fields)
        for batch in reader if span is None else map(reader.get_batch, span):
            batch.validate(full=True)  # Arrow trusts the offsets in a file, damaged or not
            yield batch


def _blocks(
    location: Location,
    roles: Roles,
    fields: list[int],
    ranges: Mapping[str, range],
    span: range | None,
) -> Iterator[Block]:
    return from_batches(with_ranges(_batches(location, fields, span), ranges), roles)


class FeatherSource(StoredSource):
    """One file in Arrow's file or stream format."""

    def __init__(self, location: Location, opening: Opening) -> None:
        super().__init__(location, opening)
        with random_access(location) as file:
            reader = _reader(file)
            self._n_batches = getattr(reader, "num_record_batches", None)
            batches = (b for span in self._spans(1) for b in _batches(location, [0], span))
            self._ranges = named_ranges(reader.schema, lambda: sum(map(len, batches)))
            self.names = [*reader.schema.names, *self._ranges]

    def _spans(self, n_parts: int) -> Sequence[range | None]:
        return [None] if self._n_batches is None else split(self._n_batches, n_parts)

    def table_names(self) -> Sequence[str]:
        return without_unnamed(self.names)

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        ranges = {name: values for name, values in self._ranges.items() if name in roles}
        fields = [self.names.index(name) for name in roles if name not in ranges] or [0]
        # The file does not say at which row a batch starts, which an index needs.
        n_parts = n_parts if serves_ranges(self.location) and not ranges else 1
        read = partial(_blocks, self.location, roles, fields, ranges)
        return [partial(read, span) for span in self._spans(n_parts)]
