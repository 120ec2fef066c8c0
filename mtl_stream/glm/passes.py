"""The passes over the rows: a first that finds the units, and those that make the panel."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import Block, Ordered, as_coded, decoded, in_use
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.columns.spelling import plain, unify
from mtl_stream.errors import DataError
from mtl_stream.families import BINOMIAL
from mtl_stream.formula.design import Design
from mtl_stream.formula.expressions import evaluate
from mtl_stream.formula.features import label
from mtl_stream.formula.ranking import Found, in_order
from mtl_stream.formula.terms import parse_formula
from mtl_stream.glm import panel
from mtl_stream.glm.condensing import Binner, Bins, condense
from mtl_stream.glm.estimates import Centre
from mtl_stream.glm.panel import Panel
from mtl_stream.glm.response import (
    ResponseReader,
    TextResponseError,
    check_range,
    constants,
    first_step,
)
from mtl_stream.memory import require_memory
from mtl_stream.predict.further import LevelTerm
from mtl_stream.stages import Stages
from mtl_stream.streaming.accumulate import Accumulator
from mtl_stream.streaming.passes import Pass, joined
from mtl_stream.streaming.records import storable
from mtl_stream.streaming.rows import Request, Rows
from mtl_stream.streaming.summarize import add_parts
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.summaries import Summaries

# A unit keeps its rows if it has this many or fewer: stand-ins would save little, and need a
# likelihood that is nearly normal. In data of few rows, all but very large units keep theirs.
_SMALL_ROWS, _FEW_ROWS = 32, 20_000
_MOST_KEPT = 200_000  # rows of large units whose stand-ins fail. Each slows every step of a climb


@dataclass(frozen=True)
class RowModel:
    """What the tasks know of the model. It travels to the workers."""

    request: Request
    family: np.ndarray  # (M,) codes, or (1,) for all units
    units: pd.Index | None  # those that `family` and the centres go with
    outcomes: Sequence[str]
    design: Design | None = None  # known after the first pass
    further: Sequence[LevelTerm] = ()  # effects that are taken as known
    shifts: Sequence[np.ndarray] = ()  # their errors, as in `Frame`
    pull: np.ndarray | None = None  # (q, M) each unit's own on them, which a search leaves out
    scale: tuple[pd.Index, np.ndarray] | None = None  # of survey weights, as the reader has it

    def reader(self) -> ResponseReader:
        reader = ResponseReader(self.request, self.design.levels if self.design else None)
        reader.outcomes, reader.binomial = self.outcomes, bool((self.family == BINOMIAL).all())
        reader.scale = self.scale
        return reader

    def places(self, finder: UnitFinder | None, rows: Rows) -> np.ndarray:
        """Return (rows,) the place of each row's unit in `family`."""
        places = np.zeros(len(rows.y), np.int32) if finder is None else finder(rows.ids)
        if (unknown := places == len(self.family)).any():
            unit = ":".join(str(decoded(ids)[np.argmax(unknown)]) for ids in rows.ids)
            raise DataError(f"family names no family for unit {unit}. Give it one.")
        return places

    def block(self, rows: Rows, finder: UnitFinder) -> panel.Block:
        """Return rows as the likelihood takes them. Only here is anything added to eta."""
        assert self.design is not None
        assert rows.weights is not None
        values = np.zeros((3, len(rows.y)))
        values[0], values[1] = rows.y, rows.weights
        offset = np.zeros(len(rows.y)) if rows.offset is None else rows.offset.astype(float)
        for term in self.further:
            term.add(rows.block, rows.factors, offset, None, 1.0)
        places, columns = self.places(finder, rows), self.design.matrix(rows.factors)
        if self.pull is not None:
            offset -= np.einsum("an,an->n", columns[: len(self.pull)], self.pull[:, places])
        return panel.Block(places, columns, offset, values)


@storable
@dataclass(frozen=True, eq=False)
class First:
    """What the first pass finds."""

    working: Summaries  # of each row's working response about its own
    plain: Summaries  # of the response itself
    constant: float  # the terms of the log-likelihood that have no parameter
    proportions: bool  # some binomial row has both successes and failures

    @classmethod
    def pooled(cls, request: Request, found: list["First | None"]) -> "First | None":
        if len(parts := [part for part in found if part]) < len(found):
            return None
        return cls(
            add_parts(request, 0, [part.working for part in parts]),
            combine([part.plain for part in parts]),
            sum(part.constant for part in parts),
            any(part.proportions for part in parts),
        )


def _read_first(model: RowModel, blocks: Iterator[Block]) -> First | None:
    """Return None for a text response. A cluster would log an exception as a failure."""
    reader, constant, proportions = model.reader(), 0.0, False
    working = Accumulator(replace(model.request, weights="working weight"), 1, 0)
    plain = Accumulator(replace(model.request, weights=None), 1, 0)  # no cells are kept
    finder = None if model.units is None else UnitFinder(model.units)
    try:
        for rows in reader.usable(blocks):
            y, weight, family = rows.y, rows.weights, model.family[model.places(finder, rows)]
            assert weight is not None
            check_range(reader.formula, y, family, model.request.weights is not None)
            constant += float(constants(y, weight, family).sum())
            proportions |= bool(((y > 0) & (y < 1) & (family == BINOMIAL)).any())
            plain.add(replace(rows, weights=None, offset=None))
            response, curve = first_step(family, y, weight)
            working.add(replace(rows, y=response, weights=curve))
    except TextResponseError:
        return None
    return First(working.finish(reader), plain.finish(reader), constant, proportions)


