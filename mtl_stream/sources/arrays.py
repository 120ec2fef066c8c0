"""Variables over named dimensions, read as a table with one row for each cell.

The cells are cut into tiles that follow the stored chunks. Variables of fewer dimensions are
broadcast over each tile.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np

from mtl_stream.columns.blocks import (
    Block,
    Coded,
    Column,
    ModelDates,
    Numerals,
    Ordered,
    Role,
    Roles,
    decoded,
    rows_across,
)
from mtl_stream.errors import DataError
from mtl_stream.sources.base import POSITION, Parts, Source, split
from mtl_stream.sources.cells import CellError, numbers_of
from mtl_stream.sources.cf import decode

BOUNDS = ("bounds", "climatology")  # attributes that name a variable of cell bounds
MAX_FEATURE_ARRAY_WIDTH = 256  # a longer axis is one of a grid, and no list of features
_MOST_BLOCKS = 4  # a tile of up to this many blocks' rows is read whole, to spare copies

Region: TypeAlias = tuple[slice, ...]
Reader: TypeAlias = Callable[[Region], np.ndarray]  # gives a region's stored values


@dataclass(frozen=True, eq=False)
class Variable(ABC):
    """An array with named dimensions."""

    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    chunks: tuple[int, ...] | None  # None where any region is cheap to read
    attrs: Mapping[str, Any]  # CF attributes that are still to be applied
    levels: "Variable | None" = field(default=None, kw_only=True)  # what its codes stand for

    @abstractmethod
    def reader(self) -> Reader:
        """Return a function that reads regions, for one thread."""

    def decode(self, stored: np.ndarray, role: Role) -> Column:
        """Return the column for flat stored values."""
        if self.levels is None:
            column = decode(stored, self.attrs, self.name, role)
        else:
            column = (Ordered if self.attrs.get("ordered") else Coded)(stored, self._levels)
        if (calendar := self.attrs.get("model_calendar")) and isinstance(column, Coded):
            return ModelDates(column.codes, column.values, calendar)
        if not self.attrs.get("numerals") or role == "id" or not isinstance(column, Coded):
            return column
        if role == "copy":
            return Numerals(column.codes, column.values)
        try:
            return numbers_of(column.values)[column.codes]
        except CellError as error:
            raise DataError(
                f"Column {self.name!r} holds numbers and {error}. Mend it and convert it again, "
                f"or use factor({self.name}) if it is a category."
            ) from None

    @cached_property
    def _levels(self) -> np.ndarray:
        assert self.levels is not None
        return self.levels.whole()

    def whole(self) -> np.ndarray:
        """Return all the values, decoded and flat."""
        stored = self.reader()(tuple(slice(0, size) for size in self.shape))
        return decoded(self.decode(np.array(stored).reshape(-1), "id"))

    def within(self, bounds: Mapping[str, slice]) -> "Variable":
        """Return what a worker needs of this variable to read regions inside `bounds`."""
        return self


@dataclass(frozen=True, eq=False)
class Counting(Variable):
    """The places 0, 1, 2 ... along a dimension that has no coordinate."""

    def reader(self) -> Reader:
        return lambda region: np.arange(region[0].start, region[0].stop)


@dataclass(frozen=True)
class Field:
    """A column: a variable, or one slice of a feature array."""

    variable: Variable
    fixed: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def dims(self) -> tuple[str, ...]:
        return tuple(dim for dim in self.variable.dims if dim not in self.fixed)

    def region(self, tile: Mapping[str, slice]) -> Region:
        if self.fixed:
            tile = {**tile, **{dim: slice(place, place + 1) for dim, place in self.fixed.items()}}
        return tuple(map(tile.__getitem__, self.variable.dims))


@dataclass(frozen=True)
class Tiling:
    """Equal tiles over the cells, numbered in C order."""

    sizes: Mapping[str, int]
    steps: Mapping[str, int]

    @property
    def counts(self) -> list[int]:
        return [-(-size // self.steps[dim]) for dim, size in self.sizes.items()]

    def tile(self, number: int) -> dict[str, slice]:
        tile = {}
        for dim, count in zip(reversed(list(self.sizes)), reversed(self.counts), strict=True):
            number, place = divmod(number, count)
            step = self.steps[dim]
            tile[dim] = slice(place * step, min((place + 1) * step, self.sizes[dim]))
        return {dim: tile[dim] for dim in self.sizes}


def tiling_of(fields: Collection[Field], sizes: Mapping[str, int]) -> Tiling:
    """Return tiles of whole chunks of the largest variables, with at least a block's rows."""
    rows = rows_across(len(fields))
    variables = [item.variable for item in fields if len(item.dims) == len(sizes)]
    chunkings = [dict(zip(v.dims, v.chunks, strict=True)) for v in variables if v.chunks]
    steps = {dim: max((chunks[dim] for chunks in chunkings), default=1) for dim in sizes}
    volumes = [math.prod(chunks[dim] for dim in sizes) for chunks in chunkings]
    if chunkings and math.prod(steps.values()) > 4 * max(*volumes, _MOST_BLOCKS * rows):
        # Chunks that lie across each other have the whole array as their common tile.
        steps = {dim: chunkings[int(np.argmax(volumes))][dim] for dim in sizes}
    for dim in reversed(list(sizes)):
        more = max(1, rows // math.prod(steps.values()))
        steps[dim] = max(1, min(steps[dim] * more, sizes[dim]))
    return Tiling(sizes, steps)


def _spread(column: Any, item: Field, tile: Mapping[str, slice], shape: list[int]) -> Any:
    """Broadcast a variable's flat values over a tile of `shape`."""
    if item.dims == tuple(tile):
        return column
    if isinstance(column, Coded):
        return replace(column, codes=_spread(column.codes, item, tile, shape))
    if np.ma.isMaskedArray(column):
        halves = (np.ma.getdata(column), np.ma.getmaskarray(column))
        return np.ma.MaskedArray(*(_spread(half, item, tile, shape) for half in halves))
    own = column.reshape([tile[dim].stop - tile[dim].start for dim in item.dims])
    own = own.transpose([item.dims.index(dim) for dim in tile if dim in item.dims])
    own = own[tuple(slice(None) if dim in item.dims else None for dim in tile)]
    return np.broadcast_to(own, shape).flatten()


def _slabs(tile: dict[str, slice], rows: int) -> Iterator[dict[str, slice]]:
    """Cut a tile that is too large for one block of `rows` along its leading dimensions."""
    cells = math.prod(span.stop - span.start for span in tile.values())
    if cells <= _MOST_BLOCKS * rows:
        yield tile
        return
    dim, span = next((dim, span) for dim, span in tile.items() if span.stop - span.start > 1)
    step = max(1, 2 * rows * (span.stop - span.start) // cells)
    for start in range(span.start, span.stop, step):
        yield from _slabs(tile | {dim: slice(start, min(start + step, span.stop))}, rows)


def read_tiles(
    fields: Mapping[str, Field], roles: Roles, tiling: Tiling, numbers: range
) -> Iterator[Block]:
    """Yield the rows of the tiles `numbers`."""
    readers = {item.variable: item.variable.reader() for item in fields.values()}
    rows = rows_across(len(fields))
    for tile in (slab for number in numbers for slab in _slabs(tiling.tile(number), rows)):
        shape = [span.stop - span.start for span in tile.values()]
        block = {}
        for name, item in fields.items():
            stored = readers[item.variable](item.region(tile))
            # The slices of a feature array share one reader, and so one buffer.
            flat = stored.flatten() if item.fixed else stored.reshape(-1)
            column = item.variable.decode(flat, roles[name])
            block[name] = _spread(column, item, tile, shape)
        if POSITION in roles:
            places = np.ix_(*(np.arange(span.start, span.stop) for span in tile.values()))
            block[POSITION] = np.ravel_multi_index(places, list(tiling.sizes.values())).ravel()
        yield block


class ArraySource(Source):
    """Variables that share dimensions. The dimensions are columns too."""

    def __init__(self, variables: Sequence[Variable], shown: str) -> None:
        self.shown = shown
        self._variables = {variable.name: variable for variable in variables}
        # CF bounds give the edges of each cell along an axis, in the units of that axis.
        self._bounds = {
            name: {key: axis.attrs[key] for key in ("units", "calendar") if key in axis.attrs}
            for axis in variables
            for name in (str(axis.attrs.get(key)) for key in BOUNDS)
            if name in self._variables
        }
        for name, units in self._bounds.items():
            bounds = self._variables[name]
            self._variables[name] = replace(bounds, attrs={**units, **bounds.attrs})
        self._sizes: dict[str, int] = {}
        for variable in variables:
            for dim, size in zip(variable.dims, variable.shape, strict=True):
                self._sizes.setdefault(dim, size)
        self._fields = {name: Field(variable) for name, variable in self._variables.items()}
        self._slices: dict[str, list[str]] = {}
        for variable in self._variables.values():
            self._add_slices(variable)
        for dim, size in self._sizes.items():
            self._fields.setdefault(dim, Field(Counting(dim, (dim,), (size,), None, {})))
        self.names = list(self._fields)
        shapes = {frozenset(self._fields[name].dims) for name in self.table_names()}
        if shapes and all(shape <= max(shapes, key=len) for shape in shapes):
            self.n_rows = math.prod(self._sizes[dim] for dim in max(shapes, key=len))

    def _along(self, dim: str) -> list[str]:
        """Return the 1-D variables along `dim`, other than its coordinate."""
        return [name for name, v in self._variables.items() if v.dims == (dim,) and name != dim]

    def _add_slices(self, variable: Variable) -> None:
        """Offer the columns of a 2-D array that lies beside 1-D columns as `X_0`, `X_1` ..."""
        if len(variable.dims) != 2 or variable.dims[0] == variable.dims[1]:
            return
        rows, across = sorted(variable.dims, key=lambda dim: -len(self._along(dim)))
        if self._sizes[across] > MAX_FEATURE_ARRAY_WIDTH or not self._along(rows):
            return
        labels = self._coordinate(across)
        if labels.dtype.kind not in "Oiu" or len(set(labels)) < len(labels):
            labels = np.arange(len(labels))
        names = [f"{variable.name}_{label}" for label in labels]
        for place, name in enumerate(names):
            self._fields.setdefault(name, Field(variable, {across: place}))
        if len(self._along(rows)) > 1 and not self._along(across):
            self._slices[variable.name] = names

    def _coordinate(self, dim: str) -> np.ndarray:
        variable = self._variables.get(dim)
        labelled = variable is not None and variable.dims == (dim,)
        return variable.whole() if variable and labelled else np.arange(self._sizes[dim])

    @cached_property
    def _table_names(self) -> list[str]:
        # Bounds and scalars describe the grid and are no columns of it.
        kept = (name for name in self._variables if name not in self._bounds)
        names = [new for name in kept for new in self._slices.get(name, [name])]
        measured = [name for name in names if name not in self._sizes] or names
        shapes = [self._fields[name].dims for name in measured]
        dims = max(shapes, key=lambda dims: math.prod(map(self._sizes.get, dims)), default=())  # type: ignore[arg-type]
        names = [
            name
            for name in names
            if self._fields[name].dims and (name not in self._sizes or name in dims)
        ]
        return names + [dim for dim in dims if len(dims) > 1 and dim not in names]

    def table_names(self) -> Sequence[str]:
        return self._table_names

    def cells(self, columns: Collection[str]) -> tuple[dict[str, Field], dict[str, int]]:
        """Return the fields of `columns` and the dimensions that their rows run over."""
        fields = {name: self._fields[name] for name in columns if name != POSITION}
        for name, item in fields.items():
            variable = item.variable
            if variable.shape != tuple(self._sizes[dim] for dim in variable.dims):
                raise DataError(
                    f"{name!r} in {self.shown} has the shape {variable.shape}, which does not "
                    "match the other variables. Finish or redo the write that left it so."
                )
            if len(set(variable.dims)) < len(variable.dims):
                raise DataError(
                    f"{name!r} in {self.shown} runs over one dimension twice: {variable.dims}. "
                    "Rename one, or leave the variable out."
                )
            if name in self._slices:
                [across] = self._fields[self._slices[name][0]].fixed or [name]
                if across not in fields:
                    raise DataError(
                        f"{name!r} is an array of {len(self._slices[name])} features. Name its "
                        f"columns one by one: {', '.join(self._slices[name][:3])} and so on."
                    )
        used = {dim for item in fields.values() for dim in item.dims}
        # Of the variables that span all of them, the first stored gives the order.
        spanning = [item.dims for item in self._fields.values() if used <= set(item.dims)]
        if not spanning:
            shapes = ", ".join(f"{name!r} over {item.dims}" for name, item in fields.items())
            raise DataError(
                f"The variables of {self.shown} do not line up as rows: {shapes}. "
                "Use variables that share their dimensions."
            )
        own = [item.dims for item in fields.values() if used == set(item.dims)]
        return fields, {dim: self._sizes[dim] for dim in min(own or spanning, key=len)}

    def parts(self, roles: Roles, n_parts: int) -> Parts:
        fields, sizes = self.cells(roles)
        return self._parts(fields, roles, tiling_of(fields.values(), sizes), n_parts)

    def _parts(self, fields: dict[str, Field], roles: Roles, tiling: Tiling, n_parts: int) -> Parts:
        parts: Parts = []
        for numbers in split(math.prod(tiling.counts), n_parts):
            first, last = tiling.tile(numbers[0]), tiling.tile(numbers[-1])
            bounds = {dim: slice(first[dim].start, last[dim].stop) for dim in list(first)[:1]}
            cut = {item.variable: item.variable.within(bounds) for item in fields.values()}
            own = {
                name: replace(item, variable=cut[item.variable]) for name, item in fields.items()
            }
            parts.append(partial(read_tiles, own, roles, tiling, numbers))
        return parts

    def grid(self, unit_columns: Sequence[str]) -> dict[str, np.ndarray] | None:
        if len(self._sizes) < 2 or not set(unit_columns) <= set(self._sizes):
            return None
        return {dim: self._coordinate(dim) for dim in unit_columns}

    def layout(self, columns: Sequence[str]) -> dict[str, np.ndarray] | None:
        sizes = self.cells(columns)[1]
        return {dim: self._coordinate(dim) for dim in sizes} if len(sizes) > 1 else None
