"""What every source gives the streaming engine: lazily read blocks of columns."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import numpy as np
from dask.delayed import Delayed

from mtl_stream.errors import DataError, suggest

if TYPE_CHECKING:
    from mtl_stream.sources.location import Location


@dataclass(frozen=True)
class Coded:
    """A column of text or categories: `values[codes]`, with code -1 for a missing value.

    `values` holds distinct values, may differ from block to block, and may hold some that
    no row of the block uses. Blocks that share one `values` object are mapped only once.
    """

    codes: np.ndarray  # (rows,) signed integers
    values: np.ndarray  # (levels,) objects (str), integers or datetime64


# A plain column is 1-D and contiguous: floats (NaN is missing), integers, booleans or datetime64.
Column: TypeAlias = np.ndarray | Coded

# Columns of equal length. Their buffers may be reused for the next block.
Block: TypeAlias = Mapping[str, Column]

# The rows of one task. It travels to a worker, so it holds addresses and not open files.
Part: TypeAlias = Callable[[], Iterator[Block]]


class Source(ABC):
    """A table that is read in parts."""

    names: Sequence[str]
    """The columns on offer."""

    n_rows: int | None = None
    """The number of rows, where it is known without reading them."""

    @abstractmethod
    def parts(
        self, columns: Sequence[str], *, ids: Collection[str], n_parts: int
    ) -> list[Part | Delayed]:
        """Split the rows, in order, into about `n_parts` parts that read only `columns`.

        `ids` are the columns whose values are identities (units, explicit categories): they
        never pass through floats, and text files keep their spelling. A `Delayed` computes
        to a `Part`; sources backed by a Dask collection use it.
        """

    def fingerprint(self) -> str | None:
        """Return a token that changes when the stored rows do, or None for data in memory."""
        return None

    def grid(self, unit_columns: Sequence[str]) -> dict[str, np.ndarray] | None:
        """Return the coordinates by dimension, if `unit_columns` are the axes of a grid."""
        return None

    def layout(self, columns: Sequence[str]) -> dict[str, np.ndarray] | None:
        """Return the coordinates by dimension, if the rows of `columns` are cells of an array.

        Such rows come chunk by chunk. Ask `parts` for the column `POSITION` to learn each
        row's place in the flattened array.
        """
        return None

    def table_names(self) -> Sequence[str]:
        """Return the columns that a copy of the whole table holds."""
        return self.names

    def locations(self) -> Sequence["Location"]:
        """Return the files and stores that hold the rows."""
        return ()


POSITION = "__position__"

BLOCK_ROWS = 1 << 17


@dataclass(frozen=True)
class Verbatim:
    """The `ids` of a copy, where any column may later serve as an id or as a number.

    Sources then give integers with gaps as masked arrays, and numbers whose spelling matters
    as `Numerals`. The columns in `ids` are known to be identities.
    """

    ids: frozenset[str] = frozenset()
    whole: bool = False  # the copy is meant to hold every column

    def __contains__(self, name: object) -> bool:
        return name in self.ids

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __len__(self) -> int:
        return len(self.ids)


class PassIds(frozenset[str]):
    """The `ids` of a pass. Its `responses` are columns where a lost chunk would invent outcomes."""

    responses: Collection[str] = ()


class Numerals(Coded):
    """Text such as `0101`, which is itself as an id and a number otherwise."""


Role: TypeAlias = Literal["id", "value", "copy"]


def roles_of(columns: Sequence[str], ids: Collection[str]) -> dict[str, Role]:
    """Return how each of `columns` is to be read."""
    other: Role = "copy" if isinstance(ids, Verbatim) else "value"
    return {name: "id" if name in ids else other for name in columns}


def with_gaps(values: np.ndarray, missing: np.ndarray, role: Role) -> Column:
    """Return the column for integers or booleans that are absent where `missing` is set."""
    if not missing.any():
        return values
    if role == "value":
        return np.where(missing, np.nan, values)
    masked = np.ma.MaskedArray(values, missing)
    return masked if role == "copy" else as_coded(masked)


def as_coded(column: Column) -> Coded:
    """Return any column as codes into its distinct values."""
    if isinstance(column, Coded):
        return column
    present = ~missing_in(column)
    codes = np.full(len(column), -1, np.int32)
    levels, codes[present] = np.unique(np.ma.getdata(column)[present], return_inverse=True)
    return Coded(codes, levels)


def missing_in(column: Column, rows: slice = slice(None)) -> np.ndarray:
    """Return which of the `rows` have no value."""
    if isinstance(column, Coded):
        return column.codes[rows] < 0
    return np.isnan(column[rows]) if column.dtype.kind in "fM" else np.ma.getmaskarray(column[rows])


def length(column: Column) -> int:
    """Return the number of rows."""
    return len(column.codes if isinstance(column, Coded) else column)


def split(count: int, n_parts: int) -> list[range]:
    """Cut `range(count)` into at most `n_parts` even runs, none of them empty.

    >>> split(5, 2)
    [range(0, 2), range(2, 5)]
    """
    n_parts = min(max(n_parts, 1), count)
    return [range(count * i // n_parts, count * (i + 1) // n_parts) for i in range(n_parts)]


def require(columns: Iterable[str], names: Sequence[str], holder: str) -> None:
    """Refuse columns that `holder`, whose columns are `names`, lacks or has twice."""
    counts = Counter(names)
    for name in columns:
        if not counts[name]:
            raise DataError(f"{holder} has no column {name!r}. {suggest(name, names)}")
        if counts[name] > 1:
            raise DataError(f"{holder} has {counts[name]} columns named {name!r}. Rename one.")
