"""Forecasts, updates and scores of a fit with a time."""

import json

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.cli import main
from tests.support.forecasts import drifting, rmse, rolling, task

DRAWN = drifting(0, n_units=45, n_periods=30)
ROWS, FORMULA = DRAWN.data, DRAWN.formula
EARLY, LATE = ROWS[ROWS.time < 25], ROWS[ROWS.time >= 25]
FUTURE = LATE.assign(time=LATE.time + 5)


@pytest.fixture(scope="module")
def fit():
    return mtl.fit(EARLY, FORMULA, time="time")


@pytest.mark.parametrize(
    ("name", "ahead", "once"),
    [("Cigar", 0.30, 0.63), ("Guns", 0.33, 0.81), ("wagepan", 0.95, 0.97), ("airfare", 0.90, 0.90)],
)
def test_public_panels_keep_their_measured_errors(name, ahead, once):
    """Over the RMSE of a plain model that is never refitted."""
    early, late = (case := task(name)).split()
    fit = mtl.fit(early, case.formula, time="time")
    plain = rmse(mtl.fit(early, case.formula, n_subgroups=1).predict(late), late)
    found = [rmse(each, late) / plain for each in (rolling(fit, late), fit.predict(late))]
    assert found == pytest.approx([ahead, once], abs=0.01)


def test_a_departure_fades_and_intervals_widen(fit):
    rows = pd.DataFrame({"unit": 3, "time": [24, 24.5, 25, 26, 30, 500], "x": 0.0, "z": 0.0})
    own, stranger = fit.predict(rows, interval=0.9), fit.predict(rows.assign(unit=99), interval=0.9)
    pd.testing.assert_frame_equal(stranger, fit.predict(rows, level="population", interval=0.9))
    shared = stranger.prediction - fit.sizes / fit.n_units @ fit.alpha.Intercept
    shared += fit.solution.drift.shared.known[0, 24] - shared[0]
    departure = own.prediction - shared - fit.unit_coefs.Intercept[3]
    left = 0.5 ** ((rows.time - 24) / fit.drift.half_life)
    np.testing.assert_allclose(departure, departure[0] * left, atol=1e-6)
    subgroup = fit.predict(rows, level="subgroup")
    np.testing.assert_allclose(subgroup - shared, fit.membership.loc[3] @ fit.alpha.Intercept)
    assert (own.upper - own.lower).is_monotonic_increasing
    assert (own.upper - own.lower < stranger.upper - stranger.lower).all()


def test_a_file_of_predictions_and_a_missing_time(fit, tmp_path):
    rows = LATE.assign(time=LATE.time.mask(LATE.unit == 0))
    counts = fit.predict(rows, out=tmp_path / "p.parquet", keep=["time"])
    assert counts["n_missing"] == (LATE.unit == 0).sum() > 0
    expected = fit.predict(LATE).mask(LATE.unit == 0)
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "p.parquet").prediction, expected)


def test_updates_agree_however_the_rows_come(fit, tmp_path):
    expected = (whole := fit.with_units(LATE)).predict(FUTURE, interval=0.9)
    assert whole.n_rows == len(ROWS)
    fit.save(tmp_path / "fit")
    summaries = mtl.summarize(LATE, FORMULA, time="time")
    found = mtl.load(tmp_path / "fit").with_units(summaries).predict(FUTURE, interval=0.9)
    np.testing.assert_allclose(found, expected)
    for _, rows in LATE.groupby("time"):
        fit = fit.with_units(rows)
    np.testing.assert_allclose(fit.predict(FUTURE, interval=0.9), expected, atol=0.05)
    refitted = mtl.fit(ROWS, FORMULA, time="time").predict(FUTURE)
    assert (refitted - expected.prediction).std() < 0.15


def test_a_new_unit_with_an_old_ones_rows_gets_its_forecasts(fit):
    grown = fit.with_units(EARLY.assign(unit=EARLY.unit + 100))
    found = grown.predict(LATE.assign(unit=LATE.unit + 100))
    np.testing.assert_allclose(found, fit.predict(LATE), atol=0.05)


@pytest.mark.parametrize("name", ["x", "y", "z"])
def test_a_wild_later_row_has_no_say(fit, name):
    wild = LATE.index == LATE.index[7]
    found = fit.with_units(LATE.assign(**{name: LATE[name].mask(wild, -9999)}))
    expected = fit.with_units(LATE[~wild])
    np.testing.assert_allclose(found.predict(FUTURE), expected.predict(FUTURE), atol=0.02)
    (note,) = (each for each in found.findings if "wildly" in each)
    assert f"in 1 of the units: {LATE.unit.iloc[7]}." in note
    assert not any("wildly" in each for each in expected.findings)


def test_updates_refuse_other_rows(fit):
    with pytest.raises(mtl.DataError, match="rows up to time 24 in the fit, and a new one at 24"):
        fit.with_units(ROWS[ROWS.time >= 24])
    with pytest.raises(mtl.ModelError, match="needs summaries with time='time'"):
        fit.with_units(mtl.summarize(LATE, FORMULA))


