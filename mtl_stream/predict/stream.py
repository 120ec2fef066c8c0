"""Predictions streamed to a file in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO

import numpy as np
import pyarrow as pa

from mtl_stream.columns.blocks import (
    Block,
    Coded,
    Column,
    Roles,
    copied,
    length,
    missing,
    take,
    with_gaps,
)
from mtl_stream.errors import DataError, FormulaError
from mtl_stream.formula.expressions import parse_filter, select, spelled_columns
from mtl_stream.formula.syntax import Node
from mtl_stream.io.location import Location, refuse_overlap
from mtl_stream.io.tables import distinct_names, table_format, write_csv, write_table
from mtl_stream.predict.predictor import Predictor
from mtl_stream.sources.base import POSITION, Parts, Source
from mtl_stream.sources.convert import write_store
from mtl_stream.streaming.passes import Pass, Reading, open_pass


def _as_value(column: Column) -> Column:
    if not isinstance(column, np.ma.MaskedArray):
        return column
    return with_gaps(column.data, np.ma.getmaskarray(column), "value")


class _PredictedRows(Source):
    """The columns `kept` and the predictions, as a table of one part."""

    def __init__(
        self, rows: Pass, predictor: Predictor, kept: list[str], where: Node | None
    ) -> None:
        self._rows, self._predictor, self._kept, self._where = rows, predictor, kept, where
        self.names = distinct_names([*kept, *predictor.outputs])
        self.counts = {"n_rows": 0, "n_missing": 0, "n_unseen": 0}

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        return [self._blocks]

    def _predict(self, block: Block) -> tuple[Block, int]:
        """Return the block to write, and how many of its rows are of unseen units."""
        values: Block = {name: _as_value(column) for name, column in block.items()}
        block = {name: block[name] for name in self._kept}
        if self._where is not None:
            values = select(self._where, {**values, POSITION: np.arange(length(values))})[0]
            block = take(block, values[POSITION])  # type: ignore[arg-type]
        outputs, n_unseen = self._predictor(values)
        return dict(zip(self.names, [*copied(block).values(), *outputs], strict=True)), n_unseen

    def _blocks(self) -> Iterator[Block]:
        counts, reason = self.counts, "the data are empty"
        for block, n_unseen in self._rows.in_order(self._predict):
            counts["n_rows"] += length(block)
            counts["n_missing"] += int(
                np.count_nonzero(missing(block[self.names[len(self._kept)]]))
            )
            counts["n_unseen"] += n_unseen
            if length(block):
                yield block
            elif self._where:
                reason = f"none passes the filter {self._where.text!r}"
        if not counts["n_rows"]:
            raise DataError(f"There are no rows to predict: {reason}.")

    def batches(self) -> Iterator[pa.RecordBatch]:
        levels: dict[str, tuple[np.ndarray, pa.Array]] = {}

        def to_arrow(name: str, column: Column) -> pa.Array:
            if not isinstance(column, Coded):
                return pa.array(column, from_pandas=not np.ma.isMaskedArray(column))
            if name not in levels or levels[name][0] is not column.values:
                text = pa.string() if column.values.dtype.kind == "O" else None
                levels[name] = column.values, pa.array(column.values, text)
            codes = pa.array(column.codes, mask=column.codes < 0)
            return pa.DictionaryArray.from_arrays(codes, levels[name][1])

        for block in self._blocks():
            yield pa.record_batch({name: to_arrow(name, column) for name, column in block.items()})


def write_predictions(
    source: Source,
    predictor: Predictor,
    keep: Sequence[str],
    reading: Reading,
    target: Location | IO[bytes],
    overwrite: bool,
) -> dict[str, int]:
    """Write the unit's columns, those in `keep` and the predictions; return the counts of rows."""
    where = None if reading.where is None else parse_filter(reading.where)
    keep = [keep] if isinstance(keep, str) else list(keep)
    needed = [*predictor.roles(source.names), *(where.columns() if where else ()), *keep]
    source.require(needed, FormulaError)
    # The cells of a grid come chunk by chunk, so each carries its coordinates.
    units = [name for name in predictor.design.units if name in source.names]
    kept = list(dict.fromkeys([*(source.layout(needed) or ()), *units, *keep]))
    ids = predictor.design.ids | (spelled_columns(where) if where else set())
    roles: Roles = {
        n: "id" if n in ids else "copy" if n in keep else "value" for n in needed + kept
    }
    with open_pass(source, roles, replace(reading, scheduler="threads")) as rows:
        table = _PredictedRows(rows, predictor, kept, where)
        if not isinstance(target, Location):
            write_csv(table.batches(), target)
            return table.counts
        refuse_overlap(target, source.locations())
        if table_format(target, (".csv", ".csv.gz", ".parquet", ".zarr")) == ".zarr":
            write_store(table, dict.fromkeys(table.names, "copy"), target, overwrite)
        else:
            write_table(table.batches(), target, overwrite=overwrite)
    return table.counts
