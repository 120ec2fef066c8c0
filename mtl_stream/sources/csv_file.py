"""CSV and TSV files, compressed or not, through Arrow's streaming reader."""

import csv
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from mtl_stream.columns.blocks import Block, Column, Roles
from mtl_stream.cores import allowed_threads
from mtl_stream.errors import DataError
from mtl_stream.io.location import Location, concurrently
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
from mtl_stream.sources.file_bytes import TextFile, text_options

_TOTAL = re.compile(r"\s*(grand )?totals?:?\s*", re.IGNORECASE)
_HEAD_BYTES = 1 << 18  # holds the sampled rows, even of a wide table
_BLOCK_BYTES = 1 << 21  # a smaller block costs more Python time than it saves in the cache
_LEAST_PART_BYTES = 1 << 24  # a few hundredths of a second, which repays a task

# Yields the text cells of some columns, for one stretch of a file.
Batches: TypeAlias = Callable[[Sequence[str]], Iterator[pa.RecordBatch]]


@dataclass(frozen=True)
class _Stretch:
    """The rows in a range of one file's bytes."""

    file: TextFile
    dialect: Dialect
    start: int
    stop: int | None

    def _options(self, columns: Sequence[str], ragged: list[str]) -> dict[str, Any]:
        dialect = self.dialect

        def on_ragged(row: pa.csv.InvalidRow) -> str:
            if dialect.is_no_row(row.text):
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
                include_columns=list(columns),
                column_types=dict.fromkeys(columns, pa.string()),
                null_values=["", "NA"] if dialect.quotes_text else [""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        }

    def __call__(self, columns: Sequence[str]) -> Iterator[pa.RecordBatch]:
        ragged: list[str] = []
        with self.file.open(self.start, self.stop) as stream:
            try:
                with pa.csv.open_csv(stream, **self._options(columns, ragged)) as reader:
                    yield from (batch for batch in reader if batch.num_rows)
            except pa.ArrowInvalid as error:
                if ragged:
                    raise DataError(
                        f"{self.file.location} has {len(self.dialect.names)} columns and a row of "
                        f"{ragged[0]}. Mend or remove that row."
                    ) from None
                # Arrow cannot hand over a ragged row that is not UTF-8, and reports it itself.
                if re.search(r"UTF8|Expected \d+ columns", str(error)):
                    raise self.file.undecodable() from None
                if "Empty CSV" not in str(error):
                    raise


class _Reader:
    """Turns the text cells of one file into blocks."""

    def __init__(self, location: Location, roles: Roles, kinds: Kinds, decimal: str | None) -> None:
        self._location, self._roles, self._kinds, self._decimal = location, roles, kinds, decimal

    def _column(self, cells: pa.Array, name: str, row: int | None) -> Column:
        try:
            return read_cells(cells, name, self._roles[name], self._kinds.get(name), self._decimal)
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

    def __call__(self, batches: Batches, *, first: bool, last: bool) -> Iterator[Block]:
        row, batch = 0 if first else None, None
        for batch in batches(list(self._roles)):
            yield {name: self._column(batch.column(name), name, row) for name in self._roles}
            row = None if row is None else row + batch.num_rows
        if batch is not None and last:
            self._refuse_totals(batch)


class CsvSource(StoredSource):
    """One file of delimited text. Other files of text cells differ in how these are found."""

    agreed: Kinds | None = None
    """What the columns hold in the files that this one is read with."""

    def __init__(self, location: Location, opening: Opening) -> None:
        super().__init__(location, opening)
        self._file, self._separator = self._text()
        self._read_head()

    def _text(self) -> tuple[TextFile, str | None]:
        """Return the text, and its separator if that is known."""
        encoding, separator = text_options(self.opening.read_options)
        return TextFile(self.location, encoding), separator

    def _read_head(self) -> None:
        head = self._file.head(_HEAD_BYTES)
        try:
            self._dialect = sniff(head, self._separator, len(head) < _HEAD_BYTES, self.shown)
        except UnicodeError:
            raise self._file.undecodable() from None
        self.names, self._decimal = self._dialect.names, self._dialect.decimal

    def table_names(self) -> Sequence[str]:
        # A separator at the end of every line makes a column with no name and no values.
        blank = self.names[-1] == f"column_{len(self.names)}"
        blank = blank and not any(self._dialect.cells(self.names[-1]))
        return self.names[:-1] if blank else self.names

    def _sample(self, name: str) -> pa.Array:
        return pa.array(self._dialect.cells(name), pa.string())

    def _scan(self, name: str) -> Iterator[pa.Array]:
        return (batch.column(name) for whole in self._stretches(1) for batch in whole([name]))

    def _are_plain(self, name: str) -> bool:
        """Return whether every id in the file is a plain integer."""

        def check(stretch: Batches) -> bool:
            return all(are_plain_integers(batch.column(name)) for batch in stretch([name]))

        return all(concurrently(check, self._stretches(allowed_threads())))

    def survey(self, roles: Roles, *, scan: bool) -> Kinds:
        """Return what the columns hold, by their first cells or, with `scan`, by every id."""
        kinds = {}
        for name, role in roles.items():
            cells = self._sample(name)
            kind = kind_of(sample := cells.to_pylist())
            if kind is None and any(sample):  # NA may yet turn out to be a country
                later = (kind_of(pc.unique(c).drop_null().to_pylist()) for c in self._scan(name))
                kind = next(filter(None, later), None)
            if role == "id" and (kind == "number" or (kind is None and not any(sample))):
                plain = are_plain_integers(cells) and (not scan or self._are_plain(name))
                kind = "number" if plain else "numerals"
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
        if self._dialect.multiline or not self._file.is_divisible():
            return [start, None]
        with self._file.open() as file:
            size = file.size()
            count = min(n_parts, size // _LEAST_PART_BYTES)
            cuts = [self._row_after(file, size * i // count) for i in range(1, count)]
        return [start, *filter(None, cuts), size]

    def _stretches(self, n_parts: int) -> list[Batches]:
        dialect, spans = replace(self._dialect, sample=[]), itertools.pairwise(self._cuts(n_parts))
        return [_Stretch(self._file, dialect, start or 0, stop) for start, stop in spans]

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        agreed = self.agreed
        scan = agreed is None and (self.location.size() or 0) <= SCAN_BYTES  # a server may not say
        kinds = self.survey(roles, scan=scan)
        # The other files decide an id's spelling, and what this file's cells leave open.
        for name, kind in (agreed or {}).items():
            if name not in kinds or (roles[name] == "id" and kinds[name] == "number"):
                kinds[name] = kind
        reader = _Reader(self.location, roles, kinds, self._decimal)
        stretches = self._stretches(n_parts)
        return [
            partial(reader, stretch, first=stretch is stretches[0], last=stretch is stretches[-1])
            for stretch in stretches
        ]
