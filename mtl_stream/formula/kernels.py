"""Numba kernels for polynomials and splines."""

import numpy as np

from mtl_stream.accelerate import kernel

_TILE = 512  # rows whose pieces and distances stay in the nearest cache


@kernel
def recurrence(x: np.ndarray, root: np.ndarray, degree: int) -> tuple[np.ndarray, np.ndarray]:
    """Return R's alpha and norm2, each (degree + 1,), of the monic orthogonal polynomials.

    p[j + 1] = (x - alpha[j]) p[j] - norm2[j] / norm2[j - 1] p[j - 1], and norm2[j] = |p[j]|^2.
    `root` holds the square roots of the weights of `x`, and is overwritten.
    """
    alpha, norm2 = np.zeros(degree + 1), np.zeros(degree + 1)
    origin, last, now = x[len(x) // 2], np.zeros(len(x)), root
    for j in range(min(degree + 1, len(x))):
        squares, moment = 0.0, 0.0
        for i in range(len(x)):
            squares += now[i] * now[i]
            moment += now[i] * now[i] * (x[i] - origin)
        alpha[j], norm2[j] = origin + moment / squares, squares
        if j < degree:
            centre, ratio = alpha[j], squares / norm2[j - 1] if j else 0.0
            for i in range(len(x)):
                last[i] = (x[i] - centre) * now[i] - ratio * last[i]
            last, now = now, last
    return alpha, norm2


@kernel
def piecewise(x: np.ndarray, starts: np.ndarray, powers: np.ndarray, out: np.ndarray) -> None:
    """Fill `out` (width, rows) with polynomials in the distance from the start of x's piece.

    `starts` (pieces,) rise, and the first piece is for all x below the second. `powers` is
    (width, degree + 1, pieces), with the highest power first.
    """
    piece, distance = np.empty(_TILE, np.uint64), np.empty(_TILE)
    for first in range(0, len(x), _TILE):
        tile = x[first : first + _TILE]
        piece[:] = 0
        for start in starts[1:]:
            for i in range(len(tile)):
                piece[i] += np.uint64(tile[i] >= start)
        for i in range(len(tile)):
            distance[i] = tile[i] - starts[piece[i]]
        for column in range(len(out)):
            values = out[column, first : first + _TILE]
            values[:] = 0.0
            for factors in powers[column]:
                for i in range(len(tile)):
                    values[i] = values[i] * distance[i] + factors[piece[i]]
