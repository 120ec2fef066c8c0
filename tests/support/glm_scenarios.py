"""Simulated binary and count responses with known subgroups."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

FORMULA = "y ~ x1 + x2 + (1 + z | unit)"


@dataclass(frozen=True)
class Scenario:
    families: tuple[str, ...]  # the units take these in turn
    n_units: int
    rows: int
    n_subgroups: int
    level: float  # the mean intercept
    gap: float = 1.5  # between subgroups' slopes; their intercepts are half as far apart
    psi: float = 0.05
    shape: float | None = None  # counts are negative binomial with this shape
    slope: bool = True  # without it, units differ in their intercept alone
    trials: tuple[int, int] | None = None  # the range of a binomial row's, given as its weight


@dataclass(frozen=True)
class Draw:
    data: pd.DataFrame
    family: Any
    labels: np.ndarray
    alpha: np.ndarray
    beta: np.ndarray
    formula: str
    weights: str | None


def draw(scenario: Scenario, seed: Any) -> Draw:
    rng, n_units = np.random.default_rng(seed), scenario.n_units
    labels = rng.permutation(n_units) % scenario.n_subgroups
    grid = (np.arange(scenario.n_subgroups) - (scenario.n_subgroups - 1) / 2) * scenario.gap
    alpha, beta = (
        np.column_stack([scenario.level + grid / 2, np.roll(grid, 1)]),
        np.array([0.5, -0.3]),
    )
    theta = alpha[labels] + rng.normal(0, np.sqrt(scenario.psi), (n_units, 2))
    unit = np.repeat(np.arange(n_units), scenario.rows)
    x1, x2, z = rng.standard_normal((3, len(unit))) * [[1], [1], [0.7]]
    z *= scenario.slope
    eta = beta[0] * x1 + beta[1] * x2 + theta[unit, 0] + theta[unit, 1] * z

    names, y = np.resize(scenario.families, n_units), np.empty(len(unit))
    trials = rng.integers(*scenario.trials, len(unit)) if scenario.trials else 1
    for name in scenario.families:
        own = eta[rows := (names == name)[unit]]
        if scenario.trials:
            y[rows] = rng.binomial(trials, expit(own)) / trials
        elif name == "binomial":
            y[rows] = rng.random(len(own)) < expit(own)
        elif name in ("poisson", "negative_binomial"):
            extra = rng.gamma(scenario.shape, 1 / scenario.shape, len(own)) if scenario.shape else 1
            y[rows] = rng.poisson(np.exp(own) * extra)
        else:
            y[rows] = rng.normal(own, 2.0)
    family = (
        scenario.families[0] if len(scenario.families) == 1 else dict(enumerate(names.tolist()))
    )
    data = pd.DataFrame({"unit": unit, "y": y, "x1": x1, "x2": x2, "z": z})
    data, weights = (data.assign(n=trials), "n") if scenario.trials else (data, None)
    formula = FORMULA if scenario.slope else FORMULA.replace(" + z", "")
    return Draw(data, family, labels, alpha[:, : 1 + scenario.slope], beta, formula, weights)


SCENARIOS = {
    "logistic": Scenario(("binomial",), 120, 300, 3, 0.0),
    "logistic, 1% events": Scenario(("binomial",), 90, 3000, 3, -5.2),
    "logistic, 1% events, no subgroups": Scenario(("binomial",), 150, 1000, 1, -4.8),
    "logistic, 15 rows a unit": Scenario(("binomial",), 2000, 15, 2, 0.0, gap=3.0, psi=0.2),
    "Poisson": Scenario(("poisson",), 120, 60, 3, 0.5),
    "Poisson, 2 events a unit, no subgroups": Scenario(("poisson",), 3000, 4, 1, -1.0, psi=0.3),
    "overdispersed counts": Scenario(("poisson",), 120, 80, 3, 1.0, shape=1.0),
    "overdispersed counts, no subgroups": Scenario(("poisson",), 120, 80, 1, 1.0, shape=0.5),
    "mixed families": Scenario(("binomial", "poisson", "gaussian"), 120, 200, 3, 0.0),
}
SCENARIOS["negative binomial"] = Scenario(("negative_binomial",), 120, 80, 3, 1.0, shape=1.0)

# Where a unit's likelihood is far from normal. Only the study runs all of these.
_ONE = partial(Scenario, ("binomial",), n_subgroups=1, slope=False)
SMALL_UNITS = {
    **{
        f"{rows} binary rows a unit, SD {sd}": _ONE(1000, rows, level=-1.0, psi=sd**2)
        for rows, sd in [(2, 0.5), (2, 2), (2, 4), (4, 1), (4, 3), (7, 0.5), (7, 3), (7, 4)]
    },
    "7 binary rows a unit, 1% events": _ONE(3000, 7, level=-5.2, psi=1.0),
    "5 binary rows a unit, with a slope": _ONE(1000, 5, level=-1.0, psi=2.0, slope=True),
    "weights of 1 to 20 trials": _ONE(500, 3, level=-1.0, psi=4.0, trials=(1, 21)),
    "up to 90,000 trials, SD 4": _ONE(100, 2, level=-8.0, psi=16.0, trials=(10_000, 90_001)),
    "up to 90,000 trials, 2 subgroups": _ONE(
        100, 2, n_subgroups=2, level=-6.0, gap=6.0, psi=0.1, trials=(10_000, 90_001)
    ),
    "negative binomial, 3 rows a unit": Scenario(
        ("negative_binomial",), 1000, 3, 1, 0.0, psi=1.0, shape=2.0, slope=False
    ),
}
