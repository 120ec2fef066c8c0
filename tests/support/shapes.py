"""Populations of units that scatter in other ways than a normal of one spread."""

from functools import cache

import numpy as np
import pandas as pd

from tests.support import panels
from tests.support.panels import BETA, Planted


def _curve(rng, n):
    along = rng.uniform(-1, 1, n)
    return np.column_stack([along, along**2 + 0.1 * rng.normal(size=n)])


def _floor(rng, n):
    return np.column_stack([np.maximum(rng.normal(1, 1, n), 0), rng.normal(size=n)])


def _funnel(rng, n):
    level = rng.gamma(3, size=n)
    return np.column_stack([level, level * rng.normal(size=n)])


def _arc(rng, n):
    angle, radius = rng.normal(0, 0.7, n), rng.normal(1, 0.1, n)
    return np.column_stack([radius * np.sin(angle), radius * np.cos(angle)])


# Each gives (n, 2) intercepts and slopes, which are then standardised.
TUNED = {
    "gamma": lambda rng, n: rng.gamma(2, size=(n, 2)),
    "lognormal": lambda rng, n: rng.lognormal(0, 0.6, (n, 2)),
    "uniform": lambda rng, n: rng.uniform(size=(n, 2)),
    "curve": _curve,
    "floor": _floor,
    "spreads": lambda rng, n: rng.normal(size=(n, 2)),
}
# None of these was run while the method was being tuned.
UNTUNED = {
    "exponential": lambda rng, n: rng.exponential(size=(n, 2)),
    "triangle": lambda rng, n: rng.dirichlet([1, 1, 1], n)[:, :2],
    "funnel": _funnel,
    "arc": _arc,
    "laplace": lambda rng, n: rng.laplace(size=(n, 2)),
}
SHAPES = TUNED | UNTUNED
CENTRES = np.array([[0.0, 0.0], [9.0, -3.0], [2.0, 9.0]])


@cache
def _moments(shape):
    many = SHAPES[shape](np.random.default_rng(0), 100_000)
    return many.mean(axis=0), many.std(axis=0)


def effects(shape, rng, n):
    """Return (n, 2) draws of a shape, with mean 0 and deviation 1."""
    mean, deviation = _moments(shape)
    return (SHAPES[shape](rng, n) - mean) / deviation


def plant(name, seed, shape, n_subgroups):
    """Return a real panel's residuals about subgroups of a shape, or normal ones for None."""
    n_units = panels.panel(name).unit.nunique()
    drawn = shape and effects(shape, np.random.default_rng([seed, 1]), n_units)
    return panels.plant(name, seed, CENTRES[:n_subgroups] / 2, drawn)


def scatter(shape, seed, n_units, n_subgroups, n_rows=20):
    """Return rows of `panels.FORMULA` with noise 1. The subgroups are 9 or more deviations apart.

    In "spreads" their deviations are 0.3, 1 and 1.6.
    """
    rng = np.random.default_rng(seed)
    labels, alpha = rng.permutation(n_units) % n_subgroups, CENTRES[:n_subgroups]
    spread = np.array([0.3, 1, 1.6])[labels, None] if shape == "spreads" else 1
    theta = alpha[labels] + spread * effects(shape, rng, n_units)
    return _planted(rng, labels, alpha, theta, n_rows)


def satellite(shape, seed, n_units, size):
    """Return one population, and `size` units that lie 2 deviations beyond an edge of it."""
    rng, labels = np.random.default_rng(seed), 1 * (np.arange(n_units) < size)
    theta, centre = effects(shape, rng, n_units), np.full(2, rng.uniform(-1, 2.5))
    centre[seed % 2] = np.quantile(theta[:, seed % 2], 0.002) - 2
    theta[:size] = rng.normal(centre, 0.3, (size, 2))
    return _planted(rng, labels, np.array([np.zeros(2), centre]), theta, 20)


def _planted(rng, labels, alpha, theta, n_rows):
    unit = np.repeat(np.arange(len(labels)), n_rows)
    z, x1, x2, noise = rng.normal(size=(4, len(unit)))
    y = theta[unit, 0] + theta[unit, 1] * z + BETA[0] * x1 + BETA[1] * x2 + noise
    rows = pd.DataFrame({"unit": unit, "z": z, "x1": x1, "x2": x2, "y": y})
    return Planted(rows, labels, alpha, theta)
