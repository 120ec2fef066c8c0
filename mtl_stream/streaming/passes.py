"""A pass: a function mapped over the parts of a source with Dask, and its results reduced."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any, TypeVar

import dask.local
import dask.threaded
from dask.delayed import Delayed, delayed

from mtl_stream import __version__
from mtl_stream.columns.blocks import Block, Roles, length, slices
from mtl_stream.errors import FormulaError, MtlError, StoreError
from mtl_stream.formula.absorbing import ManyLevelsError, unabsorbed
from mtl_stream.formula.bases import Constants
from mtl_stream.formula.categories import content, is_category
from mtl_stream.formula.syntax import column
from mtl_stream.formula.terms import parse_formula, without_dot
from mtl_stream.io.location import PathLike, locate, refuse_overlap
from mtl_stream.io.versions import ChangedError, Snapshot, hashed
from mtl_stream.options import pick
from mtl_stream.sources.base import Opening, Source, reading_errors
from mtl_stream.sources.opening import open_source
from mtl_stream.streaming.cache import Cache
from mtl_stream.streaming.checkpoint import Checkpoint
from mtl_stream.streaming.plan import Plan, open_plan
from mtl_stream.streaming.rows import Request
from mtl_stream.streaming.steps import Keeper, Step, grouped
from mtl_stream.streaming.tasks import Graph, Watch
from mtl_stream.streaming.tasks import Progress as Progress
from mtl_stream.streaming.whole_columns import settled

Result = TypeVar("Result")

_IN_PROCESS = (dask.threaded.get, dask.local.get_sync)
_PART_ROWS = 1 << 20  # of the parts of an ordered pass
_BLOCKS_AHEAD = 12  # of each of those; the rest of a longer part is read as it is used


@dataclass(frozen=True, repr=False)
class Reading(Opening):
    """The user's choices of how to read the rows, checked. `summarize` describes them."""

    weights: str | None = None
    where: str | None = None
    clustered: str | Sequence[str] | None = None
    time: str | None = None
    checkpoint: PathLike | None = None
    cache: PathLike | None = None
    scheduler: Any = None
    threads: int | None = None
    progress: Progress | None = None
    trusting: bool = False  # no value is wild; a fit's options decide this

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in self.given("weights", "time"):
            if not isinstance(value := getattr(self, name), str):
                raise FormulaError(f"{name} is the name of a column, not a {type(value).__name__}.")
        if self.time and self.clustered:
            raise MtlError(
                "clustered cannot go with time, whose errors allow for drift and for shocks that "
                "all units share. Leave clustered out."
            )
        if self.threads is not None and (not isinstance(self.threads, int) or self.threads < 1):
            raise MtlError(f"threads must be a whole number from 1 up, not {self.threads!r}.")
        if self.clustered is not None and not (
            0 < len(self.clusters) <= 2 and all(isinstance(name, str) for name in self.clusters)
        ):
            raise MtlError(
                f"clustered is the name of a column, or a list of two, not {self.clustered!r}. "
                "For errors by unit, call coef_table(clustered=True)."
            )
        if self.cache is not None and self.checkpoint is not None:
            raise MtlError("A cache resumes a pass too, file by file. Leave checkpoint out.")

    @property
    def clusters(self) -> tuple[str, ...]:
        names: Any = self.clustered or ()
        return tuple(dict.fromkeys(names)) if isinstance(names, list | tuple) else (names,)

    def given(self, *names: str) -> list[str]:
        """Return those of the options `names` that the user gave."""
        return [name for name in names if getattr(self, name) is not None]

    def request(self, formula: str) -> Request:
        parsed = parse_formula(formula)
        factors = [each.key for each in parsed.further]
        factors += [(content(t[0]),) for t in parsed.common if len(t) == 1 and is_category(t[0])]
        if self.time == "" or self.time in parsed.response.columns():
            raise FormulaError(f"time={self.time!r} must name a column other than the response.")
        if self.time and (self.time in parsed.units or (column(self.time),) in factors):
            raise FormulaError(
                f"time={self.time!r} gives each period an effect already, and cannot also be the "
                "unit or a factor. Drop that part of the formula."
            )
        return Request(formula, self.weights, self.where, clustered=self.clusters, time=self.time)

    def open(self, data: Any) -> Source:
        return open_source(data, pick(Opening, vars(self)))


