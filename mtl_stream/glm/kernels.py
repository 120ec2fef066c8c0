"""Row-wise expectations of the log-likelihood y eta - b(eta), for a normal eta."""

import numpy as np

from mtl_stream.accelerate import kernel
from mtl_stream.families import BINOMIAL, POISSON

# Five-point Gauss-Hermite quadrature: the nodes 0, +-NEAR and +-FAR, and their weights.
_NEAR, _FAR = np.sqrt(5 - np.sqrt(10)), np.sqrt(5 + np.sqrt(10))
_CENTRE, _NEAR_WEIGHT, _FAR_WEIGHT = 8 / 15, (7 + np.sqrt(40)) / 60, (7 - np.sqrt(40)) / 60
_WEIGHTS = (_CENTRE, _NEAR_WEIGHT, _NEAR_WEIGHT, _FAR_WEIGHT, _FAR_WEIGHT)
_WIDEST = 100.0  # a variance of eta beyond this would overflow, and means "unknown" as it is


@kernel
def _odds_against(eta: float, variance: float) -> tuple[float, float, float, float, float]:
    """Return exp(-eta) at the five nodes."""
    deviation = np.sqrt(min(variance, _WIDEST))
    centre = np.exp(-min(max(eta, -200.0), 200.0))
    near, far = np.exp(_NEAR * deviation), np.exp(_FAR * deviation)
    return centre, centre * near, centre / near, centre * far, centre / far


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
    eta: np.ndarray,
    variance: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    places: np.ndarray,
    family: np.ndarray,
    adjustments: np.ndarray,
    slack: float,
) -> None:
    """Turn `eta` into the working response, and `weight` into the working weight.

    With m = E b'(eta) and w = E b''(eta), they are eta + (y - m) / w and weight w / dispersion.
    `family` is (M,). `adjustments` (M, 3) holds each unit's shift of eta, pseudo-count for a
    row of weight 1, and dispersion. A count's eta stays within `slack` above log(1 + y).
    """
    for row in range(len(eta)):
        unit = np.uint32(places[row])
        centre, pseudo = eta[row] + adjustments[unit, 0], adjustments[unit, 1]
        mean, slope, target = centre, 1.0, y[row]
        if family[unit] == BINOMIAL:
            mean, slope = 0.0, 0.0
            odds = _odds_against(centre, variance[row])
            for node in range(5):
                chance = 1.0 / (1.0 + odds[node])
                mean += _WEIGHTS[node] * chance
                slope += _WEIGHTS[node] * chance * chance * odds[node]
            target += pseudo * (0.5 - mean)
        elif family[unit] == POISSON:
            lift = min(variance[row], _WIDEST) / 2
            if centre + lift > slack:
                centre = min(centre, np.log1p(y[row]) + slack - lift)
            mean = slope = np.exp(centre + lift)
            target += 0.5 * pseudo
        # The floor shortens a step out of a flat tail, and leaves the solution where it is.
        slope = max(slope, pseudo / max(abs(centre), 4.0), 1e-13)
        eta[row] = centre + (target - mean) / slope
        weight[row] *= slope / adjustments[unit, 2]


@kernel
def add_logliks(
    out: np.ndarray,
    eta: np.ndarray,
    variance: np.ndarray,
    y: np.ndarray,
    weight: np.ndarray,
    z: np.ndarray,
    places: np.ndarray,
    family: np.ndarray,
    first: np.ndarray,
    steps: np.ndarray,
) -> None:
    """Add each row's weight E[y eta - b(eta)] to `out` (n,), for each of its unit's alternatives.

    Unit i has the alternatives first[i] to first[i + 1], which add `steps` (n, q) to its theta.
    """
    for row in range(len(eta)):
        unit = places[row]
        for alternative in range(first[unit], first[unit + 1]):
            centre = eta[row]
            for a in range(len(z)):
                centre += z[a, row] * steps[alternative, a]
            if family[unit] == BINOMIAL:
                odds = _odds_against(centre, variance[row])
                value = (y[row] - 1.0) * centre - _CENTRE * np.log1p(odds[0])
                value -= _NEAR_WEIGHT * np.log((1.0 + odds[1]) * (1.0 + odds[2]))
                value -= _FAR_WEIGHT * np.log((1.0 + odds[3]) * (1.0 + odds[4]))
            elif family[unit] == POISSON:
                value = y[row] * centre - np.exp(min(centre + variance[row] / 2, 300.0))
            else:
                value = -0.5 * ((y[row] - centre) ** 2 + variance[row])
            out[alternative] += weight[row] * value
