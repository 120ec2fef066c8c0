"""Start a fresh interpreter for one job, and watch its memory and that of its workers."""

import os
import pickle
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace
from typing import Any

import cloudpickle
import psutil

from mtl_stream.comparison.child import Job, Outcome
from mtl_stream.errors import DataError, MtlError

# Unlike multiprocessing, this does not run the caller's script again, so it needs no main guard.
_PROGRAM = "from mtl_stream.comparison.child import main; main()"
_INTERVAL = 0.1  # seconds between looks at the memory


def _own_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def _resident_bytes(pid: int, client: Any) -> int:
    """Return the memory of a process, of all that it has started, and of a cluster's workers."""
    total = 0 if client is None else sum(client.run(_own_bytes, on_error="ignore").values())
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        for each in (process, *process.children(recursive=True)):
            total += each.memory_info().rss
    return total


def _send(job: Job, pipe: Any) -> None:
    try:
        cloudpickle.dump(job, pipe)
    except BrokenPipeError:
        pass  # the reply, or the exit status, tells why
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise DataError(
            f"The data or an option cannot be sent to another process ({error}). Write the data "
            "to a store with convert, and compare on its path."
        ) from None


def _attempt(job: Job, client: Any) -> Outcome:
    command, pipe, peak = [sys.executable, "-P", "-c", _PROGRAM], subprocess.PIPE, 0
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe, env=environment) as child:
        try:
            _send(job, child.stdin)
            while True:
                with suppress(subprocess.TimeoutExpired):
                    reply, printed = child.communicate(timeout=_INTERVAL)
                    break
                peak = max(peak, _resident_bytes(child.pid, client))
        except BaseException:
            child.kill()
            with suppress(OSError):
                child.stdin.close()  # type: ignore[union-attr]
            raise
    if child.returncode or not reply:
        last = printed.decode(errors="replace").strip().rpartition("\n")[2]
        raise MtlError(
            f"The process of the {job.method} method ended with status {child.returncode}. "
            + (last or "If memory ran out, compare on some of the rows (where).")
        )
    outcome = pickle.loads(reply)
    if isinstance(outcome, MtlError):
        raise outcome
    return replace(outcome, run=replace(outcome.run, peak_bytes=max(peak, outcome.run.peak_bytes)))


def run_apart(job: Job, client: Any = None) -> Outcome:
    """Return the outcome of `job`. A process that had to compile is replaced by a second."""
    first = _attempt(job, client)
    if not first.compiled:
        return first
    # The compiler keeps its memory, and may have run inside the timed part.
    second = _attempt(job, client)
    extra = max(first.run.seconds - second.run.seconds, 0.0)
    run = replace(second.run, compile_seconds=first.run.compile_seconds + extra)
    return replace(second, run=run)