class Pass:
    """The columns of a source that `roles` names, ready to be read any number of times.

    Every reading ends with a check that the files are still those of `snapshot`.
    """

    def __init__(
        self,
        source: Source,
        roles: Roles,
        plan: Plan,
        progress: Progress | None,
        snapshot: Snapshot,
        keeper: Keeper | None = None,
    ) -> None:
        self.source, self.roles, self.plan, self.progress = source, roles, plan, progress
        self.snapshot, self._keeper = snapshot, keeper
        self.count = 0  # of the passes made

    def run(
        self,
        function: Callable[[Iterator[Block]], Result],
        reduce: Callable[[list[Result]], Result],
        arguments: Any = None,
    ) -> Result:
        """Return the reduction, as a tree, of `function` over each part's blocks.

        `reduce` runs at least once, on neighbouring results in order unless there is a cache.
        Without parts, `function` runs once on no blocks. Progress counts rows, or else parts.
        A checkpoint tells several passes apart by their `arguments`.
        """
        keeper = self._keeper
        if arguments is not None and isinstance(keeper, Checkpoint):
            keeper = keeper.of_pass(arguments)
        try:
            with self.snapshot.unchanged(), reading_errors():
                result = self._compute(function, reduce, keeper)
        except ChangedError:
            if keeper:
                keeper.data_changed()
            raise
        if isinstance(result, ManyLevelsError):
            raise result
        if keeper:
            keeper.succeeded()
        return result

    def _compute(
        self, function: Callable[..., Any], reduce: Callable[..., Any], keeper: Keeper | None
    ) -> Any:
        plan, progress, n_rows = self.plan, self.progress, self.source.n_rows
        work = keeper.steps(plan) if keeper else self.source.parts(self.roles, plan.n_parts(n_rows))
        watch = Watch(progress, n_rows)
        graph = Graph(function, reduce, watch if plan.get in _IN_PROCESS else None, keeper)
        root = graph.add(Step(grouped(work)))
        watch.total = n_rows or len(graph.leaves)

        self.count += 1
        if plan.client and progress:
            return _compute_on_cluster(plan.client, root, graph.leaves, progress)
        if progress:
            progress(0, watch.total)
        with ThreadPoolExecutor(plan.threads, "mtl_stream") as pool:
            options = {"pool": pool} if plan.get is dask.threaded.get else {}
            try:
                result = root.compute(scheduler=plan.get, **options)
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
        with (
            self.snapshot.unchanged(),
            reading_errors(),
            ThreadPoolExecutor(self.plan.threads, "mtl_stream") as pool,
        ):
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
    from distributed import as_completed, get_worker, worker_client

    try:
        get_worker()
    except ValueError:
        waiting: Any = nullcontext()
    else:  # we are a task ourselves, and must free our thread for those that we wait for
        waiting = worker_client()
    # `id` stands for a task's end, so that its result is not fetched.
    result, *ends = client.compute([root, *map(delayed(id, pure=False), leaves)])
    try:
        with waiting:
            progress(0, len(ends))
            for done, _ in enumerate(as_completed(ends, loop=client.loop, with_results=True), 1):
                progress(done, len(ends))
            return result.result()
    finally:
        client.cancel([result, *ends])


def _keeper(
    source: Source, roles: Roles, snapshot: Snapshot, reading: Reading, request: Request
) -> Keeper:
    [kind] = reading.given("cache", "checkpoint")
    if not source.stored:
        raise StoreError(
            f"A {kind} needs data given by path or URL, so that a change to them is noticed. "
            f"Pass the path, or leave the {kind} out."
        )
    folder = locate(getattr(reading, kind), reading.storage_options)
    # Inside a store, what is kept would count as a change to the data.
    pairs = zip(snapshot.tables, snapshot.states, strict=True)
    refuse_overlap(folder, (table for table, state in pairs if table.path not in state))
    snapshot.require_lasting(kind)
    options = sorted((reading.read_options or {}).items()), reading.absent_chunks
    # The data decide what is absorbed, and the constants, so those are no part of the model's name.
    named = replace(request, formula=unabsorbed(request.formula), constants={})
    trusting = reading.trusting and bool(parse_formula(request.formula).unsettled)
    model = hashed(__version__, named, options, trusting)
    keeper = (
        Cache(folder, source, roles, model, snapshot)
        if kind == "cache"
        else Checkpoint(folder, source, roles, model, snapshot.token())
    )
    keeper.formula = request.formula
    return keeper


@contextmanager
def open_pass(
    data: Any, roles: Roles, reading: Reading, summarised: Request | None = None
) -> Iterator[Pass]:
    """Yield the pass over `data`, which must have the columns in `roles`.

    One that is for a request, which is `summarised`, uses the cache or the checkpoint of `reading`.
    """
    source = reading.open(data)
    source.require(roles, FormulaError)
    kept = summarised if reading.given("cache", "checkpoint") else None
    snapshot = source.snapshot(roles, lasting=kept is not None)
    keeper = _keeper(source, roles, snapshot, reading, kept) if kept else None
    with open_plan(reading.scheduler, reading.threads) as plan:
        yield Pass(source, roles, plan, reading.progress, snapshot, keeper)


@contextmanager
def open_model(
    data: Any,
    formula: str,
    reading: Reading,
    constants: Constants | None = None,
    *,
    summarised: bool = False,
) -> Iterator[tuple[Pass, Request]]:
    """Yield the pass over the columns of `data` that a formula needs, and the request for it.

    Without the `constants` of a fit, any that the formula needs are read from the rows first.
    """
    reading.request(formula).roles()  # a mistake in the formula shows before any file is opened
    source = reading.open(data)
    request = reading.request(without_dot(formula, source.names, reading.weights, reading.time))
    calls = [] if constants else parse_formula(request.formula).unsettled
    if calls and summarised and reading.cache is not None:
        raise MtlError(
            f"A cache cannot serve {calls[0].text}: a new file would change its constants, and "
            "so every file's summaries. Leave the cache out, or write them out, as in "
            "ns(x, knots = c(2, 5), Boundary.knots = c(0, 9)), scale(x, 50, 10) or "
            "poly(x, 2, raw = TRUE)."
        )
    request = replace(request, constants=constants or {})
    with open_pass(source, request.roles(), reading, request if summarised else None) as rows:
        if calls:
            first = Pass(source, rows.roles, rows.plan, rows.progress, rows.snapshot)
            request = settled(first.run, request, trusting=reading.trusting)
            rows.count = first.count
        yield rows, request
