"""One index of the units that several parts of the data hold."""

import numpy as np
import pandas as pd

from mtl_stream.columns.spelling import unify
from mtl_stream.errors import DataError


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


def appended(units: pd.Index, new: pd.Index) -> pd.Index:
    """Return `units` and then `new`, none of which is among them, with ids of one type."""
    if not len(new):
        return units
    if units.nlevels == 1 and units.dtype == new.dtype:
        return units.append(new).rename(units.name)
    united, places = unite([units, new])
    return united[np.concatenate(places)]


def unite(indexes: list[pd.Index]) -> tuple[pd.Index, list[np.ndarray]]:
    """Return the sorted union of `indexes`, and the place in it of each one's entries."""
    names, codes, levels = indexes[0].names, [], []
    for level in range(len(names)):
        first, *others = _one_type([index.get_level_values(level) for index in indexes])
        level_codes, values = first.append(others).factorize(sort=True)
        if (unified := unify(values)) is not values:
            joined, values = unified.factorize(sort=True)
            level_codes = joined[level_codes]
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
