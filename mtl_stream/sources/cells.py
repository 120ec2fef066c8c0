"""Text cells as numbers, ids, dates or categories."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mtl_stream.columns.blocks import Coded, Column, Numerals, Role
from mtl_stream.columns.conversion import from_arrow

# "numerals" are ids that look like numbers and must stay text, as 0101 must.
Kind: TypeAlias = Literal["number", "numerals", "boolean", "date", "text"]
Kinds: TypeAlias = dict[str, Kind]

# Up to this many bytes of files, every id is looked at before any is taken for an integer.
SCAN_BYTES = 1 << 28

# Missing among numbers, booleans and dates. In text, only an empty cell is missing.
_MARKERS = ["", ".", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"]
_MARKERS += ["None"]

# Generous, so that `$1,200` and `5%` are refused as numbers and do not pass as categories.
_NUMBER_LIKE = re.compile(
    r"['(]?[-+\u2212]?[$€£¥]? ?[-+\u2212]?(?:[.,]?\d[\d.,'\u2019\s]*(?:[eE][-+]?\d+)?"
    r"|inf|Inf(?:inity)?)\s?[%$€£¥)-]?"
)
_DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d[\d:.]*(?:Z|[-+][\d:]+)?)?")
_BAND = re.compile(r"\d+ ?\+|[<>]=? ?\d+|\d+ ?[-\u2013] ?\d+")
_MOST_BANDS = 12  # with more values, one such as `3+` is a slip among numbers
_DOTTED = re.compile(r"\d+\.\d\d?\.\d")  # dates and versions
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# A spreadsheet shows a number of twelve or more digits like this, and saves what it shows.
_ROUNDED = r"^\s*\d[.,]\d+[eE]\+(1[1-9]|[2-9]\d)\s*$"
_FRACTION = re.compile(r"[-+]?\d*([.,])\d+(?:[eE][-+]?\d+)?")


class CellError(ValueError):
    """A cell cannot be read as what its column holds."""

    def __init__(self, cells: pa.Array, row: int, reason: str) -> None:
        super().__init__(f"{cells[row].as_py()!r}, which {reason}")
        self.row = row


def is_number_like(cell: str) -> bool:
    return _NUMBER_LIKE.fullmatch(cell) is not None and not _DOTTED.match(cell)


def kind_of(sample: Iterable[str]) -> Kind | None:
    """Return what most of the cells hold, or None if they are all missing."""
    cells = [cell for cell in map(str.strip, sample) if cell not in _MARKERS]
    if not cells:
        return None
    if all(cell.lower() in ("true", "false") for cell in cells):
        return "boolean"
    if all(_DATE.fullmatch(cell) for cell in cells):
        return "date"
    # A few values, with a band such as `3+` among them, are categories.
    if len(set(cells)) <= _MOST_BANDS and sum(map(bool, map(_BAND.fullmatch, cells))) > 1:
        return "text"
    return "number" if 2 * sum(map(is_number_like, cells)) > len(cells) else "text"


def decimal_mark(sample: Iterable[str]) -> str | None:
    """Return the mark that the cells prove to be decimal. `1,234` and `1.234` prove nothing."""
    fractions = (_FRACTION.fullmatch(cell.strip()) for cell in sample)
    marks = [match[1] for match in fractions if match and not _GROUPED.fullmatch(match[0])]
    return max(".,", key=marks.count) if marks else None


def _without_markers(cells: pa.Array, markers: Sequence[str] = _MARKERS) -> pa.Array:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.is_in(cells, pa.array(markers)), None, cells)


def _cast(cells: pa.Array, kind: pa.DataType) -> pa.Array | None:
    with suppress(pa.ArrowInvalid):
        cells.slice(0, 64).cast(kind)  # a cast that fails is slow, so most fail here
        return cells.cast(kind)
    return None


def _strictly(cells: pa.Array, shown: pa.Array, kind: pa.DataType, reason: str) -> pa.Array:
    """Cast `cells`, or find the first that cannot be cast."""
    if (values := _cast(cells, kind)) is not None:
        return values
    low, high = 0, len(cells)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _cast(cells[low:middle], kind) is None else (middle, high)
    raise CellError(shown, low, reason)


def _first(cells: pa.Array, pattern: str) -> int:
    return pc.index(pc.match_substring_regex(cells, pattern), True).as_py()


def _plain_integers(cells: pa.Array) -> pa.Array | None:
    """Return the cells as integers if each is spelt just as its integer is."""
    for kind in (pa.int64(), pa.uint64()):
        if (values := _cast(cells, kind)) is not None:
            return values if values.cast(cells.type).equals(cells) else None
    return None


def _integer_ids(cells: pa.Array) -> pa.Array | None:
    """Return ids as integers if all are plain, or all end in the `.0` of a float column."""
    if (integers := _plain_integers(cells)) is not None:
        return integers
    cells = _without_markers(cells)
    if pc.all(pc.match_substring_regex(cells, r"[.,]0+$")).as_py():
        cells = pc.replace_substring_regex(cells, r"[.,]0+$", "")
    return _plain_integers(cells)


def _floats(cells: pa.Array, decimal: str | None) -> pa.Array:
    if decimal == "." and (values := _cast(cells, pa.float64())) is not None:
        return values
    shown = cells = _without_markers(cells)
    if decimal is None and (row := _first(cells, "[.,]")) >= 0:
        decimal = decimal_mark(cells.drop_null().to_pylist())
        if decimal is None and _GROUPED.fullmatch(cells[row].as_py()):
            raise CellError(cells, row, "may be a fraction or have a thousands separator")
    if decimal == ",":
        if (row := _first(cells, r"\.")) >= 0:
            raise CellError(cells, row, "has a point, in a file with decimal commas")
        cells = pc.replace_substring(cells, ",", ".")
    return _strictly(cells, shown, pa.float64(), "is not a plain number")


def _text(cells: pa.Array, name: str, markers: Sequence[str]) -> Coded:
    spelt = pc.dictionary_encode(cells)
    levels = pc.dictionary_encode(_without_markers(spelt.dictionary, markers))
    column = from_arrow(levels.take(spelt.indices), name, "id")
    assert isinstance(column, Coded)
    return column


def _spelling_matters(cells: pa.Array, values: pa.Array) -> bool:
    """Return whether numbers could be ids that floats would merge, as `0101` or `1.10`."""
    head = cells.drop_null().slice(0, 2048)
    if _first(head, r"[.,eEnN]") < 0 and _first(cells, r"[.,eEnN]") < 0:
        return True
    if 2 * len(pc.unique(head)) > len(head):
        return False
    fractional = pc.not_equal(values, pc.floor(values))
    return len(pc.unique(cells.filter(fractional))) > len(pc.unique(values.filter(fractional)))


def _numbers(cells: pa.Array, name: str, role: Role, decimal: str | None) -> Column:
    if role == "value":
        return from_arrow(_floats(cells, decimal), name, role)
    if role == "id":
        integers = _integer_ids(cells)
    elif (integers := _plain_integers(cells)) is None:
        cells = _without_markers(cells)
        integers = _plain_integers(cells)
    if integers is not None:
        return from_arrow(integers, name, role)
    if role == "copy":
        try:
            if not _spelling_matters(cells, values := _floats(cells, decimal)):
                return from_arrow(values, name, role)
        except CellError:
            if _first(cells, r"\d[.,]\d") >= 0:  # otherwise ids such as 17 and 17b
                raise
    return _numerals(cells, name, role, decimal)


def _numerals(cells: pa.Array, name: str, role: Role, decimal: str | None) -> Coded:
    text = _text(cells, name, _MARKERS)
    if role == "id" and _first(pa.array(text.values, pa.string()), _ROUNDED) >= 0:
        reason = "is an id that has lost digits; save long ids as text"
        raise CellError(cells, _first(cells, _ROUNDED), reason)
    return text if decimal == "," and _first(cells, ",") >= 0 else Numerals(text.codes, text.values)


def are_plain_integers(cells: pa.Array) -> bool:
    """Return whether ids are all integers with no leading zero, plus sign or other mark."""
    return _integer_ids(pc.unique(cells)) is not None


def read_cells(
    cells: pa.Array, name: str, role: Role, kind: Kind | None, decimal: str | None = "."
) -> Column:
    """Return the column for text cells. A `kind` of None is judged from these cells."""
    if kind is None:
        kind = kind_of(pc.unique(cells).drop_null().slice(0, 1000).to_pylist())
        kind = kind or ("text" if role == "id" else "number")
    if kind == "number":
        return _numbers(cells, name, role, decimal)
    if kind == "numerals":
        return _numerals(cells, name, role, decimal)
    if kind == "text" or role == "id":
        return _text(cells, name, [""] if kind == "text" else _MARKERS)
    cells = _without_markers(cells)
    if kind == "boolean":
        return from_arrow(_strictly(cells, cells, pa.bool_(), "is not true or false"), name, role)
    zone = "UTC" if _first(cells.drop_null()[:1], r":.*[-+Z]") >= 0 else None
    times = _cast(cells, pa.timestamp("us", zone))
    if times is None:
        times = _strictly(cells, cells, pa.timestamp("ns", zone), "is not an ISO date")
    return from_arrow(times, name, role)


def numbers_of(numerals: np.ndarray) -> np.ndarray:
    """Return the levels of `Numerals` as floats, followed by NaN for the code -1."""
    values = _floats(pa.array(numerals, pa.string()), ".")
    return np.append(values.to_numpy(zero_copy_only=False), np.nan)
