"""Simulated data with further factors: shocks by period, and children in schools."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

BETA = {"x": 0.5, "w": -0.3}


@dataclass
class Drawn:
    data: pd.DataFrame
    formula: str
    labels: np.ndarray  # of the units, in order
    alpha: np.ndarray
    beta: dict


def _thetas(rng, n_units, n_subgroups, skewed):
    """Intercepts vary by 0.5 and slopes by 0.25 about subgroups that are 6 deviations apart."""
    alpha = np.array([[1.0, 1.0], [4.2, 1.0], [2.6, 2.7]])[:n_subgroups]
    labels = rng.permutation(n_units) % n_subgroups
    effects = rng.gamma(3, size=(n_units, 2)) if skewed else rng.normal(3, 3**0.5, (n_units, 2))
    return labels, alpha, alpha[labels] + (effects - 3) / 3**0.5 * [0.5, 0.25]


def shocks(
    seed, term="(1 | period)", n_units=120, n_periods=80, n_subgroups=3, kept=0.6, ar=0.0, **broken
):
    """Each period has a shock that all units share, and that x and z follow."""
    rng = np.random.default_rng(seed)
    labels, alpha, theta = _thetas(rng, n_units, n_subgroups, broken.get("skewed"))
    shock = 2 * rng.normal(size=n_periods)
    x, z, noise = rng.normal(size=(3, n_units, n_periods))
    for series in (x, noise):
        for period in range(1, n_periods):
            series[:, period] = ar * series[:, period - 1] + (1 - ar**2) ** 0.5 * series[:, period]
    x += 0.5 * shock
    noise *= np.exp(broken.get("unequal", 0.0) * rng.normal(size=(n_units, 1)))
    # An absorbed term counts from its first level, and so does alpha.
    shock -= shock[0] * ("|" not in term)
    y = BETA["x"] * x + theta[:, :1] + theta[:, 1:] * z + shock + noise
    unit, period = np.nonzero(rng.random(y.shape) < kept)
    columns = {"y": y, "mean": y - noise, "x": x, "z": z}
    data = pd.DataFrame({"unit": unit, "period": period})
    data = data.assign(**{name: values[unit, period] for name, values in columns.items()})
    return Drawn(data, f"y ~ x + (1 + z | unit) + {term}", labels, alpha, {"x": BETA["x"]})


def schools(seed, n_schools=40, n_children=10, n_subgroups=3, n_rows=10, spread=1.5, **broken):
    """Schools differ in level by `spread` and in slope by a third of it. w is of the school."""
    rng = np.random.default_rng(seed)
    school = np.repeat(np.arange(n_schools), 1 + rng.poisson(n_children - 1, n_schools))
    labels, alpha, theta = _thetas(rng, len(school), n_subgroups, broken.get("skewed"))
    theta += (rng.normal(size=(n_schools, 2)) * [spread, spread / 3])[school]
    child = np.repeat(np.arange(len(school)), n_rows)
    x, z, noise = rng.normal(size=(3, len(child)))
    noise *= 0.5 * np.exp(broken.get("unequal", 0.0) * rng.normal(size=len(school)))[child]
    w = rng.normal(size=n_schools)[school[child]]
    y = BETA["x"] * x + BETA["w"] * w + theta[child, 0] + theta[child, 1] * z + noise
    data = pd.DataFrame({"school": school[child], "child": child, "y": y, "x": x, "w": w, "z": z})
    data["mean"] = y - noise
    return Drawn(data, "y ~ x + w + (1 + z | school / child)", labels, alpha, BETA)


def families(seed, n_families=150, size=4, n_subgroups=1):
    """Members differ more than their families do: by a gamma's spread, or 8 deviations apart."""
    rng, n_units = np.random.default_rng(seed), n_families * size
    labels, alpha = rng.integers(n_subgroups, size=n_units), 4.0 * np.arange(n_subgroups)[:, None]
    own = (
        1.5 * (rng.gamma(2, size=n_units) - 2) if n_subgroups == 1 else rng.normal(0, 0.5, n_units)
    )
    member = np.arange(n_units).repeat(10)
    x, noise = rng.normal(size=(2, len(member)))
    mean = BETA["x"] * x + (alpha[labels, 0] + own)[member]
    mean += rng.normal(0, 1.5, n_families)[member // size]
    data = pd.DataFrame({"family": member // size, "member": member, "x": x, "mean": mean})
    data["y"] = mean + noise / 2
    return Drawn(data, "y ~ x + (1 | family / member)", labels, alpha, {"x": BETA["x"]})


def covered(fit, drawn):
    """Return whether each interval holds the truth. Alpha's count only where S is right."""
    table = fit.coef_table()
    rows = table.dropna(subset="estimate").set_index("term")
    inside = {n: rows.ci_low[n] <= value <= rows.ci_high[n] for n, value in drawn.beta.items()}
    if fit.n_subgroups == len(drawn.alpha):
        true = drawn.labels[fit.units.get_level_values(-1)]
        match = pd.crosstab(fit.labels.to_numpy(), true).to_numpy().argmax(axis=1)
        rows, truth = table.dropna(subset="subgroup"), drawn.alpha[match].ravel()
        inside["alpha"] = ((rows.ci_low <= truth) & (truth <= rows.ci_high)).mean()
    return inside


def as_family(drawn, family, seed, scale=0.5, shift=-1.0):
    """Return the draw with a binary or count response, whose eta is `scale` times its mean."""
    rng, eta = np.random.default_rng(seed + 10**6), shift + scale * drawn.data["mean"]
    y = rng.poisson(np.exp(eta)) if family == "poisson" else 1 * (rng.logistic(size=len(eta)) < eta)
    beta = {name: scale * value for name, value in drawn.beta.items()}
    alpha = scale * drawn.alpha + shift * np.eye(1, drawn.alpha.shape[1])
    return Drawn(drawn.data.assign(y=y), drawn.formula, drawn.labels, alpha, beta)
