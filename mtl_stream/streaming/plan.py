"""Where the tasks of a pass run, and how many there are."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dask
import dask.local
import dask.threaded

from mtl_stream.cores import local_threads, using_threads
from mtl_stream.errors import MtlError
from mtl_stream.extras import import_extra
from mtl_stream.io.location import display

_MIN_TASK_ROWS = 100_000  # below this, another thread costs more than it saves
_TASK_ROWS = 50_000_000  # above this, more tasks even out the load at little cost


@dataclass(frozen=True)
class Plan:
    """Where tasks run: on a cluster if `client` is set, and otherwise on this machine."""

    get: Callable[..., Any]
    threads: int
    client: Any = None

    @property
    def concurrent(self) -> int:
        """The tasks known to share one machine's memory."""
        return 1 if self.client else self.threads

    def n_parts(self, n_rows: int | None) -> int:
        """Return a number of tasks. Each costs time in proportion to the units, so they are few."""
        if n_rows is None or self.client:
            return self.threads * (4 if self.client or self.threads > 1 else 1)
        rounds = min(4, 1 + n_rows // (self.threads * _TASK_ROWS))
        return max(1, min(self.threads * rounds, n_rows // _MIN_TASK_ROWS))


def _connect(address: str) -> Any:
    distributed = import_extra("distributed", extra="cluster", purpose="A cluster")
    try:
        return distributed.Client(address, set_as_default=False)
    except (OSError, ValueError):
        raise MtlError(
            f"No Dask scheduler answers at {display(address)}. Check the address."
        ) from None


@contextmanager
def open_plan(scheduler: Any = None, threads: int | None = None) -> Iterator[Plan]:
    """Yield the plan for a Client, a scheduler's address, or one of Dask's scheduler names.

    By default it is the caller's Client or Dask setting if there is one, and otherwise threads.
    """
    if isinstance(scheduler, str) and ":" in scheduler:
        with _connect(scheduler) as client, open_plan(client, threads) as plan:
            yield plan
        return
    try:
        get = dask.base.get_scheduler(scheduler=scheduler) or dask.threaded.get
    except ValueError:
        raise MtlError(
            f"The scheduler {scheduler!r} is unknown. Give a Client, an address such as "
            "tcp://host:8786, or 'threads'."
        ) from None
    owner = getattr(get, "__self__", None)
    if "distributed" in sys.modules and isinstance(owner, sys.modules["distributed"].Client):
        # A cluster that scales on demand may have no worker yet.
        yield Plan(get, threads or sum(owner.nthreads().values()) or 16, owner)
    else:
        with using_threads(threads):
            yield Plan(get, local_threads(threads))
