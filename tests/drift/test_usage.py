"""A time as users give it: of any type, from any source, and beside the other options."""

from functools import cache

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import xarray as xr

import mtl_stream as mtl
from mtl_stream.sklearn import MutualTransferRegressor
from tests.support import public
from tests.support.forecasts import drifting

DRAWN = drifting(1, n_units=45, n_periods=25)
ROWS, FORMULA = DRAWN.data, DRAWN.formula
DAYS = pd.Timestamp("2020-03-15") + pd.to_timedelta(ROWS.time, "D")


def quick(data, formula=FORMULA, **options):
    return mtl.fit(data, formula, time="time", n_subgroups=1, **options)


@cache
def reference():
    return quick(ROWS)


def assert_as_reference(fit, rows=ROWS, atol=1e-4):
    expected = reference().predict(ROWS, interval=0.9)
    np.testing.assert_allclose(fit.predict(rows, interval=0.9), expected, atol=atol)


def periods(step):
    return pd.period_range("2019-01-07", periods=25, freq=step)[ROWS.time]


@pytest.mark.parametrize(
    ("times", "step", "second"),
    [
        (DAYS, 1, pd.Timestamp("2020-03-16")),
        (DAYS.dt.date, 1, pd.Timestamp("2020-03-16")),
        (DAYS.astype(str), 1, pd.Timestamp("2020-03-16")),
        (DAYS.dt.tz_localize("Europe/Paris"), 1, pd.Timestamp("2020-03-15 23:00")),
        (periods("W"), 7, pd.Timestamp("2019-01-14")),
        (periods("M"), 30.4, pd.Timestamp("2019-02-01")),
        (periods("Q"), 91.3, pd.Timestamp("2019-04-01")),
        (ROWS.time.astype("category"), 1, 1),
        (ROWS.time / 8 - 100, 1 / 8, -99.875),
    ],
    ids="days dates text zoned weeks months quarters category fractions".split(),  # noqa: SIM905
)
def test_any_clock_gives_the_same_fit(times, step, second):
    fit = quick(rows := ROWS.assign(time=times))
    assert_as_reference(fit, rows, atol=0.05)  # months and summer time make uneven steps
    assert fit.drift.half_life == pytest.approx(step * reference().drift.half_life, rel=0.02)
    assert fit.effects("time").index[1] == second


@pytest.mark.parametrize("kind", ["csv", "parquet", "store", "polars", "dask", "shuffled"])
def test_any_source_gives_the_same_fit(kind, tmp_path):
    rows, path = ROWS.assign(time=DAYS), tmp_path / f"rows.{kind}"
    whole = pd.concat([rows.head(3).assign(time=pd.NaT), rows], ignore_index=True)
    made = {
        "csv": lambda: whole.to_csv(path, index=False) or path,
        "parquet": lambda: whole.to_parquet(path) or path,
        "store": lambda: mtl.convert(whole, tmp_path / "rows.zarr"),
        "polars": lambda: pl.from_pandas(whole).lazy(),
        "dask": lambda: dd.from_pandas(whole, 3),
        "shuffled": lambda: whole.sample(frac=1, random_state=0),
    }
    assert_as_reference(fit := quick(made[kind]()), rows)
    assert "3 rows were dropped: time missing in 3." in fit.findings


@pytest.mark.parametrize(("calendar", "year"), [("standard", 1), ("noleap", 365), ("360_day", 360)])
def test_a_grids_time_axis(calendar, year):
    rows = drifting(1, n_units=16, n_periods=20, kept=1).data
    cells = {name: (("lat", "lon", "time"), rows[name].values.reshape(4, 4, 20)) for name in "xyz"}
    grid = xr.Dataset(cells, {"time": xr.date_range("2000-02-20", periods=20, calendar=calendar)})
    fit, flat = quick(grid, "y ~ x + (1 + z | lat:lon)"), quick(rows)
    found = fit.predict(grid.chunk(time=7)).values.ravel()
    np.testing.assert_allclose(found, flat.predict(rows), atol=1e-3)
    assert fit.drift.half_life * year == pytest.approx(flat.drift.half_life, rel=1e-3)


def test_a_dot_leaves_the_time_out():
    assert list(quick(ROWS[["unit", "time", *"xyz"]], "y ~ . + (1 + z | unit)").beta.index) == ["x"]


def test_weights_and_offsets():
    rows = ROWS.assign(w=4.0, y=ROWS.y + 7, o=7.0)
    found = quick(rows, FORMULA + " + offset(o)", weights="w").predict(rows, interval=0.9)
    np.testing.assert_allclose(found - 7, reference().predict(ROWS, interval=0.9), atol=1e-4)


def test_terms_beside_the_time_are_recovered():
    rng = np.random.default_rng(0)
    g, k, p = rng.integers(8, size=len(ROWS)), rng.integers(3, size=len(ROWS)), rng.normal(size=25)
    rows = ROWS.assign(g=g, k=k, p=p[ROWS.time]).eval("y = y + 2 * sin(g) + k + 2 * p")
    fit = quick(rows, FORMULA + " + p + absorb(k) + (1 | g)")
    assert fit.beta.tolist() == pytest.approx([0.5, 2, 1, 2], abs=0.3)
    assert np.corrcoef(fit.effects("g").Intercept, np.sin(range(8)))[0, 1] > 0.98


def test_times_that_no_two_rows_share():
    rows = ROWS.assign(time=ROWS.time + np.random.default_rng(0).random(len(ROWS)) / 2)
    assert (quick(rows).predict(rows) - reference().predict(ROWS)).std() < 0.35