def test_the_score_is_that_of_the_predictions():
    rng = np.random.default_rng(0)
    rows = ROWS.assign(time=ROWS.time // 3, w=rng.uniform(0.5, 2, len(ROWS)), g=ROWS.index % 4)
    early = rows.query("time < 8 and unit < 40")
    fit = mtl.fit(early, FORMULA + " + (1 + x | g)", time="time", weights="w", n_subgroups=1)
    for other in (rows, rows.assign(g=1), rows.assign(time=rows.time + rng.random(len(rows)))):
        expected = np.average((fit.predict(other) - other.y) ** 2, weights=other.w) ** 0.5
        assert fit.score(other).tolist() == pytest.approx([expected, np.nan], nan_ok=True)


def test_a_pipeline_of_commands(fit, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ROWS.to_csv("rows.csv", index=False)
    reading = ["rows.csv", FORMULA, "--time", "time", "--where"]
    assert main(["fit", *reading, "time < 25", "-o", "fit", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["drift"]["unit"] == pytest.approx(fit.drift.unit)

    update = ["update", "fit", "rows.csv", "--where", "time == 25", "-o", "fit", "--overwrite"]
    assert main([*update, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["n_rows"] == (ROWS.time == 25).sum()
    assert main(update) == 1
    assert "Give only later rows" in capsys.readouterr().err
    assert main(["summarize", *reading, "time > 25", "-o", "rest"]) == 0
    assert main(["update", "fit", "rest", "-o", "last"]) == 0
    assert f"Added {(ROWS.time > 25).sum()} rows and 0 units" in capsys.readouterr().out
    expected = fit.with_units(LATE[LATE.time == 25]).with_units(LATE[LATE.time > 25])
    np.testing.assert_allclose(mtl.load("last").predict(FUTURE), expected.predict(FUTURE))
    assert main(["heterogeneity", *reading[:-1]]) == 1
    assert "Leave --time out" in capsys.readouterr().err


def test_the_plot_draws_rows_and_forecasts(fit):
    figure = fit.plot.forecast(pd.concat([EARLY, LATE.drop(columns="y")]), units=[7, 2])
    assert [axes.get_title("left") for axes in figure.axes] == ["unit 7", "unit 2"]
    observed, fitted, forecast = (line.get_ydata() for line in figure.axes[0].lines)
    past, future = EARLY[EARLY.unit == 7], fit.predict(LATE[LATE.unit == 7], interval=0.95)
    np.testing.assert_allclose(observed[: len(past)], past.y)
    np.testing.assert_allclose(fitted, fit.predict(past))
    np.testing.assert_allclose(forecast[1:], future.prediction)
    band = figure.axes[0].collections[1].get_paths()[0].vertices[:, 1]
    assert np.isin(future[["lower", "upper"]].round(9), band.round(9)).all()
    assert len(fit.plot.forecast(LATE.drop(columns="y")).axes) == 6


def test_the_plot_takes_dates_and_new_units_of_two_columns():
    rows = ROWS.assign(time=pd.to_datetime(ROWS.time, unit="D"), site="$a")
    fit = mtl.fit(rows[:500], "y ~ (1 | site:unit)", time="time", n_subgroups=1)
    (axes,) = fit.plot.forecast(rows, ("$a", 44)).axes
    assert axes.get_title("left") == r"site \$a, unit 44"
    assert list(axes.lines[0].get_xdata()) == list(rows.time[rows.unit == 44])


@pytest.mark.parametrize(
    ("units", "message"),
    [({1, 99}, "no row of the unit 99"), (range(30), "room for 1 to 24"), ([(1, 2)], "named by")],
)
def test_the_plot_refuses_other_units(fit, units, message):
    with pytest.raises(mtl.MtlError, match=message):
        fit.plot.forecast(ROWS, units)


def test_the_plot_refuses_what_it_cannot_draw(fit):
    with pytest.raises(mtl.DataError, match="none of the fit's units"):
        fit.plot.forecast(ROWS.assign(unit=99))
    with pytest.raises(mtl.DataError, match="No row of these units has a time"):
        fit.plot.forecast(ROWS.assign(time=np.nan))
    with pytest.raises(mtl.MtlError, match="between 0 and 1"):
        fit.plot.forecast(ROWS, interval=None)
    with pytest.raises(mtl.ModelError, match="no time"):
        mtl.fit(ROWS, FORMULA, n_subgroups=1).plot.forecast(ROWS)


@pytest.mark.parametrize("response", ["answer", "cbind(up, 3 - up)"])
def test_the_plot_shows_a_binomial_response_as_a_share(response):
    is_up = ROWS.y + np.random.default_rng(0).logistic(0, 3, len(ROWS)) > 3
    rows = ROWS.assign(answer=np.where(is_up, "yes", "no"), up=1 + is_up)
    options = {"family": "binomial", "time": "time", "n_subgroups": 1}
    fit = mtl.fit(rows[ROWS.time < 25], f"{response} ~ x + (1 | unit)", **options)
    rows = pd.concat([rows[ROWS.time < 25], LATE])
    observed = fit.plot.forecast(rows, 7).axes[0].lines[0].get_ydata()
    own = rows[rows.unit == 7]
    np.testing.assert_allclose(observed, own.up - 1 if response == "answer" else own.up / 3)
