"""What every source gives the streaming engine: lazily read blocks of columns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from dask.delayed import Delayed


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
