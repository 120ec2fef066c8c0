"""Read the response of a block, and check it against each row's family."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.special import betaln, gammaln

from mtl_stream.columns.blocks import Block, Coded
from mtl_stream.columns.matching import UnitFinder
from mtl_stream.columns.spelling import respelt
from mtl_stream.errors import DataError
from mtl_stream.families import BINOMIAL, COUNTS, GAUSSIAN, NEGATIVE_BINOMIAL, POISSON
from mtl_stream.formula.expressions import evaluate, evaluate_numbers
from mtl_stream.formula.features import label
from mtl_stream.formula.terms import Formula
from mtl_stream.formula.values import numbers
from mtl_stream.streaming.rows import RowReader, Rows, unusable_weights


class TextResponseError(Exception):
    """A binomial response is text, and its two levels are not known yet."""


class ResponseReader(RowReader):
    """Gives a binomial response as a proportion, with the trials in its weight.

    `outcomes` are the levels of a text response that count as 0 and 1. Rows always have weights.
    """

    outcomes: Sequence[str] = ()
    binomial = False  # every unit is
    scale: tuple[pd.Index, np.ndarray] | None = None  # units, and a factor for each one's weights

    def usable(self, blocks: Iterable[Block]) -> Iterator[Rows]:
        if self.scale is None:
            return super().usable(blocks)
        finder, factors = UnitFinder(self.scale[0]), self.scale[1]
        return (
            replace(rows, weights=rows.weights * factors[finder(rows.ids)])
            for rows in super().usable(blocks)
        )

    def response(self, block: Block) -> np.ndarray:
        node, outcomes = self.outcome, self.outcomes
        column = evaluate(node, block)
        if outcomes and isinstance(column, Coded):
            codes = {outcomes[0]: 0.0, outcomes[1]: 1.0}
            labels = respelt(map(label, column.values), outcomes)
            y = np.array([*(codes.get(each, -1) for each in labels), np.nan])[column.codes]
            if (y < 0).any():
                strange = column.values[column.codes[np.argmax(y < 0)]]
                raise DataError(
                    f"The response {node.name} holds {strange!r}, and the fit knows "
                    f"{outcomes[0]!r} and {outcomes[1]!r}. Spell it as one of them."
                )
            return y
        try:
            return np.require(numbers(column, node), np.float64, ["C", "W"])
        except DataError:
            if self.binomial and self.formula.failures is None and isinstance(column, Coded):
                raise TextResponseError from None
            raise

    def measured(self, rows: Rows) -> np.ndarray:
        return rows.y

    def evaluate(self, block: Block) -> Rows:
        rows, formula = super().evaluate(block), self.formula
        y, weight = rows.y, np.ones(len(rows.y))
        if rows.weights is not None:
            weight *= rows.weights
            if ((weight < 0) | np.isinf(weight)).any():
                raise unusable_weights(self.request.weights)
        if formula.failures is not None:
            failures = np.asarray(evaluate_numbers(formula.failures, block), np.float64)
            for node, values in ((formula.response, y), (formula.failures, failures)):
                _require(values, _is_count(values), node.name, "a whole number from 0 up")
            trials = y + failures
            y, weight = y / np.where(trials > 0, trials, 1.0), weight * trials
        if (offset := rows.offset) is not None:
            _require(
                offset, ~np.isinf(offset), "The offset", "finite (filter out rows of no exposure)"
            )
        return replace(rows, y=y, weights=weight)


def first_step(family: np.ndarray, y: np.ndarray, weight: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return a working response and weight, from an eta near each row's own response."""
    response, curve = y.copy(), weight.copy()
    for code, at in by_family(family, np.arange(len(y))):
        if code == BINOMIAL:
            mean = (y[at] * weight[at] + 0.5) / (weight[at] + 1)
            eta, slope = np.log(mean / (1 - mean)), mean * (1 - mean)
        elif code in COUNTS:
            mean = slope = y[at] + 0.5
            eta = np.log(mean)
        else:
            continue
        response[at], curve[at] = eta + (y[at] - mean) / slope, weight[at] * slope
    return response, curve


