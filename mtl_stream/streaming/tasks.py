"""The Dask tasks that carry out a tree of steps."""

import threading
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Any, TypeAlias

from dask.delayed import Delayed, delayed

from mtl_stream.columns.blocks import Block, length, slices
from mtl_stream.formula.absorbing import ManyLevelsError
from mtl_stream.formula.terms import parse_formula
from mtl_stream.sources.base import Part
from mtl_stream.streaming import records
from mtl_stream.streaming.shelf import Shelf
from mtl_stream.streaming.steps import Keeper, Step, Work
from mtl_stream.summaries.summaries import Summaries

Progress: TypeAlias = Callable[[int, int], object]  # (done, total)


class Watch:
    """Reports the progress of tasks in this process, and stops them once the pass has failed."""

    def __init__(self, progress: Progress | None, n_rows: int | None) -> None:
        self.progress, self.by_rows = progress, bool(n_rows)
        self.done = self.total = 0
        self.stopped = False
        self.lock = threading.Lock()

    def advance(self, *, rows: int = 0, parts: int = 0) -> None:
        if self.stopped:
            raise InterruptedError
        if self.progress and (step := rows if self.by_rows else parts):
            with self.lock:
                self.done = min(self.done + step, self.total)
                self.progress(self.done, self.total)


@dataclass(frozen=True)
class _Job:
    """What the tasks of one pass share."""

    function: Callable[[Iterator[Block]], Any]
    reduce: Callable[[list[Any]], Any]
    watch: Watch | None
    shelf: Shelf | None
    formula: str

    def _blocks(self, part: Part) -> Iterator[Block]:
        for block in part():
            if self.watch:
                self.watch.advance(rows=length(block))
            yield from slices(block)

    def _result(self, work: Any, kept: bool) -> Any:
        if not isinstance(work, Step):
            return self.function(self._blocks(work))
        if kept and self.shelf and work.key and (found := self.shelf.load(work.key)):
            if "record" in found.attrs:
                return records.from_contents(found)
            theirs = parse_formula(found.attrs["formula"])
            if set(parse_formula(self.formula).further) <= set(theirs.further):
                return Summaries.from_contents(found)
        return self.finish(work, *(self._result(below, kept) for below in work.below))

    def begin(self, work: Work, kept: bool) -> Any:
        """Return the result of `work`. One that was `kept` and is lost is made from below."""
        result = self._result(work, kept)
        if self.watch:
            self.watch.advance(parts=1)
        return result

    def finish(self, step: Step, *results: Any) -> Any:
        """Return the result of `step` from those below it, and keep it if it has a key."""
        if not (self.shelf and step.key):
            return self.reduce(list(results))
        result = results[0] if len(results) == 1 else self.reduce(list(results))
        if step.read:
            step.read.check()
        kept = result.contents() if isinstance(result, Summaries) else records.contents(result)
        self.shelf.save(step.key, *kept)
        return result


class _Call:
    """As `functools.partial`, but Dask does not show the arguments, which can hold credentials."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> None:
        self._call = partial(function, *arguments, **keywords)

    def __call__(self, *computed: Any) -> Any:
        return self._call(*computed)


def _without_restart(call: _Call, *computed: Any) -> Any:
    """Return the need to start again as a result, since a worker would log it as a failure."""
    for result in computed:
        if isinstance(result, ManyLevelsError):
            return result
    try:
        return call(*computed)
    except ManyLevelsError as error:
        return ManyLevelsError(*error.args)


class Graph:
    """The tasks of one pass. `leaves` are those that read rows, or what was kept of them."""

    def __init__(
        self,
        function: Callable[[Iterator[Block]], Any],
        reduce: Callable[[list[Any]], Any],
        watch: Watch | None,
        keeper: Keeper | None,
    ) -> None:
        shelf, formula = (keeper.shelf, keeper.formula) if keeper else (None, "")
        self._job = _Job(function, reduce, watch, shelf, formula)
        self._kept = keeper.kept if keeper else set()
        self._token, self._numbers = uuid.uuid4().hex, count()
        self.leaves: list[Delayed] = []

    def _task(self, verb: str, call: _Call, *inputs: Delayed) -> Delayed:
        number = next(self._numbers)
        if self._job.watch is None:  # on other processes
            call = _Call(_without_restart, call)
        function = delayed(call, name=f"call-{self._token}-{number}", traverse=False)
        return function(*inputs, dask_key_name=(f"{verb}-{self._token}", number))

    def add(self, work: Work) -> Delayed:
        """Return the task that gives the result of `work`."""
        if isinstance(work, Delayed):
            leaf = self._task("map", _Call(self._job.begin, kept=False), work)
        elif isinstance(work, Step) and not self._is_one_task(work):
            finish = _Call(self._job.finish, replace(work, below=()))
            return self._task("reduce", finish, *map(self.add, work.below))
        else:
            kept = isinstance(work, Step) and work.key in self._kept
            leaf = self._task("map", _Call(self._job.begin, work, kept))
        self.leaves.append(leaf)
        return leaf

    def _is_one_task(self, step: Step) -> bool:
        """A part is saved by the task that reads it, so that it is safe as soon as it is done."""
        alone = len(step.below) == 1 and not isinstance(step.below[0], Step | Delayed)
        return step.key is not None and (alone or step.key in self._kept)
