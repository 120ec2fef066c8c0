"""The global terms with so many levels that their coefficients are shown apart."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from mtl_stream.formula.algebra import Term
from mtl_stream.formula.terms import key_name
from mtl_stream.model.further import level_names
from mtl_stream.model.record import Model

_MOST_LISTED = 12  # coefficients of one term: the months of a year still stand among the others
_MOST_REFERENCES = 3  # that a sentence names


class LongTerm(NamedTuple):
    """A category, or an interaction with one."""

    name: str
    rows: np.ndarray  # its places in `beta`, which are also those in `coef_table()`
    n_levels: int  # or combinations of levels, with or without a coefficient
    references: list[str]  # the first levels that have no coefficient, named as `g[a]`


def long_terms(fit: Model) -> list[LongTerm]:
    """Return each term with more than a dozen global coefficients, in the order of `beta`."""
    levels, features = fit.design.levels, fit.departures.features
    places: dict[Term, list[int]] = defaultdict(list)
    for place, feature in enumerate(features):
        places[feature.term].append(place)
    found = []
    for term, rows in places.items():
        if len(rows) > _MOST_LISTED:
            used = {part for row in rows for part in features[row].parts}
            own = {factor: levels[factor] for factor in term if factor in levels}
            found.append(
                LongTerm(
                    ":".join(factor.name for factor in term),
                    np.array(rows),
                    math.prod(map(len, own.values())),
                    [f"{f.name}[{own[f][0]}]" for f in own if (f, own[f][0]) not in used],
                )
            )
    start, parts = len(features), [each for each in fit.further if not each[0].random]
    for (part, _, effects), table in zip(parts, fit.absorbed, strict=True):
        references = level_names(part, effects.levels[effects.errors[0] == 0][:_MOST_REFERENCES])
        name, own_rows = key_name(part.named), start + np.arange(len(table))
        found.append(LongTerm(name, own_rows, len(effects.levels), references.tolist()))
        start += len(table)
    return found
