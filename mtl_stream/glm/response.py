"""Read the response of a block, and check it against each row's family."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaln

from mtl_stream.errors import DataError
from mtl_stream.formula.design import total_offset
from mtl_stream.formula.expressions import evaluate, evaluate_numbers, numbers
from mtl_stream.formula.features import label
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import Formula
from mtl_stream.glm.kernels import BINOMIAL, GAUSSIAN, POISSON
from mtl_stream.sources.base import Block, Coded


class TextResponseError(Exception):
    """A binomial response is text, and its two levels are not known yet."""


@dataclass(frozen=True)
class Response:
    """A binomial response is a proportion, with the trials in its weight. NaN is missing."""

    y: np.ndarray  # (rows,) float64
    weight: np.ndarray  # (rows,)
    offset: np.ndarray  # (rows,)

    @property
    def usable(self) -> np.ndarray:
        return (self.weight > 0) & ~np.isnan(self.y + self.offset)

    def take(self, rows: np.ndarray) -> "Response":
        return Response(self.y[rows], self.weight[rows], self.offset[rows])

    def start(self, family: np.ndarray) -> np.ndarray:
        """Return an eta near each row's own response, from which to take the first step."""
        eta = self.y.copy()
        counts, chances = family == POISSON, family == BINOMIAL
        eta[counts] = np.log(self.y[counts] + 0.5)
        successes, trials = (self.y * self.weight)[chances], self.weight[chances]
        eta[chances] = np.log((successes + 0.5) / (trials - successes + 0.5))
        return eta

    def constants(self, family: np.ndarray) -> float:
        """Return the terms of the log-likelihood that have no parameter."""
        counts, grouped = (
            (family == POISSON) & (self.y > 1),
            (family == BINOMIAL) & (self.y % 1 > 0),
        )
        trials, successes = self.weight[grouped], (self.y * self.weight)[grouped]
        choices = gammaln(trials + 1) - gammaln(successes + 1) - gammaln(trials - successes + 1)
        weights = np.log(self.weight[family == GAUSSIAN]).sum() / 2
        return float(weights + choices.sum() - self.weight[counts] @ gammaln(self.y[counts] + 1))


def text_levels(formula: Formula, block: Block) -> set[str]:
    """Return the values of a text response that occur in `block`."""
    column = evaluate(formula.response, block)
    if not isinstance(column, Coded):
        return {label(value) for value in np.unique(column) if value == value}
    used = np.unique(column.codes)
    return {label(value) for value in column.values[used[used >= 0]]}


def read_response(
    formula: Formula, weights: str | None, outcomes: Sequence[str], block: Block, binomial: bool
) -> Response:
    """Return the response of `block`. `outcomes` are the levels of a text one, for 0 and 1."""
    column = evaluate(formula.response, block)
    if outcomes and isinstance(column, Coded):
        numbers_of = dict(zip(outcomes, (0.0, 1.0), strict=True))
        y = np.array([*(numbers_of.get(label(value), -1) for value in column.values), np.nan])[
            column.codes
        ]
        if (y < 0).any():
            strange = column.values[column.codes[np.argmax(y < 0)]]
            raise DataError(
                f"The response {formula.response.name} holds {strange!r}, "
                f"and the fit knows {outcomes[0]!r} and {outcomes[1]!r}. Spell it as one of them."
            )
    else:
        try:
            y = np.asarray(numbers(column, formula.response), np.float64)
        except DataError:
            if binomial and formula.failures is None and isinstance(column, Coded):
                raise TextResponseError from None
            raise
    weight = np.ones(len(y))
    if weights is not None:
        weight *= evaluate_numbers(Node("column", value=weights), block)
        _require(weight, ~(weight < 0) & ~np.isinf(weight), f"The weight {weights!r}", "0 or more")
    if formula.failures is not None:
        failures = np.asarray(evaluate_numbers(formula.failures, block), np.float64)
        for node, values in ((formula.response, y), (formula.failures, failures)):
            _require(values, _is_count(values), node.name, "a whole number from 0 up")
        trials = y + failures
        y, weight = y / np.where(trials > 0, trials, 1.0), weight * trials
    offset = total_offset(formula, block)
    if offset is None:
        offset = np.zeros(len(y))
    _require(offset, ~np.isinf(offset), "The offset", "finite (filter out rows of no exposure)")
    return Response(y, weight, offset)


def check_range(formula: Formula, response: Response, family: np.ndarray, weighted: bool) -> None:
    """Refuse a response that its family cannot give. Weights allow proportions and rates."""
    y, name = response.y, f"The response {formula.response.name}"
    _require(y, ~np.isinf(y), name, "finite")
    counted = ~(y < 0) if weighted or formula.failures is not None else _is_count(y)
    _require(y, counted | (family != POISSON), name, "a whole number from 0 up for family poisson")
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
