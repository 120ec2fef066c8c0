"""What every source gives a pass: lazily read blocks of columns."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import dask
import numpy as np
from dask.delayed import Delayed

from mtl_stream.columns.blocks import BLOCK_ROWS, Block, Roles
from mtl_stream.errors import DataError, MtlError, suggest
from mtl_stream.io.location import Location, StorageOptions, display
from mtl_stream.io.versions import Snapshot
from mtl_stream.options import check_choice

POSITION = "__position__"
_PARTS_AT_ONCE = 4  # of lazy data: enough to share work, and few to hold

# The rows of one task. It travels to a worker, so it holds addresses and not open files.
Part: TypeAlias = Callable[[], Iterator[Block]]
# A `Delayed` computes to a `Part`. Sources backed by a Dask collection give those.
Parts: TypeAlias = list[Part | Delayed]
# Gives the answer, of JSON's types, to a question about a file. A cache may remember it.
Recall: TypeAlias = Callable[[Location | None, Any, Callable[[], Any]], Any]


class Piece(NamedTuple):
    """One file or store of a source."""

    parts: Callable[[int], Parts]  # given about how many
    context: Any = None  # all that its blocks depend on, other than the file and the options


@contextmanager
def reading_errors() -> Iterator[None]:
    """Name the cause when a file behind lazy data, which another library opens, cannot be read."""
    try:
        yield
    except MtlError:
        raise
    except OSError as error:
        name = f" {display(str(error.filename))}" if error.filename else " the data"
        raise DataError(f"Cannot read{name}: {error.strerror or type(error).__name__}.") from error


def blocks_of(parts: Callable[[int], Parts]) -> Iterator[Block]:
    """Yield the rows of a piece, which is opened only now."""
    for part in parts(1):
        yield from part()


@dataclass(frozen=True, repr=False, kw_only=True)
class Opening:
    """The user's choices of how to open files, checked. `summarize` describes them."""

    storage_options: StorageOptions = None
    read_options: Mapping[str, str] | None = None
    absent_chunks: str = "error"

    def __post_init__(self) -> None:
        check_choice("absent_chunks", self.absent_chunks, ("error", "fill"))
        if not isinstance(self.read_options, Mapping | None):
            raise MtlError('read_options is a mapping, such as {"encoding": "cp1252", "sep": ";"}.')
        for name in self.read_options or ():
            check_choice("read option", name, ("encoding", "sep"))


class Source(ABC):
    """A table that is read in parts."""

    names: Sequence[str]  # the columns on offer
    n_rows: int | None = None  # where it is known without reading them
    shown = "The table"  # in messages
    stored = False  # the rows are all that `locations` hold
    recall: Recall = staticmethod(lambda table, question, answer: answer())

    @abstractmethod
    def parts(self, roles: Roles, n_parts: int) -> Parts:
        """Split the rows, in order, into about `n_parts` parts that read the columns in `roles`."""

    def require(self, columns: Iterable[str], kind: type[MtlError] = DataError) -> None:
        """Refuse a column that the table lacks, with an error of this `kind`, or has twice."""
        counts = Counter([*self.names, POSITION])
        for name in columns:
            if not counts[name]:
                hint = suggest(str(name), map(str, self.names))
                raise kind(f"{self.shown} has no column {name!r}. {hint}")
            if counts[name] > 1:
                raise DataError(
                    f"{self.shown} has {counts[name]} columns named {name!r}. Rename one."
                )

    def blocks(self, roles: Roles) -> Iterator[Block]:
        """Yield all the rows, in order, in the calling thread."""
        self.require(roles)
        parts = self.parts(roles, 1)
        for start in range(0, len(parts), _PARTS_AT_ONCE):
            with reading_errors():
                for part in dask.compute(*parts[start : start + _PARTS_AT_ONCE], traverse=False):
                    yield from part()

    def pieces(self, roles: Roles) -> list[Piece]:
        """Return a stored source's rows, for each table of its `snapshot`."""
        return [Piece(partial(self.parts, roles))]

    def opened(self) -> Snapshot:
        """Return the versions of the files from before anything of them was read."""
        return Snapshot.take(self.locations())

    def snapshot(self, columns: Collection[str] | None, *, lasting: bool = False) -> Snapshot:
        """Return the versions of all files that hold `columns`, to check after reading them."""
        return self.opened().widened(columns, lasting=lasting)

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

    def require_whole(self) -> None:  # noqa: B027
        """Refuse a table of which `table_names` would leave out a column."""

    def locations(self) -> Sequence[Location]:
        """Return the files and stores that hold the rows."""
        return ()


class StoredSource(Source):
    """The rows of one file or store."""

    def __init__(self, location: Location, opening: Opening) -> None:
        self.opening = opening
        self.location, self.shown, self.stored = location, str(location), True
        self._opened = Snapshot.take([location])

    def opened(self) -> Snapshot:
        return self._opened

    def locations(self) -> Sequence[Location]:
        return [self.location]


def split(count: int, n_parts: int) -> list[range]:
    """Cut `range(count)` into at most `n_parts` even runs, none of them empty.

    >>> split(5, 2)
    [range(0, 2), range(2, 5)]
    """
    n_parts = min(max(n_parts, 1), count)
    return [range(count * i // n_parts, count * (i + 1) // n_parts) for i in range(n_parts)]


def split_rows(n_rows: int, n_parts: int) -> list[slice]:
    """Cut rows in memory into at most `n_parts` runs of about a block or more."""
    return [slice(r.start, r.stop) for r in split(n_rows, min(n_parts, -(-n_rows // BLOCK_ROWS)))]
