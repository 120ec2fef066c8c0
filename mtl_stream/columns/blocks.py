"""Columns of numbers or coded text, and blocks of them."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
import pandas as pd

BLOCK_ROWS = 1 << 17  # outweighs a block's Python time, and a few columns stay in the cache
_FULL_WIDTH = 40  # columns; a wider block has fewer rows, and so at most 42 MB of floats


@dataclass(frozen=True)
class Coded:
    """A column of text or categories: `values[codes]`, with code -1 for a missing value.

    `values` holds distinct values, may differ from block to block, and may hold some that
    no row of the block uses. Blocks that share one `values` object are mapped only once.
    """

    codes: np.ndarray  # (rows,) signed integers
    values: np.ndarray  # (levels,) objects (str), integers or datetime64


class Numerals(Coded):
    """Text such as `0101`, which is itself as an id and a number otherwise."""


class Ordered(Coded):
    """A category whose `values` run from the lowest to the highest."""


@dataclass(frozen=True)
class ModelDates(Coded):
    """Dates as text such as `2001-02-30 12:00:00`, on a calendar that is not the Gregorian."""

    calendar: str  # julian, noleap, all_leap, 360_day, or "mixed" for several in one column


# A plain column is 1-D and contiguous: floats (NaN is missing), integers, booleans or datetime64.
Column: TypeAlias = np.ndarray | Coded

# Columns of equal length. Their buffers may be reused for the next block.
Block: TypeAlias = Mapping[str, Column]

# How a column is read. An "id" never passes through floats, and keeps its spelling. A "copy" may
# later serve as an id or a "value": integers with gaps come as masked arrays, and numbers whose
# spelling matters as `Numerals`.
Role: TypeAlias = Literal["id", "value", "copy"]
Roles: TypeAlias = Mapping[str, Role]


def rows_across(n_columns: int) -> int:
    """Return the rows for a block of this many columns.

    >>> rows_across(9), rows_across(400)
    (131072, 13107)
    """
    return max(1, BLOCK_ROWS * _FULL_WIDTH // max(n_columns, _FULL_WIDTH))


def with_gaps(values: np.ndarray, absent: np.ndarray, role: Role) -> Column:
    """Return the column for integers or booleans that lack a value where `absent` is set."""
    if not absent.any():
        return values
    masked = np.ma.MaskedArray(values, absent)
    if role == "id":
        return as_coded(masked)
    return masked if role == "copy" else np.where(absent, np.nan, values)


def as_coded(column: Column) -> Coded:
    """Return any column as codes into its distinct values."""
    if isinstance(column, Coded):
        return column
    present = np.broadcast_to(~missing(column), len(column))
    codes = np.full(len(column), -1, np.int32)
    levels, codes[present] = np.unique(np.ma.getdata(column)[present], return_inverse=True)
    return Coded(codes, levels)


def missing(value: Any) -> Any:
    """Return which rows of a column are missing; plain False if its type has no such value."""
    if isinstance(value, Coded):
        return value.codes < 0
    return pd.isna(value) if np.asarray(value).dtype.kind in "fMmO" else np.ma.getmask(value)


def decoded(column: Column) -> np.ndarray:
    """Return the values of a column that has no missing ones."""
    return column.values[column.codes] if isinstance(column, Coded) else column


def in_use(column: Coded) -> np.ndarray:
    """Return which of its `values` some row has."""
    used = np.zeros(len(column.values) + 1, bool)
    used[column.codes] = True
    return used[:-1]


def length(rows: Column | Block) -> int:
    """Return the number of rows of a column or a block."""
    column = rows if isinstance(rows, (np.ndarray, Coded)) else next(iter(rows.values()))
    return len(column.codes if isinstance(column, Coded) else column)


def rearranged(column: Column, how: Any) -> Column:
    """Return the column with `how` applied to its array of rows."""
    if isinstance(column, Coded):
        return replace(column, codes=how(column.codes))
    return how(column)


def take(block: Block, rows: slice | np.ndarray) -> Block:
    """Return some rows of `block`."""
    return {name: rearranged(column, lambda values: values[rows]) for name, column in block.items()}


def copied(block: Block) -> Block:
    """Return a block that outlives the next one of its source."""
    return {name: rearranged(column, lambda rows: rows.copy()) for name, column in block.items()}


def slices(block: Block) -> Iterator[Block]:
    """Cut a block into pieces that bound the temporary columns, however large it is."""
    n_rows, most = length(block), 2 * rows_across(len(block))
    for start in range(0, n_rows, most):
        yield block if n_rows <= most else take(block, slice(start, start + most))