def constants(y: np.ndarray, weight: np.ndarray, family: np.ndarray) -> np.ndarray:
    """Return the terms of each row's log-likelihood that have no parameter."""
    counts, grouped = (family == POISSON) & (y > 1), (family == BINOMIAL) & (y % 1 > 0)
    trials, hits, terms = weight[grouped], (y * weight)[grouped], np.zeros(len(y))
    terms[grouped] = gammaln(trials + 1) - gammaln(hits + 1) - gammaln(trials - hits + 1)
    terms[family == GAUSSIAN] = np.log(weight[family == GAUSSIAN] / (2 * np.pi)) / 2
    terms[counts] = -weight[counts] * gammaln(y[counts] + 1)
    return terms


def _arrangements(y: np.ndarray, phi: float) -> np.ndarray:
    """Return the logarithm of a negative binomial's coefficient."""
    return -betaln(y + 1, 1 / phi) - np.log(y + 1 / phi)


def log_density(
    code: int, phi: float, eta: np.ndarray, y: np.ndarray, weight: np.ndarray
) -> np.ndarray:
    """Return each row's whole log-likelihood."""
    if code == GAUSSIAN:
        own = -(weight * (y - eta) ** 2 / phi + np.log(phi)) / 2
    elif code == NEGATIVE_BINOMIAL:
        odds = eta + np.log(phi)
        own = weight * (y * odds - (y + 1 / phi) * np.logaddexp(0, odds) + _arrangements(y, phi))
    else:
        own = weight * (y * eta - (np.exp(eta) if code == POISSON else np.logaddexp(0, eta)))
    return own + constants(y, weight, np.full(len(y), code))


class Tally:
    """The rows of a family that has a phi, for the terms of their log-likelihood without eta."""

    def __init__(self, code: int, y: np.ndarray, weight: np.ndarray) -> None:
        self._code, self._n_rows = code, len(y)
        if code != GAUSSIAN:
            places, self._counts = pd.factorize(y)
            self._weights = np.bincount(places, weight)

    def normalising(self, phi: float) -> float:
        if self._code == GAUSSIAN:
            return float(-self._n_rows * np.log(phi) / 2)
        return float(self._weights @ _arrangements(self._counts, phi))


def by_family(family: np.ndarray, units: np.ndarray) -> Iterator[tuple[int, np.ndarray | slice]]:
    """Yield each code in `family` (M,), or (1,) for all, with the rows whose `units` have it."""
    if (family == family[0]).all():
        yield int(family[0]), slice(None)
        return
    codes = family[units]
    for code in np.flatnonzero(np.bincount(codes)).tolist():
        yield code, np.flatnonzero(codes == code)


def check_range(formula: Formula, y: np.ndarray, family: np.ndarray, weighted: bool) -> None:
    """Refuse a response that its family cannot give. Weights allow proportions and rates."""
    name = f"The response {formula.response.name}"
    _require(y, ~np.isinf(y), name, "finite")
    counted = ~(y < 0) if weighted or formula.failures is not None else _is_count(y)
    _require(y, counted | ~np.isin(family, COUNTS), name, "a whole number from 0 up, as a count is")
    _require(
        y,
        (counted & ~(y > 1)) | (family != BINOMIAL),
        name,
        "0 or 1 for family binomial. For successes out of trials write cbind(successes, "
        "failures), and for other codes write a comparison such as I(y == 2)",
    )


def _is_count(values: np.ndarray) -> np.ndarray:
    return ~(values < 0) & ~(np.floor(values) < values) & ~np.isinf(values)


def _require(values: np.ndarray, fine: np.ndarray, name: str, rule: str) -> None:
    if not fine.all():
        raise DataError(f"{name} holds {values[np.argmin(fine)]:g}, and must be {rule}.")
