"""The passes over the rows: linearise the likelihood, or evaluate it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.errors import DataError
from mtl_stream.formula.design import Design
from mtl_stream.formula.expressions import parse_filter, select, take
from mtl_stream.formula.matching import UnitFinder
from mtl_stream.formula.spelling import spell
from mtl_stream.formula.terms import parse_formula
from mtl_stream.glm import kernels
from mtl_stream.glm.belief import Alternatives, Belief
from mtl_stream.glm.response import (
    Response,
    TextResponseError,
    check_range,
    read_response,
    text_levels,
)
from mtl_stream.sources.base import Block, Coded, Source
from mtl_stream.stages import Stages
from mtl_stream.streaming.accumulate import Accumulator, Request, slices
from mtl_stream.streaming.plan import Plan, Progress
from mtl_stream.summaries.combine import combine
from mtl_stream.summaries.summaries import Summaries

_Y, _WEIGHT = "working response", "working weight"


def working_formula(formula: str) -> str:
    """Return the formula of the summaries of a pass: the working response, and no offsets."""
    parsed = parse_formula(formula)
    return spell(f"`{_Y}`", parsed.common, parsed.heterogeneous, parsed.units)


@dataclass(frozen=True)
class _Reader:
    """Turns blocks into their usable rows. It travels to the workers."""

    request: Request
    family: np.ndarray  # (M,) codes, or (1,) for all units
    units: pd.Index | None  # those that `family` and the beliefs go with
    design: Design | None = None  # known after the first pass
    outcomes: Sequence[str] = ()

    def filtered(self, blocks: Iterator[Block]) -> Iterator[tuple[Block, int]]:
        """Yield the rows that pass the filter, and how many it could not decide."""
        where = self.request.where
        for block in blocks:
            for piece in slices(block):
                yield (piece, 0) if where is None else select(parse_filter(where), piece)

    def rows(self, blocks: Iterator[Block]) -> Iterator[tuple[Block, Response, np.ndarray, int]]:
        """Yield the usable rows, their response, their units' places, and the number dropped."""
        formula, weights = parse_formula(self.request.formula), self.request.weights
        finder = None if self.units is None else UnitFinder(self.units)
        binomial = bool((self.family == kernels.BINOMIAL).all())
        for block, dropped in self.filtered(blocks):
            response = read_response(formula, weights, self.outcomes, block, binomial)
            usable, places = response.usable, np.zeros(len(response.y), np.int32)
            if finder is not None:
                places = finder([block[name] for name in formula.units])
                unknown = places == len(self.family)
                if self.design is None and (unknown & usable).any():
                    raise _no_family(block, formula.units, int(np.argmax(unknown & usable)))
                usable &= (places >= 0) & ~unknown
            if not usable.all():
                dropped += int(np.count_nonzero(~usable))
                block, response, places = take(block, usable), response.take(usable), places[usable]
            if self.design is None:
                check_range(formula, response, self.family[places], weights is not None)
            yield block, response, places, dropped

    def predictors(
        self, block: Block, response: Response, places: np.ndarray, beliefs: Sequence[Belief]
    ) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        """Yield eta's mean and variance, and the centred z (q, rows), under each belief."""
        assert self.design is not None
        rows, q = self.design.evaluate(block), len(self.design.heterogeneous)
        z, x, centre = np.ascontiguousarray(rows.z.T), rows.x.T, beliefs[0].centre
        z -= centre[:q, None]
        for belief in beliefs:
            eta = np.einsum("j,jn->n", belief.beta, x) + response.offset
            eta += belief.level - belief.beta @ centre[q:]
            variance = np.empty(len(eta))
            kernels.add_unit_part(eta, variance, z, places, belief.theta, belief.covariance)
            yield eta, variance, z


def _no_family(block: Block, names: Sequence[str], row: int) -> DataError:
    ids = [block[name] for name in names]
    unit = [(c.values[c.codes[row]] if isinstance(c, Coded) else c[row]) for c in ids]
    return DataError(f"family names no family for unit {':'.join(map(str, unit))}. Give it one.")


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
    proportions: bool  # some binomial row has both successes and failures


