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
    truth: np.ndarray  # the table's (1 + F, n): log odds with a column of zeros first, or slopes
    expected: np.ndarray  # each row's response, for one who knows the parameters and the features


def described(
    seed, n_units=300, n_rows=12, *, subgroups=3, gap=3.0, useless=0, strength=1.0, binary=False
):
    rng, unit = np.random.default_rng(seed), np.repeat(np.arange(n_units), n_rows)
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
        truth, theta, weighted = SLOPES, design @ SLOPES, [(1.0, design @ SLOPES)]
    else:
        alpha = gap * np.array([[0, 0], [1, 0.3], [0.2, 1]])[:subgroups]
        chances = softmax(
            np.column_stack([np.zeros(n_units), design @ ODDS])[:, :subgroups], axis=1
        )
        labels = (chances.cumsum(axis=1) < rng.random((n_units, 1))).sum(axis=1)
        truth, theta = np.pad(ODDS, [(0, 0), (1, 0)])[:, :subgroups], alpha[labels]
        weighted = [
            (p[unit], np.tile(a, (n_units, 1))) for p, a in zip(chances.T, alpha, strict=True)
        ]
    theta = theta + 0.3 * rng.normal(size=(n_units, 2))
    x, z, noise = rng.normal(size=(3, len(unit)))
    eta = 0.5 * x + theta[unit, 0] + theta[unit, 1] * z
    y = (rng.random(len(unit)) < expit(eta)).astype(int) if binary else eta + noise
    rows = pd.DataFrame({"unit": unit, "x": x, "z": z, "y": y})
    # The logistic curve, averaged over the units' own spread, is nearly a flatter one.
    link = (
        (lambda eta: expit(eta / np.sqrt(1 + np.pi / 8 * 0.09 * (1 + z**2))))
        if binary
        else np.positive
    )
    expected = sum(p * link(0.5 * x + m[unit, 0] + m[unit, 1] * z) for p, m in weighted)
    truth = np.vstack([truth[:1], strength * truth[1:], np.zeros((useless, truth.shape[1]))])
    return Described(rows, features.rename_axis("unit"), labels, truth, expected)


def unseen(seed, **options):
    """Return another draw, whose units have other ids."""
    drawn = described(seed + 10**6, **options)
    rows = drawn.rows.assign(unit=drawn.rows.unit + 10**6)
    return drawn._replace(rows=rows, features=drawn.features.rename(lambda unit: unit + 10**6))


def holds_truth(fit, drawn):
    """Return the share of the intervals in `feature_table` that do; NaN if S is wrong."""
    if fit.n_subgroups != drawn.labels.max() + 1:
        return np.nan
    truth = drawn.truth[1:]
    if fit.n_subgroups > 1:
        match = pd.crosstab(fit.labels.to_numpy(), drawn.labels).to_numpy().argmax(axis=1)
        truth = drawn.truth[:, match[1:]] - drawn.truth[:, match[:1]]
    table = fit.feature_table()
    return np.mean((table.ci_low < truth.ravel()) & (truth.ravel() < table.ci_high))
