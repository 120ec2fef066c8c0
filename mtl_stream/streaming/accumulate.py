"""Summarise the rows of one task."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

import numpy as np

from mtl_stream.columns.blocks import Block, missing
from mtl_stream.columns.numbering import UnitNumbering, key_type
from mtl_stream.errors import LimitError
from mtl_stream.formula.absorbing import ManyLevelsError, for_levels
from mtl_stream.formula.features import Levels, sort_levels
from mtl_stream.formula.ranking import Tally
from mtl_stream.formula.terms import parse_formula
from mtl_stream.streaming.collecting import Collector
from mtl_stream.streaming.rows import Request, RowReader, Rows
from mtl_stream.streaming.sums import Sums
from mtl_stream.summaries.cells import pivots
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.summaries import Summaries, require_for_units, stored_features

MAX_FRACTIONAL_IDS = 50_000  # more than any real list of coordinates or codes
_ID_BYTES = (80, 250)  # to number and keep an id that is a number, and one that is text


class _Stretch:
    """The sums over consecutive blocks that agree in their levels and their ids' types."""

    def __init__(
        self, request: Request, levels: Levels, dtypes: list[np.dtype], cell_bytes: float
    ) -> None:
        self.request, self.levels, self.dtypes = request, levels, dtypes
        self.features = stored_features(request.formula, levels)
        names, self.cells = parse_formula(request.formula).units, None
        self.units = UnitNumbering(names, dtypes[: len(names)])
        if request.keys:
            kept = pivots(request.formula, self.features, request.clustered)
            self.cells = Collector(request, dtypes[len(names) :], kept, cell_bytes)
        self.sums = Sums([feature.name for feature in self.features], request.weights)
        self.checked = 0  # memory is known to do for this many units

    def finish(self) -> Summaries:
        kept, arrays = self.sums.finish()
        return Summaries(
            formula=self.request.formula,
            weights=self.request.weights,
            levels=self.levels,
            constants=self.request.constants,
            units=self.units.index()[kept],
            clustered=self.request.clustered,
            time=self.request.time,
            cells=self.cells.finish(kept, self.units.size) if self.cells else None,
            **arrays,  # type: ignore[arg-type]
        )


class Accumulator:
    """Turns rows into `Summaries`. `concurrent` of them share this machine's memory.

    Together, their cells may take `cell_bytes`.
    """

    def __init__(self, request: Request, concurrent: int = 1, cell_bytes: float = np.inf) -> None:
        self._request, self._concurrent = request, concurrent
        self._cell_bytes = cell_bytes / concurrent
        self._formula = parse_formula(request.formula)
        self._stretch: _Stretch | None = None
        self._earlier: list[Summaries] = []
        self._tally = Tally()

    def finish(self, reader: RowReader) -> Summaries:
        """Return the summaries of the rows that `reader` gave. `combine` sorts their units."""
        self._close()
        if not self._earlier:
            no_ids = [np.dtype(np.int64) for _ in chain(self._formula.units, *self._request.keys)]
            self._earlier = [_Stretch(self._request, {}, no_ids, 0).finish()]
        result = self._earlier[0]
        levels, losses = self._tally.describe(result.levels), reader.losses(result.units)
        return replace(result, levels=levels, losses=losses, bytes_read=reader.bytes_read)

    def _close(self) -> None:
        if self._stretch is not None:
            parts = [*self._earlier, self._stretch.finish()]
            self._earlier, self._stretch = [combine(parts)] if self._earlier else parts, None

    def add(self, rows: Rows) -> np.ndarray:
        """Add the usable ones of `rows`, and return the places of the others."""
        factors, ids = rows.factors, rows.ids
        stretch, dtypes = self._stretch, [key_type(each) for each in chain(ids, *rows.keys)]
        known = stretch.levels if stretch else {}
        if (
            stretch is None
            or stretch.dtypes != dtypes
            or known.keys() != factors.labels.keys()
            or any(not set(found) <= set(known[node]) for node, found in factors.labels.items())
        ):
            # Only rows that are kept may bring a new level.
            if not (usable := rows.usable()).any():
                return np.arange(len(usable))
            found = {
                node: {*known.get(node, ()), *factors.present(node, usable)}
                for node in factors.labels
            }
            formula, most = self._request.formula, self._request.absorbs
            if most and (wider := for_levels(formula, found, most)) != formula:
                raise ManyLevelsError(wider)
            levels = {node: sort_levels(node, labels) for node, labels in found.items()}
            if stretch is None or (stretch.dtypes, known) != (dtypes, levels):
                self._close()
                stretch = self._stretch = _Stretch(self._request, levels, dtypes, self._cell_bytes)

        self._tally.add(factors, rows.usable)
        units = stretch.units.assign(ids)
        self._check_units(stretch)
        unknown = factors.outside(stretch.levels)
        for column in chain(*rows.keys):
            unknown = unknown | missing(column)
        if unknown.any():
            units[unknown] = -1
        columns = [*map(factors.column, stretch.features[:-1]), rows.net_response()]
        added = stretch.sums.add(units, stretch.units.size, columns, rows.weights)
        if stretch.cells:
            stretch.cells.add(rows, units, stretch.units.size, columns)
        return np.flatnonzero(units < 0) if added < len(units) else units[:0]

    def _check_units(self, stretch: _Stretch) -> None:
        n_units, names = stretch.units.size, self._formula.units
        dtypes = stretch.dtypes[: len(names)]
        if (
            n_units > MAX_FRACTIONAL_IDS
            and [dtype.kind for dtype in dtypes] == ["f"]
            and (stretch.units.index()[:MAX_FRACTIONAL_IDS] % 1 != 0).any()
        ):
            raise LimitError(
                f"The unit {names[0]!r} has more than {MAX_FRACTIONAL_IDS:,} different fractional "
                "values, so it is a measurement and not an id. Put the id after the bar."
            )
        if n_units > stretch.checked:
            ahead = n_units + n_units // 8  # so that few blocks need to ask
            size = stretch.sums.unit_bytes + sum(_ID_BYTES[d.kind == "O"] for d in dtypes)
            needed = (ahead - stretch.sums.n_units) * size * self._concurrent
            require_for_units(needed, names, n_units, len(stretch.features))
            stretch.checked = ahead


def accumulate(
    request: Request, concurrent: int, cell_bytes: float, blocks: Iterable[Block]
) -> Summaries:
    """Return the summaries of `blocks`, for `combine` to add up."""
    reader, accumulator = RowReader(request), Accumulator(request, concurrent, cell_bytes)
    for rows in reader.read(blocks):
        # The kernel passes over unusable rows itself, which saves copying the others.
        if len(places := accumulator.add(rows)):
            reader.drop(rows, places)
    return accumulator.finish(reader)
