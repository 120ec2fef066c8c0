"""How a delimited text file is laid out, judged from its first lines."""

import csv
import io
import itertools
import re
from collections import Counter
from dataclasses import dataclass

from mtl_stream.errors import DataError
from mtl_stream.sources.cells import decimal_mark, is_number_like

_SEPARATORS = "\t;|,"
SAMPLE_ROWS = 100  # that decide the layout and what each column holds
_COMMENT = re.compile(r"#+(\s|$)")


@dataclass(frozen=True)
class Dialect:
    """The layout of one file."""

    separator: str
    names: list[str]
    start: int  # the byte at which the rows begin
    sample: list[list[str]]  # the first rows
    decimal: str | None
    quotes_text: bool  # as R does, so that a bare NA is missing and "NA" is text
    multiline: bool
    hashed: bool  # some rows start with #

    def is_no_row(self, line: str) -> bool:
        """Return whether a line of the wrong width is blank, or a comment that no row resembles."""
        comment = _COMMENT.match(line) and not self.hashed and self.separator not in line
        return bool(comment) or not line.strip(f' \t\r"\x1a{self.separator}')

    def cells(self, name: str) -> list[str]:
        """Return the first cells of a column."""
        place = self.names.index(name)
        return [row[place].encode(errors="replace").decode() for row in self.sample]


def _filled(row: list[str]) -> int:
    return sum(map(bool, map(str.strip, row)))


def _records(lines: list[str], separator: str) -> list[tuple[list[str], int]]:
    """Return the rows that are not blank or comments, each with the count of lines to its end."""
    reader, records = csv.reader(lines, delimiter=separator), []
    try:
        for row in itertools.islice(reader, SAMPLE_ROWS):
            records.append((row, reader.line_num))
    except csv.Error:  # a field past the module's limit
        pass
    return [(row, end) for row, end in records if _filled(row)]


def _header(rows: list[list[str]]) -> tuple[int, int]:
    """Return the place of the header below any titles, and the width of the table."""
    widths = Counter(len(row) for row in rows)
    width = max(widths, key=lambda size: (widths[size], size))
    most = max(_filled(row) for row in rows if len(row) == width)
    place = next(i for i, row in enumerate(rows) if len(row) == width and 2 * _filled(row) > most)

    def is_words(row: list[str]) -> bool:
        return not any(is_number_like(cell.strip()) for cell in row)

    row, below = rows[place], rows[place + 1 : place + 2]
    if below and _filled(below[0]) > _filled(row) + (not row[0]) and is_words(below[0]):
        return place + 1, width
    # Rows may have one more cell than the header (R's row names) or fewer (ragged ends).
    above = rows[place - 1] if place else []
    uneven = len(above) >= max(2, width - 1) and is_words(above) and not is_words(row)
    return place - uneven, width


def sniff(head: bytes, given: str | None, whole: bool, shown: str) -> Dialect:
    """Return the layout of the file that starts with `head`, and ends there if `whole`.

    `given` is the separator, if known. A header that is not UTF-8 raises a UnicodeError.
    """
    text = head.decode("utf-8-sig", "surrogateescape")
    lines = io.StringIO(text, newline="").readlines()[: None if whole else -1]
    candidates = []
    for separator in given or [mark for mark in _SEPARATORS if mark in text] or [","]:
        if records := _records(lines, separator):
            rows = [row for row, _ in records]
            place, width = _header(rows)
            regular = sum(len(row) == width for row in rows[place + 1 :]) + 1
            score = (width > 1, regular / len(rows[place:]), -place)
            candidates.append((score, separator, records, place, width))
    if not candidates:
        raise DataError(f"{shown} is empty. It needs a header and rows.")
    _, separator, records, place, width = max(candidates, key=lambda candidate: candidate[0])

    (header, end), rows = records[place], [row for row, _ in records[place + 1 :]]
    names = [" ".join(name.split()).encode().decode() for name in header]
    if width == 1 and re.search(rf"[ \x01:{_SEPARATORS}]", names[0]):
        raise DataError(
            f"{shown} seems to have one column. Separate its columns with commas, semicolons, "
            "tabs or bars, or name the separator with read_options={'sep': ...} or --sep."
        )
    if all(is_number_like(name) for name in names if name) and names != [
        str(i) for i in range(width)
    ]:
        raise DataError(f"{shown} starts with numbers. Add a first line that names the columns.")
    rows = [row for row in rows if len(row) == width]
    if len(names) == width - 1:
        names.insert(0 if any(row[-1].strip() for row in rows) else width, "")
    elif not any(names[width:]):
        names = names[:width]
    if len(names) != width:
        raise DataError(
            f"The header of {shown} has {len(names)} cells, and its rows have {width}. "
            "Give every row a cell for each column."
        )
    decimal = decimal_mark(cell for row in rows for cell in row)
    return Dialect(
        separator=separator,
        names=[name or f"column_{i + 1}" for i, name in enumerate(names)],
        start=len("".join(lines[:end]).encode("utf-8", "surrogateescape"))
        + 3 * head.startswith(b"\xef\xbb\xbf"),
        sample=rows,
        # Where semicolons are the custom, 1.234 can be a thousand and more.
        decimal=decimal if separator == ";" else decimal or ".",
        quotes_text=all(f'"{name}"' in lines[end - 1] for name in header),
        multiline=any("\n" in cell for row in rows for cell in row),
        hashed=any(row[0].startswith("#") for row in rows),
    )
