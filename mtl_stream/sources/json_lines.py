"""JSON Lines. Values keep their spelling and are read as the cells of a CSV file are.

Arrow's reader fixes each type from the first rows, and rounds integers past 2^63 to floats.
"""

import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from mtl_stream.errors import DataError, MtlError
from mtl_stream.sources.csv_file import Batches, CsvSource
from mtl_stream.sources.dialect import SAMPLE_ROWS
from mtl_stream.sources.file_bytes import TextFile

_BLOCK_BYTES = 1 << 21  # of text, which takes about ten times that as Python objects
_decode = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str).decode

Record = dict[str, Any]


def _record(line: str, number: int, file: TextFile) -> Record:
    try:
        if isinstance(record := _decode(line), dict):
            return record
    except json.JSONDecodeError:
        pass
    raise DataError(
        f"Line {number:,} of {file.location} is not one JSON object: {line.strip()[:80]!r}. "
        "JSON Lines has a whole object on each line, as to_json(orient='records', lines=True) "
        "of pandas writes it."
    )


def _records(file: TextFile, n_bytes: int = _BLOCK_BYTES) -> Iterator[list[Record]]:
    with file.open() as stream:
        text, numbers = io.TextIOWrapper(stream, "utf-8-sig"), itertools.count(1)
        while lines := text.readlines(n_bytes):
            numbered = zip(lines, numbers, strict=False)
            yield [_record(line, n, file) for line, n in numbered if line.strip(" \t\n\x1a")]


def _cells(records: list[Record], name: str, file: TextFile) -> pa.Array:
    cells = [record.get(name) for record in records]
    if (kinds := set(map(type, cells))) & {list, dict}:
        raise DataError(
            f"Column {name!r} of {file.location} holds lists or objects, which cannot be used. "
            "Give each line one row of plain values, or leave the column out."
        )
    if bool in kinds:
        cells = [json.dumps(cell) if isinstance(cell, bool) else cell for cell in cells]
    with file.location.guard():  # an escape can spell half of a character
        return pa.array(cells, pa.string())


def _batches(file: TextFile, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
    for records in filter(None, _records(file)):
        yield pa.record_batch({name: _cells(records, name, file) for name in columns})


def _keys(blocks: Iterable[list[Record]]) -> list[str]:
    return list(dict.fromkeys(itertools.chain.from_iterable(itertools.chain.from_iterable(blocks))))


class JsonLinesSource(CsvSource):
    """One file with an object on each line. A key that a line lacks is a missing value."""

    def _read_head(self) -> None:
        self._file.head(1024)  # refuses UTF-16 by name
        blocks = filter(None, _records(self._file, _BLOCK_BYTES // 8))
        self._first = next(blocks, [])
        self.names, self._decimal, self._every_key = _keys([self._first]), ".", False
        if not self.names:
            raise DataError(f"{self.location} is empty. It needs an object on each line.")

    def table_names(self) -> Sequence[str]:
        # Writers leave out null values, so a key can first appear on any line.
        if not self._every_key:
            self.names, self._every_key = _keys(_records(self._file)), True
        return self.names

    def require(self, columns: Iterable[str], kind: type[MtlError] = DataError) -> None:
        if set(columns := list(columns)) - set(self.names):
            self.table_names()
        super().require(columns, kind)

    def _sample(self, name: str) -> pa.Array:
        cells = _cells(self._first, name, self._file)
        return cells.drop_null()[:SAMPLE_ROWS]

    def _stretches(self, n_parts: int) -> list[Batches]:
        return [partial(_batches, self._file)]
