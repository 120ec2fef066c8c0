"""Numba kernels that sort rows by unit and level, and fold those of one cell together."""

import numpy as np

from mtl_stream.accelerate import kernel


@kernel
def order_by(numbers: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort `order`, stably, by `numbers[order]`. Also return where each number's run ends."""
    low = numbers.min()
    ends = np.zeros(numbers.max() - low + 2, np.int64)
    for number in numbers:
        ends[number - low + 1] += 1
    for place in range(1, len(ends)):
        ends[place] += ends[place - 1]
    out = np.empty(len(order), np.int32)
    for row in order:
        place = numbers[row] - low
        out[ends[place]] = row
        ends[place] += 1
    return out, ends[:-1]


@kernel
def gather(source: np.ndarray, rows: np.ndarray, target: np.ndarray, start: int) -> None:
    """Copy `source[:, rows]` into `target` from column `start`. NumPy's `take` is slower at it."""
    for j in range(len(source)):
        values, out = source[j], target[j, start:]
        for row in range(len(rows)):
            out[row] = values[np.uint32(rows[row])]


@kernel
def compare(keys: np.ndarray) -> tuple[bool, int]:
    """Tell whether the columns of `keys` (1 + K, n) are sorted, and if so how many repeat one."""
    ties = 0
    for row in range(1, keys.shape[1]):
        step = 0
        for key in range(len(keys)):
            step = keys[key, row] - keys[key, row - 1]
            if step:
                break
        if step < 0:
            return False, 0
        ties += step == 0
    return True, ties


@kernel
def fold(keys: np.ndarray, values: np.ndarray, pivots: np.ndarray) -> int:
    """Replace the rows of each cell by at most one for each pivot, in place; return their number.

    This is Gram-Schmidt: the new rows give every column the same product with each pivot.
    `keys` (1 + K, n) are sorted, and `values` is (1 + c, n).
    """
    width, n = values.shape
    folded = np.empty((len(pivots), width))
    start = kept = 0
    while start < n:
        stop, same = start + 1, True
        while stop < n:
            for key in range(len(keys)):
                same &= keys[key, stop] == keys[key, start]
            if not same:
                break
            stop += 1
        size = min(stop - start, len(pivots))
        if size < stop - start:
            for step, pivot in enumerate(pivots):
                lead, squares = values[pivot, start:stop], 0.0
                for row in range(len(lead)):
                    squares += lead[row] * lead[row]
                scale = 1.0 / np.sqrt(squares) if squares > 0 else 0.0
                for j in range(width):
                    other, product = values[j, start:stop], 0.0
                    for row in range(len(lead)):
                        product += lead[row] * other[row]
                    folded[step, j] = product * scale
                    if j != pivot and step + 1 < size:
                        product *= scale * scale
                        for row in range(len(lead)):
                            other[row] -= product * lead[row]
                lead[:] = 0.0
        for step in range(size):
            for key in range(len(keys)):
                keys[key, kept] = keys[key, start]
            for j in range(width):
                whole = size == stop - start
                values[j, kept] = values[j, start + step] if whole else folded[step, j]
            kept += 1
        start = stop
    return kept
