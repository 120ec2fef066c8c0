"""One model's design: which columns it has, and their values for any block of rows."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mtl_stream.errors import DataError, FormulaError, ModelError, suggest
from mtl_stream.formula.expressions import evaluate_numbers, missing
from mtl_stream.formula.features import Factors, Feature, Levels, expand
from mtl_stream.formula.syntax import Node, parse
from mtl_stream.formula.terms import Formula, Term, parse_formula
from mtl_stream.sources.base import Block


@dataclass(frozen=True)
class Rows:
    """A block as float64 design columns. A row that lacks a feature is NaN in all of z and x."""

    z: np.ndarray  # (rows, q)
    x: np.ndarray  # (rows, p)
    offset: np.ndarray | None  # (rows,)
    complete: np.ndarray  # (rows,) no value here is missing, and the weight is not zero
    y: np.ndarray | None = None  # (rows,) as in the data: the offset is not subtracted
    failures: np.ndarray | None = None  # (rows,) for a response cbind(successes, failures)
    weights: np.ndarray | None = None  # (rows,)


def levels_to_json(levels: Levels) -> dict[str, list[str]]:
    return {factor.text: list(labels) for factor, labels in levels.items()}


def levels_from_json(levels: Mapping[str, Sequence[str]]) -> Levels:
    return {parse(text): tuple(labels) for text, labels in levels.items()}


def total_offset(formula: Formula, block: Block) -> np.ndarray | None:
    """Return the sum of the formula's offsets, if it has any."""
    if not formula.offsets:
        return None
    values = [evaluate_numbers(node, block) for node in formula.offsets]
    return np.add.reduce(values, dtype=np.float64)


def _code(terms: Iterable[Term], levels: Levels, earlier: list[Term]) -> list[Feature]:
    """Choose R's treatment coding among the indicators of `terms`, and add them to `earlier`.

    A feature is redundant if an earlier term has the same numeric factors and every category
    in which the feature is away from the reference level.
    """
    chosen = []
    for term in terms:
        numeric = set(term) - set(levels)
        spans = [set(other) for other in earlier if set(other) - set(levels) == numeric]
        for feature in expand([term], levels):
            away = {
                node for node, level in feature.parts if node in levels and level != levels[node][0]
            }
            if not any(away <= span for span in spans):
                chosen.append(feature)
        earlier.append(term)
    return chosen


class Design:
    """A formula with its category levels fixed."""

    def __init__(self, formula: str, levels: Levels, weights: str | None = None) -> None:
        self.formula = formula
        self.parsed = parse_formula(formula)
        self.levels = {factor: levels[factor] for factor in self.parsed.factors if factor in levels}
        self.weights = weights
        for factor, labels in self.levels.items():
            if len(labels) == 1:
                raise ModelError(
                    f"{factor.name} is {labels[0]!r} in every row, so its effect cannot be "
                    "estimated. Remove it from the formula."
                )
        earlier: list[Term] = []
        z = _code(self.parsed.heterogeneous, self.levels, earlier)
        x = _code(self.parsed.common, self.levels, earlier)
        self.features = z + x
        self.heterogeneous = tuple(feature.name for feature in z)
        self.common = tuple(feature.name for feature in x)
        self.response = self.parsed.response.name
        self.units = self.parsed.units
        names = self.heterogeneous + self.common
        if len(set(names)) < len(names):
            twice = max(names, key=names.count)
            raise FormulaError(f"Two terms would be named {twice!r}. Rename the column.")

    def __repr__(self) -> str:
        return f"Design({self.formula!r})"

    def to_dict(self) -> dict[str, Any]:
        levels = levels_to_json(self.levels)
        return {"formula": self.formula, "levels": levels, "weights": self.weights}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Design":
        return cls(stored["formula"], levels_from_json(stored["levels"]), stored["weights"])

    @property
    def ids(self) -> set[str]:
        """The columns to read as identities: the `ids` of `Source.parts`."""
        return self.parsed.ids | {factor.value for factor in self.levels if factor.op == "column"}

    def columns(self, *, response: bool = False) -> list[str]:
        """Return the columns to read: the unit's, and those that `evaluate` needs."""
        weights = [self.weights] if response and self.weights else []
        return list(dict.fromkeys(self.parsed.columns(response=response) + weights))

    def evaluate(self, block: Block, *, response: bool = False) -> Rows:
        """Return z, x and the offset; with `response`, also y, failures and weights."""
        factors = Factors(self.parsed, block, categories=self.levels)
        extra = {"offset": total_offset(self.parsed, block)}
        if response:
            weights = Node("column", value=self.weights) if self.weights else None
            nodes = {
                "y": self.parsed.response,
                "failures": self.parsed.failures,
                "weights": weights,
            }
            for name, node in nodes.items():
                extra[name] = evaluate_numbers(node, block).astype(np.float64) if node else None

        absent = factors.incomplete()
        complete = ~absent
        for name, values in extra.items():
            if values is not None:
                complete &= ~missing(values) & ((values != 0) if name == "weights" else True)
        self._refuse_unseen(factors, complete)

        matrix = np.empty((len(self.features), factors.n_rows))
        for row, feature in zip(matrix, self.features, strict=True):
            row[:] = factors.column(feature)
        matrix[:, absent] = np.nan
        q = len(self.heterogeneous)
        return Rows(z=matrix[:q].T, x=matrix[q:].T, complete=complete, **extra)

    def _refuse_unseen(self, factors: Factors, rows: np.ndarray) -> None:
        for factor, known in self.levels.items():
            if set(factors.labels[factor]) <= set(known):
                continue
            if unseen := sorted(factors.present(factor, rows) - set(known)):
                raise DataError(
                    f"{factor.name} has the category {unseen[0]!r}, which the model has not seen. "
                    f"{suggest(unseen[0], known)} Otherwise leave those rows out, or refit."
                )
