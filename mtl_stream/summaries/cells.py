"""The statistic of further factors: a few rows for each unit and level, which stand for all.

A cell holds the rows of one unit that agree in every key. They are kept times the root of their
weight, behind a first column of that root, and are folded into as few as give the same products.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import comparable
from mtl_stream.columns.uniting import unite
from mtl_stream.formula.features import Feature, label
from mtl_stream.formula.ranking import Orders
from mtl_stream.formula.terms import parse_formula
from mtl_stream.io.indexes import decode_index, encode_index
from mtl_stream.memory import require_memory
from mtl_stream.summaries.cell_kernels import compare, fold, gather, order_by

_FIRST_FOLD = 1 << 20  # rows. Fewer are not worth sorting early
_WORTH_FOLDING = 0.1  # the share of rows that repeat a cell. Fewer are left as they are
# The rows of a slab are sorted at once. Small ones stay in the cache, and many cost calls.
_SLABS, _SMALLEST_SLAB, _LARGEST_SLAB = 64, 1 << 17, 1 << 21


class Piece(NamedTuple):
    keys: np.ndarray  # (1 + K, n) int32: the place of the unit, and of the level of each key
    values: np.ndarray  # (1 + c, n)

    @property
    def n_rows(self) -> int:
        return self.keys.shape[1]

    def renumbered(self, places: Sequence[np.ndarray]) -> "Piece":
        keys = np.empty_like(self.keys)
        for new, old, place in zip(keys, self.keys, places, strict=True):
            place.take(old, out=new, mode="clip")
        return Piece(keys, self.values)

    def by_slab(self, slab_of: np.ndarray) -> Iterator[tuple[int, "Share"]]:
        """Yield each slab that has some of the rows, with those."""
        slabs = slab_of.take(self.keys[0], mode="clip")
        first, start = int(slabs.min()), 0
        if (slabs[1:] >= slabs[:-1]).all():
            order, ends = None, slabs.searchsorted(np.arange(first, slabs[-1] + 1), "right")
        else:
            order, ends = order_by(slabs, np.arange(len(slabs), dtype=np.int32))
        for slab, stop in enumerate(ends.tolist(), first):
            if stop > start:
                yield slab, (self, slice(start, stop) if order is None else order[start:stop])
            start = stop


Share: TypeAlias = tuple[Piece, slice | np.ndarray]  # some rows of a piece


def joined(shares: Sequence[Share]) -> Piece:
    """Return a copy of these rows."""
    sizes = [
        len(piece.keys[0, rows] if isinstance(rows, slice) else rows) for piece, rows in shares
    ]
    whole = Piece(*(np.empty((len(each), sum(sizes)), each.dtype) for each in shares[0][0]))
    for (piece, rows), start, size in zip(shares, accumulate([0, *sizes]), sizes, strict=False):
        for source, target in zip(piece, whole, strict=True):
            if isinstance(rows, slice):
                target[:, start : start + size] = source[:, rows]
            else:
                gather(source, rows, target, start)
    return whole


def slabs(rows: np.ndarray) -> np.ndarray:
    """Return (M,) the slab of each unit, given how many `rows` each has."""
    size = np.clip(rows.sum() // _SLABS, _SMALLEST_SLAB, _LARGEST_SLAB)
    return np.unique((rows.cumsum() - rows) // size, return_inverse=True)[1].astype(np.int32)


def folded(piece: Piece, pivots: np.ndarray) -> Piece:
    """Return the rows in order of unit and keys, with each cell folded. It may change `piece`."""
    is_sorted, ties = compare(piece.keys)
    if not is_sorted:
        order = np.arange(piece.n_rows, dtype=np.int32)
        for numbers in piece.keys[::-1]:
            order = order_by(numbers, order)[0]
        piece = joined([(piece, order)])
        ties = compare(piece.keys)[1]
    if ties < _WORTH_FOLDING * piece.n_rows:
        return piece
    return joined([(piece, slice(fold(*piece, pivots)))])


@dataclass(frozen=True, eq=False)
class Cells:
    levels: tuple[pd.Index, ...]  # of each key
    orders: tuple[Orders, ...]  # that the data declare for each key
    pivots: np.ndarray  # the columns whose products with all others are kept
    pieces: Sequence[Piece] | None  # None once they have outgrown the memory allowed for them
    n_rows: int  # in the pieces
    due: int = _FIRST_FOLD  # the number of rows at which to fold them again
    is_grouped: bool = False  # each unit's rows lie together in one piece, in order

    def bytes_for(self, n_columns: int) -> int:
        return self.n_rows * (4 * (1 + len(self.levels)) + 8 * (1 + n_columns))

    def grouped(self, n_units: int, threads: int = 1) -> "Cells":
        if self.is_grouped or not self.pieces:
            return self
        require_room(self.bytes_for(len(self.pieces[0].values) - 1), self.n_rows)
        # Equal shares of the units will do, and need no count of their rows.
        slab_of = slabs(np.full(n_units, self.n_rows / n_units))
        found: dict[int, list[Share]] = defaultdict(list)
        with ThreadPoolExecutor(threads) as pool:
            for shares in pool.map(lambda piece: list(piece.by_slab(slab_of)), self.pieces):
                for slab, share in shares:
                    found[slab].append(share)
            pieces = list(
                pool.map(lambda slab: folded(joined(found[slab]), self.pivots), sorted(found))
            )
        n_rows = sum(piece.n_rows for piece in pieces)
        # Where cells are nearly as many as rows, folding often would only cost time.
        due = max(_FIRST_FOLD, n_rows * (2 if 3 * n_rows < 2 * self.n_rows else 16))
        return replace(self, pieces=pieces, n_rows=n_rows, due=due, is_grouped=True)

    def keyed(self, places: Sequence[int]) -> "Cells":
        """Return the cells with only the keys at `places`, in that order."""
        if list(places) == list(range(len(self.levels))):
            return self
        rows = [0, *(1 + place for place in places)]
        return replace(
            self,
            levels=tuple(self.levels[place] for place in places),
            orders=tuple(self.orders[place] for place in places),
            pieces=self.pieces and [Piece(keys[rows], values) for keys, values in self.pieces],
            is_grouped=False,
        )

    def within(self, n_units: int, n_columns: int, most_bytes: float) -> "Cells":
        """Fold the cells if that is due, and give their rows up if they take over `most_bytes`."""
        if self.bytes_for(n_columns) > most_bytes:
            return replace(self, pieces=None)
        return self.grouped(n_units) if self.n_rows > self.due else self

    def contents(self) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        variables: dict[str, Any] = {"cell_pivots": ("pivot", self.pivots)}
        if self.pieces:
            keys, values = (np.concatenate(each, axis=1) for each in zip(*self.pieces, strict=True))
            variables["cell_keys"] = ("key", "cell"), keys
            variables["cell_values"] = ("cell_column", "cell"), values
        coords: dict[str, Any] = {}
        for place, levels in enumerate(self.levels):
            coords |= encode_index(levels, f"level{place}")
        return variables, coords, {"cell_orders": [sorted(map(list, o)) for o in self.orders]}

    @classmethod
    def from_contents(cls, dataset: Any) -> "Cells":
        orders = tuple(frozenset(map(tuple, each)) for each in dataset.attrs["cell_orders"])
        levels = tuple(decode_index(dataset, f"level{place}") for place in range(len(orders)))
        pivots = dataset["cell_pivots"].data
        if "cell_keys" not in dataset:
            return cls(levels, orders, pivots, None, 0)
        piece = Piece(dataset["cell_keys"].data, dataset["cell_values"].data)
        return cls(
            levels, orders, pivots, [piece], piece.n_rows, max(_FIRST_FOLD, 2 * piece.n_rows)
        )


def pivots(formula: str, features: Sequence[Feature], clustered: Sequence[str]) -> np.ndarray:
    """Return the columns of cells whose products with the others a fit needs."""
    slopes = {frozenset(term) for each in parse_formula(formula).further for term in each.terms}
    needed = [bool(clustered) or frozenset(each.term) in slopes for each in features]
    return np.flatnonzero([True, *needed])


def labels_of(levels: pd.Index, part: int = 0) -> list[str]:
    """Spell one part of each level as a category with columns would."""
    return list(map(label, np.asarray(levels.get_level_values(part))))


def _typed_alike(parts: Sequence[pd.Index]) -> list[pd.Index]:
    """Read levels that one part holds as text as the dates or fractions that another holds."""
    if all(each.nlevels == 1 and each.dtype == parts[0].dtype for each in parts):
        return list(parts)
    frames = [each.to_frame(index=False) for each in parts]
    for name in frames[0]:
        dtypes = [frame[name].dtype for frame in frames if frame[name].dtype.kind in "fMb"]
        for frame in frames if dtypes else ():
            if frame[name].dtype.kind == "O":
                values = comparable(np.asarray(frame[name]), dtypes[0])
                if dtypes[0].kind == "b":
                    values = values.map({"True": True, "False": False})
                if not values.hasnans:
                    frame[name] = values
    return [frame.set_index(list(frame)).index for frame in frames]


def require_room(needed: float, n_cells: int) -> None:
    require_memory(
        needed,
        f"Keeping the {n_cells:,} or more pairs of a unit and a level",
        "Call fit without cache=, which then keeps them on disk, or use a coarser factor.",
    )


def add_cells(
    parts: Sequence[Cells],
    units: Sequence[np.ndarray],
    columns: Sequence[np.ndarray],
    n_columns: int,
    pivots: np.ndarray,
) -> Cells:
    """Return the cells of all `parts`, given the places of their `units` and `columns` in all."""
    united = [
        unite(_typed_alike(each)) for each in zip(*(part.levels for part in parts), strict=True)
    ]
    orders = zip(*(part.orders for part in parts), strict=True)
    whole = Cells(
        tuple(levels for levels, _ in united),
        tuple(frozenset().union(*each) for each in orders),
        pivots,
        None,
        sum(part.n_rows for part in parts),
        sum(part.due for part in parts),
    )
    if any(part.pieces is None for part in parts):
        return whole
    pieces = []
    for number, (part, own) in enumerate(zip(parts, columns, strict=True)):
        places = [units[number], *(each[number] for _, each in united)]
        places = [each.astype(np.int32) for each in places]
        for piece in part.pieces or ():
            keys, values = piece.renumbered(places)
            if not np.array_equal(own, np.arange(n_columns)):
                values = np.zeros((1 + n_columns, piece.n_rows))
                for place, column in zip([0, *(1 + own)], piece.values, strict=True):
                    values[place] += column
            pieces.append(Piece(keys, values))
    return replace(whole, pieces=pieces)
