"""Add up summaries of one model whose units and category levels may differ."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from mtl_stream.accelerate import kernel
from mtl_stream.columns.spelling import unify
from mtl_stream.columns.uniting import unite
from mtl_stream.errors import DataError
from mtl_stream.formula.features import Levels, keys_as, sort_levels
from mtl_stream.formula.ranking import Found
from mtl_stream.formula.terms import parse_formula
from mtl_stream.summaries.cells import add_cells, pivots
from mtl_stream.summaries.census import add_losses
from mtl_stream.summaries.moments import pair_places
from mtl_stream.summaries.summaries import (
    Summaries,
    check_levels,
    require_for_units,
    stored_features,
)


@kernel
def _absorb(
    weight: np.ndarray,
    mean: np.ndarray,
    cross: np.ndarray,
    units: np.ndarray,
    columns: np.ndarray,
    pairs: np.ndarray,
    times: np.ndarray,
    new_weight: np.ndarray,
    new_mean: np.ndarray,
    new_cross: np.ndarray,
) -> None:
    """Add the new moments at the given places: C += C_new + (w w_new / (w + w_new)) d d'.

    d is the difference of the means. A column that the new moments lack is zero in their rows.
    """
    c = mean.shape[1]
    gap = np.empty(c)
    for new in range(len(units)):
        unit = units[new]
        for j in range(len(pairs)):
            cross[unit, pairs[j]] += times[j] * new_cross[new, j]
        before = weight[unit]
        weight[unit] += new_weight[new]
        for j in range(c):
            gap[j] = -mean[unit, j]
        for j in range(len(columns)):
            gap[columns[j]] += new_mean[new, j]
        share = new_weight[new] / weight[unit] if before > 0 else 1.0
        pair = 0
        for j in range(c):
            mean[unit, j] += share * gap[j]
            if before > 0:
                for k in range(j, c):
                    cross[unit, pair] += before * share * gap[j] * gap[k]
                    pair += 1


def unite_levels(formula: str, parts: Sequence[Levels]) -> Levels:
    levels = {}
    for factor in parse_formula(formula).factors:
        found = [part[factor] for part in parts if factor in part]
        if 0 < len(found) < len(parts):
            raise DataError(
                f"{factor.name} holds numbers in one part of the data and text in another. Write "
                f"factor({factor.text}) for a category, or as.numeric({factor.text}) for numbers."
            )
        if found:
            labels = sort_levels(factor, unify(pd.Index(list(set().union(*found)))))
            levels[factor] = Found.in_all(labels, found)
    return levels


def combine(parts: Sequence[Summaries], cell_bytes: float = np.inf) -> Summaries:
    """Return the summaries of all the rows of `parts`, with the units sorted.

    The parts may be empty or unsorted. `merge` is this, with checks on the caller's input. Cells
    that take more than `cell_bytes` are given up.
    """
    losses = [part.losses for part in parts]
    totals = replace(parts[0], bytes_read=sum(part.bytes_read for part in parts))
    if not (parts := [part for part in parts if part.n_units]):
        return replace(totals, losses=add_losses(losses))
    levels = unite_levels(totals.formula, [part.levels for part in parts])
    # Sorting the ids takes about ten integers for each.
    sizes = [part.n_units for part in parts]
    require_for_units(80 * sum(sizes), parts[0].units.names, max(sizes), parts[0].mean.shape[1])
    units, places = unite([part.units for part in parts])
    features = stored_features(totals.formula, levels)
    place_of = {feature.key: place for place, feature in enumerate(features)}
    m, c = len(units), len(place_of)
    require_for_units(4 * m * (c * (c + 3) + 6), units.names, m, c)

    count, weight, mean = np.zeros(m, np.int64), np.zeros(m), np.zeros((m, c))
    cross = np.zeros((m, c * (c + 1) // 2))
    log_weight = None if totals.weights is None else np.zeros(m)
    stored = [
        np.array([place_of[key] for key in keys_as(part.features, part.levels, levels)])
        for part in parts
    ]
    for part, rows, columns in zip(parts, places, stored, strict=True):
        first, second = np.triu_indices(len(columns))
        pairs = pair_places(columns, c)[first, second]
        # Two spellings of a level become one column, whose square holds their product twice.
        times = 1.0 + ((first != second) & (columns[first] == columns[second]))
        _absorb(
            weight, mean, cross, rows, columns, pairs, times, part.weight, part.mean, part.cross
        )
        np.add.at(count, rows, part.count)
        if log_weight is not None and part.log_weight is not None:
            np.add.at(log_weight, rows, part.log_weight)
    cells = None
    if keys := totals.keys:
        own = [part.cells.keyed(list(map(part.keys.index, keys))) for part in parts if part.cells]
        kept = pivots(totals.formula, features, totals.clustered)
        cells = add_cells(own, places, stored, c, kept).within(m, c, cell_bytes)
        check_levels(
            parse_formula(totals.formula), dict(zip(keys, map(len, cells.levels), strict=True))
        )
    return replace(
        totals,
        cells=cells,
        units=units,
        losses=add_losses(losses, units),
        levels=levels,
        count=count,
        weight=weight,
        log_weight=log_weight,
        mean=mean,
        cross=cross,
    )
