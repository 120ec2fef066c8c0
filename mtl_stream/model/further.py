"""What a fit says of the factors other than the unit, and how that meets other data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtl_stream.columns.matching import find_units
from mtl_stream.errors import DataError, ModelError
from mtl_stream.formula.design import Design
from mtl_stream.formula.features import Feature, label
from mtl_stream.formula.terms import Further, key_name
from mtl_stream.further.table import Factor, Table
from mtl_stream.summaries.absorbing import absorb_as
from mtl_stream.summaries.cells import labels_of
from mtl_stream.summaries.moments import Moments
from mtl_stream.summaries.summaries import Summaries


@dataclass(frozen=True, eq=False)
class LevelEffects:
    """One of a formula's `further` parts, with r columns and n levels, in the user's terms."""

    levels: pd.Index
    values: np.ndarray  # (r, n)
    errors: np.ndarray  # (r, n) their standard errors; 0 for a reference level
    spread: np.ndarray  # (r, r, n) their covariance, were alpha and beta known
    variance: np.ndarray  # (r, r) of a level that is not known; zero for an absorbed term
    nested: bool  # each unit has one level


def level_names(part: Further, levels: pd.Index) -> pd.Index:
    """Name the coefficients of an absorbed term as if it had a column for each."""
    pieces = [
        [f"{node.name}[{each}]" for each in labels_of(levels, part.written.index(node))]
        if node in part.written
        else [node.name] * len(levels)
        for node in part.named
    ]
    return pd.Index(list(map(":".join, zip(*pieces, strict=True))), str)


def unseen_level(part: Further, values: Iterable[Any]) -> DataError:
    """`values` has one for each part of the factor."""
    return DataError(
        f"{key_name(part.written)} has the category {':'.join(map(label, values))!r}, which the "
        "model has not seen. Leave those rows out, or refit, or make it a random effect, as in "
        f"(1 | {key_name(part.key)})."
    )


def table_of(
    summaries: Summaries, design: Design, threads: int = 1
) -> tuple[Table, list[pd.Index]]:
    """Return the cells as `design` sees them, and the levels of each of its further parts."""
    cells, c = summaries.grouped(threads).cells, summaries.mean.shape[1]
    assert cells is not None
    assert cells.pieces is not None
    keys, identity = summaries.keys, np.eye(c + 2, c + 1)

    def loadings(features: Sequence[Feature]) -> np.ndarray:
        places = summaries.places(features, design.levels)
        return identity[
            [1 + j if j >= 0 else -bool(f.parts) for f, j in zip(features, places, strict=True)]
        ]

    places = [keys.index(part.key) for part in design.parsed.further]
    factors = [
        Factor(1 + place, loadings(features), np.ones(len(cells.levels[place]), bool), None)
        for place, features in zip(places, design.further, strict=True)
    ]
    columns = np.vstack([loadings(design.features), identity[c]])
    table = Table.of(cells.pieces, columns, factors, summaries.n_units, threads)
    return table, [cells.levels[place] for place in places]


def effects_in(
    summaries: Summaries, design: Design, effects: Sequence[LevelEffects]
) -> tuple[Table, np.ndarray, list[str]]:
    """Return the cells, a fit's effects (L,) in them, and the random factors with new levels."""
    (table, levels), values, new = table_of(summaries, design), [], []
    for part, known, theirs in zip(design.parsed.further, effects, levels, strict=True):
        if (unseen := (places := find_units(known.levels, theirs)) < 0).any():
            if not part.random:
                raise unseen_level(
                    part, (labels_of(theirs[unseen], j)[0] for j in range(theirs.nlevels))
                )
            new.append(key_name(part.key))
        values.append(known.values[:, places] * ~unseen)
    return table, table.join(values), new


def net_moments(
    summaries: Summaries, design: Design, effects: Sequence[LevelEffects]
) -> tuple[Moments, list[str]]:
    """Return the moments less a fit's further effects, and the random factors with new levels."""
    summaries = absorb_as(summaries, design.formula)
    moments = summaries.moments(design)
    if not effects:
        return moments, []
    table, values, new = effects_in(summaries, design, effects)
    return table.net(moments, values[None]), new


def refuse_new_levels(names: Iterable[str]) -> None:
    for name in names:
        raise ModelError(
            f"The new rows have levels of {name} that the fit has not seen, and their effects "
            "cannot be told from the units' own without a refit. Fit again on all the rows."
        )
