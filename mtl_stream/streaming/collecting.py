"""Gather the cells of a pass: in memory while they fit, and otherwise in a temporary file."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np

from mtl_stream.columns.blocks import Block, Column, Ordered, rearranged
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.columns.numbering import UnitNumbering
from mtl_stream.errors import LimitError, StoreError
from mtl_stream.formula.features import label
from mtl_stream.formula.ranking import Found
from mtl_stream.formula.terms import parse_formula
from mtl_stream.memory import free_memory
from mtl_stream.streaming.passes import Pass
from mtl_stream.streaming.rows import Request, Rows
from mtl_stream.summaries.cells import Cells, Piece, folded, joined, require_room, slabs
from mtl_stream.summaries.summaries import Summaries, check_levels

_CELL_BYTES = 500e6  # past this, sorting in memory gains little on a second pass
_SORTING = 4  # slabs at once, each of which takes three times its size


def cell_room() -> float:
    """Return the bytes of cells that a fit keeps in memory. Sorting them takes as much again."""
    return min(_CELL_BYTES, free_memory() / 3)


def _piece(
    keys: Sequence[np.ndarray], columns: Sequence[np.ndarray], weights: np.ndarray | None
) -> Piece:
    values = np.empty((1 + len(columns), len(keys[0])))
    values[0] = 1.0 if weights is None else np.sqrt(weights, dtype=np.float64)
    for row, column in zip(values[1:], columns, strict=True):
        row[:] = column if weights is None else column * values[0]
    return Piece(np.stack(keys), values)


class Collector:
    """The cells of consecutive blocks. Their rows may take `most_bytes`."""

    def __init__(
        self, request: Request, dtypes: Sequence[np.dtype], pivots: np.ndarray, most_bytes: float
    ) -> None:
        self._formula, self._most_bytes = parse_formula(request.formula), most_bytes
        self._keys, self._numberings, types = request.keys, [], iter(dtypes)
        for key in request.keys:
            names = [node.name for node in key]
            self._numberings.append(UnitNumbering(names, [next(types) for _ in key]))
        self._orders: list[dict[int, np.ndarray]] = [{} for _ in request.keys]
        self._cells = Cells((None,) * len(request.keys), (), pivots, [], 0)

    def add(self, rows: Rows, units: np.ndarray, n_units: int, columns: list[np.ndarray]) -> None:
        """Add the rows whose place in `units` is not -1."""
        keys, weights, cells = rows.keys, rows.weights, self._cells
        if units.min() < 0:
            kept = itemgetter(np.flatnonzero(units >= 0))
            keys = [[rearranged(column, kept) for column in key] for key in keys]
            units, columns = kept(units), list(map(kept, columns))
            weights = None if weights is None else kept(weights)
        codes = [each.assign(key) for each, key in zip(self._numberings, keys, strict=True)]
        check_levels(
            self._formula, dict(zip(self._keys, (n.size for n in self._numberings), strict=True))
        )
        for orders, (first, *others) in zip(self._orders, keys, strict=True):
            if isinstance(first, Ordered) and not others:
                orders[id(first.values)] = first.values
        if cells.pieces is None or not len(units):
            return
        pieces = [*cells.pieces, _piece([units, *codes], columns, weights)]
        cells = replace(cells, pieces=pieces, n_rows=cells.n_rows + len(units), is_grouped=False)
        require_room(cells.bytes_for(len(columns)), cells.n_rows)  # to sort them
        self._cells = cells.within(n_units, len(columns), self._most_bytes)

    def finish(self, kept: np.ndarray, n_units: int) -> Cells:
        """Return the cells, for the units `kept`."""
        cells, levels = self._cells, tuple(each.index() for each in self._numberings)
        if cells.pieces and len(kept) < n_units:
            places = np.zeros(n_units, np.int32)
            places[kept] = np.arange(len(kept))
            for piece in cells.pieces:
                piece.keys[0] = places[piece.keys[0]]
        orders = [[map(label, values) for values in each.values()] for each in self._orders]
        declared = tuple(Found.of((), each, ()).orders for each in orders)  # type: ignore[arg-type]
        return replace(cells, levels=levels, orders=declared)


@contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(
            f"Cannot write a temporary file in {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to another folder."
        ) from None


class _Held(list[Piece]):
    """As `_Spilled`, in memory. With the slabs' sizes known, only those being sorted are copied."""

    def __init__(self, rows: np.ndarray, n_keys: int, width: int) -> None:
        super().__init__(Piece(np.empty((n_keys, n), np.int32), np.empty((width, n))) for n in rows)
        self._ends = np.zeros(len(rows), int)

    def add(self, slab: int, piece: Piece) -> None:
        for target, source in zip(self[slab], piece, strict=True):
            target[:, self._ends[slab] :][:, : piece.n_rows] = source
        self._ends[slab] += piece.n_rows

    def fold(self, slab: int, pivots: np.ndarray) -> int:
        self[slab] = folded(self[slab], pivots)
        return self[slab].n_rows


