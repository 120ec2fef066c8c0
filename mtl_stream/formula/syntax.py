"""Read formulas and row filters into a tree, with R's operators and precedence.

Python's spellings (`**`, `and`, `or`, `not`, `in`, `%`, `//`) are accepted beside R's.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from mtl_stream.errors import FormulaError

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")

# Many scripts write vowels as combining marks, which `\w` lacks. No operator is outside ASCII.
_NAME = r"(?:[^\W\d]|\.(?!\d))(?:[\w.]|[^\x00-\x7f\s])*"
_TOKEN = re.compile(
    rf"""\s*(?:
        (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?(?![\w.]))
      | (?P<text>'[^']*'|"[^"]*")
      | (?P<quoted>`(?:[^`]|``)+`)
      | (?P<symbol>not\s+in\b|%in%|%/%|%%|\*\*|//|&&|\|\||[=!<>]=|[-+*/^%:~|&!<>()\[\],=])
      | (?P<name>(?:(?:base|stats|splines)::)?{_NAME})
    )""",
    re.VERBOSE,
)
_PLACE = re.compile(r"\[(\d+)\]")
_SPELLINGS = {
    **{"**": "^", "%%": "%", "%/%": "//", "%in%": "in"},
    **{"and": "&", "&&": "&", "or": "|", "not": "!", "in": "in"},
}
_CONSTANTS = {"TRUE": 1, "True": 1, "FALSE": 0, "False": 0}
_FLAGS = ("raw", "center", "scale", "intercept")  # arguments for which T and F are no columns
_BINDING = {
    **{"~": 1, "|": 2, "||": 2, "&": 3},
    **dict.fromkeys((*COMPARISONS, "in", "not in"), 5),
    **{"+": 6, "-": 6, "*": 7, "/": 7, "%": 8, "//": 8, ":": 9, "^": 11},
}
_PREFIX_BINDING = {"!": 4, "+": 10, "-": 10}
_MAX_DEPTH = 50


@dataclass(frozen=True)
class Node:
    """An operator with its operands, or a `column`, `literal`, `call` or `list`.

    A named argument is `=`, and one column of a call that gives several is `[]`.
    """

    op: str
    args: tuple["Node", ...] = ()
    value: Any = None  # a column's, function's or argument's name, a literal, or a place from 1
    text: str = field(default="", compare=False)  # as the user wrote it

    @property
    def name(self) -> str:
        return str(self.value) if self.op == "column" else self.text

    def calls(self, *functions: str) -> bool:
        return self.op == "call" and self.value in functions

    def walk(self) -> Iterator["Node"]:
        """Yield this node and all below it, from left to right."""
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending.extend(reversed(node.args))

    def columns(self) -> list[str]:
        if self.calls("C") and self.args:  # a bare `Treatment` is no column
            return [name for arg in self.args if arg.text != "Treatment" for name in arg.columns()]
        return [node.value for node in self.walk() if node.op == "column"]


def column(name: str) -> Node:
    return Node("column", value=name, text=quote(name))


def quote(name: str) -> str:
    """Return a column's name as a formula spells it.

    >>> quote("price"), quote("unit price")
    ('price', '`unit price`')
    """
    plain = re.fullmatch(_NAME, name) and name not in (*_SPELLINGS, *_CONSTANTS, ".")
    return name if plain else "`" + name.replace("`", "``") + "`"


def replace_dots(text: str, by: str) -> str:
    """Return `text` with `by` for each `.` that stands alone.

    >>> replace_dots("y ~ . - a.b", "(x + z)")
    'y ~ (x + z) - a.b'
    """
    return _TOKEN.sub(lambda m: m[0][:-1] + by if m["name"] == "." else m[0], text)


def arguments(call: Node, *names: str) -> dict[str, Node]:
    """Match a call's arguments to `names` as R does: by name, then by place. The first is needed.

    >>> arguments(parse("f(b = 1, x)"), "a", "b")["a"].name
    'x'
    """
    found = {arg.value: arg.args[0] for arg in call.args if arg.op == "="}
    free = [name for name in names if name not in found]
    found |= dict(zip(free, (arg for arg in call.args if arg.op != "="), strict=False))
    if len(found) < len(call.args) or not {names[0]} <= set(found) <= set(names):
        raise FormulaError(
            f"Cannot read {call.text}: {call.value}() takes {', '.join(names)}, each at most once, "
            f"and needs {names[0]}."
        )
    return found


