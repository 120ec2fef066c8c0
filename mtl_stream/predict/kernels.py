"""Numba kernels that add to the rows' predictions and to their variances."""

import numpy as np

from mtl_stream.accelerate import kernel

TILE = 256  # rows, so that their columns stay in the nearest cache


@kernel
def add_term(
    eta: np.ndarray, column: np.ndarray, coefficients: np.ndarray, places: np.ndarray
) -> bool:
    """Add the column times its one coefficient, or each row's. Tell whether it is ever infinite."""
    infinite = False
    if len(coefficients) == 1:
        shared = coefficients[0]
        for row in range(len(eta)):
            eta[row] += column[row] * shared
            infinite |= abs(column[row]) == np.inf
    else:
        for row in range(len(eta)):
            eta[row] += column[row] * coefficients[np.uint32(places[row])]
            infinite |= abs(column[row]) == np.inf
    return infinite


@kernel
def add_forms(
    out: np.ndarray, w: np.ndarray, shared: np.ndarray, own: np.ndarray, places: np.ndarray
) -> None:
    """Add w' shared w + z' own[place] z for each column w of (k, rows). z is its first q."""
    for start in range(0, len(out), TILE):
        total = out[start : start + TILE]
        for a in range(len(shared)):
            left = w[a, start : start + TILE]
            for b in range(a + 1):
                right, weight = w[b, start : start + TILE], shared[a, b] * (1 + (a != b))
                for row in range(len(total)):
                    total[row] += weight * left[row] * right[row]
        for row in range(start, start + len(total)):
            place, value = places[row], 0.0
            for a in range(own.shape[1]):
                inner = 0.5 * own[place, a, a] * w[a, row]
                for b in range(a):
                    inner += own[place, a, b] * w[b, row]
                value += inner * w[a, row]
            out[row] += 2 * value
