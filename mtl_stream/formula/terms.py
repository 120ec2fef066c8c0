"""The parts of a model formula: response, terms, unit, further factors and offsets."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import chain

from mtl_stream.errors import FormulaError, LimitError
from mtl_stream.formula.algebra import EXAMPLE, Term, by_column, distinct, sum_terms, summands
from mtl_stream.formula.bases import check_scaled, unsettled
from mtl_stream.formula.categories import content, is_category
from mtl_stream.formula.expressions import TIME, check
from mtl_stream.formula.syntax import Node, column, parse, quote, replace_dots

AUTOMATIC = "absorbed"  # as `absorb`, but added by a pass and not written by the user

# The expressions whose values, taken together, name a level.
Key = tuple[Node, ...]


def time_of(name: str) -> Node:
    return Node("call", (column(name),), TIME, name)


def key_name(key: Key) -> str:
    return ":".join(node.name for node in key)


@dataclass(frozen=True)
class Further:
    """Effects by level of a factor other than the unit: a further bar, or an absorbed term."""

    written: tuple[Node, ...]  # the factor's parts
    terms: tuple[Term, ...]  # what each level has a coefficient for
    random: bool
    replaces: Term = field(default=(), compare=False)  # the global term, in its own order

    @property
    def key(self) -> Key:
        return tuple(map(content, self.written))

    @property
    def text(self) -> str:
        factor = ":".join(node.text for node in self.written)
        if self.random:
            return f"({spell_terms(self.terms)} | {factor})"
        return f"absorb({' | '.join(filter(None, [spell_term(self.terms[0]), factor]))})"

    def spans(self, term: Term) -> bool:
        """Tell whether this absorbed term has all the columns of `term`."""
        own = [node for node in term if is_category(node) and content(node) in self.key]
        slope = set(self.terms[0])
        return not self.random and slope < set(term) <= {*slope, *self.written, *own}

    @property
    def named(self) -> Term:
        """The factors of an absorbed term, in the order that its coefficients' names have."""
        return self.replaces or self.written + self.terms[0]


def spell_term(term: Term) -> str:
    return ":".join(node.text for node in term)


def spell_terms(terms: Sequence[Term]) -> str:
    """Return the left side of a bar."""
    return " + ".join(["1" if () in terms else "0", *map(spell_term, filter(None, terms))])


@dataclass(frozen=True)
class Formula:
    """A parsed formula. Terms are in R's order: by degree, then as written."""

    text: str
    response: Node  # for cbind(successes, failures), the successes
    failures: Node | None
    offsets: tuple[Node, ...]
    heterogeneous: tuple[Term, ...]
    common: tuple[Term, ...]
    units: tuple[str, ...]
    written: frozenset[frozenset[Node]]  # the terms outside the bar, even if also inside it
    blocks: tuple[tuple[Term, ...], ...]  # of heterogeneous terms, uncorrelated with each other
    further: tuple[Further, ...]

    @cached_property
    def terms(self) -> list[Term]:
        """Every term but the intercept."""
        slopes = (term for each in self.further for term in each.terms)
        return distinct(term for term in (*self.heterogeneous, *self.common, *slopes) if term)

    def keys(self, clustered: Sequence[str] = (), time: str | None = None) -> list[Key]:
        """Return what tells a unit's rows apart in cells: time, further factors and clusters."""
        clusters = [(column(name),) for name in clustered if (name,) != self.units]
        own = [(time_of(time),)] if time else []
        return list(dict.fromkeys([*own, *(each.key for each in self.further), *clusters]))

    @cached_property
    def factors(self) -> list[Node]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @cached_property
    def unsettled(self) -> list[Node]:
        """The calls that need the whole column."""
        return unsettled([self.response, *self.factors])

    @cached_property
    def ids(self) -> set[str]:
        """The columns whose values are identities: units, further factors and categories."""
        declared = [content(factor) for factor in self.factors if is_category(factor)]
        declared += [node for key in self.keys() for node in key]
        return {*self.units, *(node.value for node in declared if node.op == "column")}

    def columns(self, *, response: bool = True) -> list[str]:
        """Return the columns of the data that the formula reads."""
        outcome = [self.response, self.failures] if response else []
        nodes = [*outcome, *self.factors, *self.offsets, *chain(*self.keys())]
        names = [name for node in nodes if node for name in node.columns()]
        return list(dict.fromkeys([*names, *self.units]))

    def same_outcome(self, other: "Formula") -> bool:
        """Tell whether the two agree in response, offsets and unit."""
        ours, theirs = ((f.response, f.failures, set(f.offsets), f.units) for f in (self, other))
        return ours == theirs

    def same_model(self, other: "Formula") -> bool:
        """Tell whether the two differ only in spelling and the order of terms."""
        ours, theirs = (
            (set(f.further), _as_set(f.common), set(map(_as_set, f.blocks))) for f in (self, other)
        )
        return self.same_outcome(other) and ours == theirs


