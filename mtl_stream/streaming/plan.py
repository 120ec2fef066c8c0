"""Map a function over the parts of a source with Dask, and reduce the results as a tree."""

import sys
import threading
import uuid
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import dask
import dask.local
import dask.system
import dask.threaded
from dask.delayed import Delayed, delayed

from mtl_stream.errors import FormulaError, MtlError, suggest
from mtl_stream.extras import import_extra
from mtl_stream.sources.base import Block, Part, Source, length
from mtl_stream.storage import display

Result = TypeVar("Result")
Progress: TypeAlias = Callable[[int, int], object]  # (done, total)

_FAN_IN = 4
_MIN_TASK_ROWS = 100_000  # below this, another thread costs more than it saves
_TASK_ROWS = 50_000_000  # above this, more tasks even out the load at little cost
_IN_PROCESS = (dask.threaded.get, dask.local.get_sync)


def require_columns(source: Source, columns: Sequence[str]) -> None:
    """Refuse a column that `source` lacks, and offer the nearest."""
    for name in columns:
        if name not in source.names:
            hint = suggest(str(name), map(str, source.names))
            raise FormulaError(f"The data have no column {name!r}. {hint}")


class _Task:
    """Calls `function(number, blocks)`. Its repr hides the part, which can hold credentials."""

    def __init__(self, function: Callable[..., Any], number: int, part: Part | None, watch: Any):
        self.function, self.number, self.part, self.watch = function, number, part, watch

    def __call__(self, computed: Any = None) -> Any:
        def blocks() -> Iterator[Block]:
            for block in (computed if self.part is None else self.part)():
                if self.watch:
                    self.watch.advance(rows=length(next(iter(block.values()))))
                yield block

        result = self.function(self.number, blocks())
        if self.watch:
            self.watch.advance(parts=1)
        return result


class _Watch:
    """Reports the progress of tasks in this process, and stops them once the pass has failed."""

    def __init__(self, progress: Progress | None, n_rows: int | None, n_parts: int) -> None:
        self.progress, self.by_rows = progress, bool(n_rows)
        self.done, self.total = 0, n_rows or n_parts
        self.stopped = False
        self.lock = threading.Lock()

    def advance(self, *, rows: int = 0, parts: int = 0) -> None:
        if self.stopped:
            raise InterruptedError
        if self.progress and (step := rows if self.by_rows else parts):
            with self.lock:
                self.done = min(self.done + step, self.total)
                self.progress(self.done, self.total)


def _finished(_: object) -> None:
    """Stands for a task's end, so that the caller can wait for it without fetching its result."""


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

    def split(
        self,
        source: Source,
        columns: Sequence[str],
        *,
        ids: Collection[str],
        n_parts: int | None = None,
    ) -> list[Part | Delayed]:
        """Return the parts of `source`, in order."""
        require_columns(source, columns)
        return source.parts(columns, ids=ids, n_parts=n_parts or self.n_parts(source.n_rows))

    def map_reduce(
        self,
        function: Callable[[int, Iterator[Block]], Result],
        reduce: Callable[[list[Result]], Result],
        parts: Sequence[Part | Delayed],
        *,
        n_rows: int | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Return the reduction of `function(number, blocks)` over `parts`.

        `reduce` gets neighbouring results in order, and runs at least once. Without parts,
        `function` runs once on no blocks. `progress` counts rows, or else parts.
        """
        parts = parts or [().__iter__]
        watch = _Watch(progress, n_rows, len(parts))
        shared, token = watch if self.get in _IN_PROCESS else None, uuid.uuid4().hex
        leaves = []
        for number, part in enumerate(parts):
            lazy = isinstance(part, Delayed)
            task = _Task(function, number, None if lazy else part, shared)
            call = delayed(task, name=f"read-{token}-{number}", traverse=False)
            leaves.append(call(*[part] * lazy, dask_key_name=(f"map-{token}", number)))
        level = leaves
        while level is leaves or len(level) > 1:
            groups = (level[start : start + _FAN_IN] for start in range(0, len(level), _FAN_IN))
            level = [delayed(reduce, pure=False)(group) for group in groups]

        if self.client and progress:
            return self._compute_on_cluster(level[0], leaves, progress)
        if progress:
            progress(0, watch.total)
        with ThreadPoolExecutor(self.threads, "mtl_stream") as pool:
            options = {"pool": pool} if self.get is dask.threaded.get else {}
            try:
                result = level[0].compute(scheduler=self.get, **options)
            finally:
                watch.stopped = True
        if progress and watch.done < watch.total:
            progress(watch.total, watch.total)
        return result

    def _compute_on_cluster(self, root: Delayed, leaves: list[Delayed], progress: Progress) -> Any:
        from distributed import as_completed

        ends = [delayed(_finished, pure=False)(leaf) for leaf in leaves]
        result, *futures = self.client.compute([root, *ends])
        try:
            progress(0, len(futures))
            for done, _ in enumerate(
                as_completed(futures, loop=self.client.loop, with_results=True), 1
            ):
                progress(done, len(futures))
            return result.result()
        finally:
            self.client.cancel([result, *futures])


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
    if threads is not None and (not isinstance(threads, int) or threads < 1):
        raise MtlError(f"threads must be a whole number from 1 up, not {threads!r}.")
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
        yield Plan(get, threads or dask.config.get("num_workers", None) or dask.system.CPU_COUNT)
