"""One column of a store, written chunk by chunk in the narrowest form that loses nothing.

When a late block does not fit the form so far (integers that turn fractional, or into text),
the chunks already written are read back and rewritten one at a time.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtl_stream.columns.blocks import (
    Coded,
    Column,
    ModelDates,
    Numerals,
    Ordered,
    as_coded,
    length,
    missing,
    rearranged,
    with_gaps,
)
from mtl_stream.columns.conversion import EXACT_IN_FLOAT
from mtl_stream.errors import DataError
from mtl_stream.sources.cells import CellError, numbers_of
from mtl_stream.sources.store_layout import ArrayFiles

# Text with more distinct values is stored row by row, so that memory stays bounded.
MAX_LEVELS = 1 << 20

_NO_TEXT = "\uffff"  # a code point that Unicode reserves for such use


@dataclass(frozen=True)
class Form:
    """How a column is stored."""

    dtype: np.dtype  # of the values; object for text
    coded: bool = False  # as codes into an array of levels
    gaps: bool = False  # integers, of which one stands for a missing value

    @property
    def stored(self) -> np.dtype:
        return np.dtype(np.int32) if self.coded else self.dtype

    @property
    def missing(self) -> Any:
        if self.coded:
            return -1
        if self.dtype.kind in "iu":
            return np.iinfo(self.dtype).min if self.dtype.kind == "i" else np.iinfo(self.dtype).max
        return {"f": np.nan, "M": "NaT", "O": _NO_TEXT, "b": False}[self.dtype.kind]


_TEXT = Form(np.dtype(object), coded=True)


def _form_of(column: Column) -> Form:
    if isinstance(column, Coded):
        return Form(column.values.dtype, coded=True)
    return _with_gaps(Form(column.dtype)) if np.ma.isMaskedArray(column) else Form(column.dtype)


def _with_gaps(form: Form) -> Form:
    if form.coded or form.dtype.kind not in "iub":
        return form
    return Form(form.dtype if form.dtype == np.uint64 else np.dtype(np.int64), gaps=True)


class ColumnWriter:
    """Takes blocks of any length, and writes whole chunks through `run`."""

    def __init__(
        self, name: str, files: ArrayFiles, chunk_rows: int, run: Callable[..., None]
    ) -> None:
        self.name, self.files, self._run = name, files, run
        self._chunk_rows = chunk_rows
        self._form = Form(np.dtype(np.float64))
        self._blank = True  # no value has been seen
        self._numerals = True  # all the text so far spells integers
        self._calendars: set[str | None] = set()  # None for values that are no model dates
        self._ordered = True  # every block so far has been of an ordered category
        self._levels: dict[Any, int] = {}
        self._mapped: tuple[Any, np.ndarray] = (None, np.empty(0))
        self._buffer = np.empty(self._chunk_rows, self._form.stored)
        self._n_rows = 0

    def append(self, column: Column, wait: Callable[[], None]) -> None:
        """Add rows. `wait` returns once every chunk handed to `run` is written."""
        blank = missing(rearranged(column, lambda rows: rows[:1])).all() and missing(column).all()
        form = _with_gaps(self._form) if blank else self._joined(column)
        if form != self._form:
            wait()
            self._rewrite(form)
        if blank:
            self._push(np.full(length(column), form.missing, form.stored))
            return
        self._blank = False
        self._numerals &= isinstance(column, Numerals) or not isinstance(column, Coded)
        self._ordered &= isinstance(column, Ordered)
        self._calendars.add(column.calendar if isinstance(column, ModelDates) else None)
        self._push(self._encode(column))

    def _joined(self, column: Column) -> Form:
        """Return the form that holds both the rows so far and `column`."""
        old, new = self._form, _form_of(column)
        if self._blank:
            return _with_gaps(new) if self._n_rows else new
        kinds = {old.dtype.kind, new.dtype.kind}
        numerals = self._numerals and (new.dtype.kind != "O" or isinstance(column, Numerals))
        if kinds == {"O", "f"} and numerals:
            return Form(np.dtype(np.float64))
        if "O" in kinds and kinds <= set("Oiu"):
            by_row = old == Form(_TEXT.dtype) or len(self._levels) > MAX_LEVELS
            return Form(_TEXT.dtype) if by_row else _TEXT
        if len(kinds) > 1 and not kinds <= set("fiub"):
            raise DataError(
                f"Column {self.name!r} changes type after row {self._n_rows:,}, from "
                f"{old.dtype} to {new.dtype}. Give it one type, name it in ids= to keep it as "
                "text, or leave it out with columns=."
            )
        form = Form(np.result_type(old.dtype, new.dtype), coded=old.coded or new.coded)
        return _with_gaps(form) if old.gaps or new.gaps else form

    def _encode(self, column: Column) -> np.ndarray:
        """Return `column` as stored values."""
        form = self._form
        if form.coded or form.dtype.kind == "O":
            column = as_coded(column)
            if self._mapped[0] is not column.values:
                text = form.dtype.kind == "O"
                levels = [str(v) for v in column.values] if text else list(column.values)
                if form.coded:
                    levels = [self._levels.setdefault(v, len(self._levels)) for v in levels]
                    if self._ordered and not self._blank and levels != sorted(levels):
                        raise DataError(
                            f"The order of the categories of {self.name!r} changes after row "
                            f"{self._n_rows:,}. Give every part the same categories."
                        )
                self._mapped = (column.values, np.array([*levels, form.missing], form.stored))
            return self._mapped[1][column.codes]
        if isinstance(column, Coded):
            return self._as_floats(column.values)[column.codes]
        if column.dtype.kind in "iu" and form.dtype.kind == "f":
            self._check_exact(np.ma.compressed(column))
        if form.gaps and np.any(np.ma.compressed(column) == form.missing):
            raise DataError(
                f"Column {self.name!r} holds both missing values and {form.missing}, which is how "
                "a store marks them. Make the column text."
            )
        if column.dtype.kind == "M" and column.dtype != form.dtype:
            self._check_range(column)
        return np.ma.filled(column.astype(form.dtype, copy=False), form.missing)

    def _check_range(self, times: np.ndarray) -> None:
        """Refuse times that would wrap around in the finer unit of other rows."""
        tick = np.ones(1, times.dtype).astype(self._form.dtype).view(np.int64)
        most = np.iinfo(np.int64).max // tick
        if (far := ~np.isnat(times) & (np.abs(times.view(np.int64)) > most)).any():
            raise DataError(
                f"Column {self.name!r} holds {times[far][0]}, and times in {self._form.dtype}, "
                "which cannot reach it. Give it one unit, or leave it out with columns=."
            )

    def _as_floats(self, numerals: np.ndarray) -> np.ndarray:
        try:
            numbers = numbers_of(numerals)
        except CellError as error:
            raise self._mixture(str(error)) from None
        self._check_exact(numbers[np.isfinite(numbers)])
        if len(np.unique(fractions := numbers[np.modf(numbers)[0] > 0])) < len(fractions):
            raise self._mixture("two spellings of one of them, as ids 1.1 and 1.10 would be")
        return numbers

    def _check_exact(self, integers: np.ndarray) -> None:
        if len(integers) and max(-int(integers.min()), int(integers.max())) >= EXACT_IN_FLOAT:
            raise self._mixture("integers too long for a float")

    def _mixture(self, other: str) -> DataError:
        return DataError(
            f"Column {self.name!r} holds both fractions and {other}. Name it in ids= to keep its "
            "spelling, or leave it out with columns=."
        )

    def _push(self, stored: np.ndarray) -> None:
        while len(stored):
            chunk, filled = divmod(self._n_rows, self._chunk_rows)
            taken = min(len(stored), self._chunk_rows - filled)
            self._buffer[filled : filled + taken] = stored[:taken]
            self._n_rows, stored = self._n_rows + taken, stored[taken:]
            if filled + taken == self._chunk_rows:
                self._run(self.files.write, chunk, self._buffer)
                self._buffer = np.empty_like(self._buffer)

    def _rewrite(self, form: Form) -> None:
        earlier = self._read_back(self._form, self._level_array(), self._buffer, self._n_rows)
        self._form, self._levels, self._n_rows = form, {}, 0
        self._mapped, self._buffer = (None, np.empty(0)), np.empty(self._chunk_rows, form.stored)
        for column in earlier:
            blank = np.full(length(column), form.missing, form.stored) if self._blank else None
            self._push(self._encode(column) if blank is None else blank)

    def _read_back(
        self, form: Form, levels: np.ndarray, buffer: np.ndarray, n_rows: int
    ) -> Iterator[Column]:
        whole, rest = divmod(n_rows, self._chunk_rows)
        for chunk in range(whole + 1):
            stored = self.files.read(chunk, form.stored) if chunk < whole else buffer[:rest]
            if form.coded:
                yield Coded(stored, levels)
            elif form.gaps or form.dtype.kind == "O":
                column = with_gaps(stored, stored == form.missing, "copy")
                yield column if form.gaps else as_coded(column)
            else:
                yield stored

    def _level_array(self) -> np.ndarray:
        return np.array(list(self._levels), self._form.dtype)

    def finish(self) -> tuple[np.dtype, dict[str, Any], np.ndarray | None]:
        """Write the last chunk. Return the stored type, the attributes and any levels."""
        form, (chunk, rest) = self._form, divmod(self._n_rows, self._chunk_rows)
        if rest:
            self._buffer[rest:] = form.missing
            self._run(self.files.write, chunk, self._buffer if chunk else self._buffer[:rest])
        attrs: dict[str, Any] = {"column": self.name}
        if form.gaps or form == Form(_TEXT.dtype):
            attrs["missing_value"] = form.missing
        if form.dtype.kind == "O" and self._numerals:
            attrs["numerals"] = True
        if form.coded and self._ordered:
            attrs["ordered"] = True
        if any(calendars := list(self._calendars)):
            attrs["model_calendar"] = calendars[0] if len(calendars) == 1 else "mixed"
        return form.stored, attrs, self._level_array() if form.coded else None
