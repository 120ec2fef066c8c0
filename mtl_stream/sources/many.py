"""Several tables read as one: files, Hive partitions, or a table for each unit."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
from dask.delayed import Delayed, delayed

from mtl_stream.columns.blocks import Block, Coded, Column, Role, Roles, length, take
from mtl_stream.errors import DataError
from mtl_stream.io.location import Location
from mtl_stream.io.versions import Snapshot, hashed
from mtl_stream.sources.base import Part, Parts, Piece, Source, split
from mtl_stream.sources.cells import SCAN_BYTES, Kinds
from mtl_stream.sources.csv_file import CsvSource

UNIT = "unit"

_SAMPLED_TABLES = 16  # spread over the files, to tell what each column holds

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


def _described(labels: Block) -> list[Any]:
    """Return the values and types of one table's labels."""
    described = []
    for name, column in labels.items():
        values = column.values[: column.codes[0] + 1] if isinstance(column, Coded) else column
        described.append((name, type(column).__name__, values.dtype.str, values.tolist()))
    return described


def _labelled(labels: Block, part: Part) -> Iterator[Block]:
    for block in part():
        yield {**block, **take(labels, np.zeros(length(block), np.int8))}


def _labelled_parts(labels: Block, parts: Callable[[int], Parts], n_parts: int) -> Parts:
    label = partial(partial, _labelled, labels)
    return [delayed(label)(p) if isinstance(p, Delayed) else label(p) for p in parts(n_parts)]


def _itself(source: Source) -> Source:
    return source


@dataclass(frozen=True)
class _Request:
    """What to read from each table."""

    roles: Roles
    kinds: Kinds

    def _open(self, member: Member) -> tuple[Source, Roles]:
        source = member.source()
        source.require(self.roles)
        if isinstance(source, CsvSource):
            source.agreed = self.kinds
        # Something must count the rows.
        return source, self.roles or {source.table_names()[0]: "copy"}

    def parts(self, member: Member, labels: Block, n_parts: int) -> Parts:
        source, roles = self._open(member)
        return _labelled_parts(labels, partial(source.parts, roles), n_parts)

    def inner_pieces(self, member: Member, labels: Block) -> list[Piece]:
        """Return the pieces of a member that is several files."""
        source, roles = self._open(member)
        return [
            Piece(partial(_labelled_parts, labels, parts), (_described(labels), context))
            for parts, context in source.pieces(roles)
        ]

    def blocks(self, members: Sequence[tuple[Member, Block]]) -> Iterator[Block]:
        for member, labels in members:
            for part in self.parts(member, labels, 1):
                yield from part()


def _survey_one(member: Member, roles: Roles, scan: bool) -> Kinds:
    if not isinstance(source := member.source(), CsvSource):
        return {}
    source.require(roles)
    return source.survey(roles, scan=scan)


def _is_on(grid: Mapping[str, np.ndarray], member: Member, unit_columns: Sequence[str]) -> bool:
    other = member.open().grid(unit_columns) or {}
    return all(np.array_equal(axis, other.get(dim, ())) for dim, axis in grid.items())


class ManySource(Source):
    """Tables one after another, with `labels` as further columns unless the tables have them.

    `by_name` says that the labels are only file names, to which any other label is preferred.
    """

    def __init__(
        self, members: Sequence[Member], labels: Mapping[str, Label], by_name: bool = False
    ) -> None:
        self._members, self._inner = list(members), dict[int, ManySource]()
        self._opened = self._find_files()
        self._opened.refuse_repeats()
        self._first = self._members[0].open()
        self.stored = all(member.location for member in members)
        yielded = labels.keys() & getattr(self._first, "_file_names", ())
        own = [name for name in self._first.names if name not in yielded]
        self._labels = {name: labels[name] for name in labels if name not in own}
        self._file_names = list(self._labels) if by_name else []
        self.names, self.shown = [*own, *self._labels], members[0].shown

    def _find_files(self) -> Snapshot:
        """Return the versions of all files. A folder or a glob is listed once, for all passes."""
        stored = {place: m.location for place, m in enumerate(self._members) if m.location}
        found = Snapshot.take(list(stored.values()))
        tables, states = list[Location](), list[Any]()
        for place, table, state in zip(stored, found.tables, found.states, strict=True):
            member = self._members[place]
            if not state and isinstance(inner := member.open(), ManySource):
                self._inner[place] = inner
                self._members[place] = replace(member, open=partial(_itself, inner))
                tables += inner.opened().tables
                states += inner.opened().states
            else:
                tables.append(table)
                states.append(state)
        return Snapshot(tables, states)

    def opened(self) -> Snapshot:
        return self._opened

    def table_names(self) -> Sequence[str]:
        # Beside partition keys, file names such as part-0 mean nothing.
        labels = [name for name in self._labels if name != UNIT or len(self._labels) == 1]
        return [*(n for n in self._first.table_names() if n not in self._labels), *labels]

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
        scan = (self._first.location.size() or 0) * len(self._members) <= SCAN_BYTES
        sampled = {0, *(span[-1] for span in split(len(self._members), _SAMPLED_TABLES))}
        kinds: Kinds = {}
        for place, member in enumerate(self._members):
            # Once an id is known to be text, no further file can change that.
            open_ids = {n: r for n, r in ids.items() if scan and kinds.get(n, "number") == "number"}
            asked = roles if place in sampled else open_ids
            if asked:
                survey = partial(_survey_one, member, asked, scan)
                for name, kind in self.recall(member.location, (asked, scan), survey).items():
                    if kinds.get(name, "number") == "number":
                        kinds[name] = kind
        return kinds

    def _request(self, roles: Roles) -> tuple[_Request, Sequence[tuple[Member, Block]]]:
        """Return what to read from each table, and the tables with their labels."""
        whole = {name: self._labels[name](roles[name]) for name in roles if name in self._labels}
        members = [
            (member, {name: _one(column, place) for name, column in whole.items()})
            for place, member in enumerate(self._members)
        ]
        own = {name: role for name, role in roles.items() if name not in whole}
        return _Request(own, self._survey(own)), members

    def pieces(self, roles: Roles) -> list[Piece]:
        (request, members), pieces = self._request(roles), []
        shared = hashed(request.roles, sorted(request.kinds.items()))
        for place, (member, labels) in enumerate(members):
            if place in self._inner:
                self._inner[place].recall = self.recall
                pieces += request.inner_pieces(member, labels)
            else:
                context = shared, _described(labels)
                pieces.append(Piece(partial(request.parts, member, labels), context))
        return pieces

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        request, members = self._request(roles)
        if len(members) >= n_parts and self.stored:
            spans = split(len(members), n_parts)
            return [partial(request.blocks, members[s.start : s.stop]) for s in spans]
        each = -(-n_parts // len(members))
        return [part for pair in members for part in request.parts(*pair, each)]

    def grid(self, unit_columns: Sequence[str]) -> dict[str, np.ndarray] | None:
        if (grid := self._first.grid(unit_columns)) is None:
            return None
        question = hashed([(dim, axis.dtype.str, axis.tolist()) for dim, axis in grid.items()])
        for member in self._members[1:]:
            answer = partial(_is_on, grid, member, unit_columns)
            if not self.recall(member.location, question, answer):
                return None
        return grid

    def locations(self) -> Sequence[Location]:
        each = ([m.location] if m.location else m.open().locations() for m in self._members)
        return list(chain.from_iterable(each))
