"""A spreadsheet, as the CSV text of its table, so that the two are read by the same rules."""

import csv
import io
from contextlib import ExitStack
from datetime import timedelta
from functools import lru_cache
from typing import Any

import pyarrow as pa

from mtl_stream.columns.conversion import EXACT_IN_FLOAT
from mtl_stream.errors import DataError
from mtl_stream.extras import import_extra
from mtl_stream.sources.csv_file import CsvSource
from mtl_stream.sources.file_bytes import TextFile, random_access


def _spelt(cell: Any) -> Any:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float) and cell.is_integer():
        # The exponent marks a number whose last digits are lost, which is then refused as an id.
        return int(cell) if abs(cell) < EXACT_IN_FLOAT else f"{cell:.16e}"
    return cell


def _rows(sheet: Any) -> list[list[Any]]:
    """Return a sheet's cells. One that is merged down several rows is in each of them."""
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in sheet.merged_cell_ranges or ():
        for row in rows[top + 1 : bottom + 1] if left == right < len(rows[0]) else ():
            row[left] = rows[top][left]
    return [row[sheet.start[1] :] for row in rows]


def _has_figures(rows: list[list[Any]]) -> bool:
    """Return whether several rows hold a number beside something else, as notes do not."""
    wide = (row for row in rows if len(row) - row.count("") > 1)
    return sum(any(isinstance(cell, float | int) for cell in row) for row in wide) > 1


@lru_cache(maxsize=1)  # the header, the ids and the rows are each read from the start
def _as_csv(content: bytes, shown: str) -> bytes:
    calamine = import_extra("python_calamine", extra="excel", purpose="Reading a spreadsheet")
    with calamine.CalamineWorkbook.from_filelike(io.BytesIO(content)) as book:
        sheets = {
            sheet.name: book.get_sheet_by_name(sheet.name, load_merged_cells=True)
            for sheet in book.sheets_metadata
            if sheet.visible == calamine.SheetVisibleEnum.Visible
            and sheet.typ == calamine.SheetTypeEnum.WorkSheet
        }
    filled = {name: _rows(sheet) for name, sheet in sheets.items() if sheet.start is not None}
    tables = {name: rows for name, rows in filled.items() if _has_figures(rows)} or filled
    if len(tables) > 1:
        raise DataError(
            f"{shown} has tables on the sheets {', '.join(map(repr, tables))}. Save one sheet as "
            "a file of its own, or pass pandas.read_excel(path, sheet_name=...)."
        )
    text = io.StringIO()
    for rows in tables.values():
        csv.writer(text).writerows(map(_spelt, row) for row in rows if row.count("") < len(row))
    return text.getvalue().encode()


class _SheetText(TextFile):
    def is_divisible(self) -> bool:
        return False

    def _unpacked(self, stack: ExitStack) -> pa.NativeFile:
        content = stack.enter_context(random_access(self.location)).read()
        return pa.BufferReader(_as_csv(content, str(self.location)))


class WorkbookSource(CsvSource):
    """The one sheet of a workbook that holds a table. It is read whole into memory."""

    def _text(self) -> tuple[TextFile, str | None]:
        return _SheetText(self.location), ","
