"""Bring summaries to one formula, where a category has outgrown its columns in some or in all."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from mtl_stream.errors import ModelError
from mtl_stream.formula.absorbing import absorbed, absorbing, for_levels
from mtl_stream.formula.features import Feature, expand
from mtl_stream.formula.ranking import Found
from mtl_stream.formula.syntax import Node
from mtl_stream.formula.terms import Further, parse_formula
from mtl_stream.summaries.cells import Cells, Piece
from mtl_stream.summaries.moments import pair_places
from mtl_stream.summaries.summaries import Summaries, stored_features


def joint_formula(parts: Sequence[Summaries]) -> str:
    """Return the first part's formula, absorbing what any part does or all together must."""
    theirs = [each for part in parts for each in absorbed(parse_formula(part.formula))]
    levels: dict[Node, set[str]] = {}
    for part in parts:
        for factor, labels in part.levels.items():
            levels.setdefault(factor, set()).update(labels)
    return for_levels(absorbing(parts[0].formula, theirs), levels)


def absorb_alike(parts: Sequence[Summaries]) -> list[Summaries]:
    """Return the parts with the same terms absorbed, as far as their sums allow."""
    wanted = absorbed(parse_formula(joint_formula(parts)))
    if all(_can_absorb(part, wanted) for part in parts) or any(
        part.formula != absorbing(part.formula, absorbed(parse_formula(other.formula)))
        for part, other in pairwise([*parts, parts[0]])
    ):
        return [absorb_as(part, wanted) for part in parts]
    return list(parts)


def _can_absorb(part: Summaries, wanted: Sequence[Further]) -> bool:
    """Columns of levels give the sums by level of one factor, but not by pairs of two."""
    further = parse_formula(formula := absorbing(part.formula, wanted)).further
    simple = not part.cells and [each.terms for each in further] == [((),)]
    return simple or formula == part.formula


def absorb_as(part: Summaries, wanted: Sequence[Further]) -> Summaries:
    """Return the summaries that absorb the `wanted` terms, from the columns of their levels."""
    if not _can_absorb(part, wanted):
        raise ModelError(
            "These summaries have a column for each level of a category that the others absorb. "
            f"Summarize again with {' + '.join(each.text for each in wanted)} in the formula."
        )
    if (formula := absorbing(part.formula, wanted)) == part.formula:
        return part
    parsed, c = parse_formula(formula), part.mean.shape[1]
    [factor], levels = (
        parsed.further,
        {f: part.levels[f] for f in parsed.factors if f in part.levels},
    )
    term = factor.written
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
