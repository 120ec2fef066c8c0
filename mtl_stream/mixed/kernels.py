"""Numba kernels that factor and weight each unit's rows.

Per-unit arrays keep the unit on their last axis and are worked through in tiles, so that the
innermost loops run over units and vectorise for any number of features.
"""

import numpy as np

from mtl_stream.accelerate import inner, kernel

PAD = 8  # after each line of a tile. With a power of two, lines would share the cache's sets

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
    gram, extra = np.empty((k, k)), np.empty(k)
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


@inner
def add_products(
    out: np.ndarray,
    at: tuple[int, int],
    left: np.ndarray,
    right: np.ndarray,
    pair: tuple[int, int],
    span: tuple[int, int],
    sign: float,
    n: int,
) -> None:
    """Add to `out[at]` sign times the sum of left[a, c] right[b, c], for c in `span`.

    (a, b) is `pair`. Four terms at a time spare three of four loads and stores of the sum.
    """
    (i, j), (a, b), (c, stop) = at, pair, span
    while c + 4 <= stop:
        for u in range(n):
            total = 0.0
            for d in range(4):
                total += left[a, np.uint64(c + d), u] * right[b, np.uint64(c + d), u]
            out[i, j, u] += sign * total
        c += 4
    for d in range(c, stop):
        for u in range(n):
            out[i, j, u] += sign * left[a, d, u] * right[b, d, u]


@inner
def add_multiples(
    out: np.ndarray,
    at: tuple[int, int],
    lines: np.ndarray,
    weights: np.ndarray,
    pair: tuple[int, int],
    span: tuple[int, int],
    sign: float,
    n: int,
) -> None:
    """Add to `out[at]` sign times the sum of lines[c, a] weights[b, c], as `add_products` does."""
    (i, j), (a, b), (c, stop) = at, pair, span
    while c + 4 <= stop:
        four = weights[b, c], weights[b, c + 1], weights[b, c + 2], weights[b, c + 3]
        for u in range(n):
            total = 0.0
            for d in range(4):
                total += lines[np.uint64(c + d), a, u] * four[d]
            out[i, j, u] += sign * total
        c += 4
    for d in range(c, stop):
        weight = sign * weights[b, d]
        for u in range(n):
            out[i, j, u] += lines[d, a, u] * weight


@kernel
def triangle_of(factor: np.ndarray) -> np.ndarray:
    """Return the lower triangular T with T'T = factor factor', by Givens rotations."""
    q = len(factor)
    triangle = np.empty((q, q))
    for a in range(q):
        for b in range(q):
            triangle[a, b] = factor[b, a]
    for a in range(q - 1, 0, -1):
        for b in range(a):
            length = np.hypot(triangle[a, a], triangle[b, a])
            if length > 0.0:
                cos, sin = triangle[a, a] / length, triangle[b, a] / length
                for c in range(a + 1):
                    own, other = triangle[a, c], triangle[b, c]
                    triangle[a, c], triangle[b, c] = (
                        cos * own + sin * other,
                        cos * other - sin * own,
                    )
    return triangle


@kernel
def whiten_tile(
    rows: np.ndarray, start: int, n: int, triangle: np.ndarray, work: np.ndarray, out: np.ndarray
) -> float:
    """Set `out` (k, q, line) to (V^-1 Rz)' for `n` units from `start`; return their log det K.

    V V' = K = I + B B' with B = Rzz T', where T is `triangle` and T'T = Psi / sigma2. Rzz, B, V
    and the result are all upper triangular, which saves most of the work. Entries of `out` outside
    the triangle are not touched. `work` is (2 q, q, line), for B and then V.
    """
    q, k = rows.shape[0], rows.shape[1]
    for a in range(q - 1, -1, -1):
        for j in range(a, k):
            source = rows[a, j, start : start + n]
            for u in range(n):
                out[j, a, u] = source[u]
        for b in range(a, q):
            for u in range(n):
                work[a, b, u] = 0.0
            add_multiples(work, (a, b), out, triangle, (a, b), (a, b + 1), 1.0, n)
        v = q + a  # this row of V, whose diagonal is kept as its reciprocal
        for b in range(q - 1, a - 1, -1):
            identity = 1.0 if a == b else 0.0
            for u in range(n):
                work[v, b, u] = identity
            add_products(work, (v, b), work, work, (a, b), (b, q), 1.0, n)
            add_products(work, (v, b), work, work, (v, q + b), (b + 1, q), -1.0, n)
            if b > a:
                for u in range(n):
                    work[v, b, u] *= work[q + b, b, u]
        for u in range(n):
            work[v, a, u] = 1.0 / np.sqrt(max(work[v, a, u], 1.0))
        for j in range(a, k):
            add_products(out, (j, a), work, out, (v, j), (a + 1, min(j + 1, q)), -1.0, n)
            for u in range(n):
                out[j, a, u] *= work[v, a, u]
    log_det = 0.0
    for a in range(q):
        # Eight factors to a logarithm cannot underflow, and logarithms are the slow part.
        for first in range(0, n, 8):
            product = 1.0
            for u in range(first, min(first + 8, n)):
                product *= work[q + a, a, u]
            log_det -= 2.0 * np.log(product)
    return log_det


@inner
def add_gram(white: np.ndarray, n: int, gram: np.ndarray) -> None:
    """Add to `gram` the products of a whitened tile's first columns after z, over `n` units."""
    q = white.shape[1]
    for a in range(len(gram)):
        for j in range(a, len(gram)):
            total = 0.0
            for c in range(q):
                for u in range(n):
                    total += white[q + a, c, u] * white[q + j, c, u]
            gram[a, j] += total
            gram[j, a] = gram[a, j]


def whiten_units(rows: np.ndarray, tile: int, factor: np.ndarray, out: np.ndarray) -> None:
    """Set `out` (q, k, M) to V^-1 Rz for every unit. It runs too seldom to repay compiling."""
    (q, k, n_units), line = rows.shape, tile + PAD
    work, white, triangle = np.empty((2 * q, q, line)), np.zeros((k, q, line)), triangle_of(factor)
    for start in range(0, n_units, tile):
        n = min(tile, n_units - start)
        whiten_tile(rows, start, n, triangle, work, white)
        out[:, :, start : start + n] = white[:, :, :n].swapaxes(0, 1)


@kernel
def weigh_units(
    first: int,
    stop: int,
    rows: np.ndarray,
    tile: int,
    factor: np.ndarray,
    out: np.ndarray,
    gram: np.ndarray,
) -> float:
    """Form Rz' K^-1 Rz for the units from `first` to `stop`, and return their log det K.

    Its first q rows go to `out` (q, k, M). The block of x and y is summed over the units into
    `gram` (p + 1, p + 1).
    """
    (q, k, _), line = rows.shape, tile + PAD
    work, white, triangle = np.empty((2 * q, q, line)), np.empty((k, q, line)), triangle_of(factor)
    log_det, zero = 0.0, int(np.intp(0))  # a literal 0 would compile `add_products` again
    for start in range(first, stop, tile):
        n = min(tile, stop - start)
        log_det += whiten_tile(rows, start, n, triangle, work, white)
        for a in range(q):
            for j in range(a, k):
                for u in range(n):
                    work[a, a, u] = 0.0
                add_products(work, (a, a), white, white, (a, j), (zero, a + 1), 1.0, n)
                for row, column in ((a, j), (j, a)):
                    if row < q:
                        target = out[row, column, start : start + n]
                        for u in range(n):
                            target[u] = work[a, a, u]
        add_gram(white, n, gram)
    return log_det