def _as_set(terms: Iterable[Term]) -> frozenset[frozenset[Node]]:
    return frozenset(map(frozenset, terms))


def _levels(node: Node) -> list[tuple[Node, ...]]:
    """Return the factors that the right side of a bar names. Of `a / b`, the inner one is first."""
    if node.op == "()":
        return _levels(node.args[0])
    if node.op in (":", "/"):
        left, right = map(_levels, node.args)
        inner = [tuple(dict.fromkeys(left[0] + each)) for each in right]
        if node.op == "/" or len(left) == 1:
            return inner + left * (node.op == "/")
    elif node.op in ("column", "call"):
        check(content(node))
        return [(node,)]
    raise FormulaError(
        f"After the bar comes a column, a pair such as store:brand, or a nesting such as "
        f"school / child, not {node.text}. Give crossed factors a bar each."
    )


def _bars(node: Node) -> list[Further]:
    """Return the uncorrelated parts of one bar."""
    terms = sum_terms(summands(node.args[0]), [()])
    if not terms:
        raise FormulaError(f"({node.text}) has no term that differs between units. Add one.")
    blocks = [[term] for term in terms] if node.op == "||" else [terms]
    return [
        Further(written, tuple(sorted(by_column(block), key=len)), random=True)
        for written in _levels(node.args[1])
        for block in blocks
    ]


def _absorbed(call: Node) -> list[Further]:
    inner = call.args[0] if len(call.args) == 1 else call
    if inner is call or len(found := _levels(inner.args[1] if inner.op == "|" else inner)) > 1:
        raise FormulaError(
            f"Cannot read {call.text}. Write absorb(week) for an effect of each level, absorb(a:b) "
            "for each pair, or absorb(x | week) for a slope."
        )
    terms = by_column(sum_terms(summands(inner.args[0]), [])) if inner.op == "|" else [()]
    if not terms:
        raise FormulaError(f"{call.text} has no term that differs between levels. Add one.")
    return [Further(found[0], (term,), random=False) for term in terms]


def _widest(absorbed: list[Further]) -> list[Further]:
    """Leave out the absorbed terms that others span."""
    kept: list[Further] = []
    for each in sorted(absorbed, key=lambda each: -len(each.key)):
        if not any(other.terms == each.terms and set(each.key) <= set(other.key) for other in kept):
            kept.append(each)
    return [each for each in dict.fromkeys(absorbed) if each in kept]


def _refuse_repeats(parts: list[Further]) -> None:
    seen = set()
    for part in parts:
        for term in part.terms:
            if (pair := (frozenset(part.key), frozenset(term))) in seen:
                where = part.text if part.random else f"the term {spell_term(part.named)}"
                raise FormulaError(
                    f"{spell_term(term) or 'The intercept'} varies by {key_name(part.key)} twice, "
                    f"the second time in {where}. Keep one. A bar has an intercept unless it "
                    "starts with 0 +."
                )
            seen.add(pair)


