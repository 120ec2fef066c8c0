"""Hold every usable row in memory, once, and hand them out by unit."""

from collections.abc import Iterator
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from typing import TypeAlias

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Block, copied
from mtl_stream.columns.numbering import UnitNumbering, key_type
from mtl_stream.columns.uniting import unite
from mtl_stream.formula.design import Aliases, Design
from mtl_stream.formula.features import Levels
from mtl_stream.formula.ranking import Tally
from mtl_stream.formula.terms import parse_formula
from mtl_stream.memory import require_memory
from mtl_stream.sources.base import Source
from mtl_stream.streaming.passes import Pass, joined
from mtl_stream.streaming.rows import Request, RowReader, Rows, unusable_value, unusable_weights
from mtl_stream.summaries.census import Losses, add_losses
from mtl_stream.summaries.combine import unite_levels

_PIECE_BYTES = 100_000_000  # a piece's values and their temporary copies, at the most


def require_room(needed: float, what: str) -> None:
    require_memory(
        needed,
        f"The full-data method holds every row in memory. For {what} it",
        "Compare on some of the rows (where), or use fit, which needs no such room.",
    )


def check_source(source: Source, request: Request) -> None:
    """Refuse, before reading, a source that is known to be too large."""
    if source.n_rows and request.where is None:
        terms = [term for term in parse_formula(request.formula).terms if term]
        n_columns = len(terms) + 1 + (request.weights is not None)
        require_room(source.n_rows * (8 * n_columns + 4), f"{source.n_rows:,} rows")


@dataclass
class Piece:
    """Some complete rows."""

    unit: np.ndarray  # (n,) the number of each row's unit
    values: np.ndarray  # (c, n) z and x without the intercept, y less any offset, any weights
    # A category's columns are known only once every level is, so its rows wait here as read.
    waiting: Block | None = None


# Where the rows of some units lie.
Spans: TypeAlias = list[tuple[Piece, slice]]
Batch: TypeAlias = tuple[slice, Spans]


@dataclass
class _Stretch:
    """Consecutive pieces of one task whose ids have one type, and so share a numbering."""

    numbering: UnitNumbering
    pieces: list[Piece] = field(default_factory=list)
    levels: list[Levels] = field(default_factory=list)  # of each piece


def _values(design: Design, rows: Rows) -> np.ndarray:
    """Return `Piece.values` for usable rows."""
    columns = {each.name: rows.factors.column(each) for each in design.features if each.parts}
    weights = [] if rows.weights is None else [rows.weights]
    values = np.array([*columns.values(), rows.net_response(), *weights], np.float64)

    if rows.weights is not None and not 0 < values[-1].min() <= values[-1].max() < np.inf:
        raise unusable_weights(design.weights)
    for name, column in zip([*columns, design.response], values, strict=False):
        if not np.isfinite(column).all():
            raise unusable_value(name)
    return values


def _read(request: Request, blocks: Iterator[Block]) -> list[tuple[list[_Stretch], Losses]]:
    reader, stretches = RowReader(request), list[_Stretch]()
    for dtypes, run in groupby(reader.usable(blocks), lambda rows: [*map(key_type, rows.ids)]):
        stretches.append(stretch := _Stretch(UnitNumbering(reader.formula.units, dtypes)))
        for rows in run:
            require_room(_PIECE_BYTES, "further rows")
            unit = stretch.numbering.assign(rows.ids)
            (tally := Tally()).add(rows.factors, rows.usable)
            stretch.levels.append(tally.describe(rows.factors.labels))
            stretch.pieces.append(
                Piece(unit, np.empty((0, 0)), copied(rows.block))
                if rows.factors.labels
                else Piece(unit, _values(Design(request.formula, {}, request.weights), rows))
            )
    return [(stretches, reader.losses())]


def _is_sorted(unit: np.ndarray) -> bool:
    return bool((unit[1:] >= unit[:-1]).all())


def _sort(design: Design, piece: Piece, places: np.ndarray) -> None:
    """Give the rows of `piece` the final numbers of their units, and put them in that order."""
    if piece.waiting is not None:
        require_room(16 * len(piece.unit) * len(design.features), "the categories' columns")
        reader = RowReader(
            Request(design.formula, design.weights, constants=design.constants), design.levels
        )
        piece.values, piece.waiting = _values(design, reader.evaluate(piece.waiting)), None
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
    losses: Losses

    def without(self, aliases: Aliases) -> "Table":
        """Return the table less some columns. It takes over the pieces."""
        design = self.design.without(aliases)
        stored = [feature for feature in self.design.features if feature.parts]
        if gone := [j for j, feature in enumerate(stored) if feature not in design.features]:
            for piece in self.pieces:
                piece.values = np.delete(piece.values, gone, axis=0)
        return replace(self, design=design)

    def batches(self, n_rows: int) -> list[Batch]:
        """Cut the units into runs of about `n_rows` rows, and say where each run's rows are."""
        firsts = np.unique((self.count.cumsum() - self.count) // n_rows, return_index=True)[1]
        edges = np.append(firsts, len(self.units)).astype(np.int32)
        found: list[Spans] = [[] for _ in firsts]
        for piece in self.pieces:
            cuts = np.searchsorted(piece.unit, edges)
            for batch in np.flatnonzero(np.diff(cuts)):
                found[batch].append((piece, slice(cuts[batch], cuts[batch + 1])))
        return list(zip(map(slice, edges[:-1], edges[1:]), found, strict=True))


def gather(spans: Spans) -> np.ndarray:
    """Return (c, n) a copy of one batch's values, in the order of their units."""
    unit = np.concatenate([piece.unit[rows] for piece, rows in spans])
    values = np.concatenate([piece.values[:, rows] for piece, rows in spans], axis=1)
    return values if _is_sorted(unit) else values.take(np.argsort(unit), axis=1)


def load_rows(rows: Pass, request: Request, pool: Executor) -> Table:
    """Read the rows that `summarize` would use."""
    check_source(rows.source, request)
    reads = rows.run(partial(_read, request), joined)
    stretches = [stretch for own, _ in reads for stretch in own]
    losses = [each for _, each in reads]
    if not stretches:
        raise request.no_rows(add_losses(losses))

    levels = unite_levels(request.formula, [each for s in stretches for each in s.levels])
    design = Design(request.formula, levels, request.weights, constants=request.constants)
    units, places = unite([stretch.numbering.index() for stretch in stretches])
    pieces = [piece for stretch in stretches for piece in stretch.pieces]
    numbers = [ours for ours, each in zip(places, stretches, strict=True) for _ in each.pieces]
    list(pool.map(partial(_sort, design), pieces, numbers))
    count = np.zeros(len(units), np.int64)
    for piece in pieces:
        count[piece.unit[0] : piece.unit[-1] + 1] += np.bincount(piece.unit - piece.unit[0])
    return Table(design, units, pieces, count, add_losses(losses, units))
