"""Run one method in this process, which has done nothing else, and measure it.

The job comes on standard input and the outcome leaves on standard output, so that neither data
nor credentials reach a command line or a file.
"""

import os
import pickle
import sys
import time
import warnings
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numba.core.event import install_recorder

from mtl_stream import api
from mtl_stream.api import Fit
from mtl_stream.comparison.result import Run
from mtl_stream.errors import ConvergenceWarning, LimitError, MtlError
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.options import FitOptions
from mtl_stream.ipd.supplier import IpdSupplier
from mtl_stream.stages import Stages
from mtl_stream.streaming.passes import Reading


@dataclass(frozen=True)
class Job:
    method: str  # "streamed" or "ipd"
    data: Any
    formula: str
    reading: Reading
    options: FitOptions
    cluster: dict[str, Any] | None = None  # the arguments of a `distributed.Client`

    def fit(self) -> Fit:
        if self.method == "streamed":
            return api.fit_rows(self.data, self.formula, "gaussian", self.reading, self.options)
        reading = replace(self.reading, trusting=not self.options.inspects)
        supplier = IpdSupplier(self.data, self.formula, reading)
        return Fit.of(fit_model(supplier, self.options))


@dataclass(frozen=True)
class Outcome:
    run: Run
    compiled: bool  # some kernel was not yet on disk, so the compiler's cost is in the figures
    warnings: list[tuple[str, type[Warning]]]


def _warm_up(job: Job) -> None:
    """Import the data's reader, and load the kernels by fitting a few rows."""
    job.reading.open(job.data)
    unit = np.arange(400) // 20
    x, z, noise = np.random.default_rng(0).standard_normal((3, len(unit)))
    rows = {"unit": unit, "x": x, "z": z, "y": x + 9 * (unit % 2) * z + noise}
    reading = Reading(scheduler=job.reading.scheduler)
    options = FitOptions(job.options.penalty, job.options.method)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        Job(job.method, rows, "y ~ x + (z | unit)", reading, options).fit()


def perform(job: Job) -> Outcome:
    stages = Stages()
    with ExitStack() as stack:
        if job.cluster:
            from distributed import Client

            client = stack.enter_context(Client(**job.cluster, set_as_default=False))
            job = replace(job, reading=replace(job.reading, scheduler=client))
        compilations = stack.enter_context(install_recorder("numba:compile"))
        start = time.perf_counter()
        _warm_up(job)
        compile_seconds = time.perf_counter() - start
        with warnings.catch_warnings(record=True) as caught, stages.measure("all"):
            fit = job.fit()
    whole = stages.records["all"]
    peak = max(record["peak_bytes"] for record in (whole, *fit.stages.values()))
    return Outcome(
        Run(fit, whole["seconds"], int(peak), compile_seconds),
        bool(compilations.buffer),
        [(str(each.message), each.category) for each in caught],
    )


def main() -> None:
    # Whatever a library prints must stay out of the reply.
    reply = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    outcome: Outcome | MtlError
    try:
        outcome = perform(pickle.load(sys.stdin.buffer))
    except MtlError as error:
        outcome = error
    except MemoryError:
        outcome = LimitError("Memory ran out. Compare on some of the rows (where).")
    except Exception as error:
        outcome = MtlError(f"The fit failed in its own process. {type(error).__name__}: {error}")
    with suppress(BrokenPipeError), reply:
        pickle.dump(outcome, reply, pickle.HIGHEST_PROTOCOL)
