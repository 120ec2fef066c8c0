"""Evaluate row-wise expressions with NumPy. Only the operators and functions here exist.

A missing input gives a missing result, except where `and` or `or` is settled without it.
"""

import operator
import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.blocks import (
    Block,
    Coded,
    Column,
    Ordered,
    decoded,
    length,
    missing,
    take,
)
from mtl_stream.columns.spelling import plain, plain_all
from mtl_stream.errors import DataError, FormulaError, suggest
from mtl_stream.formula.syntax import Node, parse
from mtl_stream.formula.values import (
    by_level,
    calendar_field,
    date_field,
    floats,
    from_text,
    numbers,
    times,
)

_ARITHMETIC: dict[str, Any] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide},
    **{"^": operator.pow, "%": np.mod, "//": np.floor_divide},
}
_COMPARE: dict[str, Any] = {
    **{"==": operator.eq, "!=": operator.ne},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
}
_MATH: dict[str, Any] = {
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "log1p", "exp", "expm1")},
    **{name: getattr(np, name) for name in ("sqrt", "abs", "sign", "floor", "ceil")},
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "tanh", "minimum", "maximum")},
    **{"round": np.rint, "ceiling": np.ceil, "pmin": np.minimum, "pmax": np.maximum},
}
_CALENDAR = ("year", "quarter", "month", "day", "dayofyear", "weekday", "hour")
_ARITY = {
    **{name: function.nin for name, function in _MATH.items()},
    **dict.fromkeys((*_CALENDAR, "I", "as.numeric", "is.na", "isna"), 1),
    "ifelse": 3,
}
_WHOLE_COLUMN = {
    *("center", "standardize", "cr", "cut", "rank", "lag", "diff"),
    *("mean", "median", "sd", "std", "var", "min", "max", "sum", "cumsum", "quantile"),
}
TIME = "as time"  # a function that no formula can spell
_DATE = re.compile(r"\d{4}-\d\d?-\d\d?([T ].*)?")


def check(tree: Node) -> Node:
    """Return `tree` if it is a row-wise expression, and refuse it otherwise."""
    lists = {id(node.args[1]) for node in tree.walk() if node.op in ("in", "not in")}
    for node in tree.walk():
        if node.calls("scale"):
            raise FormulaError(
                f"{node.text} cannot be used in a filter or an offset. Write the constants out "
                "there, as in (x - 50) / 10."
            )
        if node.calls("poly", "ns", "bs"):
            raise FormulaError(
                f"{node.text} gives several columns. It can be a term or part of an interaction, "
                "and cannot be used inside an expression, a filter or the response."
            )
        if node.calls(*_WHOLE_COLUMN):
            raise FormulaError(
                f"{node.text} needs the whole column, and rows are read in blocks. Write the "
                "constants out, as in I((x - 50) / 10), use scale(x), or add a column to the data."
            )
        if node.op == "call" and node.value not in _ARITY:
            raise FormulaError(f"{node.value}() cannot be used here. {suggest(node.value, _ARITY)}")
        if node.op == "call" and len(node.args) != _ARITY[node.value]:
            raise FormulaError(
                f"{node.value}() takes {_ARITY[node.value]} argument(s): {node.text}"
            )
        if id(node) in lists and (
            node.op not in ("list", "()") or any(item.op != "literal" for item in node.args)
        ):
            raise FormulaError(f"`in` needs a list of values such as [1, 2], not {node.text}.")
        if node.op == "=":
            raise FormulaError(
                f"Cannot read {node.text} in {tree.text}: compare with ==, and give this "
                "function's arguments without names."
            )
        if node.op == "column" and node.text == ".":
            raise FormulaError(f"'.' stands for terms, and cannot be used in {tree.text}.")
        if node.op in ("~", ":", "[]") or (node.op == "list" and id(node) not in lists):
            raise FormulaError(f"{node.text} has no meaning as a value for each row.")
    if not tree.columns():
        raise FormulaError(f"{tree.text} names no column. Write a column's name without quotes.")
    return tree


