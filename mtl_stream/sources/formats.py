"""The format of one file, and the source that reads it."""

import re
from collections import Counter
from collections.abc import Callable

from mtl_stream.errors import DataError
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Opening, Source
from mtl_stream.sources.csv_file import CsvSource
from mtl_stream.sources.delta_table import DeltaSource
from mtl_stream.sources.feather_file import FeatherSource
from mtl_stream.sources.file_bytes import TextFile, in_order, open_zip
from mtl_stream.sources.file_names import CODECS, FORMATS, ZARR_MARKERS, endings
from mtl_stream.sources.json_lines import JsonLinesSource
from mtl_stream.sources.stata_file import StataSource
from mtl_stream.sources.workbook import WorkbookSource

# What a file can be that is none of the tables in `FORMATS`.
PROSE, JSON, UNKNOWN = "prose", "JSON", "unknown"
READABLE = "Zarr, Parquet, Delta, Feather, CSV, JSON Lines, Excel, Stata or NetCDF"

_SIGNATURES = {
    b"PAR1": "Parquet",
    **dict.fromkeys([b"\x89HDF", b"CDF\x01", b"CDF\x02"], "NetCDF"),
    **dict.fromkeys([b"ARROW1", b"\xff\xff\xff\xff"], "Feather"),
    b"<stata_dta>": "Stata",
}
_SOURCES: dict[str, Callable[[Location, Opening], Source]] = {
    "Delta": DeltaSource,
    "Excel": WorkbookSource,
    "Feather": FeatherSource,
    "JSON Lines": JsonLinesSource,
    JSON: JsonLinesSource,
    "Stata": StataSource,
}
_HEAD_BYTES = 1 << 16  # several lines of even a wide table
_UTF16_MARKS = (b"\xff\xfe", b"\xfe\xff")
_CELL_ENDS = b",;\t|\x01 "  # Hive's is \x01


def _format_of_text(head: bytes) -> str:
    if head.startswith(_UTF16_MARKS):
        head = head[2:].replace(b"\0", b"")  # its marks and digits are enough to judge by
    if b"\0" in head:
        return UNKNOWN
    lines = [line.strip() for line in head.removeprefix(b"\xef\xbb\xbf").splitlines()]
    lines = [line for line in lines if line]
    if lines and re.match(rb'(\[\s*)?(\{\s*("|$)|$)', lines[0]):
        return "JSON Lines" if len(lines) > 1 and lines[1].startswith(b'{"') else JSON
    # Most lines of a table hold a figure, and have the same number of cells or no words.
    shapes = Counter(
        (mark, line.count(mark))
        for line in lines
        for mark in _CELL_ENDS
        if mark in line or not line.strip(b"0123456789+-.eE")
    )
    rows = sum(bool(re.search(rb"\d", line)) for line in lines)
    alike = max(shapes.values(), default=0)
    regular = alike > 1 and 2 * min(rows, alike) >= len(lines)
    return "CSV" if regular or len(head) == _HEAD_BYTES else PROSE


def format_of(location: Location) -> str:
    """Return a file's format by its name, or where that does not say, by its first bytes."""
    _, suffix, packing = endings(location.name)
    if suffix in FORMATS:
        return FORMATS[suffix]
    with in_order(location) as stream:
        head = stream.read(_HEAD_BYTES)
    for signature, form in _SIGNATURES.items():
        if head.startswith(signature):
            return form
    if head.startswith(b"PK\x03\x04"):
        with open_zip(location) as archive:
            names = set(archive.namelist())
        if names & {*ZARR_MARKERS, "xl/workbook.xml"}:
            return "Excel" if "xl/workbook.xml" in names else "Zarr"
    if packing in CODECS:
        with TextFile(location).open() as stream:
            head = stream.read(_HEAD_BYTES)
    return _format_of_text(head)


def open_as(form: str, location: Location, opening: Opening) -> Source:
    """Return the source for a file or a store of this format."""
    if form == "Parquet":
        from mtl_stream.sources.parquet_file import ParquetSource

        return ParquetSource(location, opening)
    if form == "NetCDF":
        from mtl_stream.sources.xarray_data import NetcdfSource

        return NetcdfSource(location, opening)
    if form == "Zarr":
        from mtl_stream.sources.zarr_store import ZarrSource

        return ZarrSource(location, opening)
    if form == UNKNOWN and "encoding" not in (opening.read_options or {}):
        raise DataError(
            f"{location} is not {READABLE}. Unpack it if it is packed, save it as one of these, "
            "or read it yourself and pass the table. If it is UTF-16 text, say so with "
            "read_options or --encoding."
        )
    return _SOURCES.get(form, CsvSource)(location, opening)