@pytest.mark.parametrize(
    "options", [{"labels": pd.Series(DRAWN.labels)}, {"noise": "unit"}, {"group_on": "z"}]
)
def test_the_options_of_the_search(options):
    fit = mtl.fit(ROWS, FORMULA, time="time", **options)
    truth = DRAWN.labels == 2 if "group_on" in options else DRAWN.labels
    assert np.count_nonzero(pd.crosstab(fit.labels.to_numpy(), truth)) == len(set(truth))


@pytest.mark.parametrize("name", ["x", "y"])
def test_a_wild_value_moves_no_other_unit(name):
    rows = ROWS.assign(**{name: ROWS[name].mask(ROWS.index == 77, -9999)})
    fit = quick(rows)
    assert fit.n_dropped == 1
    np.testing.assert_allclose(fit.predict(ROWS), quick(ROWS.drop(77)).predict(ROWS), atol=1e-3)
    others = ROWS[ROWS.unit != ROWS.unit[77]]
    fused = mtl.fuse(mtl.summarize(rows, FORMULA, time="time"), n_subgroups=1)
    assert (fused.predict(others) - reference().predict(others)).abs().max() < 0.4


def test_merged_cached_resumed_and_spilled(tmp_path, monkeypatch):
    (folder := tmp_path / "days").mkdir()
    for number in range(3):
        ROWS[number::3].to_parquet(folder / f"{number}.parquet")
    parts = [mtl.summarize(path, FORMULA, time="time") for path in folder.iterdir()]
    assert_as_reference(mtl.fuse(mtl.merge(parts), n_subgroups=1))
    mtl.summarize(folder, FORMULA, cache=tmp_path / "cache")  # of no use with a time
    for _ in range(2):
        assert_as_reference(quick(folder, cache=tmp_path / "cache"))
    assert_as_reference(quick(folder, checkpoint=tmp_path / "checkpoint"))
    monkeypatch.setattr("mtl_stream.suppliers.cell_room", lambda: 1000)
    assert_as_reference(spilled := quick(folder))
    assert spilled.n_passes == 2


def test_stability():
    summaries = mtl.summarize(drifting(0, n_periods=25).data, FORMULA, time="time")
    found = mtl.stability(summaries, refits=2)
    assert (found.n_subgroups, found.share) == (3, 1.0)
    assert "90 units, over time;" in repr(summaries)


def test_every_output_has_the_time(tmp_path):
    fit, shared = reference(), reference().effects("time").Intercept.to_numpy()
    fit.export(tmp_path / "effects.csv", table="effects")
    table, dataset = pd.read_csv(tmp_path / "effects.csv"), fit.to_xarray()
    assert table.level.tolist() == list(range(25))
    np.testing.assert_allclose([table.estimate, dataset.effect_estimate], [shared] * 2)
    assert dataset.attrs["drift_unit"] == fit.drift.unit
    fit.report(tmp_path / "page.html", plots=False)
    assert f"after {fit.drift.half_life:.3g} units of time" in (tmp_path / "page.html").read_text()
    assert "Log-likelihood" not in fit.summary()


def test_the_regressor():
    model = MutualTransferRegressor(FORMULA, time="time", n_subgroups=1)
    found = model.fit(X := ROWS.drop(columns="y"), ROWS.y).predict(X)
    np.testing.assert_allclose(found, reference().predict(ROWS))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: quick(ROWS, FORMULA + " + factor(time)"), "gives each period an effect already"),
        (lambda: quick(ROWS, FORMULA + " + (1 | time)"), "gives each period an effect already"),
        (lambda: mtl.fit(ROWS, FORMULA, time="y"), "other than the response"),
        (lambda: quick(ROWS.assign(time="03/15/2020")), "dates written as .* '03/15/2020'"),
        (lambda: quick(ROWS.assign(time="2020-13")), "dates written as .* '2020-13'"),
        (lambda: quick(ROWS.assign(time=ROWS.time.replace(3, np.inf))), "an infinite value"),
        (lambda: quick(ROWS.assign(time=ROWS.time % 2)), "fewer than three times"),
        (lambda: quick(ROWS, clustered="unit"), "clustered cannot go with time"),
        (lambda: quick(ROWS, family="negative_binomial"), "time is for the gaussian, bin"),
        (
            lambda: mtl.fit(ROWS, FORMULA, time="time", holdout=mtl.summarize(ROWS, FORMULA)),
            "holdout cannot go with time",
        ),
        (lambda: mtl.heterogeneity(mtl.summarize(ROWS, FORMULA, time="time")), "without time"),
        (lambda: mtl.compare(ROWS, FORMULA, time="time"), "no option 'time'"),
        (lambda: reference().predict(ROWS.assign(time=DAYS)), "has numbers in 'time'"),
        (lambda: mtl.fit(ROWS, FORMULA, n_subgroups=1).drift, "no time"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(mtl.MtlError, match=message):
        call()


@pytest.mark.parametrize("days", [1, 7])
def test_visits_on_scattered_days_have_no_shocks(days):
    visits = public.load("pbcseq").eval("t = day // @days")
    last = ~visits.id.duplicated(keep="last") & visits.id.duplicated()
    fits = [mtl.fit(visits[~last], "log(bili) ~ (1 + day | id)", time=t) for t in ("t", None)]
    timed, plain = (np.std(fit.predict(visits[last]) - np.log(visits.bili[last])) for fit in fits)
    assert timed < plain
    assert fits[0].drift.shock < fits[0].sigma2 ** 0.5 < fits[0].drift.unit


def test_thin_times_keep_shocks_that_a_feature_follows():
    drawn = drifting(0, n_units=30, n_periods=150, kept=0.15, n_subgroups=1)
    fit = mtl.fit(drawn.data, drawn.formula, time="time")
    assert fit.beta["x"] == pytest.approx(drawn.beta["x"], abs=0.12)
