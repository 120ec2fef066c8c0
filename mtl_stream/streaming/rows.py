"""The one reader of usable rows: it filters blocks, evaluates them and counts what it drops."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Block, Coded, Column, Role, length, missing, rearranged, take
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.columns.numbering import UnitNumbering, key_type
from mtl_stream.errors import DataError
from mtl_stream.formula.bases import Constants, row_wise
from mtl_stream.formula.design import total_offset
from mtl_stream.formula.expressions import (
    evaluate,
    evaluate_numbers,
    operate,
    parse_filter,
    select,
    spelled_columns,
)
from mtl_stream.formula.features import Factors, Feature, Levels
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import Key, parse_formula
from mtl_stream.summaries.census import MISSING, NO_WEIGHT, WILD, Losses, add_losses

_MOST_VALUES = 1 << 24  # of the design's columns at once, which bounds a task's temporary memory
_REMEDY = "Make it missing, or leave those rows out with a row filter (where)."


def unusable_value(name: str | None) -> DataError:
    return DataError(f"{name!r} has an infinite or undefined value, as log(0) gives. {_REMEDY}")


def unusable_weights(name: str | None) -> DataError:
    return DataError(f"The weights in {name!r} include a negative or infinite value. {_REMEDY}")


class Bounds(NamedTuple):
    """Rows of `units` are wild where a feature, or for None the response, is outside these."""

    feature: Feature | None
    units: pd.Index
    low: float
    high: float


Fences: TypeAlias = tuple[Bounds, ...]
# Expressions, each with a value that makes a row wild in any unit.
Codes: TypeAlias = tuple[tuple[Node, float], ...]


@dataclass(frozen=True)
class Request:
    """Which rows a model uses, and how."""

    formula: str
    weights: str | None = None
    where: str | None = None
    fences: Fences = ()
    codes: Codes = ()
    constants: Constants = field(default_factory=dict)
    clustered: tuple[str, ...] = ()
    time: str | None = None
    absorbs: int = 0  # if not 0, a category of more levels than this is a `ManyLevelsError`

    @property
    def keys(self) -> list[Key]:
        return parse_formula(self.formula).keys(self.clustered, self.time)

    def roles(self) -> dict[str, Role]:
        """Return the columns to read, and how."""
        formula = parse_formula(self.formula)
        names, ids = formula.columns() + [self.weights or ""] * bool(self.weights), formula.ids
        names, ids = (
            [*names, *self.clustered, *filter(None, [self.time])],
            ids | set(self.clustered),
        )
        if self.where is not None:
            where = parse_filter(self.where)
            names, ids = names + where.columns(), ids | spelled_columns(where)
        return {n: "id" if n in ids else "value" for n in names}

    def no_rows(self, losses: Losses) -> DataError:
        if losses.n_rows:
            return DataError(
                f"There are no rows to use: all {losses.n_rows:,} have a missing value or zero "
                f"weight ({losses.causes()})."
            )
        if self.where:
            return DataError(f"There are no rows to use: none passes the filter {self.where!r}.")
        return DataError("The data have no rows. Check the path, or the step that made them.")


@dataclass(frozen=True)
class Rows:
    """A block with the formula evaluated on it. Each array is (rows,), and NaN is missing."""

    block: Block
    factors: Factors
    ids: list[Column]  # the unit's columns
    y: np.ndarray
    weights: np.ndarray | None
    offset: np.ndarray | None
    keys: list[list[Column]]  # the columns of each of the request's keys

    def usable(self) -> np.ndarray:
        """Return which rows lack no value, and have some weight."""
        others = (column for column in (self.y, self.weights, self.offset) if column is not None)
        complete = ~self.factors.incomplete(*self.ids, *others, *chain(*self.keys))
        return complete if self.weights is None else complete & (self.weights != 0)

    def net_response(self) -> np.ndarray:
        """Return y less any offset."""
        return self.y if self.offset is None else operate("-", self.y, self.offset, Node("-"))


class RowReader:
    """Reads the blocks of one task. Without `categories`, the data decide which factors are."""

    def __init__(self, request: Request, categories: Levels | None = None) -> None:
        self.request, self.formula = request, parse_formula(request.formula)
        self._where = None if request.where is None else parse_filter(request.where)
        self._categories, self._keys = categories, request.keys
        self._finders = [UnitFinder(bounds.units) for bounds in request.fences]
        self.bytes_read = self._n_dropped = 0
        self._counts: Counter[tuple[str, str]] = Counter()
        self._losers: dict[tuple[np.dtype, ...], UnitNumbering] = {}  # by the types of their ids

    @property
    def outcome(self) -> Node:
        """The expression that gives the response."""
        return row_wise(self.formula.response, self.request.constants)

    def response(self, block: Block) -> np.ndarray:
        return evaluate_numbers(self.outcome, block)

    def evaluate(self, block: Block) -> Rows:
        formula, name = self.formula, self.request.weights
        factors = Factors(formula, block, self._categories, self.request.constants)
        ids = [block[u] for u in formula.units]
        weights = None if name is None else evaluate_numbers(Node("column", value=name), block)
        keys = [[evaluate(node, block) for node in key] for key in self._keys]
        y, offset = self.response(block), total_offset(formula, block)
        return Rows(block, factors, ids, y, weights, offset, keys)

    def filtered(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yield the rows that pass the filter, and hold none of the request's codes."""
        for block in blocks:
            for column in block.values():
                self.bytes_read += (column.codes if isinstance(column, Coded) else column).nbytes
            if self._where is not None:
                whole, (block, undecided) = block, select(self._where, block)
                if len(undecided):
                    self._count(whole, undecided, self._where.columns())
            for node, value in self.request.codes:
                if length(block) and (wild := evaluate_numbers(node, block) == value).any():
                    self._count(block, np.flatnonzero(wild), [])
                    self._counts[node.name, WILD] += int(np.count_nonzero(wild))
                    block = take(block, ~wild)
            if length(block):
                yield block

    def read(self, blocks: Iterable[Block]) -> Iterator[Rows]:
        """Yield the rows that pass the filter, usable or not."""
        for rows in map(self.evaluate, self.filtered(blocks)):
            step = _MOST_VALUES // (1 + rows.factors.width(self.formula.terms))
            for start in range(0, n_rows := len(rows.y), step):
                piece = slice(start, start + step)
                yield self._tame(rows if n_rows <= step else self.evaluate(take(rows.block, piece)))

    def measured(self, rows: Rows) -> np.ndarray:
        """Return the response that `Bounds` are of."""
        return rows.net_response()

    def _tame(self, rows: Rows) -> Rows:
        """Drop and count the rows that are outside the request's fences."""
        if not self.request.fences:
            return rows
        usable, wild = rows.usable(), np.zeros(len(rows.y), bool)
        for (feature, units, low, high), finder in zip(
            self.request.fences, self._finders, strict=True
        ):
            values = self.measured(rows) if feature is None else rows.factors.column(feature)
            if len(places := np.flatnonzero(((values < low) | (values > high)) & usable)):
                places = places[
                    finder([rearranged(ids, itemgetter(places)) for ids in rows.ids]) < len(units)
                ]
                self._counts[(feature or self.formula.response).name, WILD] += len(places)
                wild[places] = True
        if not wild.any():
            return rows
        self._count(rows.block, np.flatnonzero(wild), [])
        return self.evaluate(take(rows.block, ~wild))

    def usable(self, blocks: Iterable[Block]) -> Iterator[Rows]:
        """Yield the rows that pass the filter and can be used."""
        for rows in self.read(blocks):
            if (usable := rows.usable()).all():
                yield rows
                continue
            self.drop(rows, np.flatnonzero(~usable))
            if usable.any():
                yield self.evaluate(take(rows.block, usable))

    def drop(self, rows: Rows, places: np.ndarray) -> None:
        """Count the rows at `places`, which cannot be used."""
        formula, weights = self.formula, self.request.weights
        # A column that only `is.na` asks about is never the cause.
        terms = [each for each in formula.factors if not each.calls("is.na", "isna")]
        nodes = [formula.response, formula.failures, *terms, *formula.offsets, *chain(*self._keys)]
        names = [name for node in nodes if node for name in node.columns()]
        self._count(rows.block, places, [*names, *formula.units, *[weights or ""] * bool(weights)])
        if rows.weights is not None and (n := int(np.count_nonzero(rows.weights[places] == 0))):
            self._counts[weights or formula.response.name, NO_WEIGHT] += n

    def _count(self, block: Block, places: np.ndarray, suspects: list[str]) -> None:
        self._n_dropped += len(places)
        lost = take({name: block[name] for name in (*suspects, *self.formula.units)}, places)
        for name in dict.fromkeys(suspects):
            if n := int(np.count_nonzero(missing(lost[name]))):
                self._counts[name, MISSING] += n
        ids = [lost[name] for name in self.formula.units]
        if (dtypes := tuple(map(key_type, ids))) not in self._losers:
            self._losers[dtypes] = UnitNumbering(self.formula.units, dtypes)
        self._losers[dtypes].assign(ids)

    def losses(self, kept: pd.Index | None = None) -> Losses:
        """Return what was dropped. Any unit that lost a row counts as lost, unless it is `kept`."""
        units = [Losses(units=each.index()) for each in self._losers.values()]
        return add_losses([Losses(self._n_dropped, self._counts), *units], kept)
