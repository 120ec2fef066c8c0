"""Write the parts of a formula back as text."""

from collections.abc import Sequence

from mtl_stream.formula.syntax import Node, quote
from mtl_stream.formula.terms import Term


def spell(
    response: str,
    outside: Sequence[Term],
    inside: Sequence[Term],
    units: Sequence[str],
    offsets: Sequence[Node] = (),
) -> str:
    """Return the formula with these global and heterogeneous terms.

    >>> spell("y", [], [()], ["the store"])
    'y ~ (1 | `the store`)'
    """

    def texts(terms: Sequence[Term]) -> list[str]:
        return [":".join(node.text for node in term) for term in terms if term]

    bar = " + ".join(["1" if () in inside else "0", *texts(inside)])
    parts = [] if () in (*inside, *outside) else ["0"]
    parts += [*texts(outside), *(f"offset({node.text})" for node in offsets)]
    return f"{response} ~ {' + '.join([*parts, f'({bar} | ' + ':'.join(map(quote, units)) + ')'])}"
