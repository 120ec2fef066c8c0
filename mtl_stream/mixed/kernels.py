"""Numba kernels that factor and weight each unit's rows.

Per-unit arrays keep the unit on their last axis and are worked through in tiles, so that the
innermost loops run over units and vectorise for any number of features.
"""

import numpy as np

from mtl_stream.accelerate import kernel

TILE = 128

# A pivot this small beside its diagonal entry is rounding error: the feature does not vary
# in this unit once the features before it are held fixed.
_FLAT = 1e-12


@kernel
def factor_units(
    cross: np.ndarray,
    places: np.ndarray,
    mean: np.ndarray,
    weight: np.ndarray,
    rows: np.ndarray,
    rests: np.ndarray,
) -> None:
    """Split each unit's Gram matrix as Rz' Rz + Rr' Rr, without forming it.

    cross: (M, pairs) centred cross-products; places: (k, k) position in `cross` of each pair
    of columns, -1 where it is zero; mean: (k, M); weight: (M,). Fills `rows` (q, k, M) with the
    upper trapezoidal Rz and `rests` with each unit's upper triangle of Rr' Rr, for x and y.
    """
    q, k, n_units = rows.shape
    gram = np.zeros((k, k))
    extra = np.zeros(k)
    for i in range(n_units):
        for a in range(k):
            extra[a] = np.sqrt(weight[i]) * mean[a, i]
            for b in range(a, k):
                gram[a, b] = cross[i, places[a, b]] if places[a, b] >= 0 else 0.0
        for a in range(q):
            # One step of a semi-definite Cholesky factorisation of the centred part.
            floor = _FLAT * cross[i, places[a, a]] if places[a, a] >= 0 else 0.0
            scale = 1.0 / np.sqrt(gram[a, a]) if gram[a, a] > floor else 0.0
            for b in range(a, k):
                gram[a, b] *= scale
            for b in range(a + 1, k):
                for c in range(b, k):
                    gram[b, c] -= gram[a, b] * gram[a, c]
            # A Givens rotation brings in the row of means.
            length = np.sqrt(gram[a, a] ** 2 + extra[a] ** 2)
            cos, sin = 1.0, 0.0
            if length * length > _FLAT * _FLAT * weight[i] * mean[a, i] ** 2:
                cos, sin = gram[a, a] / length, extra[a] / length
            for b in range(a, k):
                rows[a, b, i] = cos * gram[a, b] + sin * extra[b]
                extra[b] = cos * extra[b] - sin * gram[a, b]
        pair = 0
        for a in range(q, k):
            for b in range(a, k):
                rests[i, pair] = gram[a, b] + extra[a] * extra[b]
                pair += 1


@kernel
def multiply_packed(triangles: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    """Add to `out` (M, c) each symmetric matrix, given as its upper triangle, times `vector`."""
    for i in range(len(out)):
        pair = 0
        for a in range(len(vector)):
            out[i, a] += triangles[i, pair] * vector[a]
            for b in range(a + 1, len(vector)):
                out[i, a] += triangles[i, pair + b - a] * vector[b]
                out[i, b] += triangles[i, pair + b - a] * vector[a]
            pair += len(vector) - a


@kernel
def whiten_tile(
    rows: np.ndarray, start: int, n: int, factor: np.ndarray, work: np.ndarray, out: np.ndarray
) -> float:
    """Set `out` (q, k, TILE) to L^-1 Rz for `n` units from `start`; return their log det K.

    L L' = K = I + Rzz F F' Rzz', where `factor` is F (q, q) and F F' = Psi / sigma2.
    `work` is (2, q, q, TILE).
    """
    q, k = rows.shape[0], rows.shape[1]
    for a in range(q):
        for j in range(k):
            source = rows[a, j, start : start + n]
            for u in range(n):
                out[a, j, u] = source[u]
        for b in range(q):
            for u in range(n):
                work[0, a, b, u] = 0.0
            for c in range(a, q):
                entry = factor[c, b]
                for u in range(n):
                    work[0, a, b, u] += out[a, c, u] * entry
    # Row by row, L goes in work[1] with the reciprocals of its diagonal.
    for a in range(q):
        for b in range(a + 1):
            identity = 1.0 if a == b else 0.0
            for u in range(n):
                work[1, a, b, u] = identity
            for c in range(q + b):
                side, column, sign = (0, c, 1.0) if c < q else (1, c - q, -1.0)
                for u in range(n):
                    work[1, a, b, u] += sign * work[side, a, column, u] * work[side, b, column, u]
            if b < a:
                for u in range(n):
                    work[1, a, b, u] *= work[1, b, b, u]
        for u in range(n):
            work[1, a, a, u] = 1.0 / np.sqrt(max(work[1, a, a, u], 1.0))
        for j in range(k):
            for b in range(a):
                for u in range(n):
                    out[a, j, u] -= work[1, a, b, u] * out[b, j, u]
            for u in range(n):
                out[a, j, u] *= work[1, a, a, u]
    log_det = 0.0
    for a in range(q):
        # Eight factors to a logarithm cannot underflow, and logarithms are the slow part.
        for first in range(0, n, 8):
            product = 1.0
            for u in range(first, min(first + 8, n)):
                product *= work[1, a, a, u]
            log_det -= 2.0 * np.log(product)
    return log_det


@kernel
def whiten_units(rows: np.ndarray, factor: np.ndarray, out: np.ndarray) -> None:
    """Set `out` (q, k, M) to L^-1 Rz for every unit."""
    q, k, n_units = rows.shape
    work, white = np.empty((2, q, q, TILE)), np.empty((q, k, TILE))
    for start in range(0, n_units, TILE):
        n = min(TILE, n_units - start)
        whiten_tile(rows, start, n, factor, work, white)
        for a in range(q):
            for j in range(k):
                for u in range(n):
                    out[a, j, start + u] = white[a, j, u]


@kernel
def weigh_units(rows: np.ndarray, factor: np.ndarray, out: np.ndarray, gram: np.ndarray) -> float:
    """Form Rz' K^-1 Rz for every unit and return the sum of log det K.

    Its first q rows go to `out` (q, k, M). The block of x and y is summed over the units into
    `gram` (p + 1, p + 1).
    """
    q, k, n_units = rows.shape
    work = np.empty((2, q, q, TILE))
    white = np.empty((q, k, TILE))
    log_det = 0.0
    for start in range(0, n_units, TILE):
        n = min(TILE, n_units - start)
        log_det += whiten_tile(rows, start, n, factor, work, white)
        for a in range(q):
            for j in range(k):
                target = out[a, j, start : start + n]
                for u in range(n):
                    target[u] = 0.0
                for c in range(q):
                    for u in range(n):
                        target[u] += white[c, a, u] * white[c, j, u]
        for a in range(q, k):
            for j in range(a, k):
                total = 0.0
                for c in range(q):
                    for u in range(n):
                        total += white[c, a, u] * white[c, j, u]
                gram[a - q, j - q] += total
                gram[j - q, a - q] = gram[a - q, j - q]
    return log_det
