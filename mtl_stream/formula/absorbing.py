"""Which global categories have too many levels for a column each."""

import math
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

import pandas as pd

from mtl_stream.errors import FormulaError
from mtl_stream.formula.categories import is_category
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import Formula, Further, Term, parse_formula

# A unit's summary grows as the square of the columns: 15 kB at this many. Weeks of a year fit.
MOST_EXPANDED = 60
# An absorbed interaction has an effect for each pair, not R's coding, so it is absorbed later.
MOST_EXPANDED_PAIRS = 200
MAX_ABSORBED = 100_000


class ManyLevelsError(Exception):
    """The pass must start again. Its argument is the formula with more terms absorbed."""


def _is_measurement(factor: Node, labels: Collection[str]) -> bool:
    """Numbers with a stray word among them arrive as text, and must not pass for a category."""
    numbers = pd.to_numeric(pd.Series(list(labels), dtype=object), errors="coerce")
    return not is_category(factor) and numbers.notna().mean() > 0.5


def _too_wide(term: Term, levels: Mapping[Node, Collection[str]]) -> Further | None:
    factor = tuple(node for node in term if node in levels)
    sizes = [len(levels[node]) for node in factor]
    if max(sizes, default=0) <= MOST_EXPANDED and math.prod(sizes) <= MOST_EXPANDED_PAIRS:
        return None
    if any(len(levels[n]) > MOST_EXPANDED and _is_measurement(n, levels[n]) for n in factor):
        return None
    return Further(factor, (tuple(node for node in term if node not in levels),), random=False)


def absorbed(formula: Formula) -> list[Further]:
    return [each for each in formula.further if not each.random]


def absorbing(text: str, parts: Iterable[Further]) -> str:
    """Return the formula that also absorbs those of `parts` that hold one of its global terms.

    >>> absorbing("y ~ g + (1 | u)", absorbed(parse_formula("y ~ absorb(g) + absorb(h) + (1 | u)")))
    'y ~ g + (1 | u) + absorb(g)'
    """
    for part in sorted(parts, key=lambda part: -len(part.key)):
        size = len(part.key) + len(part.terms[0])
        if any(part.spans(term) and len(term) == size for term in parse_formula(text).common):
            text += f" + {part.text}"
    return text


def unabsorbed(text: str) -> str:
    """Undo `absorbing`."""
    head, found, _ = text.rpartition(" + absorb(")
    if not found:
        return text
    parts = absorbed(parse_formula(text))
    with suppress(FormulaError):
        if absorbing(head, parts) == text:
            return unabsorbed(head)
    return text


def for_levels(text: str, levels: Mapping[Node, Collection[str]]) -> str:
    """Return the formula that absorbs every term which these `levels` make too wide."""
    found = (_too_wide(term, levels) for term in parse_formula(text).common)
    return absorbing(text, filter(None, found))
