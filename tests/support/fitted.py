"""Small data sets with known subgroups, for the tests of what is done with a fit."""

import numpy as np
import pandas as pd

FORMULA = "y ~ x + (1 + z | unit)"
ALPHA = np.array([[0.0, 2.0], [4.0, -2.0], [-4.0, -1.0]])
AWKWARD = ["<script>alert(1)</script>", "=1+1", "+cmd", "@sum", "-2+3", "'=x", "0101", "NA", "-7"]


def draw(n_units=45, rows=20, seed=0, ids=None):
    """Return shuffled rows of `FORMULA`. Unit i is in subgroup i % 3, and sigma2 is 1."""
    rng = np.random.default_rng(seed)
    theta = ALPHA[np.arange(n_units) % 3] + rng.normal(0, 0.4, (n_units, 2))
    unit = rng.permutation(np.repeat(np.arange(n_units), rows))
    x, z, noise = rng.normal(size=(3, len(unit)))
    y = 1.5 * x + theta[unit, 0] + theta[unit, 1] * z + noise
    named = unit if ids is None else np.asarray(ids)[unit]
    return pd.DataFrame({"unit": named, "x": x, "z": z, "y": y})


def awkward_rows():
    """Return rows whose first units are named `AWKWARD`, and whose slope is named as markup."""
    ids = AWKWARD + [f"store {number}" for number in range(45 - len(AWKWARD))]
    return draw(ids=ids).rename(columns={"z": "<b>$z_$</b>", "x": "=x"})


AWKWARD_FORMULA = "y ~ `=x` + (1 + `<b>$z_$</b>` | unit)"


def grid(n_lat=6, n_lon=8, n_times=25):
    """Return a Dataset over (time, lat, lon) whose west and east differ, with one masked cell."""
    import xarray as xr

    rng, dims = np.random.default_rng(0), ("time", "lat", "lon")
    z, noise = rng.normal(size=(2, n_times, n_lat, n_lon))
    x, slope = rng.normal(size=n_times), np.where(np.arange(n_lon) < n_lon // 2, 3.0, -3.0)
    y = x[:, None, None] + (slope + rng.normal(0, 0.3, (n_lat, n_lon))) * z + noise
    z[:, 0, 0] = np.nan
    coords = {"lat": np.linspace(50.1, 30.1, n_lat), "lon": np.linspace(-120.3, -80.3, n_lon)}
    return xr.Dataset({"y": (dims, y), "z": (dims, z), "x": ("time", x)}, coords)


GRID_FORMULA = "y ~ x + (1 + z | lat:lon)"


def erratic_rows():
    """Return rows of three subgroups in which the slope of unit 7 is far from them all."""
    rows = draw(n_units=150)
    return rows.assign(y=rows["y"] - 25 * rows["z"] * (rows["unit"] == 7))


def overlapping(n_units, seed):
    """Return rows of two subgroups that overlap, and facts about the units that follow those.

    In the first and second, `size` has the mean 10 and 14, and 20% and 70% are `urban`.
    """
    rng = np.random.default_rng(seed)
    kind, unit = rng.random(n_units) < 0.4, np.arange(n_units).repeat(4)
    x, noise = rng.normal(size=(2, len(unit)))
    y = (1.6 * kind + rng.normal(0, 0.3, n_units))[unit] + x + noise
    facts = {
        "size": np.where(rng.random(n_units) < 0.2, np.nan, rng.normal(10 + 4 * kind, 2)),
        "place": np.where(rng.random(n_units) < 0.2 + 0.5 * kind, "urban", "rural"),
    }
    return pd.DataFrame({"unit": unit, "x": x, "y": y}), pd.DataFrame(facts)
