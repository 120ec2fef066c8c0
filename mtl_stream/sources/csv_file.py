"""CSV and TSV files, compressed or not, through Arrow's streaming reader."""

import csv
import itertools
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mtl_stream.columns.blocks import Block, Column, Roles
from mtl_stream.errors import DataError
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Parts, StoredSource
from mtl_stream.sources.cells import (
    SCAN_BYTES,
    CellError,
    Kinds,
    are_plain_integers,
    kind_of,
    read_cells,
)
from mtl_stream.sources.dialect import Dialect, sniff

ARROW_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
FSSPEC_CODECS = {".xz": "xz", ".zip": "zip"}

_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_HEAD_BYTES = 1 << 18
_BLOCK_BYTES = 1 << 21
_LEAST_PART_BYTES = 1 << 24


def _suffix(location: Location) -> str:
    return "." + location.name.rpartition(".")[2].lower()


@contextmanager
def _stream(location: Location, start: int = 0, stop: int | None = None) -> Iterator[pa.NativeFile]:
    """Open the decompressed bytes from `start`. Only a plain file can have a `stop`."""
    with location.guard(), ExitStack() as stack:
        if codec := FSSPEC_CODECS.get(_suffix(location)):
            raw = stack.enter_context(location.fs.open(location.path, compression=codec))
            stream = pa.PythonFile(raw, "r")
        else:
            stream = stack.enter_context(location.open())
        if codec := ARROW_CODECS.get(_suffix(location)):
            stream = pa.CompressedInputStream(stream, codec)
        if stop is None:
            stream.read(start)
        yield stream if stop is None else stream.get_stream(start, stop - start)


