"""Number the distinct values of a column 0, 1, 2 ... as they arrive, block after block."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count

import numpy as np
import pandas as pd

from mtl_stream.accelerate import kernel
from mtl_stream.columns.blocks import Coded, Column, in_use, missing

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_UNSEEN = -2  # a code that has no number yet; -1 is a missing value
_GLANCE = 64  # rows
_SLACK = 4  # table entries a key, at least


@kernel
def _probe(
    keys: np.ndarray, table: np.ndarray, known: np.ndarray, size: int, out: np.ndarray
) -> tuple[int, int]:
    """Number `keys` by open addressing until `known` is full. Return the rows done and its size."""
    mask = np.uint64(len(table) - 1)
    shift = np.uint64(64 - int(np.log2(len(table)) + 0.5))
    number = -1
    for first in range(0, len(keys), _GLANCE):
        stop = min(first + _GLANCE, len(keys))
        if first > 0 and keys[stop - 1] == keys[first - 1]:
            # Sorted rows repeat their key, which vector instructions can check.
            same, last = True, keys[first - 1]
            for each in range(np.uint64(first), np.uint64(stop)):
                same &= keys[each] == last
                out[each] = number
            if same:
                continue
        for row in range(first, stop):
            key = keys[row]
            if row == 0 or key != keys[row - 1]:
                place = (np.uint64(key) * _GOLDEN) >> shift
                number = table[place]
                while number >= 0 and known[np.uint64(number)] != key:
                    place = (place + np.uint64(1)) & mask
                    number = table[place]
                if number < 0:
                    if size == len(known):
                        return row, size
                    table[place] = number = size
                    known[size] = key
                    size += 1
            out[row] = number
    return len(keys), size


@kernel
def _look_up(codes: np.ndarray, table: np.ndarray, out: np.ndarray) -> np.int32:
    """Set `out = table[codes + 1]` and return its minimum."""
    least = np.int32(0)
    last = np.uint64(len(table) - 1)
    for row in range(len(codes)):
        number = table[min(np.uint64(codes[row] + 1), last)]
        out[row] = number
        least = min(least, number)
    return least


def _widen(integers: np.ndarray) -> np.ndarray:
    """Return a read-only int64 array, so that each kernel compiles for one type only."""
    view = np.require(integers, np.int64, ["C", "A"]).view()
    view.flags.writeable = False
    return view


def key_type(column: Column) -> np.dtype:
    """Return the type in which a `Numbering` holds the values of `column`."""
    dtype = (column.values if isinstance(column, Coded) else column).dtype
    if dtype.kind in "iu" and dtype != np.uint64:
        return np.dtype(np.int64)
    if dtype == np.float16:
        return np.dtype(np.float32)
    return np.dtype(object) if dtype.kind in "UT" else dtype


class Numbering:
    """Numbers for the values of columns that share one `key_type`. Missing values get -1."""

    def __init__(self, dtype: np.dtype) -> None:
        self.dtype = dtype
        self.size = 0
        self._text: dict[object, int] = defaultdict(count().__next__)
        self._known = np.empty(256, np.int64)  # the 64 bits of each value
        self._table = np.full(_SLACK * len(self._known), -1, np.int32)
        self._levels: np.ndarray | None = None
        self._number_of_code = np.empty(0, np.int32)

    def assign(self, column: Column) -> np.ndarray:
        """Return the number of each row's value: (rows,) int32."""
        if isinstance(column, Coded):
            return self._assign_codes(column)
        absent = missing(column)
        if absent.any():
            out = np.full(len(column), -1, np.int32)
            out[~absent] = self.assign(column[~absent])
            return out
        if self.dtype.kind == "O":
            out = np.fromiter(map(self._text.__getitem__, column.tolist()), np.int32, len(column))
            self.size = len(self._text)
            return out
        if self.dtype.kind == "f":
            column = np.add(column, 0.0, dtype=np.float64)  # -0.0 is 0.0
        return self._assign_bits(_widen(column.view(np.int64) if column.itemsize == 8 else column))

    def values(self) -> np.ndarray:
        """Return the value of each number."""
        if self.dtype.kind == "O":
            return np.fromiter(self._text, object, self.size)
        bits = self._known[: self.size]
        if self.dtype.itemsize == 8:
            return bits.view(self.dtype)
        return (bits.view(np.float64) if self.dtype.kind == "f" else bits).astype(self.dtype)

    def _assign_bits(self, keys: np.ndarray) -> np.ndarray:
        out, done = np.empty(len(keys), np.int32), 0
        while True:
            rows, self.size = _probe(keys[done:], self._table, self._known, self.size, out[done:])
            if (done := done + rows) == len(keys):
                return out
            old, self._known = self._known, np.empty(2 * self.size, np.int64)
            self._table = np.full(_SLACK * len(self._known), -1, np.int32)
            _probe(_widen(old), self._table, self._known, 0, np.empty(len(old), np.int32))

    def _assign_codes(self, column: Coded) -> np.ndarray:
        codes, out = _widen(column.codes), np.empty(len(column.codes), np.int32)
        if column.values is not self._levels:
            self._levels = column.values
            self._number_of_code = np.full(len(column.values) + 1, _UNSEEN, np.int32)
            self._number_of_code[0] = -1
        elif _look_up(codes, self._number_of_code, out) != _UNSEEN:
            return out
        table = self._number_of_code
        new = 1 + np.flatnonzero(in_use(column) & (table[1:] == _UNSEEN))
        table[new] = self.assign(column.values[new - 1])
        _look_up(codes, table, out)
        return out


class UnitNumbering:
    """Numbers for units named by one column or several."""

    def __init__(self, names: Sequence[str], dtypes: Sequence[np.dtype]) -> None:
        self._names = list(names)
        self._columns = [Numbering(dtype) for dtype in dtypes]
        self._pairs = [Numbering(np.dtype(np.int64)) for _ in names[1:]]

    @property
    def size(self) -> int:
        return (self._pairs or self._columns)[-1].size

    def assign(self, columns: Sequence[Column]) -> np.ndarray:
        """Return the number of each row's unit, or -1 if an id is missing: (rows,) int32."""
        numbers = self._columns[0].assign(columns[0])
        for column, single, pairs in zip(columns[1:], self._columns[1:], self._pairs, strict=True):
            keys = np.left_shift(numbers, 32, dtype=np.int64)
            keys |= single.assign(column)  # negative if either number is
            if keys.min(initial=0) >= 0:
                numbers = pairs.assign(keys)
            else:
                numbers[:] = -1
                numbers[keys >= 0] = pairs.assign(keys[keys >= 0])
        return numbers

    def index(self) -> pd.Index:
        """Return the id of each number."""
        if not self._pairs:
            return pd.Index(self._columns[0].values(), name=self._names[0])
        numbers, codes = np.arange(self.size), []
        for pairs in reversed(self._pairs):
            keys = pairs.values()[numbers]
            codes.append(keys & 0xFFFFFFFF)
            numbers = keys >> 32
        levels = [column.values() for column in self._columns]
        return pd.MultiIndex(levels, [numbers, *reversed(codes)], names=self._names)
