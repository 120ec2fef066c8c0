"""Eight forecasting tasks on public panels, and simulated units that drift."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

import mtl_stream as mtl
from tests.support import public
from tests.support.factors import Drawn


class Task(NamedTuple):
    """`rows` has the columns unit, time and y, and the features."""

    rows: pd.DataFrame
    common: list[str]
    heterogeneous: list[str]

    @property
    def formula(self):
        return f"y ~ {' + '.join([*self.common, '(1'])} + {' + '.join(self.heterogeneous)} | unit)"

    def split(self):
        """Return the rows before the last fifth of the periods, and the rest."""
        times = np.unique(self.rows.time)
        is_late = self.rows.time >= times[-max(1, round(len(times) / 5))]
        return self.rows[~is_late], self.rows[is_late]


def _columns(name):
    """Return the unit, the time, y, and the global and heterogeneous features by name."""
    d = public.climate() if name == "nClimDiv" else public.load(name)
    if name == "cheese":  # each retailer's rows are in order of the week
        week = d.groupby("RETAILER").cumcount()
        return d.RETAILER, week, np.log(d.VOLUME), {"disp": d.DISP}, {"price": np.log(d.PRICE)}
    if name == "orangeJuice":
        price = d[[f"price{n}" for n in range(1, 12)]].to_numpy()[np.arange(len(d)), d.brand - 1]
        unit = 100 * d.store + d.brand
        return unit, d.week, d.logmove, dict(d[["deal", "feat"]]), {"price": np.log(price)}
    if name == "Cigar":
        income, price = np.log(d.ndi / d.cpi), np.log(d.price / d.cpi)
        return d.state, d.year, np.log(d.sales), {"income": income}, {"price": price}
    if name == "Guns":
        common = {"law": 1.0 * (d.law == "yes"), "income": np.log(d.income)}
        return d.state, d.year, np.log(d.violent), common, {"year": d.year}
    if name == "wagepan":
        return d.nr, d.year, d.lwage, dict(d[["union", "married", "educ"]]), {"exper": d.exper}
    if name == "countymurders":
        return d.countyid, d.year, d.murdrate, {}, {"year": d.year}
    if name == "airfare":
        return d.id, d.year, np.log(d.passen), {"concen": d.concen}, {"fare": np.log(d.fare)}
    d = d.query("year <= 2016")
    common = dict(d[["summer", "fall", "winter", "pdsi", "phdi"]])
    return d.division, 12 * d.year + d.month, d.tavg, common, dict(d[["pcpn", "zndx"]])


NAMES = "cheese orangeJuice Cigar Guns wagepan countymurders airfare nClimDiv".split()  # noqa: SIM905


def task(name):
    unit, time, y, common, heterogeneous = _columns(name)
    rows = pd.DataFrame({"unit": unit, "time": time, "y": y} | common | heterogeneous)
    return Task(rows.dropna().reset_index(drop=True), list(common), list(heterogeneous))


def rolling(fit: mtl.Fit, later: pd.DataFrame, **options):
    """Forecast each period of `later` from all rows before it."""
    found = []
    for _, rows in later.groupby("time"):
        found.append(fit.predict(rows, **options))
        fit = fit.with_units(rows)
    return pd.concat(found).loc[later.index]


def rmse(predictions, rows):
    return float(np.sqrt(np.mean((np.asarray(predictions) - rows.y.to_numpy()) ** 2)))


def _ar1(rng, shape, carried):
    values = rng.normal(size=shape)
    for step in range(1, shape[-1]):
        values[..., step] = (
            carried * values[..., step - 1] + (1 - carried**2) ** 0.5 * values[..., step]
        )
    return values


def drifting(
    seed, n_units=90, n_periods=40, n_subgroups=3, drift=1.0, carried=0.8, shared=1.0, kept=0.85
):
    """Levels drift by `drift` times the noise, and x drifts too and follows the shared effect."""
    rng, shape = np.random.default_rng(seed), (n_units, n_periods)
    alpha = np.array([[1.0, 1.0], [6.0, 1.0], [3.5, 3.0]])[:n_subgroups]
    labels = rng.permutation(n_units) % n_subgroups
    theta = alpha[labels] + rng.normal(size=(n_units, 2)) * [0.5, 0.25]
    effect = shared * _ar1(rng, (n_periods,), 0.7)
    x, z = _ar1(rng, shape, 0.8) + effect / 2, rng.normal(size=shape)
    y = 0.5 * x + theta[:, :1] + theta[:, 1:] * z + effect + drift * _ar1(rng, shape, carried)
    unit, time = np.nonzero(rng.random(shape) < kept)
    rows = {"unit": unit, "time": time, "x": x[unit, time], "z": z[unit, time]}
    rows["mean"] = y[unit, time]
    rows["y"] = y[unit, time] + rng.normal(size=len(unit))
    alpha[:, 0] += effect[time].mean()  # a fit's shared effect averages zero over the rows
    return Drawn(pd.DataFrame(rows), "y ~ x + (1 + z | unit)", labels, alpha, {"x": 0.5})


def in_regions(seed, n_regions=30, size=6, **options):
    """Drifting units in regions, whose levels spread three times as widely as the units' do."""
    drawn = drifting(seed, n_regions * size, **{"n_periods": 20, "drift": 0.5} | options)
    rows, rng = drawn.data, np.random.default_rng(seed + 10**7)
    rows["region"] = rows.unit // size
    level = rng.normal(0, 1.5, n_regions)[rows.region]
    rows[["y", "mean"]] += level[:, None]
    return replace(drawn, formula=f"{drawn.formula} + (1 | region)")