class _Parser:
    def __init__(self, text: str) -> None:
        self.text = text
        self.end = 0  # of the last token taken
        self.depth = 0

    def fail(self, problem: str) -> NoReturn:
        rest = self.text[self.end :].strip()
        place = f"at {rest[:30]!r}" if rest else "at its end"
        raise FormulaError(f"Cannot read {self.text!r} {place}: {problem}.")

    def peek(self) -> tuple[str, str, int]:
        """Return the next token's kind, its standard spelling and its end."""
        if match := _TOKEN.match(self.text, self.end):
            kind, token = str(match.lastgroup), match[0].strip()
            if kind in ("symbol", "name") and token in _SPELLINGS:
                return "symbol", _SPELLINGS[token], match.end()
            return kind, " ".join(token.split()) if kind == "symbol" else token, match.end()
        if self.text[self.end :].strip():
            self.fail("close every quote, and put a name with unusual characters in `backticks`")
        return "end", "", len(self.text)

    def take(self, symbol: str) -> bool:
        kind, token, end = self.peek()
        if found := (kind, token) == ("symbol", symbol):
            self.end = end
        return found

    def node(self, start: int, op: str, *args: Node, value: Any = None) -> Node:
        return Node(op, args, value, self.text[start : self.end].strip())

    def unexpected(self, wanted: str) -> NoReturn:
        if self.peek()[1] == "=":
            self.fail("compare with ==")
        self.fail(f"expected {wanted}. Put a name with spaces or signs in `backticks`")

    def items(self, closing: str, *, named: bool = False) -> list[Node]:
        found = []
        while not self.take(closing):
            start, item = self.end, self.expression(0)
            if named and item.op == "column" and self.take("="):
                given = self.expression(0)
                if item.value in _FLAGS and given.text in ("T", "F"):
                    given = Node("literal", (), int(given.text == "T"), given.text)
                item = self.node(start, "=", given, value=item.value)
            found.append(item)
            if not self.take(",") and self.peek()[1] != closing:
                self.unexpected(repr(closing))
        return found

    def operand(self) -> Node:
        start = self.end
        kind, token, end = self.peek()
        if kind == "end" or (kind == "symbol" and token not in ("(", "[", *_PREFIX_BINDING)):
            self.unexpected("a column or a value")
        self.end = end
        if kind == "number":
            return self.node(start, "literal", value=(int if token.isdigit() else float)(token))
        if kind == "text":
            return self.node(start, "literal", value=token[1:-1])
        if kind == "quoted":
            return self.node(start, "column", value=token[1:-1].replace("``", "`"))
        if kind == "name":
            if self.take("("):
                op = "list" if token == "c" else "call"
                items = self.items(")", named=op == "call")
                call = self.node(start, op, *items, value=token.removeprefix("np.").split("::")[-1])
                if place := _PLACE.match(self.text, self.end):
                    self.end = place.end()
                    return self.node(start, "[]", call, value=int(place[1]))
                return call
            if token in _CONSTANTS:
                return self.node(start, "literal", value=_CONSTANTS[token])
            return self.node(start, "column", value=token)
        if token in _PREFIX_BINDING:
            inner = self.expression(_PREFIX_BINDING[token])
            if token == "-" and inner.op == "literal" and not isinstance(inner.value, str):
                return self.node(start, "literal", value=-inner.value)
            return self.node(start, token, inner)
        items = self.items(")" if token == "(" else "]")
        return self.node(start, "()" if token == "(" and len(items) == 1 else "list", *items)

    def expression(self, binding: int) -> Node:
        """Read operators that bind more tightly than `binding`."""
        self.depth += 1
        if self.depth > _MAX_DEPTH:
            self.fail(f"it nests more than {_MAX_DEPTH} deep")
        start, left = self.end, self.operand()
        while True:
            kind, op, end = self.peek()
            if kind != "symbol" or _BINDING.get(op, 0) <= binding:
                self.depth -= 1
                return left
            self.end = end
            right = self.expression(_BINDING[op] - (op == "^"))  # ^ groups from the right
            if op in COMPARISONS and left.op in COMPARISONS:  # a < x < b
                left = self.node(start, "&", left, self.node(start, op, left.args[1], right))
            elif op == "+" == left.op:  # a flat sum keeps long formulas shallow
                left = self.node(start, op, *left.args, right)
            else:
                left = self.node(start, op, left, right)


def parse(text: str) -> Node:
    """Return the tree of `text`. Nothing in it is run."""
    if not isinstance(text, str):
        raise FormulaError(f"A formula or row filter is text, not {type(text).__name__}.")
    parser = _Parser(text)
    tree = parser.expression(0)
    if parser.peek()[0] != "end":
        parser.unexpected("an operator")
    return tree
