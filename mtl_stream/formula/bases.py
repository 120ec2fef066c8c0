"""`scale`, `poly`, `ns` and `bs`, with R's arguments and values.

A call that needs facts about the whole column is settled by writing those out as its arguments.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

import numpy as np

from mtl_stream.columns.blocks import Block
from mtl_stream.errors import DataError, FormulaError, ModelError
from mtl_stream.formula.expressions import check, evaluate_numbers
from mtl_stream.formula.syntax import Node, arguments, parse

_MAX_DEGREE = 25  # R's poly fails at about this one
_MAX_SPLINE_DEGREE = 10  # a piece's powers cancel, and lose half a digit for each degree
_MAX_DF = 100  # each knot takes a table of its own in the passes that find it
_SAME = 1e-12  # constants that differ by this share do so by rounding

# For each call that needs the whole column, the call with what that gave written out.
Constants: TypeAlias = Mapping[Node, Node]


def _spelt(values: Iterable[float]) -> str:
    return f"c({', '.join(repr(float(value)) for value in values)})"


class Basis(ABC):
    """A call with its arguments read."""

    width = 1  # the number of its columns
    settled: bool  # it needs nothing of the whole column

    def __init__(self, call: Node, *names: str) -> None:
        self.call, self._given = call, arguments(call, "x", *names)
        self.x = check_scaled(self._given["x"])

    @abstractmethod
    def values(self, x: np.ndarray) -> np.ndarray:
        """Return (width, rows) the columns of a settled call."""

    def _wrong(self, name: str, wanted: str) -> FormulaError:
        return FormulaError(f"In {self.call.text}, {name} must be {wanted}.")

    def _flag(self, name: str, *, default: bool | None = False) -> bool | None:
        """Return TRUE or FALSE, and None for any other value."""
        if name not in self._given:
            return default
        text = self._given[name].text
        return text[0] == "T" if text in ("T", "TRUE", "True", "F", "FALSE", "False") else None

    def _switch(self, name: str) -> bool:
        if (flag := self._flag(name)) is None:
            raise self._wrong(name, "TRUE or FALSE")
        return flag

    def _whole(self, name: str, default: int, least: int, most: int) -> int:
        value = self._given[name].value if name in self._given else default
        if not (isinstance(value, int) and least <= value <= most):
            raise self._wrong(name, f"a whole number from {least} to {most}")
        return value

    def _numbers(self, name: str, size: int | None = None) -> Any:
        if (node := self._given.get(name)) is None:
            return None
        items = node.args if node.op in ("list", "()") else (node,)
        values = np.array(
            [item.value for item in items if isinstance(item.value, int | float)], float
        )
        if np.isfinite(values).sum() < len(items) or size not in (None, len(values)):
            raise self._wrong(name, "a number" if size == 1 else f"{size or 'some'} numbers in c()")
        return values


class Scale(Basis):
    degree = 1

    def __init__(self, call: Node) -> None:
        super().__init__(call, "center", "scale")
        self._center, self._scale = self._constant("center", 0.0), self._constant("scale", 1.0)
        if self._scale == 0:
            raise self._wrong("scale", "other than 0")
        self.settled = None not in (self._center, self._scale)

    def _constant(self, name: str, neutral: float) -> Any:
        if (flag := self._flag(name, default=True)) is None:
            return float(self._numbers(name, 1)[0])
        return None if flag else neutral

    def settle(self, alpha: np.ndarray, norm2: np.ndarray) -> str:
        center = float(alpha[0]) if self._center is None else self._center
        squares = norm2[1] + norm2[0] * (alpha[0] - center) ** 2
        # A constant stays one, for the fit to drop.
        scale = self._scale or float(np.sqrt(squares / max(norm2[0] - 1, 1))) or 1.0
        return f"scale({self.x.text}, center = {center!r}, scale = {scale!r})"

    def values(self, x: np.ndarray) -> np.ndarray:
        values = x - self._center
        values /= self._scale
        return values[None]

    def arithmetic(self, x: Node, text: str) -> Node:
        """Return the same as a row-wise expression of `x`, which errors call `text`."""
        center, scale = (Node("literal", value=each) for each in (self._center, self._scale))
        return Node("/", (Node("-", (x, center), text=text), scale), text=text)


class Polynomial(Basis):
    def __init__(self, call: Node) -> None:
        super().__init__(call, "degree", "coefs", "raw")
        self.width = self.degree = self._whole("degree", 1, 1, _MAX_DEGREE)
        self._raw, coefs = self._switch("raw"), self._given.get("coefs")
        if coefs is not None:
            if not coefs.calls("list") or len(coefs.args) != 2:
                raise self._wrong("coefs", "list(alpha = c(...), norm2 = c(...))")
            self._given |= arguments(coefs, "alpha", "norm2")
            self._alpha = self._numbers("alpha", self.degree)
            self._norm2 = self._numbers("norm2", self.degree + 2)[1:]  # R's starts with a 1
        self.settled = self._raw or coefs is not None

    def settle(self, alpha: np.ndarray, norm2: np.ndarray) -> str:
        if not (norm2 > 0).all():
            raise DataError(
                f"{self.call.text} needs more than {self.degree} different values of "
                f"{self.x.name}. Lower the degree."
            )
        coefs = f"list(alpha = {_spelt(alpha[:-1])}, norm2 = {_spelt([1, *norm2])})"
        return f"poly({self.x.text}, {self.degree}, coefs = {coefs})"

    def values(self, x: np.ndarray) -> np.ndarray:
        columns = np.empty((self.degree, len(x)))
        for j, column in enumerate(columns):
            np.subtract(x, 0.0 if self._raw else self._alpha[j], out=column)
            if j:
                column *= columns[j - 1]
            if j and not self._raw:
                column -= self._norm2[j] / self._norm2[j - 1] * (columns[j - 2] if j > 1 else 1.0)
        if not self._raw:
            columns *= self._norm2[1:, None] ** -0.5
        return columns


class Spline(Basis):
    """B-splines, or for `ns` those combinations of the cubic ones that are straight at the ends."""

    def __init__(self, call: Node) -> None:
        self._natural = call.calls("ns")
        degree = () if self._natural else ("degree",)
        super().__init__(call, "df", "knots", *degree, "intercept", "Boundary.knots")
        self._degree = self._whole("degree", 3, 1, _MAX_SPLINE_DEGREE)
        self._intercept = self._switch("intercept")
        self._knots, self.ends = self._numbers("knots"), self._numbers("Boundary.knots", 2)
        fewest = (1 if self._natural else self._degree) + self._intercept
        # The shares of the column that lie below each knot that is still to be found.
        self.shares = np.empty(0)
        if self._knots is None:
            n_knots = self._whole("df", fewest, fewest, _MAX_DF) - fewest
            self.shares, self._knots = np.linspace(0, 1, n_knots + 2)[1:-1], np.empty(0)
        self.width = fewest + len(self._knots) + len(self.shares)
        self.settled = self.ends is not None and not len(self.shares)
        if self.ends is not None:
            self.ends.sort()
            self._check(self._knots, self.ends)

    def _check(self, knots: np.ndarray, ends: np.ndarray) -> None:
        if not (ends[0] < ends[1] and ((ends[0] < knots) & (knots < ends[1])).all()):
            raise DataError(
                f"{self.call.text} needs knots strictly between two different ends, and has "
                f"{_spelt(knots)} and {_spelt(ends)}. Many equal values cause this. Lower df, or "
                "give other knots = c(...)."
            )

    def settle(self, quantiles: np.ndarray, extremes: np.ndarray) -> str:
        ends = extremes if self.ends is None else self.ends
        for end in ends:  # as in R, a quantile at an end goes an eighth of the way to the next
            if len(gaps := quantiles[quantiles != end] - end):
                quantiles[quantiles == end] += gaps[np.abs(gaps).argmin()] / 8
        self._check(knots := np.append(self._knots, quantiles), ends)
        more = (
            f", degree = {self._degree}" * (self._degree != 3)
            + ", intercept = TRUE" * self._intercept
        )
        places = f"knots = {_spelt(knots)}, Boundary.knots = {_spelt(ends)}"
        return f"{self.call.value}({self.x.text}, {places}{more})"

    @cached_property
    def _pieces(self) -> tuple[np.ndarray, np.ndarray]:
        """The arguments of `piecewise`. A piece starts at each knot, where zeros are then exact."""
        from scipy.interpolate import BSpline

        ends, degree = self.ends, self._degree
        knots = np.sort(np.append(ends.repeat(degree + 1), self._knots))
        mix = np.eye(len(knots) - degree - 1)[:, not self._intercept :]
        if self._natural:
            bends = BSpline(knots, mix, degree)(ends, nu=2)
            mix = mix @ np.linalg.qr(bends.T, "complete")[0][:, 2:]
        spline, starts = BSpline(knots, mix, degree), np.append(ends[0], np.unique(knots))
        powers = np.array([spline(starts, nu) / math.factorial(nu) for nu in range(degree + 1)])
        if self._natural:
            powers[2:, [0, -1]] = 0.0
        return starts, np.ascontiguousarray(powers[::-1].transpose(2, 0, 1))

    def values(self, x: np.ndarray) -> np.ndarray:
        from mtl_stream.formula.kernels import piecewise

        piecewise(x, *self._pieces, columns := np.empty((self.width, len(x))))
        return columns


_KINDS: dict[str, Any] = {"scale": Scale, "poly": Polynomial, "ns": Spline, "bs": Spline}


@lru_cache(maxsize=256)
def read_basis(text: str) -> Basis:
    return _KINDS[(call := parse(text)).value](call)


def call_of(node: Node) -> Node:
    return node.args[0] if node.op == "[]" else node


def is_basis(node: Node) -> bool:
    """Tell whether `node` is such a call, or one of its columns."""
    return call_of(node).calls(*_KINDS)


def is_curve(node: Node) -> bool:
    """Tell whether `node` is a column of a spline, or one of a polynomial past the straight one."""
    return node.op == "[]" and (node.value > 1 or call_of(node).calls("ns", "bs"))


def columns_of(node: Node) -> list[Node]:
    """Return a factor for each column that `node` stands for."""
    width = read_basis((call := call_of(node)).text).width
    found = [Node("[]", (call,), j + 1, f"{call.text}[{j + 1}]") for j in range(width)]
    if node.op == "[]" and node not in found:
        raise FormulaError(f"{call.text} has {width} columns, so there is no {node.text}.")
    return [node] if node.op == "[]" or node.calls("scale") else found


def unsettled(nodes: Iterable[Node]) -> list[Node]:
    """Return the calls in `nodes` that need the whole column, each before those inside it."""
    calls = [each for node in nodes for each in node.walk() if each.calls(*_KINDS)]
    return [call for call in dict.fromkeys(calls) if not read_basis(call.text).settled]


def _settled(call: Node, constants: Constants) -> Any:
    if not (basis := read_basis(constants.get(call, call).text)).settled:
        raise FormulaError(f"{call.text} needs the rows of the fit. Write its constants out.")
    return basis


def row_wise(node: Node, constants: Constants | None) -> Node:
    """Return `node` with arithmetic for each `scale`. Without `constants`, only to be checked."""
    if node.calls("scale"):
        basis: Any = read_basis(node.text) if constants is None else _settled(node, constants)
        return basis.arithmetic(row_wise(basis.x, constants), node.text)
    if not any(each.calls("scale") for each in node.walk()):
        return node
    return replace(node, args=tuple(row_wise(arg, constants) for arg in node.args))


def check_scaled(node: Node) -> Node:
    """As `check`, for an expression that may hold `scale`."""
    check(row_wise(node, None))
    return node


def evaluate_basis(call: Node, block: Block, constants: Constants) -> np.ndarray:
    """Return (width, rows) the columns of a call."""
    basis = _settled(call, constants)
    x = np.ascontiguousarray(evaluate_numbers(row_wise(basis.x, constants), block), np.float64)
    with np.errstate(all="ignore"):
        values = basis.values(x)
    if (infinite := np.isinf(x)).any():
        values[:, infinite] = np.inf  # NaN would drop the row quietly
    return values


def check_same(ours: Constants, theirs: Constants, both: str) -> None:
    """Refuse to use together `both`, whose whole columns gave these constants."""
    for call in ours:
        first, second = (
            [node.value for node in each[call].walk() if isinstance(node.value, float)]
            for each in (ours, theirs)
        )
        if not np.allclose(first, second, rtol=_SAME, atol=0):
            raise ModelError(
                f"{both} have different columns for {call.text}, since each took its knots or "
                "constants from its own rows. Summarize all the rows at once, or write in every "
                f"formula {' and '.join(settled.text for settled in ours.values())}"
            )


def constants_to_json(constants: Constants) -> dict[str, str]:
    return {call.text: settled.text for call, settled in constants.items()}


def constants_from_json(constants: Mapping[str, str]) -> Constants:
    return {parse(call): parse(settled) for call, settled in constants.items()}
