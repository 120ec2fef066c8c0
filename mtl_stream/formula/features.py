"""The columns that terms expand to, and their values in a block of rows."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from mtl_stream.columns.blocks import Block, Coded, Column, Ordered, length, missing
from mtl_stream.columns.numbering import Numbering, key_type
from mtl_stream.columns.spelling import plain, respelt
from mtl_stream.errors import DataError, LimitError
from mtl_stream.formula.algebra import Term, check_width
from mtl_stream.formula.bases import Constants, call_of, evaluate_basis, is_basis, row_wise
from mtl_stream.formula.categories import content, is_category
from mtl_stream.formula.expressions import evaluate, operate
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import Formula
from mtl_stream.formula.values import numbers

INTERCEPT = "Intercept"
MAX_LEVELS = 200

# The labels of each factor that is a category: sorted, or in a design with the reference first.
Levels = Mapping[Node, Sequence[str]]


@dataclass(frozen=True)
class Feature:
    """One design column: a product of numeric factors and of indicators of one level each."""

    parts: tuple[tuple[Node, str | None], ...]  # each factor, with its level if it is a category

    @property
    def name(self) -> str:
        names = (node.name + ("" if level is None else f"[{level}]") for node, level in self.parts)
        return ":".join(names) or INTERCEPT

    @property
    def term(self) -> Term:
        return tuple(node for node, _ in self.parts)

    @property
    def key(self) -> frozenset[tuple[Node, str | None]]:
        """The same for `a:b` and `b:a`."""
        return frozenset(self.parts)


def expand(terms: Iterable[Term], levels: Levels) -> list[Feature]:
    """Return a feature for every combination of levels. The first factor varies fastest."""
    features: list[Feature] = []
    for term in terms:
        choices: list[Sequence[str | None]] = [levels.get(factor, [None]) for factor in term]
        check_width(len(features) + math.prod(map(len, choices)))
        features += [
            Feature(tuple(zip(term, reversed(cell), strict=True)))
            for cell in product(*reversed(choices))
        ]
    return features


def keys_as(features: Iterable[Feature], found: Levels, known: Levels) -> list[frozenset[Any]]:
    """Return the keys of `features`, which have the levels `found`, as `known` spells those."""
    spelling = {
        (factor, old): (factor, new)
        for factor, labels in found.items()
        for old, new in zip(labels, respelt(labels, known.get(factor, ())), strict=True)
    }
    return [frozenset(spelling.get(part, part) for part in each.parts) for each in features]  # type: ignore[arg-type]


def label(value: Any) -> str:
    """Spell a level so that 96, 96.0 and '96' from different formats are one level."""
    if isinstance(value, np.datetime64):
        return str(np.datetime_as_string(value, unit="auto"))
    if isinstance(value, float | np.floating) and value.is_integer():
        return str(int(value))
    return str(value)


def sorted_labels(labels: Iterable[str]) -> tuple[str, ...]:
    """Sort distinct labels: by value if all spell numbers, and as text otherwise."""
    ordered = sorted(set(labels), key=lambda text: (plain(text), text))
    try:
        return tuple(sorted(ordered, key=lambda text: (math.isnan(float(text)), float(text))))
    except ValueError:
        return tuple(ordered)


def sort_levels(factor: Node, labels: Iterable[str]) -> tuple[str, ...]:
    """Return the sorted labels of a category that has a column for each."""
    if (n_levels := len(ordered := sorted_labels(labels))) > MAX_LEVELS:
        name = content(factor).text
        raise LimitError(
            f"{factor.name} is a category with {n_levels:,} or more levels, and the limit is "
            f"{MAX_LEVELS}. If it is a measurement, write as.numeric({name}), which names any "
            "value that is not a number. If it is an id, make it the unit. A global term of a "
            f"linear model can have more levels: write absorb({name}) in its place."
        )
    return ordered


def _as_numbers(factor: Node, column: Column, ids: set[str]) -> np.ndarray | None:
    """Return the values of a factor if the data make it numeric, and None for a category."""
    if is_category(factor):
        return None
    if not isinstance(column, Coded):
        return numbers(column, factor)
    if factor.op == "column" and factor.value in ids:
        # A reader keeps an id's spelling, so numbers that also serve as one arrive as text.
        with suppress(DataError):
            return numbers(column, factor)
    return None


class Factors:
    """The factors of a formula on one block. Without `categories`, the data decide which are."""

    def __init__(
        self, formula: Formula, block: Block, categories: Levels | None, constants: Constants
    ) -> None:
        self.n_rows = length(block)
        self.numeric: dict[Node, np.ndarray] = {}
        self.codes: dict[Node, np.ndarray] = {}  # (rows,) places among `labels`; -1 is missing
        self.labels: dict[Node, list[str]] = {}  # those that occur in the block
        self.orders: dict[Node, tuple[str, ...]] = {}  # where the data declare one
        ids, bases = formula.ids, dict[Node, np.ndarray]()
        for factor in formula.factors:
            if is_basis(factor):
                if (call := call_of(factor)) not in bases:
                    bases[call] = evaluate_basis(call, block, constants)
                self.numeric[factor] = bases[call][0 if factor is call else factor.value - 1]
                continue
            column = evaluate(row_wise(content(factor), constants), block)
            if categories is None:
                values = _as_numbers(factor, column, ids)
            else:
                values = None if factor in categories else numbers(column, factor)
            if values is None:
                numbering = Numbering(key_type(column))
                codes, labels = numbering.assign(column), list(map(label, numbering.values()))
                labels = labels if categories is None else respelt(labels, categories[factor])
                self.labels[factor] = distinct = list(dict.fromkeys(labels))
                if len(distinct) < len(labels):
                    codes = np.array([*map(distinct.index, labels), -1], np.int32)[codes]
                self.codes[factor] = codes
                if categories is None and isinstance(column, Ordered):
                    self.orders[factor] = tuple(map(label, column.values))
            else:
                self.numeric[factor] = values

    def width(self, terms: Iterable[Term]) -> int:
        """Return the number of columns that `terms` make of this block."""
        return sum(
            math.prod(len(self.labels[f]) for f in term if f in self.labels) for term in terms
        )

    def outside(self, levels: Levels) -> np.ndarray | np.bool_:
        """Return which rows lack a category, or have one that is not among `levels`."""
        found: Any = np.False_
        for factor, codes in self.codes.items():
            strange = [name not in levels[factor] for name in self.labels[factor]]
            if any(strange) or codes.min(initial=0) < 0:
                found = found | np.array([*strange, True])[codes]
        return found

    def incomplete(self, *others: Column) -> np.ndarray:
        """Return which rows lack a factor, or a value in `others`."""
        absent = np.zeros(self.n_rows, bool)
        for codes in self.codes.values():
            absent |= codes < 0
        for column in (*self.numeric.values(), *others):
            absent |= missing(column)
        return absent

    def present(self, factor: Node, rows: np.ndarray) -> set[str]:
        """Return the levels of `factor` among `rows`, a mask of rows that have one."""
        seen = np.flatnonzero(np.bincount(self.codes[factor][rows]))
        return {self.labels[factor][code] for code in seen}

    def column(self, feature: Feature) -> np.ndarray:
        """Return a feature's values, in any numeric type. A plain column is not copied."""
        values: np.ndarray | None = None
        inside: np.ndarray | None = None
        for factor, level in feature.parts:
            if level is None:
                column = self.numeric[factor]
                values = column if values is None else operate("*", values, column, factor)
            else:
                labels = self.labels[factor]
                match = self.codes[factor] == (labels.index(level) if level in labels else -2)
                inside = match if inside is None else inside & match
        if values is None:
            return np.ones(self.n_rows, bool) if inside is None else inside
        return values if inside is None else np.where(inside, values, 0.0)
