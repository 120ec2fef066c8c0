"""Whether an absent chunk of someone else's store held the fill value, or is lost.

zarr does not write a chunk that holds only the fill value, so the two look the same. The
stored chunks on either side tell them apart.
"""

from typing import Any

import numpy as np

from mtl_stream.sources.arrays import Care

_FEW_CHANGES = 16  # a chunk without one then has a chance of about exp(-16)
_LONG_RUN = 32


def _neighbours(
    array: Any, index: tuple[int, ...], fill: Any, step: int
) -> tuple[np.ndarray | None, int]:
    """Return the nearest chunk along axis 0 with other values, near edge first, and its place."""
    spans = [slice(i * size, (i + 1) * size) for i, size in zip(index, array.chunks, strict=True)]
    size, place = array.chunks[0], index[0] + step
    while 0 <= place * size < array.shape[0]:
        values = np.asarray(array[(slice(place * size, (place + 1) * size), *spans[1:])])
        if np.any(values != fill):
            return values[::step], place
        place += step
    return None, place


def _is_first_of_equal_units(array: Any, fill: Any, rows: int) -> bool:
    """Return whether ids 1 and 2 follow, each with as many rows as id 0 would have."""
    places = (rows, 2 * rows - 1, 2 * rows, 3 * rows - 1, 3 * rows)
    found = array.oindex[[place for place in places if place < array.shape[0]]].tolist()
    return len(found) > 1 and found == [fill + i for i in (1, 1, 2, 2, 3)][: len(found)]


def held_fill_value(
    array: Any, index: tuple[int, ...], fill: Any, care: Care
) -> tuple[bool, range]:
    """Judge the absent chunk at `index`. The verdict holds for the run of chunks returned."""
    (before, low), (after, high) = (_neighbours(array, index, fill, step) for step in (-1, 1))
    sides, run = [side for side in (before, after) if side is not None], range(low + 1, high)
    if not sides:  # a constant column, or a constant patch of a grid
        return care != "id" or array.ndim > 1, run
    # How far the fill value runs on into each neighbour.
    runs = [int(np.argmax((side != fill).reshape(len(side), -1).any(axis=1))) for side in sides]
    numbered = before is None and array.ndim == 1 and array.dtype.kind in "iuf"
    if numbered and _is_first_of_equal_units(array, fill, high * array.chunks[0]):
        return True, run
    if care == "id":
        return min(runs) > 1, run
    if min(n * side[:1].size for n, side in zip(runs, sides, strict=True)) >= _LONG_RUN:
        return True, run
    ends = [np.asarray(array[(place,) * array.ndim]) for place in (0, -1)]
    indicator = all(np.isin(values, (0, 1)).all() for values in (*sides, *ends))
    if care == "feature":
        return indicator or any(np.any(side == fill) for side in sides), run
    changes = (side[1:] != side[:-1] if indicator else side != fill for side in sides)
    return any(np.sum(changed) <= min(_FEW_CHANGES, changed.size // 8) for changed in changes), run
