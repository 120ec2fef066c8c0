"""Add up summaries of one model whose units and category levels may differ."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from mtl_stream.accelerate import kernel
from mtl_stream.errors import DataError
from mtl_stream.formula.features import Levels, sort_levels
from mtl_stream.formula.terms import parse_formula
from mtl_stream.summaries.moments import pair_places
from mtl_stream.summaries.summaries import Summaries, memory_budget, stored_features, too_many_units


@kernel
def _absorb(
    weight: np.ndarray,
    mean: np.ndarray,
    cross: np.ndarray,
    units: np.ndarray,
    columns: np.ndarray,
    pairs: np.ndarray,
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
            cross[unit, pairs[j]] += new_cross[new, j]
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


def _one_type(ids: list[pd.Index]) -> list[pd.Index]:
    """Give the ids of one column a common type that changes none of them."""
    if len({index.dtype for index in ids}) == 1:
        return ids
    if all(index.dtype.kind in "iuf" and (index % 1 == 0).all() for index in ids):
        low, high = min(int(index.min()) for index in ids), max(int(index.max()) for index in ids)
        for dtype in (np.int64, np.uint64):
            if np.iinfo(dtype).min <= low and high <= np.iinfo(dtype).max:
                return [index.astype(dtype) for index in ids]
    elif {index.dtype.kind for index in ids} == {"M"} or all(
        index.dtype == np.float64 or index.dtype.kind in "iu" for index in ids
    ):
        return ids
    elif all(index.dtype.kind in "iu" or index.inferred_type == "string" for index in ids):
        # The integer 101 is the text "101", unless it may have been read from "0101".
        text = [index.astype(str) for index in ids]
        numbers = [each for each, index in zip(text, ids, strict=True) if index.dtype.kind in "iu"]
        padded = [each[each.str.startswith("0")].str.lstrip("0") for each in text]
        if not any(each.isin(other).any() for each in padded for other in numbers):
            return text
    types = " and ".join(sorted({str(index.dtype) for index in ids}))
    raise DataError(
        f"The ids in {ids[0].name!r} have different types in different parts of the data "
        f"({types}), so the same unit cannot be recognised. Store them in one type."
    )


def unite(indexes: list[pd.Index]) -> tuple[pd.Index, list[np.ndarray]]:
    """Return the sorted union of `indexes`, and the place in it of each one's entries."""
    names, codes, levels = indexes[0].names, [], []
    for level in range(len(names)):
        first, *others = _one_type([index.get_level_values(level) for index in indexes])
        level_codes, values = first.append(others).factorize(sort=True)
        codes.append(level_codes)
        levels.append(values)
    places, units = codes[0], levels[0].rename(names[0])
    if len(names) > 1:
        for level_codes, values in zip(codes[1:], levels[1:], strict=True):
            _, rows, places = np.unique(
                places * len(values) + level_codes, return_index=True, return_inverse=True
            )
        units = pd.MultiIndex(levels, [level_codes[rows] for level_codes in codes], names=names)
    return units, np.split(places, np.cumsum([len(index) for index in indexes[:-1]], dtype=int))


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
            levels[factor] = sort_levels(factor, (label for labels in found for label in labels))
    return levels


def combine(parts: Sequence[Summaries]) -> Summaries:
    """Return the summaries of all the rows of `parts`, with the units sorted.

    The parts may be empty or unsorted. `merge` is this, with checks on the caller's input.
    """
    totals = replace(
        parts[0],
        n_dropped=sum(part.n_dropped for part in parts),
        bytes_read=sum(part.bytes_read for part in parts),
    )
    if not (parts := [part for part in parts if part.n_units]):
        return totals
    levels = unite_levels(totals.formula, [part.levels for part in parts])
    units, places = unite([part.units for part in parts])
    place_of = {f.key: place for place, f in enumerate(stored_features(totals.formula, levels))}
    m, c = len(units), len(place_of)
    if m * c * (c + 3) * 4 > memory_budget():
        raise too_many_units(tuple(units.names), m, c)

    count, weight, mean = np.zeros(m, np.int64), np.zeros(m), np.zeros((m, c))
    cross = np.zeros((m, c * (c + 1) // 2))
    log_weight = None if totals.weights is None else np.zeros(m)
    for part, rows in zip(parts, places, strict=True):
        columns = np.array([place_of[feature.key] for feature in part.features])
        pairs = pair_places(columns, c)[np.triu_indices(len(columns))]
        _absorb(weight, mean, cross, rows, columns, pairs, part.weight, part.mean, part.cross)
        count[rows] += part.count
        if log_weight is not None:
            log_weight[rows] += part.log_weight
    return replace(
        totals,
        units=units,
        levels=levels,
        count=count,
        weight=weight,
        log_weight=log_weight,
        mean=mean,
        cross=cross,
    )