def _read(reader: _Reader, job: _Job, _: int, blocks: Iterator[Block]) -> _Sums:
    parsed, dropped, constant = parse_formula(reader.request.formula), 0, 0.0
    formula, proportions = working_formula(parsed.text), False
    accumulator, features = Accumulator(Request(formula, _WEIGHT)), parsed.columns(response=False)
    logliks = [np.zeros(len(probe.steps)) for probe in job.probes]
    probes = [pair for pair in zip(job.probes, logliks, strict=True) if len(pair[1])]
    beliefs = [probe.belief for probe, _total in probes] + ([job.belief] if job.belief else [])
    for block, response, places, lost in reader.rows(blocks):
        dropped += lost
        if not len(places):
            continue
        y, weight = np.require(response.y, requirements=["C", "W"]), response.weight
        predictors = reader.predictors(block, response, places, beliefs)
        for (probe, total), (eta, variance, z) in zip(probes, predictors, strict=False):
            kernels.add_logliks(
                total, eta, variance, y, weight, z, places, reader.family, probe.first, probe.steps
            )
        if job.adjustments is None:
            constant += response.constants(np.where(np.isnan(eta), -1, reader.family[places]))
            continue
        if job.belief is None:
            eta, variance = response.start(reader.family[places]), np.zeros(len(places))
            proportions |= bool(
                ((y > 0) & (y < 1) & (reader.family[places] == kernels.BINOMIAL)).any()
            )
        else:
            eta, variance, z = next(predictors)
        kernels.linearise(
            eta, variance, y, weight, places, reader.family, job.adjustments, job.slack
        )
        eta -= response.offset
        accumulator.add({**{name: block[name] for name in features}, _Y: eta, _WEIGHT: weight})
    summaries = accumulator.finish()
    return _Sums(
        replace(summaries, n_dropped=summaries.n_dropped + dropped), logliks, constant, proportions
    )


def _add(parts: list[_Sums]) -> _Sums:
    return _Sums(
        combine([part.summaries for part in parts]),
        [np.sum(arrays, axis=0) for arrays in zip(*(part.logliks for part in parts), strict=True)],
        sum(part.constant for part in parts),
        any(part.proportions for part in parts),
    )


def _read_numbers(reader: _Reader, job: _Job, number: int, blocks: Iterator[Block]) -> _Sums | None:
    """As `_read`, but None for a text response. A cluster would log an exception as a failure."""
    try:
        return _read(reader, job, number, blocks)
    except TextResponseError:
        return None


def _add_numbers(parts: list[_Sums | None]) -> _Sums | None:
    return None if None in parts else _add([part for part in parts if part])


def _levels(reader: _Reader, _: int, blocks: Iterator[Block]) -> set[str]:
    formula, found = parse_formula(reader.request.formula), set()
    for block, _undecided in reader.filtered(blocks):
        found |= text_levels(formula, block)
        if len(found) > 2:
            break
    return found


def _unite(sets: list[set[str]]) -> set[str]:
    return set().union(*sets)


class Passes:
    """The rows of one model, ready to be read again and again."""

    def __init__(
        self,
        source: Source,
        plan: Plan,
        request: Request,
        family: np.ndarray,
        units: pd.Index | None,
        progress: Progress | None,
        stages: Stages,
    ) -> None:
        self._stages = stages
        self._source, self._plan, self._progress = source, plan, progress
        self._reader = _Reader(request, family, units)
        self.count, self.has_proportions = 0, False

    @property
    def outcomes(self) -> Sequence[str]:
        """The levels of a text response that count as 0 and 1."""
        return self._reader.outcomes

    def _run(self, task: Callable[..., Any], reduce: Callable[..., Any], *arguments: Any) -> Any:
        request, source = self._reader.request, self._source
        parts = self._plan.split(source, request.columns(), ids=request.ids())
        task = partial(task, self._reader, *arguments)
        with self._stages.measure("stream"):
            result = self._plan.map_reduce(
                task, reduce, parts, n_rows=source.n_rows, progress=self._progress
            )
        self.count += 1
        return result

    def first(self, outcomes: Sequence[str] = ()) -> Summaries:
        """Linearise each row at its own response. This finds the units and the categories."""
        self._reader = replace(self._reader, outcomes=outcomes)
        adjustments = np.tile([0.0, 0.0, 1.0], (len(self._reader.family), 1))
        if sums := self._run(_read_numbers, _add_numbers, _Job(adjustments)):
            self.has_proportions = sums.proportions
            return sums.summaries
        levels = sorted(self._run(_levels, _unite), key=str.casefold)
        if len(levels) != 2:
            name = parse_formula(self._reader.request.formula).response.text
            raise DataError(
                f"The binomial response {name} must have two values, and has "
                f"{', '.join(map(repr, levels[:4]))}{', ...' * (len(levels) > 4)}. Name the one "
                f"that counts, as in I({name} == {levels[-1]!r})."
            )
        return self.first(levels)

    def fix(self, design: Design, units: pd.Index, family: np.ndarray) -> None:
        """Say which columns and units the beliefs of later passes are about."""
        self._reader = replace(self._reader, design=design, units=units, family=family)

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
