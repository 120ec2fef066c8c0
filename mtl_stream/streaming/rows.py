"""The one reader of usable rows: it filters blocks, evaluates them and counts what it drops."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mtl_stream.columns.blocks import Block, Coded, Column, Role, length, take
from mtl_stream.errors import DataError
from mtl_stream.formula.design import total_offset
from mtl_stream.formula.expressions import (
    evaluate_numbers,
    operate,
    parse_filter,
    select,
    spelled_columns,
)
from mtl_stream.formula.features import Factors
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import parse_formula

_REMEDY = "Make it missing, or leave those rows out with a row filter (where)."


def unusable_value(name: str | None) -> DataError:
    return DataError(f"{name!r} has an infinite or undefined value, as log(0) gives. {_REMEDY}")


def unusable_weights(name: str | None) -> DataError:
    return DataError(f"The weights in {name!r} include a negative or infinite value. {_REMEDY}")


@dataclass(frozen=True)
class Request:
    """Which rows a model uses, and how."""

    formula: str
    weights: str | None = None
    where: str | None = None

    def roles(self) -> dict[str, Role]:
        """Return the columns to read, and how."""
        formula = parse_formula(self.formula)
        names, ids = formula.columns() + [self.weights or ""] * bool(self.weights), formula.ids
        if self.where is not None:
            where = parse_filter(self.where)
            names, ids = names + where.columns(), ids | spelled_columns(where)
        outcome = [
            n for node in (formula.response, formula.failures) if node for n in node.columns()
        ]
        return {n: "id" if n in ids else "response" if n in outcome else "value" for n in names}

    def no_rows(self, n_dropped: int) -> DataError:
        if n_dropped:
            return DataError(
                f"There are no rows to use: all {n_dropped:,} have a missing value or zero weight. "
                f"Look for an empty column among {', '.join(self.roles())}."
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

    def usable(self) -> np.ndarray:
        """Return which rows lack no value, and have some weight."""
        others = (column for column in (self.y, self.weights, self.offset) if column is not None)
        complete = ~self.factors.incomplete(*self.ids, *others)
        return complete if self.weights is None else complete & (self.weights != 0)

    def net_response(self) -> np.ndarray:
        """Return y less any offset."""
        return self.y if self.offset is None else operate("-", self.y, self.offset, Node("-"))


class RowReader:
    """Reads the blocks of one task. Unless `categories` names them, the data decide which are."""

    def __init__(self, request: Request, categories: Collection[Node] | None = None) -> None:
        self.request, self.formula = request, parse_formula(request.formula)
        self._where = None if request.where is None else parse_filter(request.where)
        self._categories = categories
        self.n_dropped = self.bytes_read = 0

    def response(self, block: Block) -> np.ndarray:
        return evaluate_numbers(self.formula.response, block)

    def evaluate(self, block: Block) -> Rows:
        formula, name = self.formula, self.request.weights
        factors, ids = Factors(formula, block, self._categories), [block[u] for u in formula.units]
        weights = None if name is None else evaluate_numbers(Node("column", value=name), block)
        return Rows(
            block, factors, ids, self.response(block), weights, total_offset(formula, block)
        )

    def filtered(self, blocks: Iterable[Block]) -> Iterator[Block]:
        """Yield the rows that pass the filter."""
        for block in blocks:
            for column in block.values():
                self.bytes_read += (column.codes if isinstance(column, Coded) else column).nbytes
            if self._where is not None:
                block, undecided = select(self._where, block)
                self.n_dropped += undecided
            if length(block):
                yield block

    def drop(self, rows: Rows) -> np.ndarray:
        """Count the rows that cannot be used, and return which can."""
        usable = rows.usable()
        self.n_dropped += len(usable) - int(np.count_nonzero(usable))
        return usable

    def usable(self, blocks: Iterable[Block]) -> Iterator[Rows]:
        """Yield the rows that pass the filter and can be used."""
        for rows in map(self.evaluate, self.filtered(blocks)):
            if (usable := self.drop(rows)).any():
                yield rows if usable.all() else self.evaluate(take(rows.block, usable))
