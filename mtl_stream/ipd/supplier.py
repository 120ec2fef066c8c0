"""The evidence of equations (5) and (6), from all rows in memory."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from mtl_stream.fitting.supplier import Supplier
from mtl_stream.ipd.rows import load_rows
from mtl_stream.ipd.system import form_evidence
from mtl_stream.mixed.basis import Basis
from mtl_stream.mixed.evidence import Evidence
from mtl_stream.model.record import Sample
from mtl_stream.options import pick
from mtl_stream.stages import Stages
from mtl_stream.streaming.passes import Reading, open_pass


class IpdSupplier(Supplier):
    """Loads the rows on this machine's threads."""

    gathering = "weighted system"

    def __init__(self, data: Any, formula: str, reading: Reading) -> None:
        request, stages = reading.request(formula), Stages()
        with open_pass(data, request.roles(), replace(reading, scheduler="threads")) as rows:
            self._threads = rows.plan.threads
            with ThreadPoolExecutor(self._threads) as pool, stages.measure("load"):
                self._table = table = load_rows(rows, request, pool)
        held = sum(piece.values.nbytes + piece.unit.nbytes for piece in table.pieces)
        facts = {
            "bytes_read": held,
            "bytes_kept": held,
            "grid": rows.source.grid(table.design.units),
        }
        super().__init__(pick(Sample, vars(table) | facts), stages)

    def gather(self, basis: Basis | None = None) -> Evidence:
        # BLAS threads under ours would slow the baseline. `compare` gives it a process of its own.
        with threadpool_limits(1, "blas"), ThreadPoolExecutor(self._threads) as pool:
            return form_evidence(self._table, pool, self._threads)
