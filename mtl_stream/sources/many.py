"""Several tables read as one: files, Hive partitions, or a table for each unit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np
from dask.delayed import Delayed, delayed

from mtl_stream.columns.blocks import Block, Coded, Column, Role, Roles, length, take
from mtl_stream.errors import DataError
from mtl_stream.io.location import Location
from mtl_stream.sources.base import Part, Parts, Source, split
from mtl_stream.sources.cells import SCAN_BYTES, Kinds
from mtl_stream.sources.csv_file import CsvSource

UNIT = "unit"

_SAMPLED_TABLES = 16

# Gives a column with one value for each table.
Label = Callable[[Role], Column]


@dataclass(frozen=True)
class Member:
    """One of the tables. A file is opened only by the task that reads it."""

    open: Callable[[], Source]
    shown: str
    location: Location | None = None

    def source(self) -> Source:
        source = self.open()
        source.shown = self.shown
        return source


def _one(column: Column, place: int) -> Column:
    """Return a column's value at `place`, as a column of one row."""
    if not isinstance(column, Coded):
        return column[place : place + 1]
    code = column.codes[place]
    return replace(column, codes=np.array([min(code, 0)], np.int8), values=column.values[code:][:1])


def _labelled(labels: Block, part: Part) -> Iterator[Block]:
    for block in part():
        yield {**block, **take(labels, np.zeros(length(block), np.int8))}


@dataclass(frozen=True)
class _Request:
    """What to read from each table."""

    roles: Roles
    kinds: Kinds

    def parts(self, member: Member, labels: Block, n_parts: int) -> Parts:
        source = member.source()
        source.require(self.roles)
        if isinstance(source, CsvSource):
            source.agreed = self.kinds
        roles = self.roles or {source.table_names()[0]: "copy"}  # something must count the rows
        label = partial(partial, _labelled, labels)
        return [
            delayed(label)(part) if isinstance(part, Delayed) else label(part)
            for part in source.parts(roles, n_parts)
        ]

    def blocks(self, members: Sequence[tuple[Member, Block]]) -> Iterator[Block]:
        for member, labels in members:
            for part in self.parts(member, labels, 1):
                yield from part()


class ManySource(Source):
    """Tables one after another, with `labels` as further columns unless the tables have them."""

    def __init__(self, members: Sequence[Member], labels: Mapping[str, Label]) -> None:
        self._members, self._first = members, members[0].open()
        self.stored = all(member.location for member in members)
        self._labels = {name: labels[name] for name in labels if name not in self._first.names}
        self.names, self.shown = [*self._first.names, *self._labels], members[0].shown

    def table_names(self) -> Sequence[str]:
        # Beside partition keys, file names such as part-0 mean nothing.
        labels = [name for name in self._labels if name != UNIT or len(self._labels) == 1]
        return [*self._first.table_names(), *labels]

    def require_whole(self) -> None:
        for member in self._members[1:]:
            if extra := set(member.open().table_names()) - set(self.table_names()):
                raise DataError(
                    f"{member.shown} has the column {min(extra)!r}, which the first table lacks. "
                    "Add it there, or choose the columns to keep with columns=."
                )

    def _survey(self, roles: Roles) -> Kinds:
        """Return what the columns of text files hold, so that all the files read them alike."""
        if not isinstance(self._first, CsvSource):
            return {}
        ids = {name: role for name, role in roles.items() if role == "id"}
        scan = self._first.location.size() * len(self._members) <= SCAN_BYTES
        sampled = {0, *(span[-1] for span in split(len(self._members), _SAMPLED_TABLES))}
        kinds: Kinds = {}
        for place, member in enumerate(self._members):
            # Once an id is known to be text, no further file can change that.
            open_ids = {n: r for n, r in ids.items() if scan and kinds.get(n, "number") == "number"}
            asked = roles if place in sampled else open_ids
            if asked and isinstance(source := member.source(), CsvSource):
                source.require(asked)
                for name, kind in source.survey(asked, scan=scan).items():
                    if kinds.get(name, "number") == "number":
                        kinds[name] = kind
        return kinds

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        whole = {name: self._labels[name](roles[name]) for name in roles if name in self._labels}
        members = [
            (member, {name: _one(column, place) for name, column in whole.items()})
            for place, member in enumerate(self._members)
        ]
        own = {name: role for name, role in roles.items() if name not in whole}
        request = _Request(own, self._survey(own))
        if len(members) >= n_parts and self.stored:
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
        each = ([m.location] if m.location else m.open().locations() for m in self._members)
        return list(chain.from_iterable(each))
