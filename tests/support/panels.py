"""Real features and residuals with planted coefficients, and simulations that break the model."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy.signal import lfilter

from tests.support import public

FORMULA = "y ~ x1 + x2 + (1 + z | unit)"
BETA = np.array([0.5, -0.3])

# The unit, and the expressions for y, z, x1 and x2.
PANELS = {
    "Cigar": ("state", "log(sales)", "log(price / cpi)", "log(ndi / cpi)", "year"),
    "Guns": ("state", "log(violent)", "year", "law == 'yes'", "log(income)"),
    "cheese": ("RETAILER", "log(VOLUME)", "log(PRICE)", "DISP", "DISP ** 2"),
    "wagepan": ("nr", "lwage", "exper", "union", "married"),
    "countymurders": ("countyid", "murdrate", "year", "log(rpcpersinc)", "log(popul)"),
    "nclimdiv": ("division", "tavg", "zndx", "pcpn", "cos(month * 0.5236 - 0.6)"),
}


@cache
def panel(name):
    """Return a public panel with the columns of `FORMULA`, and its features standardised."""
    table, (unit, *columns) = public.load(name), PANELS[name]
    table = table.query("year > 1990") if name == "nclimdiv" else table
    rows = pd.DataFrame(
        {n: 1.0 * table.eval(c) for n, c in zip(["y", "z", "x1", "x2"], columns, strict=True)}
    )
    rows = rows.assign(unit=table[unit].factorize()[0]).dropna()
    features = rows[["z", "x1", "x2"]]
    rows[features.columns] = (features - features.mean()) / features.std()
    return rows.assign(unit=rows.unit.factorize()[0]).reset_index(drop=True)


@cache
def residuals(name):
    """Return the residuals about each unit's own line and the common effects of x."""
    rows = panel(name)
    gaps = rows - rows.groupby("unit").transform("mean")
    sums = gaps.mul(gaps.z, axis=0).groupby(rows.unit).transform("sum")
    gaps -= sums.div(sums.z, axis=0).fillna(0).mul(gaps.z, axis=0)
    x = gaps[["x1", "x2"]].to_numpy()
    left = gaps.y.to_numpy() - x @ np.linalg.lstsq(x, gaps.y)[0]
    return left / left.std()


@dataclass(frozen=True)
class Planted:
    data: pd.DataFrame
    labels: np.ndarray
    alpha: np.ndarray
    theta: np.ndarray


def _planted(rows, noise, rng, alpha, spread=0.5, effects=None):
    n_units, alpha = rows.unit.max() + 1, np.atleast_2d(np.array(alpha, float))
    labels = rng.permutation(n_units) % len(alpha)
    theta = alpha[labels] + spread * (rng.normal(size=(n_units, 2)) if effects is None else effects)
    own = theta[rows.unit]
    y = own[:, 0] + own[:, 1] * rows.z + rows[["x1", "x2"]] @ BETA + noise
    return Planted(rows.assign(y=y), labels, alpha, theta)


def plant(name, seed, alpha=(1, -1), effects=None):
    """Return a panel's real residuals, each unit's with a random sign, about known coefficients."""
    rows, rng = panel(name), np.random.default_rng(seed)
    signs = rng.choice([-1, 1], rows.unit.max() + 1)
    return _planted(rows, signs[rows.unit] * residuals(name), rng, alpha, effects=effects)


def simulate(
    seed, *, n_units=100, n_rows=20, alpha=(1, -1), ar=0.0, growth=0.0, unequal=0.0, leverage=0.0
):
    """Return rows of `FORMULA`, with noise of about 1.

    `ar` is the autocorrelation of the noise and the features. The logarithm of a unit's noise grows
    by `growth` for each deviation of its level, and has the further deviation `unequal`. That of
    the size of its x has the deviation `leverage`.
    """
    rng, unit = np.random.default_rng(seed), np.repeat(np.arange(n_units), n_rows)
    shocks = rng.normal(size=(4, n_units, n_rows + 50))
    series = lfilter([np.sqrt(1 - ar**2)], [1, -ar], shocks)[:, :, 50:].reshape(4, -1)
    effects = rng.normal(size=(n_units, 2))
    size, noise = np.exp(np.array([[leverage], [unequal]]) * rng.normal(size=(2, n_units)))
    rows = pd.DataFrame(
        {"unit": unit, "z": series[0], "x1": series[1] * size[unit], "x2": series[2]}
    )
    noise = series[3] * (noise * np.exp(growth * effects[:, 0]))[unit]
    return _planted(rows, noise, rng, alpha, effects=effects)
