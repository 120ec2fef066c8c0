"""The distributions of a response, each with its link."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

GAUSSIAN, BINOMIAL, POISSON, NEGATIVE_BINOMIAL = range(4)  # what the kernels know them by
DISPERSED = (GAUSSIAN, NEGATIVE_BINOMIAL)  # these have a parameter phi for their variance
COUNTS = (POISSON, NEGATIVE_BINOMIAL)


@dataclass(frozen=True)
class Family:
    code: int
    inverse_link: Callable[[np.ndarray], np.ndarray]
    mean: Callable[[np.ndarray, np.ndarray], np.ndarray]  # where eta is normal with a variance


def _logistic_mean(eta: np.ndarray, variance: np.ndarray) -> np.ndarray:
    """Integrate by Gauss-Hermite quadrature, since there is no closed form."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    deviation, total = np.sqrt(variance), np.zeros(np.shape(eta))
    for node, weight in zip(nodes, weights / weights.sum(), strict=True):
        total += weight * expit(eta + node * deviation)
    return total


def _count_mean(eta: np.ndarray, variance: np.ndarray) -> np.ndarray:
    return np.exp(eta + variance / 2)


FAMILIES = {
    "gaussian": Family(GAUSSIAN, lambda eta: eta, lambda eta, variance: eta),
    "binomial": Family(BINOMIAL, expit, _logistic_mean),
    "poisson": Family(POISSON, np.exp, _count_mean),
    "negative_binomial": Family(NEGATIVE_BINOMIAL, np.exp, _count_mean),
}


def is_gaussian(family: object) -> bool:
    """Tell whether the `family` option, a name or a mapping by unit, asks for the linear model."""
    return isinstance(family, str) and family == "gaussian"