@storable
class _Read(NamedTuple):
    held: list[panel.Block]
    bins: Bins
    bounds: np.ndarray  # (2, q + p) each column's largest value, and minus its smallest

    @classmethod
    def pooled(cls, parts: list["_Read"]) -> "_Read":
        held, bins, bounds = zip(*parts, strict=True)
        return cls(joined(list(held)), Bins.pooled(list(bins)), np.max(bounds, axis=0))


def _read(
    model: RowModel, large: np.ndarray, centre: Centre, hold: bool, blocks: Iterator[Block]
) -> _Read:
    """Sum the rows of the units that are `large` (M,), and with `hold` keep the others'."""
    assert model.design is not None
    assert model.units is not None
    names = [*model.design.heterogeneous, *model.design.common]
    slot = (np.cumsum(large) - 1).astype(np.int32)
    binner, held = Binner([*names, model.design.response], model.family, slot, centre), []
    finder, bounds = UnitFinder(model.units), np.full((2, len(names)), -np.inf)
    for rows in model.reader().usable(blocks):
        block = model.block(rows, finder)
        summed = large.take(block.unit)
        if hold:
            bounds = np.maximum(bounds, [block.columns.max(axis=1), -block.columns.min(axis=1)])
            if not summed.all():
                held.append(block.take(np.flatnonzero(~summed)))
        if summed.any():
            binner.add(block if summed.all() else block.take(np.flatnonzero(summed)))
    return _Read(held, binner.finish(), bounds)


def _levels(model: RowModel, blocks: Iterator[Block]) -> list[list[list[str]]]:
    """Return, for this one part, the labels of a text response and then each order of them."""
    reader, found, orders = model.reader(), set(), set()
    for block in reader.filtered(blocks):
        column = as_coded(evaluate(reader.formula.response, block))
        found |= set(map(label, column.values[in_use(column)]))
        if isinstance(column, Ordered):
            orders.add(tuple(map(label, column.values)))
        if len(set(map(plain, found))) > 2:
            break
    return [[[*found], *map(list, orders)]]


class Passes:
    """The rows of one model, ready to be read again and again."""

    frozen = False  # the stand-ins stay as they are

    def __init__(self, rows: Pass, model: RowModel, stages: Stages) -> None:
        self.rows, self.model, self._stages = rows, model, stages
        self.threads = os.cpu_count() or 1 if rows.plan.client else rows.plan.threads

    def run(self, task: Callable[..., Any], reduce: Callable[..., Any], *arguments: Any) -> Any:
        """Make a pass of `task(model, *arguments, blocks)`, whose result must be `storable`."""
        function = partial(task, self.model, *arguments)
        with self._stages.measure("stream"):
            return self.rows.run(function, reduce, function)

    def first(self) -> First:
        """Find the units and the categories."""
        if found := self.run(_read_first, partial(First.pooled, self.model.request)):
            self._count = found.working.count
            self._kept = np.zeros(len(self._count), bool)
            return found
        name = parse_formula(self.model.request.formula).response.text
        parts: list[Any] = [
            Found.of(set(labels), set(map(tuple, orders)), ())
            for labels, *orders in self.run(_levels, joined)
        ]
        found = Found.in_all(unify(pd.Index(joined(parts)).unique()), parts)
        levels = sorted(set(found), key=lambda text: (plain(text).casefold(), text))
        if len(levels := in_order(name, levels, found.orders)) != 2:
            raise DataError(
                f"The binomial response {name} must have two values, and has "
                f"{', '.join(map(repr, levels[:4]))}{', ...' * (len(levels) > 4)}. Name the one "
                f"that counts, as in I({name} == {levels[-1]!r})."
            )
        self.model = replace(self.model, outcomes=levels)
        return self.first()

    def keep(self, units: np.ndarray) -> bool:
        """Have `hold` keep the rows of the `units` (M,) too, and tell whether there is room."""
        if room := bool(units.any() and self._count @ (self._kept | units) <= _MOST_KEPT):
            self._kept |= units
        return room

    def hold(self, centre: Centre) -> Panel:
        """Return the panel: the rows of small units, and stand-ins at `centre` for the others'."""
        count, width = self._count, centre.theta.shape[1] + len(centre.beta)
        self._large = count > (_SMALL_ROWS if count.sum() > _FEW_ROWS else _FEW_ROWS // 20)
        self._large &= ~self._kept
        n_held = int(count @ ~self._large)
        require_memory(
            3 * 8 * (width + 5) * n_held,  # the rows, a copy while they are sorted, and their etas
            f"Keeping the {n_held:,} rows of units that have up to {_SMALL_ROWS}",
            "Use fewer terms or units, or add up rows that have the same features.",
        )
        found = self.run(_read, _Read.pooled, self._large, centre, True)
        self.ranges = found.bounds.sum(axis=0)  # (q + p,) of the columns
        return self._panel(found.held, found.bins, centre)

    def condense(self, old: Panel, centre: Centre) -> Panel:
        """Return the panel with new stand-ins."""
        found = self.run(_read, _Read.pooled, self._large, centre, False)
        return self._panel([old.held], found.bins, centre)

    def _panel(self, held: list[panel.Block], bins: Bins, centre: Centre) -> Panel:
        units, family = np.flatnonzero(self._large), self.model.family
        condensed = condense(bins, units, family, centre) if len(units) else None
        return Panel.of(held, condensed, family, self._count)
