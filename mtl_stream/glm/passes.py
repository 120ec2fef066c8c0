"""The passes over the rows: linearise the likelihood, or evaluate it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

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
from mtl_stream.glm import kernels
from mtl_stream.glm.belief import Alternatives, Belief
from mtl_stream.glm.response import (
    ResponseReader,
    TextResponseError,
    check_range,
    constants,
    first_eta,
)
from mtl_stream.stages import Stages
from mtl_stream.streaming.accumulate import Accumulator
from mtl_stream.streaming.passes import Pass, joined
from mtl_stream.streaming.rows import Request, Rows
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.summaries import Summaries


@dataclass(frozen=True)
class RowModel:
    """What the tasks know of the model. It travels to the workers."""

    request: Request
    family: np.ndarray  # (M,) codes, or (1,) for all units
    units: pd.Index | None  # those that `family` and the beliefs go with
    outcomes: Sequence[str]
    design: Design | None = None  # known after the first pass

    def reader(self) -> ResponseReader:
        reader = ResponseReader(self.request, self.design.levels if self.design else None)
        reader.outcomes, reader.binomial = self.outcomes, bool((self.family == BINOMIAL).all())
        return reader

    def places(self, finder: UnitFinder | None, rows: Rows) -> np.ndarray:
        """Return (rows,) the place of each row's unit in `family`."""
        places = np.zeros(len(rows.y), np.int32) if finder is None else finder(rows.ids)
        if (unknown := places == len(self.family)).any():
            unit = ":".join(str(decoded(ids)[np.argmax(unknown)]) for ids in rows.ids)
            raise DataError(f"family names no family for unit {unit}. Give it one.")
        return places

    def predictors(
        self, rows: Rows, places: np.ndarray, beliefs: Sequence[Belief]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield eta's mean and variance, and the centred z (q, rows), under each belief."""
        assert self.design is not None
        q, centre = len(self.design.heterogeneous), beliefs[0].centre
        z, x = np.vsplit(self.design.matrix(rows.factors), [q])
        z -= centre[:q, None]
        for belief in beliefs:
            eta = np.einsum("j,jn->n", belief.beta, x)
            eta += (
                belief.level
                - belief.beta @ centre[q:]
                + (0 if rows.offset is None else rows.offset)
            )
            variance = np.empty(len(eta))
            kernels.add_unit_part(eta, variance, z, places, belief.theta, belief.covariance)
            yield eta, variance, z


@dataclass(frozen=True)
class _Job:
    """What one pass works out."""

    adjustments: np.ndarray | None = None  # with these, it linearises; see `kernels.linearise`
    belief: Belief | None = None  # about this, or else about each row's own response
    slack: float = np.inf
    probes: Sequence[Alternatives] = ()


@dataclass(frozen=True, eq=False)
class _Sums:
    summaries: Summaries
    logliks: list[np.ndarray]  # (n,) for each probe
    constant: float
    plain: Summaries  # of the response itself, in the first pass
    proportions: bool  # some binomial row has both successes and failures


def _read(model: RowModel, job: _Job, blocks: Iterator[Block]) -> _Sums:
    reader, family, constant, proportions = model.reader(), model.family, 0.0, False
    accumulator = Accumulator(replace(model.request, weights="working weight"))
    plain = Accumulator(replace(model.request, weights=None))
    finder = None if model.units is None else UnitFinder(model.units)
    logliks = [np.zeros(len(probe.steps)) for probe in job.probes]
    probes = [pair for pair in zip(job.probes, logliks, strict=True) if len(pair[1])]
    beliefs = [probe.belief for probe, _total in probes] + ([job.belief] if job.belief else [])
    for rows in reader.usable(blocks):
        y, weight, places = rows.y, rows.weights, model.places(finder, rows)
        assert weight is not None
        predictors = model.predictors(rows, places, beliefs)
        for (probe, total), (eta, variance, z) in zip(probes, predictors, strict=False):
            kernels.add_logliks(
                total, eta, variance, y, weight, z, places, family, probe.first, probe.steps
            )
        if job.adjustments is None:
            constant += constants(y, weight, family[places])
            continue
        if job.belief is None:
            check_range(reader.formula, y, family[places], model.request.weights is not None)
            plain.add(replace(rows, weights=None, offset=None))
            eta, variance = first_eta(y, weight, family[places]), np.zeros(len(places))
            proportions |= bool(((y > 0) & (y < 1) & (family[places] == BINOMIAL)).any())
        else:
            eta, variance, z = next(predictors)
        kernels.linearise(eta, variance, y, weight, places, family, job.adjustments, job.slack)
        accumulator.add(replace(rows, y=eta))
    return _Sums(accumulator.finish(reader), logliks, constant, plain.finish(reader), proportions)


def _add(found: list[_Sums | None]) -> _Sums | None:
    if len(parts := [part for part in found if part]) < len(found):
        return None
    return _Sums(
        combine([part.summaries for part in parts]),
        [np.sum(arrays, axis=0) for arrays in zip(*(part.logliks for part in parts), strict=True)],
        sum(part.constant for part in parts),
        combine([part.plain for part in parts]),
        any(part.proportions for part in parts),
    )


def _read_numbers(model: RowModel, job: _Job, blocks: Iterator[Block]) -> _Sums | None:
    """As `_read`, but None for a text response. A cluster would log an exception as a failure."""
    try:
        return _read(model, job, blocks)
    except TextResponseError:
        return None


def _levels(model: RowModel, blocks: Iterator[Block]) -> list[Found]:
    reader, found, orders = model.reader(), set(), set()
    for block in reader.filtered(blocks):
        column = as_coded(evaluate(reader.formula.response, block))
        found |= set(map(label, column.values[in_use(column)]))
        if isinstance(column, Ordered):
            orders.add(tuple(map(label, column.values)))
        if len(set(map(plain, found))) > 2:
            break
    return [Found.of(found, orders, ())]


class Passes:
    """The rows of one model, ready to be read again and again."""

    def __init__(self, rows: Pass, model: RowModel, stages: Stages) -> None:
        self.rows, self.model, self._stages = rows, model, stages
        self.has_proportions = False

    def _run(self, task: Callable[..., Any], reduce: Callable[..., Any], *arguments: Any) -> Any:
        with self._stages.measure("stream"):
            return self.rows.run(partial(task, self.model, *arguments), reduce)

    def first(self) -> Summaries:
        """Linearise each row at its own response. This finds the units and the categories."""
        adjustments = np.tile([0.0, 0.0, 1.0], (len(self.model.family), 1))
        if sums := self._run(_read_numbers, _add, _Job(adjustments)):
            self.has_proportions, self.plain = sums.proportions, sums.plain
            return sums.summaries
        parts, name = (
            self._run(_levels, joined),
            parse_formula(self.model.request.formula).response.text,
        )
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

    def linearise(
        self, belief: Belief, adjustments: np.ndarray, slack: float, probes: Sequence[Alternatives]
    ) -> tuple[Summaries, list[np.ndarray]]:
        """Return the summaries of the working response, and each probe's log-likelihoods."""
        sums = self._run(_read, _add, _Job(adjustments, belief, slack, probes))
        return sums.summaries, sums.logliks

    def evaluate(self, probes: Sequence[Alternatives]) -> tuple[list[np.ndarray], float]:
        """Return each probe's expected log-likelihoods (n,), and the constant that they lack."""
        sums = self._run(_read, _add, _Job(probes=probes))
        return sums.logliks, sums.constant