def parse_filter(where: str) -> Node:
    """Read a row filter such as `year <= 2016 and state in ['TX', 'OK']`."""
    return check(parse(where))


def spelled_columns(tree: Node) -> set[str]:
    """Return the columns compared with text: a reader must keep their spelling."""
    found: set[str] = set()
    for node in tree.walk():
        if node.op in ("==", "!=", "in", "not in") and any(
            isinstance(item.value, str) and not _DATE.fullmatch(item.value)
            for side in node.args
            for item in (side.args if side.op in ("list", "()") else [side])
            if item.op == "literal"
        ):
            found.update(side.value for side in node.args if side.op == "column")
    return found


def _unless(absent: Any, result: Any) -> Any:
    return np.where(absent, np.nan, result) if absent.any() else result


def _has_own_order(value: Any) -> bool:
    return isinstance(value, Ordered) and value.values.dtype.kind == "O"


def _ranks(value: Any, order: Ordered, node: Node) -> Any:
    """Return the places of text, or of a column of it, in the order of a category."""
    if isinstance(value, Coded):
        return by_level(value, lambda levels: _ranks(levels, order, node))
    wanted, levels = plain_all(np.atleast_1d(value).astype(object)), plain_all(order.values)
    places = pd.Series(range(len(levels)), levels).groupby(level=0).min().reindex(wanted)
    if places.isna().any():
        raise DataError(
            f"{node.name} compares an ordered category with {places.index[places.isna()][0]!r}, "
            f"which is not among its levels: {', '.join(levels[:12])}."
        )
    return places.to_numpy(float).reshape(np.shape(value))


def _compare(op: str, left: Any, right: Any, node: Node) -> Any:
    text = all(
        isinstance(side, Coded) or (isinstance(side, str) and not _DATE.fullmatch(side))
        for side in (left, right)
    )
    if (
        text
        and op not in ("==", "!=")
        and (order := next(filter(_has_own_order, (left, right)), None))
    ):
        left, right = _ranks(left, order, node), _ranks(right, order, node)
    if isinstance(left, Coded) and np.ndim(right) == 0 and not isinstance(right, Coded):
        return by_level(left, lambda levels: _compare(op, levels, right, node))
    if isinstance(right, Coded) and np.ndim(left) == 0 and not isinstance(left, Coded):
        return by_level(right, lambda levels: _compare(op, left, levels, node))
    absent = missing(left) | missing(right)
    if absent.all():
        return np.full(absent.shape, np.nan)
    sides = [decoded(side) for side in (left, right)]
    kinds = {np.asarray(side).dtype.kind for side in sides}
    if "M" in kinds or any(isinstance(side, str) and _DATE.fullmatch(side) for side in sides):
        sides = date_field(sides, "order", node)
    elif kinds <= set("OUT"):
        sides = [plain(side) if isinstance(side, str) else plain_all(side) for side in sides]
    else:
        sides = [_exact_numbers(side, node) for side in sides]
    return _unless(absent, _COMPARE[op](*sides))


def _exact_numbers(value: Any, node: Node) -> Any:
    """As `numbers`, but text that spells long integers does not pass through floats."""
    if np.asarray(value).dtype.kind in "OUT":
        return from_text(value, pd.to_numeric, "numbers", node)
    return numbers(value, node)


def _member(value: Any, options: list[Any], node: Node) -> Any:
    if isinstance(value, Coded):
        return by_level(value, lambda levels: _member(levels, options, node))
    alike = {"i": int, "O": str}.get(np.asarray(value).dtype.kind)
    if all(type(option) is alike and not _DATE.fullmatch(str(option)) for option in options):
        return pd.Index(plain_all(np.atleast_1d(value))).isin(plain_all(options))
    found = np.zeros(np.shape(value), bool)
    for option in options:
        found |= _compare("==", value, option, node) == 1
    return _unless(missing(value), found)


