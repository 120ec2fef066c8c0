"""A pass: a function mapped over the parts of a source with Dask, and its results reduced."""

import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, TypeAlias, TypeVar

import dask.local
import dask.threaded
from dask.delayed import Delayed, delayed

from mtl_stream.columns.blocks import Block, Roles, length, slices
from mtl_stream.errors import FormulaError, MtlError
from mtl_stream.io.location import PathLike
from mtl_stream.options import pick
from mtl_stream.sources.base import Opening, Part, Source
from mtl_stream.sources.opening import open_source
from mtl_stream.streaming.checkpoint import Checkpoint
from mtl_stream.streaming.plan import Plan, open_plan
from mtl_stream.streaming.rows import Request

Result = TypeVar("Result")
Progress: TypeAlias = Callable[[int, int], object]  # (done, total)

_FAN_IN = 4
_IN_PROCESS = (dask.threaded.get, dask.local.get_sync)
_PART_ROWS = 1 << 20  # of the parts of an ordered pass
_BLOCKS_AHEAD = 12  # of each of those; the rest of a longer part is read as it is used


@dataclass(frozen=True, repr=False)
class Reading(Opening):
    """The user's choices of how to read the rows, checked. `summarize` describes them."""

    weights: str | None = None
    where: str | None = None
    checkpoint: PathLike | None = None
    cache: PathLike | None = None
    scheduler: Any = None
    threads: int | None = None
    progress: Progress | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.weights, str | None):
            kind = type(self.weights).__name__
            raise FormulaError(f"weights is the name of a column, not a {kind}.")
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise MtlError(f"threads must be a whole number from 1 up, not {self.threads!r}.")

    def request(self, formula: str) -> Request:
        return Request(formula, self.weights, self.where)

    def open(self, data: Any) -> Source:
        return open_source(data, pick(Opening, vars(self)))


class _Task:
    """Calls `function` on a part's blocks. Its repr hides the part, which can hold credentials."""

    def __init__(self, function: Callable[..., Any], part: Part | None, watch: Any) -> None:
        self.function, self.part, self.watch = function, part, watch

    def __call__(self, computed: Any = None) -> Any:
        def blocks() -> Iterator[Block]:
            for block in (computed if self.part is None else self.part)():
                if self.watch:
                    self.watch.advance(rows=length(block))
                yield from slices(block)

        result = self.function(blocks())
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


class Pass:
    """The columns of a source that `roles` names, ready to be read any number of times."""

    def __init__(self, source: Source, roles: Roles, plan: Plan, progress: Progress | None) -> None:
        self.source, self.roles, self.plan, self.progress = source, roles, plan, progress
        self.count = 0  # of the passes made

    def run(
        self,
        function: Callable[[Iterator[Block]], Result],
        reduce: Callable[[list[Result]], Result],
        checkpoint: Checkpoint | None = None,
    ) -> Result:
        """Return the reduction, as a tree, of `function` over each part's blocks.

        `reduce` gets neighbouring results in order, and runs at least once. Without parts,
        `function` runs once on no blocks. Progress counts rows, or else parts.
        """
        plan, progress, n_rows = self.plan, self.progress, self.source.n_rows
        n_parts = checkpoint.n_parts if checkpoint else plan.n_parts(n_rows)
        parts = self.source.parts(self.roles, n_parts) or [().__iter__]
        watch = _Watch(progress, n_rows, len(parts))
        shared, token = watch if plan.get in _IN_PROCESS else None, uuid.uuid4().hex
        leaves = []
        for number, part in enumerate(parts):
            lazy, own = isinstance(part, Delayed), function
            if checkpoint:
                own = partial(checkpoint.resume, function, f"{number}-of-{len(parts)}")  # type: ignore[arg-type,assignment]
            task = _Task(own, None if lazy else part, shared)
            call = delayed(task, name=f"read-{token}-{number}", traverse=False)
            leaves.append(call(*[part] * lazy, dask_key_name=(f"map-{token}", number)))
        level = leaves
        while level is leaves or len(level) > 1:
            groups = (level[start : start + _FAN_IN] for start in range(0, len(level), _FAN_IN))
            level = [delayed(reduce, pure=False)(group) for group in groups]

        self.count += 1
        if plan.client and progress:
            return _compute_on_cluster(plan.client, level[0], leaves, progress)
        if progress:
            progress(0, watch.total)
        with ThreadPoolExecutor(plan.threads, "mtl_stream") as pool:
            options = {"pool": pool} if plan.get is dask.threaded.get else {}
            try:
                result = level[0].compute(scheduler=plan.get, **options)
            finally:
                watch.stopped = True
        if progress and watch.done < watch.total:
            progress(watch.total, watch.total)
        return result

    def in_order(self, function: Callable[[Block], Result]) -> Iterator[Result]:
        """Yield `function` of each block, while this machine's threads work on those to come."""
        # Data that are persisted on a cluster can be computed only there.
        get, n_rows, done = dask.base.get_scheduler() or "sync", self.source.n_rows, 0

        def begin(part: Any) -> Iterator[tuple[Result, int]]:
            blocks = (part.compute(scheduler=get) if isinstance(part, Delayed) else part)()
            results = ((function(b), length(b)) for block in blocks for b in slices(block))
            return chain(list(islice(results, _BLOCKS_AHEAD)), results)

        parts = iter(self.source.parts(self.roles, -(-(n_rows or 1 << 30) // _PART_ROWS)))
        with ThreadPoolExecutor(self.plan.threads, "mtl_stream") as pool:
            first = islice(parts, self.plan.threads + 1)
            ahead: deque[Future[Any]] = deque(pool.submit(begin, part) for part in first)
            while ahead:
                for result, n_read in ahead.popleft().result():
                    done += n_read
                    if self.progress:
                        self.progress(done, n_rows)  # type: ignore[arg-type]
                    yield result
                ahead.extend(pool.submit(begin, part) for part in islice(parts, 1))


def joined(lists: list[list[Result]]) -> list[Result]:
    """The reduction that keeps every result, in order."""
    return list(chain.from_iterable(lists))


def _compute_on_cluster(
    client: Any, root: Delayed, leaves: list[Delayed], progress: Progress
) -> Any:
    from distributed import as_completed

    # `id` stands for a task's end, so that its result is not fetched.
    result, *ends = client.compute([root, *map(delayed(id, pure=False), leaves)])
    try:
        progress(0, len(ends))
        for done, _ in enumerate(as_completed(ends, loop=client.loop, with_results=True), 1):
            progress(done, len(ends))
        return result.result()
    finally:
        client.cancel([result, *ends])


@contextmanager
def open_pass(data: Any, roles: Roles, reading: Reading) -> Iterator[Pass]:
    """Yield the pass over `data`, which must have the columns in `roles`."""
    source = reading.open(data)
    source.require(roles, FormulaError)
    with open_plan(reading.scheduler, reading.threads) as plan:
        yield Pass(source, roles, plan, reading.progress)
