"""Predictions streamed to a file in bounded memory."""

import os
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import islice
from typing import IO, Any

import dask
import numpy as np
import pyarrow as pa
from dask.delayed import Delayed

from mtl_stream.errors import DataError
from mtl_stream.formula.expressions import parse_filter, select, spelled_columns, take
from mtl_stream.results import tables
from mtl_stream.results.export import distinct_names
from mtl_stream.results.predictor import Predictor
from mtl_stream.sources.base import (
    POSITION,
    Block,
    Coded,
    Column,
    Part,
    Source,
    Verbatim,
    length,
    with_gaps,
)
from mtl_stream.sources.location import Location, locate, refuse_overlap
from mtl_stream.storage import Options, Path
from mtl_stream.streaming.accumulate import slices
from mtl_stream.streaming.plan import require_columns

_PART_ROWS = 1 << 20
_BLOCKS_AHEAD = 12  # of each part; the rest of a longer part is read as it is written

# A block to write, the rows read for it, and those among them of unseen units.
_Step = tuple[Block, int, int]


def _copy(column: Column) -> Column:
    """A source reuses its buffers for the next block."""
    if isinstance(column, Coded):
        return replace(column, codes=column.codes.copy())
    return column.copy()


def _as_value(column: Column) -> Column:
    if not isinstance(column, np.ma.MaskedArray):
        return column
    return with_gaps(column.data, np.ma.getmaskarray(column), "value")


class PredictedRows(Source):
    """The unit's columns, those in `keep`, and the predictions, as a table of one part."""

    def __init__(
        self,
        source: Source,
        predictor: Predictor,
        keep: Sequence[str],
        where: str | None,
        threads: int,
        progress: Any,
    ) -> None:
        self._source, self._predictor = source, predictor
        self._threads, self._progress = threads, progress
        # Data that are persisted on a cluster can be computed only there.
        self._get = dask.base.get_scheduler() or "sync"
        self._where = None if where is None else parse_filter(where)
        keep = [keep] if isinstance(keep, str) else list(keep)
        needed = predictor.columns(source.names) + (self._where.columns() if self._where else [])
        require_columns(source, needed + keep)
        # The cells of a grid come chunk by chunk, so each carries its coordinates.
        axes = list(source.layout(needed + keep) or ())
        units = [name for name in predictor.design.units if name in source.names]
        self._kept = list(dict.fromkeys([*axes, *units, *keep]))
        self._columns = list(dict.fromkeys(needed + self._kept))
        ids = predictor.design.ids | (spelled_columns(self._where) if self._where else set())
        self._ids = ids if ids.issuperset(keep) else Verbatim(frozenset(ids))
        self.names = distinct_names([*self._kept, *predictor.outputs])
        self.counts = {"n_rows": 0, "n_missing": 0, "n_unseen": 0}

    def parts(
        self, columns: Sequence[str], *, ids: Collection[str], n_parts: int
    ) -> list[Part | Delayed]:
        return [self._blocks]

    def locations(self) -> Sequence[Location]:
        return self._source.locations()

    def _steps(self, part: Part | Delayed) -> Iterator[_Step]:
        for whole in (part.compute(scheduler=self._get) if isinstance(part, Delayed) else part)():
            for block in slices(whole):
                n_read = length(block[self._columns[0]])
                values: Block = {name: _as_value(column) for name, column in block.items()}
                if self._where is not None:
                    values = select(self._where, {**values, POSITION: np.arange(n_read)})[0]
                    block = take({n: block[n] for n in self._kept}, values[POSITION])  # type: ignore[arg-type]
                outputs, n_unseen = self._predictor(values)
                columns = [*(_copy(block[name]) for name in self._kept), *outputs]
                yield dict(zip(self.names, columns, strict=True)), n_read, n_unseen

    def _begin(self, part: Part | Delayed) -> tuple[list[_Step], Iterator[_Step]]:
        steps = self._steps(part)
        return list(islice(steps, _BLOCKS_AHEAD)), steps

    def _in_order(self) -> Iterator[_Step]:
        """Yield every part's steps, while threads work on the parts that come next."""
        n_parts = -(-(self._source.n_rows or 1 << 30) // _PART_ROWS)
        parts = iter(self._source.parts(self._columns, ids=self._ids, n_parts=n_parts))
        with ThreadPoolExecutor(self._threads, "mtl_stream") as pool:
            ahead: deque[Future[Any]] = deque()
            while True:
                room = self._threads + 1 - len(ahead)
                ahead.extend(pool.submit(self._begin, part) for part in islice(parts, room))
                if not ahead:
                    return
                for steps in ahead.popleft().result():
                    yield from steps

    def _blocks(self) -> Iterator[Block]:
        done, counts = 0, self.counts
        for block, n_read, n_unseen in self._in_order():
            predictions = block[self.names[len(self._kept)]]
            counts["n_rows"] += length(predictions)
            counts["n_missing"] += int(np.count_nonzero(np.isnan(predictions)))  # type: ignore[arg-type]
            counts["n_unseen"] += n_unseen
            done += n_read
            if self._progress:
                self._progress(done, self._source.n_rows)
            if length(predictions):
                yield block
        if not counts["n_rows"]:
            reason = f"none passes the filter {self._where.text!r}" if done and self._where else ""
            raise DataError(f"There are no rows to predict: {reason or 'the data are empty'}.")

    def _batches(self) -> Iterator[pa.RecordBatch]:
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

    def write(
        self, out: Path | IO[bytes], *, overwrite: bool, storage_options: Options
    ) -> dict[str, int]:
        """Write the table, and return the counts of its rows."""
        options: dict[str, Any] = {"overwrite": overwrite, "storage_options": storage_options}
        if not isinstance(out, str | os.PathLike):
            tables.write_csv(self._batches(), out)
        elif tables.table_format(out, (".csv", ".csv.gz", ".parquet", ".zarr")) == ".zarr":
            from mtl_stream.streaming.convert import convert

            convert(self, out, **options)
        else:
            refuse_overlap(locate(out, storage_options), self.locations())
            tables.write_table(self._batches(), out, **options)
        return self.counts