class _Spilled(Sequence[Piece]):
    """Slabs in one temporary file that has no name, so that nothing is left of it after a crash."""

    def __init__(self, rows: np.ndarray, n_keys: int, width: int) -> None:
        self._shape, self._lock = (n_keys, width), threading.Lock()
        self._row_bytes = 8 * (width + (n_keys + 1) // 2)
        self._starts = (rows.cumsum() - rows) * self._row_bytes
        self._sizes: list[list[int]] = [[] for _ in rows]
        self._ends = self._starts.copy()
        needed, folder = int(rows.sum()) * self._row_bytes, tempfile.gettempdir()
        if needed > (free := shutil.disk_usage(folder).free):
            raise LimitError(
                f"The pairs of a unit and a level are too many for memory, and need "
                f"{needed / 1e9:,.1f} GB in {folder}, where {free / 1e9:,.1f} GB are free. Set "
                "TMPDIR to a folder with more room, or use a coarser factor."
            )
        with _writing():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, slab: int, piece: Piece) -> None:
        with self._lock, _writing():
            self._file.seek(self._ends[slab])
            for array in (piece.values, piece.keys):
                rest = np.ascontiguousarray(array).data.cast("B")
                while rest:
                    rest = rest[self._file.write(rest) :]
            self._sizes[slab].append(piece.n_rows)
            self._ends[slab] += piece.n_rows * self._row_bytes

    def _parts(self, slab: int) -> list[Piece]:
        (n_keys, width), sizes, parts = self._shape, self._sizes[slab], []
        unused = 4 * (n_keys % 2) * sizes[-1]
        with self._lock:
            length, start = self._ends[slab] - self._starts[slab] - unused, int(self._starts[slab])
            raw = np.asarray(np.memmap(self._file, np.uint8, "c", start, int(length)))
        for n in sizes:
            values = raw[: 8 * width * n].view(np.float64).reshape(width, n)
            keys = raw[8 * width * n :][: 4 * n_keys * n].view(np.int32).reshape(n_keys, n)
            parts.append(Piece(keys, values))
            raw = raw[n * self._row_bytes :]
        return parts

    def fold(self, slab: int, pivots: np.ndarray) -> int:
        piece = folded(joined([(part, slice(None)) for part in self._parts(slab)]), pivots)
        self._sizes[slab], self._ends[slab] = [], self._starts[slab]
        self.add(slab, piece)
        return piece.n_rows

    def __len__(self) -> int:
        return len(self._sizes)

    def __getitem__(self, slab: Any) -> Any:
        return self._parts(slab)[0]


Usable: TypeAlias = Callable[[Iterable[Block]], Iterable[Rows]]


def with_cells(
    rows: Pass, reader: Callable[[], Usable], summaries: Summaries, most_bytes: float
) -> Summaries:
    """Return the summaries with their cells grouped. If those were given up, read them again.

    `reader` makes a thread's own reader of usable rows.
    """
    if summaries.cells and summaries.cells.pieces is None:
        # The first pass needs room to sort all of them at once, and this one does not.
        return replace(summaries, cells=_spill(rows, reader, summaries, 2 * most_bytes))
    return summaries.grouped(rows.plan.concurrent)


def _spill(
    rows: Pass, reader: Callable[[], Usable], summaries: Summaries, most_bytes: float
) -> Cells:
    cells, features, local = summaries.cells, summaries.features, threading.local()
    assert cells is not None
    slab_of = slabs(summaries.count)
    sizes = np.bincount(slab_of, summaries.count).astype(np.int64)
    fits = replace(cells, n_rows=summaries.n_rows).bytes_for(len(features)) <= most_bytes
    pieces = (_Held if fits else _Spilled)(sizes, 1 + len(cells.levels), 1 + len(features))

    def split(block: Block) -> list[tuple[int, Piece]]:
        if not hasattr(local, "reader"):
            local.reader = reader()
            local.finders = [UnitFinder(each) for each in (summaries.units, *cells.levels)]
        found = []
        for each in local.reader([block]):
            ids: list[list[Column]] = [each.ids, *each.keys]
            keys = [find(key) for find, key in zip(local.finders, ids, strict=True)]
            columns = [*map(each.factors.column, features[:-1]), each.net_response()]
            piece = _piece(keys, columns, each.weights)
            shares = list(piece.by_slab(slab_of))
            found += [(slab, joined([own]) if len(shares) > 1 else piece) for slab, own in shares]
        return found

    for found in rows.in_order(split):
        for slab, piece in found:
            pieces.add(slab, piece)
    with ThreadPoolExecutor(min(rows.plan.concurrent, _SORTING)) as pool:
        n_rows = sum(pool.map(lambda slab: pieces.fold(slab, cells.pivots), range(len(pieces))))
    return replace(cells, pieces=pieces, n_rows=n_rows, is_grouped=True)
