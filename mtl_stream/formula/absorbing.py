"""Which global categories have too many levels for a column each."""

import math
from collections.abc import Collection, Iterable, Mapping

import pandas as pd

from mtl_stream.formula.algebra import Term
from mtl_stream.formula.categories import is_category
from mtl_stream.formula.syntax import Node, parse
from mtl_stream.formula.terms import AUTOMATIC, Formula, Further, parse_formula

# A unit's summary grows as the square of the columns: 15 kB at this many. Weeks of a year fit.
MOST_EXPANDED = 60
# An absorbed interaction has an effect for each pair, not R's coding, so it is absorbed later.
MOST_EXPANDED_PAIRS = 200
MAX_ABSORBED = 100_000
_AMOUNT = r"\W*\d[\d.,'\s]*\W*"  # such as 1,5 or $1,200 or 12%


_Labels = Mapping[Node, Collection[str]]


class ManyLevelsError(Exception):
    """The pass must start again. Its argument is the formula with more terms absorbed."""


def _is_measurement(factor: Node, labels: Collection[str]) -> bool:
    """Amounts, and numbers with a stray word, arrive as text and must not pass for a category."""
    if is_category(factor):
        return False
    texts = pd.Series(list(labels), dtype=object)
    numbers = pd.to_numeric(texts, errors="coerce").notna() | texts.str.fullmatch(_AMOUNT)
    return bool(numbers.mean() > 0.5)


def _too_wide(term: Term, others: Iterable[Term], levels: _Labels, most: int) -> Further | None:
    def size(term: Term) -> int:
        return math.prod(len(levels[node]) for node in term if node in levels)

    factor = tuple(node for node in term if node in levels)
    # An interaction that has columns needs those of its main effects.
    pairs = [each for each in others if len(levels.keys() & each) > 1 and set(factor) <= set(each)]
    if size(term) <= most or any(size(each) <= MOST_EXPANDED_PAIRS for each in pairs):
        return None
    if any(len(levels[n]) > MOST_EXPANDED and _is_measurement(n, levels[n]) for n in factor):
        return None
    return Further(factor, (tuple(node for node in term if node not in levels),), random=False)


def absorbed(formula: Formula) -> list[Further]:
    return [each for each in formula.further if not each.random]


def absorbing(text: str, parts: Iterable[Further]) -> str:
    """Return the formula that also absorbs those of `parts` that hold one of its global terms.

    >>> absorbing("y ~ g + (1 | u)", absorbed(parse_formula("y ~ absorb(g) + absorb(h) + (1 | u)")))
    'y ~ g + (1 | u) + absorbed(g)'
    """
    for part in sorted(parts, key=lambda part: -len(part.key)):
        size = len(part.key) + len(part.terms[0])
        if any(part.spans(term) and len(term) == size for term in parse_formula(text).common):
            text += f" + {AUTOMATIC}{part.text.removeprefix('absorb')}"
    return text


def unabsorbed(text: str) -> str:
    """Undo `absorbing`, and so return what the user wrote."""
    head, found, _ = text.rpartition(f" + {AUTOMATIC}(")
    return unabsorbed(head) if found and parse(text).args[1].args[-1].calls(AUTOMATIC) else text


def for_levels(text: str, levels: _Labels, most: int = MOST_EXPANDED) -> str:
    """Return the formula that absorbs every term which these `levels` make too wide."""
    terms = parse_formula(text).common
    return absorbing(text, filter(None, (_too_wide(term, terms, levels, most) for term in terms)))
