"""Panels whose units come with features that tell their subgroup, or their coefficients."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

FORMULA = "y ~ x + (1 + z | unit)"
# The log odds of subgroups 1 and 2 against 0: an intercept, then `size`, `age` and `kind[town]`.
ODDS = np.array([[-0.5, -1.0], [1.0, -0.8], [0.0, 0.6], [0.8, 0.0]])
# Without subgroups, what the same add to the intercept and to the slope of z.
SLOPES = np.array([[0.0, 1.0], [0.6, 0.0], [0.0, -0.3], [0.0, 0.0]])


class Described(NamedTuple):
    rows: pd.DataFrame
    features: pd.DataFrame
    labels: np.ndarray
    expected: np.ndarray  # each row's response, for one who knows the parameters and the features


def described(
    seed, n_units=300, n_rows=12, *, subgroups=3, gap=3.0, useless=0, strength=1.0, binary=False
):
    rng = np.random.default_rng(seed)
    size, age, town = (
        rng.normal(size=n_units),
        rng.exponential(size=n_units),
        rng.random(n_units) < 0.4,
    )
    features = pd.DataFrame({"size": size, "age": age, "kind": np.where(town, "town", "city")})
    features = features.assign(**{f"noise{n}": rng.normal(size=n_units) for n in range(useless)})
    design = np.column_stack([np.ones(n_units), strength * np.column_stack([size, age, town])])
    if subgroups == 1:
        labels = np.zeros(n_units, int)
        theta = mean = design @ SLOPES
    else:
        alpha = gap * np.array([[0, 0], [1, 0.3], [0.2, 1]])[:subgroups]
        chances = softmax(
            np.column_stack([np.zeros(n_units), design @ ODDS])[:, :subgroups], axis=1
        )
        labels = (chances.cumsum(axis=1) < rng.random((n_units, 1))).sum(axis=1)
        theta, mean = alpha[labels], chances @ alpha
    theta = theta + 0.3 * rng.normal(size=(n_units, 2))
    unit = np.repeat(np.arange(n_units), n_rows)
    x, z, noise = rng.normal(size=(3, len(unit)))
    eta = 0.5 * x + theta[unit, 0] + theta[unit, 1] * z
    y = (rng.random(len(unit)) < expit(eta)).astype(int) if binary else eta + noise
    rows = pd.DataFrame({"unit": unit, "x": x, "z": z, "y": y})
    expected = 0.5 * x + mean[unit, 0] + mean[unit, 1] * z
    return Described(rows, features.rename_axis("unit"), labels, expected)
