"""Summarise the blocks of one task."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mtl_stream.errors import FormulaError, LimitError
from mtl_stream.formula.design import total_offset
from mtl_stream.formula.expressions import (
    evaluate_numbers,
    operate,
    parse_filter,
    select,
    spelled_columns,
    take,
)
from mtl_stream.formula.features import Factors, Levels, sort_levels
from mtl_stream.formula.numbering import UnitNumbering, key_type
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import parse_formula
from mtl_stream.sources.base import Block, Coded, PassIds, length
from mtl_stream.streaming.sums import Sums
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.summaries import (
    Summaries,
    memory_budget,
    stored_features,
    too_many_units,
)

MAX_FRACTIONAL_IDS = 50_000
_BLOCK_ROWS = 1 << 18  # bounds the temporary columns, however large a source's blocks are


class CrowdedError(LimitError):
    """The units fit in memory, but not once for each of this many threads."""


@dataclass(frozen=True)
class Request:
    """What a pass computes."""

    formula: str
    weights: str | None = None
    where: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.weights, str | None):
            kind = type(self.weights).__name__
            raise FormulaError(f"weights is the name of a column, not a {kind}.")

    def columns(self) -> list[str]:
        """Return the columns to read."""
        names = parse_formula(self.formula).columns()
        names += [] if self.weights is None else [self.weights]
        names += [] if self.where is None else parse_filter(self.where).columns()
        return list(dict.fromkeys(names))

    def ids(self) -> PassIds:
        """Return those to read as identities."""
        spelled = set() if self.where is None else spelled_columns(parse_filter(self.where))
        formula = parse_formula(self.formula)
        ids, outcome = PassIds(formula.ids | spelled), (formula.response, formula.failures)
        ids.responses = [name for node in outcome if node for name in node.columns()]
        return ids


def slices(block: Block) -> Iterator[Block]:
    """Cut a block into pieces of bounded size."""
    n_rows = length(next(iter(block.values())))
    for start in range(0, n_rows, _BLOCK_ROWS):
        yield block if n_rows <= _BLOCK_ROWS else take(block, slice(start, start + _BLOCK_ROWS))


class _Stretch:
    """The sums over consecutive blocks that agree in their levels and their ids' types."""

    def __init__(self, request: Request, levels: Levels, dtypes: list[np.dtype]) -> None:
        self.request, self.levels, self.dtypes = request, levels, dtypes
        self.features = stored_features(request.formula, levels)
        self.units = UnitNumbering(parse_formula(request.formula).units, dtypes)
        self.sums = Sums([feature.name for feature in self.features], request.weights)

    def finish(self) -> Summaries:
        kept, arrays = self.sums.finish()
        return Summaries(
            formula=self.request.formula,
            weights=self.request.weights,
            levels=self.levels,
            units=self.units.index()[kept],
            **arrays,  # type: ignore[arg-type]
        )


class Accumulator:
    """Turns blocks into `Summaries`. `concurrent` of them share this machine's memory."""

    def __init__(self, request: Request, concurrent: int = 1) -> None:
        self._request, self._concurrent = request, concurrent
        self._formula = parse_formula(request.formula)
        self._where = None if request.where is None else parse_filter(request.where)
        self._budget = memory_budget()
        self._stretch: _Stretch | None = None
        self._earlier: list[Summaries] = []
        self._n_dropped = self._bytes_read = 0

    def add(self, block: Block) -> None:
        for column in block.values():
            self._bytes_read += (column.codes if isinstance(column, Coded) else column).nbytes
        for piece in slices(block):
            if self._where is not None:
                piece, undecided = select(self._where, piece)
                self._n_dropped += undecided
            if n_rows := length(piece[self._formula.units[0]]):
                self._n_dropped += n_rows - self._add(piece)

    def finish(self) -> Summaries:
        """Return the summaries of the blocks added. `combine` sorts their units."""
        self._close()
        empty, c = np.zeros(0), len(self._formula.terms) + 1
        result = (
            self._earlier[0]
            if self._earlier
            else Summaries(
                formula=self._request.formula,
                weights=self._request.weights,
                units=pd.Index([]),
                count=np.zeros(0, np.int64),
                weight=empty,
                mean=empty.reshape(0, c),
                cross=empty.reshape(0, c * (c + 1) // 2),
            )
        )
        return replace(result, n_dropped=self._n_dropped, bytes_read=self._bytes_read)

    def _close(self) -> None:
        if self._stretch is not None:
            parts = [*self._earlier, self._stretch.finish()]
            self._earlier, self._stretch = [combine(parts)] if self._earlier else parts, None

    def _add(self, block: Block) -> int:
        """Add the complete rows of `block`, and return their number."""
        formula, name = self._formula, self._request.weights
        factors = Factors(formula, block)
        ids = [block[unit] for unit in formula.units]
        weights = None if name is None else evaluate_numbers(Node("column", value=name), block)
        response = evaluate_numbers(formula.response, block)
        if (offset := total_offset(formula, block)) is not None:
            response = operate("-", response, offset, formula.response)

        stretch, dtypes = self._stretch, [key_type(column) for column in ids]
        known = stretch.levels if stretch else {}
        if (
            stretch is None
            or stretch.dtypes != dtypes
            or known.keys() != factors.labels.keys()
            or any(not set(found) <= set(known[node]) for node, found in factors.labels.items())
        ):
            # Only rows that are kept may bring a new level.
            rows = ~factors.incomplete(response, *ids)
            if weights is not None:
                rows &= (weights != 0) & ~np.isnan(weights)
            if not rows.any():
                return 0
            levels = {
                node: sort_levels(node, [*known.get(node, ()), *factors.present(node, rows)])
                for node in factors.labels
            }
            if stretch is None or (stretch.dtypes, known) != (dtypes, levels):
                self._close()
                stretch = self._stretch = _Stretch(self._request, levels, dtypes)

        units = stretch.units.assign(ids)
        self._check_units(stretch)
        if (unknown := factors.outside(stretch.levels)).any():
            units[unknown] = -1
        columns = [*map(factors.column, stretch.features[:-1]), response]
        return stretch.sums.add(units, stretch.units.size, columns, weights)

    def _check_units(self, stretch: _Stretch) -> None:
        n_units, names = stretch.units.size, self._formula.units
        if (
            n_units > MAX_FRACTIONAL_IDS
            and [dtype.kind for dtype in stretch.dtypes] == ["f"]
            and (stretch.units.index()[:MAX_FRACTIONAL_IDS] % 1 != 0).any()
        ):
            raise LimitError(
                f"The unit {names[0]!r} has more than {MAX_FRACTIONAL_IDS:,} different fractional "
                "values, so it is a measurement and not an id. Put the id after the bar."
            )
        needed = n_units * stretch.sums.unit_bytes
        if needed * self._concurrent > self._budget:
            error = too_many_units(names, n_units, len(stretch.features))
            raise error if needed > self._budget else CrowdedError(*error.args)


def accumulate(request: Request, blocks: Iterable[Block], concurrent: int = 1) -> Summaries:
    """Return the summaries of `blocks`, for `combine` to add up."""
    accumulator = Accumulator(request, concurrent)
    for block in blocks:
        accumulator.add(block)
    return accumulator.finish()
