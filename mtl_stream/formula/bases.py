"""The calls that make several columns of one."""

import numpy as np

from mtl_stream.columns.blocks import Block
from mtl_stream.errors import FormulaError
from mtl_stream.formula.expressions import check, evaluate_numbers, operate
from mtl_stream.formula.syntax import Node, arguments

_MAX_DEGREE = 25  # R's poly fails at about this one


def _read(call: Node) -> tuple[Node, int]:
    given = arguments(call, "x", "degree", "raw")
    if "raw" not in given or given["raw"].text not in ("TRUE", "True", "T"):
        check(call)
    degree = given["degree"].value if "degree" in given else 1
    if not (isinstance(degree, int) and 1 <= degree <= _MAX_DEGREE):
        raise FormulaError(f"The degree in {call.text} must be from 1 to {_MAX_DEGREE}.")
    return check(given["x"]), degree


def is_basis(node: Node) -> bool:
    """Tell whether `node` is such a call, or one of its columns."""
    return (node.args[0] if node.op == "[]" else node).calls("poly")


def columns_of(node: Node) -> list[Node]:
    """Return a factor for each column that `node` stands for."""
    call = node.args[0] if node.op == "[]" else node
    found = [Node("[]", (call,), j + 1, f"{call.text}[{j + 1}]") for j in range(_read(call)[1])]
    if node.op == "[]" and node not in found:
        raise FormulaError(f"{call.text} has {len(found)} columns, so there is no {node.text}.")
    return [node] if node.op == "[]" else found


def evaluate_basis(factor: Node, block: Block) -> np.ndarray:
    x = evaluate_numbers(_read(factor.args[0])[0], block)
    return operate("^", x, factor.value, factor)
