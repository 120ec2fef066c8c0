"""The evidence of equations (5) and (6), from all rows in memory."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from mtl_stream.blas import one_blas_thread
from mtl_stream.fitting.supplier import Supplier
from mtl_stream.formula.design import Aliases
from mtl_stream.ipd.rows import load_rows
from mtl_stream.ipd.system import form_evidence, form_moments
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.model.record import Sample
from mtl_stream.options import pick
from mtl_stream.stages import Stages
from mtl_stream.streaming.passes import Reading, open_model
from mtl_stream.streaming.rows import Fences
from mtl_stream.summaries.moments import Moments


class IpdSupplier(Supplier):
    """Loads the rows on this machine's threads."""

    gathering = "weighted system"

    def __init__(self, data: Any, formula: str, reading: Reading) -> None:
        self._data, self._reading = data, replace(reading, scheduler="threads")
        self._formula, self.stages = formula, Stages()
        self._dropped: Aliases = {}
        super().__init__(self.reread(()), self.stages)

    def reread(self, fences: Fences) -> Sample:
        self._table: Any = None  # so that the rows are never held twice
        self._moments: Moments | None = None
        with open_model(self._data, self._formula, self._reading) as (rows, request):
            self._threads = rows.plan.threads
            with ThreadPoolExecutor(self._threads) as pool, self.stages.measure("load"):
                table = load_rows(rows, replace(request, fences=fences), pool)
        self._table = table = table.without(self._dropped)
        held = sum(piece.values.nbytes + piece.unit.nbytes for piece in table.pieces)
        facts = {
            "bytes_read": held,
            "bytes_kept": held,
            "n_passes": rows.count,
            "grid": rows.source.grid(table.design.units),
        }
        self.sample = pick(Sample, vars(table) | facts)
        return self.sample

    def drop(self, aliases: Aliases) -> None:
        super().drop(aliases)
        self._table, self._moments = self._table.without(aliases), None
        self._dropped = self.sample.design.aliases

    @contextmanager
    def _pool(self) -> Iterator[ThreadPoolExecutor]:
        # BLAS threads under ours would slow the baseline. `compare` gives it a process of its own.
        with one_blas_thread(), ThreadPoolExecutor(self._threads) as pool:
            yield pool

    def moments(self) -> Moments:
        if self._moments is None:
            with self._pool() as pool:
                self._moments = form_moments(self._table, pool)
        return self._moments

    def plain_moments(self) -> Moments | None:
        return self._moments

    def gather(self, basis: Basis | None = None) -> Evidence:
        with self._pool() as pool:
            return form_evidence(self._table, pool, self._threads)
