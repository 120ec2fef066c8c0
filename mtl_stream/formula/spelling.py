"""Write the parts of a formula back as text."""

from collections.abc import Sequence

from mtl_stream.formula.algebra import Term
from mtl_stream.formula.syntax import Node, quote
from mtl_stream.formula.terms import Further, spell_term, spell_terms


def spell(
    response: str,
    outside: Sequence[Term],
    inside: Sequence[Term],
    units: Sequence[str],
    offsets: Sequence[Node] = (),
    further: Sequence[Further] = (),
) -> str:
    """Return the formula with these global and heterogeneous terms.

    >>> spell("y", [], [()], ["the store"])
    'y ~ (1 | `the store`)'
    """
    parts = [] if () in (*inside, *outside) else ["0"]
    parts += [
        *map(spell_term, filter(None, outside)),
        *(f"offset({node.text})" for node in offsets),
    ]
    parts += [f"({spell_terms(inside)} | {':'.join(map(quote, units))})"]
    return f"{response} ~ {' + '.join([*parts, *(each.text for each in further)])}"
