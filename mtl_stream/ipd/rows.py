"""Hold every usable row in memory, once, and hand them out by unit."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import TypeAlias

import numpy as np
import pandas as pd
import psutil

from mtl_stream.errors import DataError, FormulaError, LimitError
from mtl_stream.formula.design import Design
from mtl_stream.formula.expressions import evaluate_numbers, missing, parse_filter, select, take
from mtl_stream.formula.features import Factors, sort_levels
from mtl_stream.formula.numbering import UnitNumbering, key_type
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import parse_formula
from mtl_stream.sources.base import Block, Source, length
from mtl_stream.streaming.accumulate import Request, slices
from mtl_stream.streaming.plan import Plan, require_columns
from mtl_stream.streaming.summarize import no_rows
from mtl_stream.summaries.combine import unite

# Room for the temporary copies of a piece, and for the rest of the machine.
_SPARE_BYTES = 300_000_000


def require_memory(needed: float, what: str) -> None:
    free = psutil.virtual_memory().available
    if needed + _SPARE_BYTES > free:
        raise LimitError(
            f"The full-data method holds every row in memory. For {what} it needs "
            f"{(needed + _SPARE_BYTES) / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free. Compare "
            "on some of the rows (where), or use fit, which needs no such room."
        )


def check_source(source: Source, request: Request) -> None:
    """Refuse, before reading, a source that lacks a column or is known to be too large."""
    if not isinstance(request.weights, str | None):
        raise FormulaError("Give weights as the name of a column, and not as its values.")
    require_columns(source, request.columns())
    if source.n_rows and request.where is None:
        terms = [term for term in parse_formula(request.formula).terms if term]
        n_columns = len(terms) + 1 + (request.weights is not None)
        require_memory(source.n_rows * (8 * n_columns + 4), f"{source.n_rows:,} rows")


@dataclass
class Piece:
    """Some complete rows."""

    unit: np.ndarray  # (n,) the number of each row's unit
    values: np.ndarray  # (c, n) z and x without the intercept, y less any offset, any weights
    # A category's columns are known only once every level is, so its rows wait here as read.
    waiting: Block | None = None


# Where the rows of some units lie.
Places: TypeAlias = list[tuple[Piece, slice]]
Batch: TypeAlias = tuple[slice, Places]


@dataclass
class _Stretch:
    """Consecutive pieces whose ids have one type, and so share a numbering."""

    dtypes: list[np.dtype]
    numbering: UnitNumbering
    pieces: list[Piece]


@dataclass
class _Read:
    """What one task has read."""

    stretches: list[_Stretch]
    labels: dict[Node, set[str]]
    numeric: set[Node]
    n_dropped: int = 0


def _values(design: Design, block: Block) -> np.ndarray:
    """Return `Piece.values` for complete rows."""
    rows = design.evaluate(block, response=True)
    assert rows.y is not None
    features = zip(design.features, chain(rows.z.T, rows.x.T), strict=True)
    columns = {feature.name: column for feature, column in features if feature.parts}
    response = rows.y if rows.offset is None else rows.y - rows.offset
    weights = [] if rows.weights is None else [rows.weights]
    values = np.array([*columns.values(), response, *weights])

    sound = np.isfinite(values).all(axis=1)
    if weights:
        sound[-1] &= values[-1].min() > 0
    if not sound.all():
        name = [*columns, design.response, design.weights][np.argmin(sound)]
        raise DataError(
            f"{name!r} has an infinite value, or is a weight and has a negative one. Make it "
            "missing, or leave those rows out with a row filter (where)."
        )
    return values


def _read(request: Request, _: int, blocks: Iterator[Block]) -> list[_Read]:
    formula, read = parse_formula(request.formula), _Read([], {}, set())
    where = None if request.where is None else parse_filter(request.where)
    for block in chain.from_iterable(map(slices, blocks)):
        require_memory(0, "further rows")
        if where is not None:
            block, undecided = select(where, block)
            read.n_dropped += undecided
        if not (n_rows := length(block[formula.units[0]])):
            continue
        factors, ids = Factors(formula, block), [block[name] for name in formula.units]
        others = [evaluate_numbers(node, block) for node in (formula.response, *formula.offsets)]
        complete = ~factors.incomplete(*ids, *others)
        if request.weights is not None:
            weights = evaluate_numbers(Node("column", value=request.weights), block)
            complete &= (weights != 0) & ~missing(weights)
        read.n_dropped += n_rows - int(np.count_nonzero(complete))
        if not complete.any():
            continue
        read.numeric.update(factors.numeric)
        for factor in factors.labels:
            read.labels.setdefault(factor, set()).update(factors.present(factor, complete))
        if factors.labels or not complete.all():
            block = take(block, complete)  # a copy: the source may reuse its buffers

        dtypes = [key_type(column) for column in ids]
        if not read.stretches or read.stretches[-1].dtypes != dtypes:
            read.stretches.append(_Stretch(dtypes, UnitNumbering(formula.units, dtypes), []))
        stretch = read.stretches[-1]
        unit = stretch.numbering.assign([block[name] for name in formula.units])
        stretch.pieces.append(
            Piece(unit, np.empty((0, 0)), block)
            if factors.labels
            else Piece(unit, _values(Design(request.formula, {}, request.weights), block))
        )
    return [read]


def _is_sorted(unit: np.ndarray) -> bool:
    return bool((unit[1:] >= unit[:-1]).all())


def _sort(design: Design, piece: Piece, places: np.ndarray) -> None:
    """Give the rows of `piece` the final numbers of their units, and put them in that order."""
    if piece.waiting is not None:
        require_memory(16 * len(piece.unit) * len(design.features), "the categories' columns")
        piece.values, piece.waiting = _values(design, piece.waiting), None
    piece.unit[:] = places[piece.unit]
    if not _is_sorted(piece.unit):
        order = np.argsort(piece.unit)
        for column in (piece.unit, *piece.values):
            column[:] = column[order]


@dataclass(frozen=True)
class Table:
    """All rows. They stay in the pieces they were read in, since joining those doubles memory."""

    design: Design
    units: pd.Index  # (M,) sorted ids
    pieces: list[Piece]  # each sorted by unit
    count: np.ndarray  # (M,) rows of each unit
    n_dropped: int

    def batches(self, n_rows: int) -> list[Batch]:
        """Cut the units into runs of about `n_rows` rows, and say where each run's rows are."""
        firsts = np.unique((self.count.cumsum() - self.count) // n_rows, return_index=True)[1]
        edges = np.append(firsts, len(self.units)).astype(np.int32)
        found: list[Places] = [[] for _ in firsts]
        for piece in self.pieces:
            cuts = np.searchsorted(piece.unit, edges)
            for batch in np.flatnonzero(np.diff(cuts)):
                found[batch].append((piece, slice(cuts[batch], cuts[batch + 1])))
        return list(zip(map(slice, edges[:-1], edges[1:]), found, strict=True))


def gather(places: Places) -> np.ndarray:
    """Return (c, n) a copy of one batch's values, in the order of their units."""
    unit = np.concatenate([piece.unit[rows] for piece, rows in places])
    values = np.concatenate([piece.values[:, rows] for piece, rows in places], axis=1)
    return values if _is_sorted(unit) else values.take(np.argsort(unit), axis=1)


def load_rows(source: Source, request: Request, plan: Plan, pool: Executor) -> Table:
    """Read the rows that `summarize` would use."""
    check_source(source, request)
    parts = plan.split(source, request.columns(), ids=request.ids())
    reads = plan.map_reduce(partial(_read, request), lambda lists: [*chain(*lists)], parts)
    stretches = [stretch for read in reads for stretch in read.stretches]
    n_dropped = sum(read.n_dropped for read in reads)
    if not stretches:
        raise no_rows(request, n_dropped)

    levels = {
        factor: sort_levels(factor, chain(*(read.labels.get(factor, ()) for read in reads)))
        for factor in {factor for read in reads for factor in read.labels}
    }
    for factor in levels.keys() & {factor for read in reads for factor in read.numeric}:
        raise DataError(f"{factor.name} is text in only part of the data. Give it one type.")
    design = Design(request.formula, levels, request.weights)
    units, places = unite([stretch.numbering.index() for stretch in stretches])
    pieces = [piece for stretch in stretches for piece in stretch.pieces]
    numbers = [ours for ours, each in zip(places, stretches, strict=True) for _ in each.pieces]
    list(pool.map(partial(_sort, design), pieces, numbers))
    count = np.zeros(len(units), np.int64)
    for piece in pieces:
        count[piece.unit[0] : piece.unit[-1] + 1] += np.bincount(piece.unit - piece.unit[0])
    return Table(design, units, pieces, count, n_dropped)
