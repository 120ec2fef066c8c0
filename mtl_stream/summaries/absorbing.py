"""Bring summaries to one formula, where a category has outgrown its columns in some or in all."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from mtl_stream.errors import LimitError, ModelError
from mtl_stream.formula.absorbing import MOST_EXPANDED, absorbed, absorbing, for_levels, unabsorbed
from mtl_stream.formula.categories import content
from mtl_stream.formula.features import Feature, expand
from mtl_stream.formula.ranking import Found
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import Further, parse_formula, spell_term
from mtl_stream.summaries.cells import Cells, Piece
from mtl_stream.summaries.combine import unite_levels
from mtl_stream.summaries.moments import pair_places
from mtl_stream.summaries.summaries import Summaries, stored_features


def joint_formula(parts: Sequence[Summaries], most: int = MOST_EXPANDED) -> str:
    """Return the first part's formula, absorbing what any part does or all together must."""
    theirs = [each for part in parts for each in absorbed(parse_formula(part.formula))]
    levels: dict[Node, set[str]] = {}
    for part in parts:
        for factor, labels in part.levels.items():
            levels.setdefault(factor, set()).update(labels)
    return for_levels(absorbing(parts[0].formula, theirs), levels, most)


def absorb_alike(parts: Sequence[Summaries]) -> list[Summaries]:
    """Return the parts with the same terms absorbed: all that should be, or else all that are."""
    wanted = absorbed(parse_formula(joint_formula(parts)))
    if all(_can_absorb(part, wanted) for part in parts):
        return [_absorb(part, wanted) for part in parts]
    shared = [a for a in wanted if all(a in parse_formula(p.formula).further for p in parts)]
    try:
        alike = [part.expanded(absorbing(unabsorbed(part.formula), shared)) for part in parts]
        stored_features(alike[0].formula, unite_levels(alike[0].formula, [p.levels for p in alike]))
    except LimitError as error:
        raise _cannot_absorb(wanted) from error
    return alike


def absorb_as(part: Summaries, formula: str) -> Summaries:
    """Return the summaries with those of the terms of a fit's `formula` absorbed that it has."""
    theirs = parse_formula(formula)
    ours = absorbed(parse_formula(part.formula))
    kept = [each for each in ours if not any(map(each.spans, theirs.terms))]
    if kept != ours:
        part = part.expanded(absorbing(unabsorbed(part.formula), kept))
    if not _can_absorb(part, wanted := absorbed(theirs)):
        raise _cannot_absorb(wanted)
    return _absorb(part, wanted)


def _cannot_absorb(wanted: Sequence[Further]) -> ModelError:
    return ModelError(
        "Some of the summaries have a column for each level of "
        f"{' or '.join(spell_term(each.named) for each in wanted)}, which cannot be absorbed now. "
        f"Summarize again with {' + '.join(each.text for each in wanted)} in the formula."
    )


def _can_absorb(part: Summaries, wanted: Sequence[Further]) -> bool:
    """Columns of levels give the sums by level of one factor, but not by pairs of two."""
    further = parse_formula(formula := absorbing(part.formula, wanted)).further
    simple = not part.cells and [each.terms for each in further] == [((),)]
    return simple or formula == part.formula


def _absorb(part: Summaries, wanted: Sequence[Further]) -> Summaries:
    """Return the summaries that absorb the `wanted` terms, from the columns of their levels."""
    if (formula := absorbing(part.formula, wanted)) == part.formula:
        return part
    parsed, c = parse_formula(formula), part.mean.shape[1]
    [factor] = parsed.further
    levels = {f: part.levels[f] for f in parsed.factors if f in part.levels}
    spelt = {content(node): node for node in part.levels if node not in levels}
    term = tuple(node if node in part.levels else spelt[content(node)] for node in factor.written)
    indicators: list[Feature] = expand([term], part.levels)
    own = part.places(indicators, part.levels)
    columns = np.append(part.places(stored_features(formula, levels)[:-1], part.levels), c - 1)
    units, level = np.nonzero(part.mean[:, own] > 0)
    pairs = pair_places(np.arange(c), c)
    weight = part.weight[units] * part.mean[units, own[level]]
    means = part.cross[units, pairs[np.ix_(columns, own)][:, level]] / weight
    means += part.mean[units[:, None], columns].T
    used, level = np.unique(level, return_inverse=True)
    labels = [tuple(label for _, label in indicators[each].parts) for each in used]
    index = pd.MultiIndex.from_tuples(labels, names=[node.name for node in factor.key])
    values = np.sqrt(weight) * np.vstack([np.ones(len(units)), means])
    piece = Piece(np.array([units, level], np.int32), values)
    first = part.levels[term[0]]
    orders = first.orders if isinstance(first, Found) and len(term) == 1 else frozenset()
    return replace(
        part,
        formula=formula,
        levels=levels,
        mean=part.mean[:, columns],
        cross=part.cross[:, pairs[np.ix_(columns, columns)][np.triu_indices(len(columns))]],
        cells=Cells(
            (index if len(term) > 1 else index.get_level_values(0),),
            (orders,),
            np.zeros(1, int),
            [piece],
            len(units),
        ),
    )
