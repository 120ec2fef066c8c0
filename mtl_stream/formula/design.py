"""One model's design: which columns it has, and their values for any block of rows."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mtl_stream.columns.blocks import Block
from mtl_stream.columns.spelling import respelt
from mtl_stream.errors import DataError, FormulaError, suggest
from mtl_stream.formula.absorbing import absorbed
from mtl_stream.formula.algebra import Term
from mtl_stream.formula.bases import Constants, call_of, is_curve
from mtl_stream.formula.expressions import evaluate_numbers
from mtl_stream.formula.features import Factors, Feature, Levels, expand
from mtl_stream.formula.ranking import reference_first
from mtl_stream.formula.syntax import Node, parse
from mtl_stream.formula.terms import Formula, parse_formula, spell_term

# For each column that adds nothing, the multiples of earlier ones that make it.
Aliases = Mapping[str, Mapping[str, float]]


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
    """A formula with its category levels fixed, less the global columns that are `aliases`."""

    def __init__(
        self,
        formula: str,
        levels: Levels,
        weights: str | None = None,
        aliases: Aliases | None = None,
        constants: Constants | None = None,
    ) -> None:
        self.formula = formula
        self.parsed = parse_formula(formula)
        self.levels = {f: reference_first(f, levels[f]) for f in self.parsed.factors if f in levels}
        self.weights = weights
        self.constants = {c: constants[c] for c in self.parsed.unsettled} if constants else {}
        earlier: list[Term] = []
        z = _code(self.parsed.heterogeneous, self.levels, earlier)
        x = _code(self.parsed.common, self.levels, earlier)
        names = tuple(feature.name for feature in z + x)
        self.aliases = {f.name: aliases[f.name] for f in x if aliases and f.name in aliases}
        self.global_features = x  # with the aliases
        # The places of the columns that stand only inside the bar.
        self.unwritten = [j for j, f in enumerate(z) if set(f.term) not in self.parsed.written]
        x = [feature for feature in x if feature.name not in self.aliases]
        self.features = z + x
        self.heterogeneous = tuple(feature.name for feature in z)
        self.common = tuple(feature.name for feature in x)
        # The columns of each of the formula's further parts.
        self.further = [_code(part.terms, self.levels, []) for part in self.parsed.further]
        for part in absorbed(self.parsed):
            for node in self.levels.keys() & part.terms[0]:
                raise FormulaError(
                    f"{node.name} is a category, so it has no slope in {part.text}. For an effect "
                    f"of each pair, write absorb({spell_term((node, *part.written))})."
                )
        self.response = self.parsed.response.name
        self.units = self.parsed.units
        if len(set(names)) < len(names):
            twice = max(names, key=names.count)
            raise FormulaError(f"Two terms would be named {twice!r}. Rename the column.")

    def without(self, aliases: Aliases) -> "Design":
        return Design(
            self.formula, self.levels, self.weights, {**self.aliases, **aliases}, self.constants
        )

    @property
    def curves(self) -> dict[str, float]:
        """The columns of splines and of polynomials' higher degrees, with their largest squares.

        A spline passes 1 only beyond its ends. A polynomial, or a product, has no such bound.
        """
        numeric = {f.name: [n for n in f.term if n not in self.levels] for f in self.features}
        return {
            name: 1.0 if len(nodes) == 1 and call_of(nodes[0]).calls("ns", "bs") else np.inf
            for name, nodes in numeric.items()
            if any(map(is_curve, nodes))
        }

    @property
    def correlated(self) -> np.ndarray:
        """(q, q) whether the random effects of two heterogeneous columns may be correlated."""
        bar = {frozenset(t): n for n, terms in enumerate(self.parsed.blocks) for t in terms}
        bars = np.array([bar[frozenset(f.term)] for f in self.features[: len(self.heterogeneous)]])
        return bars[:, None] == bars

    @property
    def ids(self) -> set[str]:
        """The columns to read as identities."""
        return self.parsed.ids | {factor.value for factor in self.levels if factor.op == "column"}

    def matrix(self, factors: Factors) -> np.ndarray:
        """Return (q + p, rows) the columns z and x of rows that lack no factor."""
        self.refuse_unseen(factors.labels)
        matrix = np.empty((len(self.features), factors.n_rows))
        for row, feature in zip(matrix, self.features, strict=True):
            row[:] = factors.column(feature)
        return matrix

    def refuse_unseen(self, found: Mapping[Node, Iterable[str]]) -> None:
        """Refuse a level among `found` that is not one of the design's."""
        for factor, known in self.levels.items():
            if unseen := sorted(set(respelt(found.get(factor, ()), known)) - set(known)):
                raise DataError(
                    f"{factor.name} has the category {unseen[0]!r}, which the model has not seen. "
                    f"{suggest(unseen[0], known)} Otherwise leave those rows out, or refit."
                )
