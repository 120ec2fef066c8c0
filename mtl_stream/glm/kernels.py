"""Each family's log-likelihood of a row, in one form: hits eta - trials b(eta).

| family            | eta           | hits    | trials        | b(eta)         |
| binomial          | log odds      | w y     | w             | log(1 + e^eta) |
| poisson           | log mean      | w y     | w             | e^eta          |
| negative binomial | log(mean phi) | w y     | w (y + 1/phi) | log(1 + e^eta) |
| gaussian          | mean          | w y/phi | w / phi       | eta^2 / 2      |

The exponential and the logarithm are polynomials here, since calls to the C library would keep
the loops from vectorising.
"""

import numpy as np

from mtl_stream.accelerate import kernel
from mtl_stream.families import GAUSSIAN, NEGATIVE_BINOMIAL, POISSON
from mtl_stream.mixture import elementary

_ATANH = tuple((2 / power, 2 / (power - 2)) for power in range(23, 0, -4))
_LARGEST = 300.0  # of an exponent, so that the square of the result is still finite
# A row's least curvature, for a weight of 1. Its working response divides by it.
LEAST_CURVE = 1e-12
_BLOCK = 512  # rows whose table stays in the first cache
N_BINS = 3  # of a logistic eta: under -1, over 1, and between


@kernel
def exp(x: float) -> float:
    return elementary.exp(min(max(x, -_LARGEST), _LARGEST))


@kernel
def cumulants(family: int, own: int, size: int, table: np.ndarray) -> None:
    """From the first `size` etas in `table[0]`, put b, b' and b'' in its next three rows.

    The first `own` are of `family`, and the rest are normal.
    """
    own = 0 if family == GAUSSIAN else own
    for j in range(np.uint64(own), np.uint64(size)):
        table[1, j], table[2, j], table[3, j] = table[0, j] ** 2 / 2, table[0, j], 1.0
    if family == POISSON:
        for j in range(own):
            table[1, j] = table[2, j] = table[3, j] = exp(table[0, j])
        return
    for j in range(own):  # two short loops run faster than one whose steps wait for each other
        table[3, j] = exp(-abs(table[0, j]))
    for j in range(own):
        eta, odds = table[0, j], table[3, j]
        both = 1.0 / ((1.0 + odds) * (2.0 + odds))
        likelier, ratio = (2.0 + odds) * both, odds * (1.0 + odds) * both
        square, even, odd = ratio * ratio, 0.0, 0.0  # log(1 + odds) = 2 atanh(ratio)
        for high, low in _ATANH:
            even, odd = even * (square * square) + low, odd * (square * square) + high
        table[1, j] = max(eta, 0.0) + (even + odd * square) * ratio
        table[2, j] = likelier if eta > 0 else odds * likelier
        table[3, j] = odds * likelier * likelier


@kernel
def canonical(family: int, y: float, weight: float, phi: float) -> tuple[float, float, float]:
    """Return a row's hits and trials, and what a normal row's log-likelihood has besides."""
    if family == GAUSSIAN:
        return weight * y / phi, weight / phi, -weight * y * y / (2 * phi)
    return weight * y, weight * (y + 1 / phi) if family == NEGATIVE_BINOMIAL else weight, 0.0


@kernel
def add_unit_part(
    eta: np.ndarray,
    variance: np.ndarray,
    z: np.ndarray,
    places: np.ndarray,
    theta: np.ndarray,
    covariance: np.ndarray,
) -> None:
    """Add z'theta to `eta` and set `variance` to z'Cz.

    z: (q, rows); places: (rows,) each row's unit; theta: (M, q); covariance: (M, q, q).
    """
    for row in range(len(eta)):
        unit, total = np.uint32(places[row]), 0.0
        for a in range(len(z)):
            eta[row] += z[a, row] * theta[unit, a]
            inner = 0.5 * covariance[unit, a, a] * z[a, row]
            for b in range(a):
                inner += covariance[unit, a, b] * z[b, row]
            total += inner * z[a, row]
        variance[row] = max(2 * total, 0.0)


@kernel
def linearise(
    family: int, phi: float, eta: np.ndarray, y: np.ndarray, weight: np.ndarray, out: np.ndarray
) -> float:
    """Return the rows' log-likelihood, less `normalising`, with `eta` on the scale of the link.

    `out` (4, rows) receives each row's curvature h, its score over h, b''' / b'', and a bin from
    0 to N_BINS - 1 within which that last ratio varies little.
    """
    table, total = np.empty((4, _BLOCK)), 0.0
    shift = np.log(phi) if family == NEGATIVE_BINOMIAL else 0.0
    bounded = family not in (GAUSSIAN, POISSON)
    for start in range(0, len(eta), _BLOCK):
        size, first = min(_BLOCK, len(eta) - start), np.uint64(start)
        for j in range(np.uint64(size)):
            table[0, j] = eta[first + j] + shift
        cumulants(family, size, size, table)
        for j in range(np.uint64(size)):
            hits, trials, rest = canonical(family, y[first + j], weight[first + j], phi)
            total += hits * table[0, j] - trials * table[1, j] + rest
            out[0, first + j] = curve = trials * max(table[3, j], LEAST_CURVE)
            out[1, first + j] = (hits - trials * table[2, j]) / curve
            out[2, first + j] = 1 - 2 * table[2, j] if bounded else 1.0 * (family == POISSON)
            out[3, first + j] = bounded * (1.0 * (table[0, j] > -1) + 1.0 * (table[0, j] > 1))
    return total
