"""Run one method in this process, which has done nothing else, and measure it.

The job comes on standard input and the outcome leaves on standard output, so that neither data
nor credentials reach a command line or a file.
"""

import os
import pickle
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numba.core.event import install_recorder

from mtl_stream import api
from mtl_stream.errors import ConvergenceWarning, LimitError, MtlError
from mtl_stream.ipd.comparison import Run
from mtl_stream.ipd.estimator import fit_ipd
from mtl_stream.results.fit import Fit
from mtl_stream.sources import open_source
from mtl_stream.stages import Stages

_METHODS: dict[str, Callable[..., Fit]] = {"streamed": api.fit, "ipd": fit_ipd}


@dataclass(frozen=True)
class Job:
    method: str  # "streamed" or "ipd"
    data: Any
    formula: str
    options: dict[str, Any]
    cluster: dict[str, Any] | None = None  # the arguments of a `distributed.Client`


@dataclass(frozen=True)
class Outcome:
    run: Run
    compiled: bool  # some kernel was not yet on disk, so the compiler's cost is in the figures
    warnings: list[tuple[str, type[Warning]]]


def _warm_up(job: Job, options: dict[str, Any]) -> None:
    """Import the data's reader, and load the kernels by fitting a few rows."""
    open_source(job.data, storage_options=options.get("storage_options"))
    unit = np.arange(400) // 20
    x, z, noise = np.random.default_rng(0).standard_normal((3, len(unit)))
    rows = {"unit": unit, "x": x, "z": z, "y": x + 9 * (unit % 2) * z + noise}
    same = {name: options[name] for name in options.keys() & {"method", "penalty", "scheduler"}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        _METHODS[job.method](rows, "y ~ x + (z | unit)", **same)


def perform(job: Job) -> Outcome:
    options, stages = dict(job.options), Stages()
    with ExitStack() as stack:
        if job.cluster:
            from distributed import Client

            options["scheduler"] = stack.enter_context(Client(**job.cluster, set_as_default=False))
        compilations = stack.enter_context(install_recorder("numba:compile"))
        start = time.perf_counter()
        _warm_up(job, options)
        compile_seconds = time.perf_counter() - start
        with warnings.catch_warnings(record=True) as caught, stages.measure("all"):
            fit = _METHODS[job.method](job.data, job.formula, **options)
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