@lru_cache(maxsize=64)
def _parse_formula(text: str) -> Formula:
    tree = parse(text)
    if tree.op != "~":
        raise FormulaError(f"{text!r} has no '~'. A formula reads {EXAMPLE}.")
    response, right = tree.args
    failures = None
    if response.calls("cbind") and len(response.args) == 2:
        response, failures = response.args[0], check(response.args[1])

    bars, absorbed, offsets, outside = [], [], [], []
    for node, added in summands(right):
        if added and node.op == "()":
            bars += _bars(node.args[0])
        elif added and node.calls("absorb", AUTOMATIC):
            absorbed += _absorbed(node)
        elif added and node.calls("offset") and len(node.args) == 1:
            offsets.append(check(node.args[0]))
        else:
            outside.append((node, added))
    if not bars:
        raise FormulaError(
            f"{text!r} needs a part in brackets that names the unit, as in {EXAMPLE}. "
            "For a unit of several columns, write (1 + z | store:brand)."
        )
    for node in (unit := bars[0].key):
        if node.op != "column":
            raise FormulaError(
                f"The unit is a column, or several joined as store:brand, not {node.text}."
            )
    absorbed = _widest(absorbed)
    _refuse_repeats(bars + absorbed)
    own = [bar for bar in bars if set(bar.key) == set(unit)]
    inside = [term for bar in own for term in bar.terms]
    taken = set(map(frozenset, inside))
    written = by_column(sum_terms(outside, [()]))
    common = [
        term
        for term in written
        if frozenset(term) not in taken and not any(each.spans(term) for each in absorbed)
    ]
    spelt = {frozenset(term): term for term in written}
    absorbed = [replace(a, replaces=spelt.get(frozenset(a.named), ())) for a in absorbed]
    if (response,) in common + [term for part in bars + absorbed for term in part.terms]:
        raise FormulaError(f"{response.name} is both the response and a term. Remove the term.")
    return Formula(
        text=text,
        response=check_scaled(response),
        failures=failures,
        offsets=tuple(offsets),
        heterogeneous=tuple(sorted(inside, key=len)),
        common=tuple(sorted(common, key=len)),
        written=frozenset(map(frozenset, written)),
        units=tuple(dict.fromkeys(node.value for node in unit)),
        blocks=tuple(bar.terms for bar in own),
        further=(*(bar for bar in bars if bar not in own), *absorbed),
    )


def parse_formula(text: str) -> Formula:
    """Read an lme4-style formula.

    >>> formula = parse_formula("y ~ a * b + (a | store:brand)")
    >>> [":".join(factor.name for factor in term) for term in formula.common], formula.units
    (['b', 'a:b'], ('store', 'brand'))
    """
    if not isinstance(text, str):
        raise FormulaError(f"The formula is text such as {EXAMPLE!r}, not {type(text).__name__}.")
    try:
        return _parse_formula(text)
    except RecursionError:
        raise LimitError("The formula chains too many operators. Shorten it.") from None


def without_dot(text: str, names: Sequence[str], *others: str | None) -> str:
    """Spell out `.` as the `names` that are not the response, an offset, a factor or in `others`.

    >>> without_dot("y ~ . + (1 | u)", ["u", "a", "y", "b c"], None)
    'y ~ (a + `b c`) + (1 | u)'
    """
    formula = parse_formula(text)
    if not any(factor.text == "." for factor in formula.factors):
        return text
    nodes = [formula.response, formula.failures, *formula.offsets, *chain(*formula.keys())]
    taken = {*others, *formula.units, *(name for node in nodes if node for name in node.columns())}
    if not (rest := [quote(str(name)) for name in names if name not in taken]):
        raise FormulaError(f"The data have no other column for the '.' in {text!r}. Remove it.")
    return replace_dots(text, f"({' + '.join(rest)})")


def require_one_bar(text: str, subject: str) -> None:
    """Refuse further factors and uncorrelated terms, which `subject` cannot fit."""
    formula = parse_formula(text)
    for part in [*(each.text for each in formula.further), *["||"] * (len(formula.blocks) > 1)]:
        raise FormulaError(f"{subject} cannot fit {part}. Use one plain bar, as in {EXAMPLE}.")