def _truth(value: Any, node: Node) -> Any:
    """Return booleans, or 0, 1 and NaN where some rows are missing."""
    value = np.asarray(numbers(value, node))
    return value if value.dtype == bool else _unless(missing(value), value != 0)


def _negate(truth: Any) -> Any:
    return ~truth if truth.dtype == bool else 1 - truth


def _both(left: Any, right: Any) -> Any:
    if left.dtype == right.dtype == bool:
        return left & right
    return np.where((left == 0) | (right == 0), 0.0, left * right)


def _arithmetic(function: Callable[..., Any], values: list[Any], node: Node) -> Any:
    values = [floats(value, node) for value in values]
    result = function(*values)
    # An undefined result such as log(-1) is reported as infinite: NaN would drop the row quietly.
    if node.op == "^" or np.isnan(result).any():
        absent = reduce(operator.or_, map(np.isnan, values))
        result = _unless(absent, np.where(np.isnan(result), np.inf, result))
    return result


def operate(op: str, left: np.ndarray, right: np.ndarray, node: Node) -> np.ndarray:
    """Apply an arithmetic operator to two numeric columns."""
    with np.errstate(all="ignore"):
        return _arithmetic(_ARITHMETIC[op], [left, right], node)


def _call(node: Node, values: list[Any]) -> Any:
    if node.value in _MATH:
        return _arithmetic(_MATH[node.value], values, node)
    if node.value in _CALENDAR:
        return calendar_field(values[0], node)
    if node.value == TIME:
        return times(values[0], node)
    if node.value == "ifelse":
        test, yes, no = _truth(values[0], node), *(floats(value, node) for value in values[1:])
        return _unless(missing(test), np.where(test == 1, yes, no))
    if node.value == "I":
        return values[0]
    return numbers(values[0], node) if node.value == "as.numeric" else missing(values[0])


def _evaluate(node: Node, block: Block) -> Any:
    op = node.op
    if op in ("column", "literal"):
        return block[node.value] if op == "column" else node.value
    if op in ("in", "not in"):
        options = [item.value for item in node.args[1].args]
        found = _member(_evaluate(node.args[0], block), options, node)
        return found if op == "in" else _negate(found)
    values = [_evaluate(arg, block) for arg in node.args]
    if op == "()":
        return values[0]
    if op == "call":
        return _call(node, values)
    if op in _COMPARE:
        return _compare(op, values[0], values[1], node)
    if op in _ARITHMETIC:
        values = [0, *values] if len(values) == 1 else values
        return _arithmetic(lambda *terms: reduce(_ARITHMETIC[op], terms), values, node)
    truths = [_truth(value, node) for value in values]
    if op == "!":
        return _negate(truths[0])
    return _both(*truths) if op == "&" else _negate(_both(*map(_negate, truths)))


def evaluate(tree: Node, block: Block) -> Column:
    """Return the value of a checked expression for each row. A plain column is not copied."""
    if tree.op == "column":
        return block[tree.value]
    with np.errstate(all="ignore"):
        value = _evaluate(tree, block)
    if isinstance(value, Coded) or np.ndim(value):
        return value
    return np.full(length(block[tree.columns()[0]]), value)


def evaluate_numbers(tree: Node, block: Block) -> np.ndarray:
    """As `evaluate`, for an expression that must be numeric."""
    return numbers(evaluate(tree, block), tree)


def select(where: Node, block: Block) -> tuple[Block, np.ndarray]:
    """Return the rows that pass a filter, and the places of those that it cannot decide."""
    verdict = evaluate_numbers(where, block)
    passed, undecided = verdict, np.empty(0, int)
    if verdict.dtype != bool:
        passed, undecided = verdict == 1, np.flatnonzero(missing(verdict))
        if np.count_nonzero(verdict) != np.count_nonzero(passed) + len(undecided):
            raise FormulaError(f"The filter {where.text!r} is not true or false. Add a comparison.")
    return (block if passed.all() else take(block, passed)), undecided
