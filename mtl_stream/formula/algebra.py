"""The terms that sums, products and powers in a formula stand for."""

from collections.abc import Iterable
from itertools import product

from mtl_stream.errors import FormulaError, LimitError
from mtl_stream.formula.bases import check_scaled, columns_of, is_basis
from mtl_stream.formula.categories import content
from mtl_stream.formula.syntax import Node

MAX_COLUMNS = 500

# The factors that are multiplied together. The intercept has none.
Term = tuple[Node, ...]

EXAMPLE = "y ~ x + (1 + z | unit)"


def check_width(n_columns: int) -> None:
    if n_columns > MAX_COLUMNS:
        raise LimitError(
            f"The formula makes {n_columns:,} or more columns, and the limit is {MAX_COLUMNS}. "
            "Use fewer terms, interactions or category levels."
        )


def distinct(terms: Iterable[Term]) -> list[Term]:
    found: dict[frozenset[Node], Term] = {}
    for term in terms:
        found.setdefault(frozenset(term), tuple(dict.fromkeys(term)))
        check_width(len(found))
    return list(found.values())


def _interact(left: list[Term], right: list[Term]) -> list[Term]:
    return distinct(a + b for a in left for b in right)


def summands(node: Node, added: bool = True) -> list[tuple[Node, bool]]:
    """Flatten a sum into its parts, each with whether it is added or removed."""
    if node.op not in ("+", "-", "()") or node.args[0].op in ("|", "||"):
        return [(node, added)]
    signs = [added] * (len(node.args) - 1) + [added != (node.op == "-")]
    return [
        part for arg, sign in zip(node.args, signs, strict=True) for part in summands(arg, sign)
    ]


def sum_terms(parts: list[tuple[Node, bool]], terms: list[Term]) -> list[Term]:
    for node, added in parts:
        if node.op == "literal" and node.value in (0, 1, -1):
            changed: list[Term] = [()]
            added = added == (node.value == 1)
        else:
            changed = expand(node)
        removed = set() if added else set(map(frozenset, changed))
        terms = [term for term in distinct(terms + changed) if frozenset(term) not in removed]
    return terms


def expand(node: Node) -> list[Term]:
    """Return the terms that a part of a sum stands for."""
    if any(inner.op in ("|", "||") for inner in (node, *node.args)) and node.op != "call":
        raise FormulaError(f"The part with the bar is added on its own, as in {EXAMPLE}.")
    if any(inner.calls("absorb") for inner in node.walk()):
        raise FormulaError(f"absorb() is added on its own, not as part of {node.text}.")
    if node.op in ("+", "-", "()"):
        return sum_terms(summands(node), [])
    if node.op in (":", "*", "/"):
        left, right = map(expand, node.args)
        if node.op == "/":
            return distinct(left + _interact([sum(left, ())], right))
        return distinct((left + right if node.op == "*" else []) + _interact(left, right))
    if node.op == "^" and isinstance(power := node.args[1].value, int) and power > 0:
        terms = base = expand(node.args[0])
        for _ in range(min(power, len(base)) - 1):
            terms = distinct(terms + _interact(terms, base))
        if len(base) > 1:
            return terms
    if node.op == "column" and node.text == ".":
        return [(node,)]  # until `without_dot` knows the columns
    if is_basis(node):
        return [(node,)]
    if node.op not in ("column", "call"):
        raise FormulaError(
            f"{node.text} is not a term. Write arithmetic and comparisons inside I(), as in "
            "I(x^2), and an awkward column name in `backticks`."
        )
    check_scaled(content(node))
    return [(node,)]


def by_column(terms: list[Term]) -> list[Term]:
    """Give each column of a polynomial or a spline a term of its own."""
    return distinct(
        each
        for term in terms
        for each in product(*(columns_of(node) if is_basis(node) else [node] for node in term))
    )