class _Reader:
    """Reads a range of one file's bytes."""

    def __init__(self, location: Location, dialect: Dialect, roles: Roles, kinds: Kinds) -> None:
        self._location, self._roles, self._kinds = location, roles, kinds
        self._dialect = replace(dialect, sample=[])

    def _options(self, ragged: list[str]) -> dict[str, Any]:
        dialect = self._dialect

        def on_ragged(row: pa.csv.InvalidRow) -> str:
            if not row.text.strip(f' \t\r"\x1a{dialect.separator}') or row.text.startswith("#"):
                return "skip"
            ragged.append(f"{row.actual_columns} cells, {row.text[:80]!r}")
            return "error"

        return {
            "read_options": pa.csv.ReadOptions(
                column_names=dialect.names, block_size=_BLOCK_BYTES, use_threads=False
            ),
            "parse_options": pa.csv.ParseOptions(
                delimiter=dialect.separator, newlines_in_values=True, invalid_row_handler=on_ragged
            ),
            "convert_options": pa.csv.ConvertOptions(
                include_columns=list(self._roles),
                column_types=dict.fromkeys(self._roles, pa.string()),
                null_values=["", "NA"] if dialect.quotes_text else [""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        }

    def batches(self, start: int, stop: int | None) -> Iterator[pa.RecordBatch]:
        ragged: list[str] = []
        with _stream(self._location, start, stop) as stream:
            try:
                with pa.csv.open_csv(stream, **self._options(ragged)) as reader:
                    yield from (batch for batch in reader if batch.num_rows)
            except pa.ArrowInvalid as error:
                if ragged:
                    raise DataError(
                        f"{self._location} has {len(self._dialect.names)} columns and a row of "
                        f"{ragged[0]}. Mend or remove that row."
                    ) from None
                if "UTF8" in str(error):
                    raise DataError(f"{self._location} is not UTF-8. Save it as UTF-8.") from None
                if "Empty CSV" not in str(error):
                    raise

    def _column(self, cells: pa.Array, name: str, row: int | None) -> Column:
        try:
            return read_cells(
                cells, name, self._roles[name], self._kinds.get(name), self._dialect.decimal
            )
        except CellError as error:
            where = "" if row is None else f", row {row + error.row + 1:,} below the header,"
            raise DataError(
                f"Column {name!r} of {self._location}{where} holds {error}. Write numbers without "
                "units or thousands separators, and leave missing values empty."
                + " If it holds ids, name it in ids=."
                * (self._roles[name] == "copy")
            ) from None

    def _refuse_totals(self, batch: pa.RecordBatch) -> None:
        for cells in batch.columns:
            last = cells[-1].as_py() or ""
            if _TOTAL.fullmatch(last) and pc.index(cells, last).as_py() == len(cells) - 1:
                raise DataError(f"{self._location} ends with a row of totals, {last!r}. Remove it.")

    def __call__(self, start: int, stop: int | None) -> Iterator[Block]:
        row, batch = 0 if start == self._dialect.start else None, None
        for batch in self.batches(start, stop):
            yield {name: self._column(batch.column(name), name, row) for name in self._roles}
            row = None if row is None else row + batch.num_rows
        if batch is not None and stop in (None, self._location.size()):
            self._refuse_totals(batch)


class CsvSource(StoredSource):
    """One file of delimited text."""

    agreed: Kinds | None = None
    """What the columns hold in the files that this one is read with."""

    def __init__(self, location: Location, opening: Opening) -> None:
        super().__init__(location, opening)
        with _stream(location) as stream:
            head = stream.read(_HEAD_BYTES)
        self._dialect = sniff(head, whole=len(head) < _HEAD_BYTES, shown=str(location))
        self.names = self._dialect.names

    def table_names(self) -> Sequence[str]:
        # A separator at the end of every line makes a column with no name and no values.
        blank = self.names[-1] == f"column_{len(self.names)}"
        blank = blank and not any(self._dialect.cells(self.names[-1]))
        return self.names[:-1] if blank else self.names

    def _scan(self, name: str) -> Iterator[pa.Array]:
        reader = _Reader(self.location, self._dialect, {name: "id"}, {})
        return (batch.column(name) for batch in reader.batches(self._dialect.start, None))

    def survey(self, roles: Roles, *, scan: bool) -> Kinds:
        """Return what the columns hold, by their first cells or, with `scan`, by every id."""
        kinds = {}
        for name, role in roles.items():
            cells = pa.array(self._dialect.cells(name), pa.string())
            kind = kind_of(sample := cells.to_pylist())
            if kind is None and any(sample):  # NA may yet turn out to be a country
                later = (kind_of(pc.unique(c).drop_null().to_pylist()) for c in self._scan(name))
                kind = next(filter(None, later), None)
            if role == "id" and (kind == "number" or (kind is None and not any(sample))):
                blocks = itertools.chain([cells], self._scan(name) if scan else ())
                kind = "number" if all(map(are_plain_integers, blocks)) else "numerals"
            if kind is not None:
                kinds[name] = kind
        return kinds

    def _row_after(self, file: pa.NativeFile, offset: int) -> int | None:
        """Return where a row starts soon after `offset`, unless quotes make that uncertain."""
        lines = file.read_at(1 << 16, offset).split(b"\n")
        whole = [line.decode(errors="replace").rstrip("\r") for line in lines[1:-1]]
        if not whole or any(line.count('"') % 2 or "\r" in line for line in whole):
            return None
        cells = next(csv.reader(whole[:1], delimiter=self._dialect.separator))
        return offset + len(lines[0]) + 1 if len(cells) == len(self.names) else None

    def _cuts(self, n_parts: int) -> list[int | None]:
        start = self._dialect.start
        if _suffix(self.location) in ARROW_CODECS | FSSPEC_CODECS or self._dialect.multiline:
            return [start, None]
        with _stream(self.location) as file:
            size = file.size()
            count = min(n_parts, size // _LEAST_PART_BYTES)
            cuts = [self._row_after(file, size * i // count) for i in range(1, count)]
        return [start, *filter(None, cuts), size]

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        agreed = self.agreed
        kinds = self.survey(roles, scan=agreed is None and self.location.size() <= SCAN_BYTES)
        # The other files decide an id's spelling, and what this file's cells leave open.
        for name, kind in (agreed or {}).items():
            if name not in kinds or (roles[name] == "id" and kinds[name] == "number"):
                kinds[name] = kind
        reader = _Reader(self.location, self._dialect, roles, kinds)
        return [partial(reader, *span) for span in itertools.pairwise(self._cuts(n_parts))]  # type: ignore[arg-type]
