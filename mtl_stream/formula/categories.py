"""The calls that declare a category, and perhaps its reference level."""

from typing import Any

from mtl_stream.errors import FormulaError
from mtl_stream.formula.syntax import Node, arguments


def is_category(factor: Node) -> bool:
    """Tell whether the formula itself declares `factor` a category."""
    return factor.calls("factor", "as.factor", "C", "relevel")


def _declared(factor: Node) -> tuple[Node, Node | None]:
    if factor.calls("relevel"):
        given = arguments(factor, "x", "ref")
        level = given.get("ref", factor)
    elif factor.calls("C"):
        given = arguments(factor, "data", "contrast")
        level = given.get("contrast")  # type: ignore[assignment]
        if level is None or level.text in ("Treatment", "Treatment()"):
            return given["data"], None
        level = arguments(level, "reference")["reference"] if level.calls("Treatment") else factor
    else:
        return arguments(factor, "x")["x"], None
    if level.op != "literal":
        raise FormulaError(
            f"{factor.text} must name a reference level, as relevel(g, ref = 'b') and "
            "C(g, Treatment('b')) do. There is no coding but treatment coding."
        )
    return given.get("x") or given["data"], level


def content(factor: Node) -> Node:
    """Return the expression that gives the values of `factor`."""
    return content(_declared(factor)[0]) if is_category(factor) else factor


def reference(factor: Node) -> Any:
    """Return the level that the formula makes the reference, or None."""
    if not is_category(factor):
        return None
    inner, level = _declared(factor)
    return reference(inner) if level is None else level.value
