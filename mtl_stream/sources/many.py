"""Several tables read as one: files, Hive partitions, or a table for each unit."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from dask.delayed import Delayed, delayed

from mtl_stream.sources.base import (
    Block,
    Coded,
    Column,
    Part,
    Role,
    Source,
    Verbatim,
    as_text,
    length,
    require,
    roles_of,
    split,
)
from mtl_stream.sources.location import Location, fingerprint_of

UNIT = "unit"

_SAMPLED_TABLES = 16

# Gives a column with one value for each table.
Label = Callable[[Role], Column]


@dataclass(frozen=True)
class Member:
    """One of the tables. A file is opened only by the task that reads it."""

    open: Callable[[], Source]
    shown: str
    place: Location | None = None


def _one(column: Column, place: int) -> Column:
    """Return a column's value at `place`, as a column of one row."""
    if not isinstance(column, Coded):
        return column[place : place + 1]
    code = column.codes[place]
    return replace(column, codes=np.array([min(code, 0)], np.int8), values=column.values[code:][:1])


def _repeat(column: Column, n_rows: int) -> Column:
    if isinstance(column, Coded):
        return replace(column, codes=column.codes.repeat(n_rows))
    return column.repeat(n_rows)


def _completed(part: Part, labels: Block, text_ids: Collection[str]) -> Iterator[Block]:
    for block in part():
        n_rows = length(next(iter(block.values())))
        own = {name: as_text(c) if name in text_ids else c for name, c in block.items()}
        yield own | {name: _repeat(column, n_rows) for name, column in labels.items()}


def _complete(labels: Block, text_ids: Collection[str], part: Part) -> Part:
    return partial(_completed, part, labels, text_ids)


@dataclass(frozen=True)
class _Request:
    """What to read from each table."""

    columns: Sequence[str]
    ids: Collection[str]
    text_ids: Collection[str]

    def parts(self, member: Member, labels: Block, n_parts: int) -> list[Part | Delayed]:
        source = member.open()
        require(self.columns, source.names, member.shown)
        columns = self.columns or source.table_names()[:1]  # something must count the rows
        complete = partial(_complete, labels, self.text_ids)
        return [
            delayed(complete)(part) if isinstance(part, Delayed) else complete(part)
            for part in source.parts(columns, ids=self.ids, n_parts=n_parts)
        ]

    def blocks(self, members: Sequence[tuple[Member, Block]]) -> Iterator[Block]:
        for member, labels in members:
            for part in self.parts(member, labels, 1):
                yield from part()


class ManySource(Source):
    """Tables one after another, with `labels` as further columns unless the tables have them."""

    def __init__(self, members: Sequence[Member], labels: Mapping[str, Label]) -> None:
        self._members, self._first = members, members[0].open()
        self._labels = {name: labels[name] for name in labels if name not in self._first.names}
        self.names = [*self._first.names, *self._labels]

    def table_names(self) -> Sequence[str]:
        # Beside partition keys, file names such as part-0 mean nothing.
        labels = [name for name in self._labels if name != UNIT or len(self._labels) == 1]
        return [*self._first.table_names(), *labels]

    def _sample(self) -> list[Source]:
        spans = split(len(self._members), _SAMPLED_TABLES)
        return [self._first, *(self._members[span[-1]].open() for span in spans)]

    def text_ids(self, ids: Collection[str]) -> set[str]:
        return {name for source in self._sample() for name in source.text_ids(ids)}

    def parts(
        self, columns: Sequence[str], *, ids: Collection[str], n_parts: int
    ) -> list[Part | Delayed]:
        require(columns, self.names, self._members[0].shown)
        roles = roles_of(columns, ids)
        whole = {name: self._labels[name](roles[name]) for name in roles if name in self._labels}
        members = [
            (member, {name: _one(column, place) for name, column in whole.items()})
            for place, member in enumerate(self._members)
        ]
        request = _Request(
            [name for name in roles if name not in whole],
            ids,
            set() if isinstance(ids, Verbatim) else self.text_ids(ids),
        )
        if len(members) >= n_parts and all(member.place for member in self._members):
            spans = split(len(members), n_parts)
            return [partial(request.blocks, members[s.start : s.stop]) for s in spans]
        each = -(-n_parts // len(members))
        return [part for pair in members for part in request.parts(*pair, each)]

    def grid(self, unit_columns: Sequence[str]) -> dict[str, np.ndarray] | None:
        if (grid := self._first.grid(unit_columns)) is None:
            return None
        for member in self._members[1:]:
            other = member.open().grid(unit_columns) or {}
            if not all(np.array_equal(axis, other.get(dim, ())) for dim, axis in grid.items()):
                return None
        return grid

    def locations(self) -> Sequence[Location]:
        return [
            place
            for member in self._members
            for place in ([member.place] if member.place else member.open().locations())
        ]

    def fingerprint(self) -> str | None:
        stored = all(member.place for member in self._members)
        return fingerprint_of(self.locations()) if stored else None
