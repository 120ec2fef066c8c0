"""Drift against dense Gaussian algebra, and against simulated truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.drift import search, series, shared, states
from tests.support.factors import covered
from tests.support.forecasts import drifting

ONE = {"n_subgroups": 1, "noise": "common", "time": "time"}
FORMULA = "y ~ x + (1 + z | unit)"


def covariance(fit, left, right):
    """Return that of the units' lines and drifts, between two sets of rows."""
    z, other = (np.column_stack([np.ones(len(d)), d.z]) for d in (left, right))
    lags = np.abs(left.time.to_numpy()[:, None] - right.time.to_numpy())
    drift = fit.drift.unit**2 * 0.5 ** (lags / fit.drift.half_life)
    same = left.unit.to_numpy()[:, None] == right.unit.to_numpy()
    return same * (z @ fit.psi.to_numpy() @ other.T + drift)


def fixed(rows):
    return np.column_stack([rows.x, np.ones(len(rows)), rows.z])


def kriging(fit, old, new, coefficients):
    """Return the mean and the variance of the new rows, with the coefficients known."""
    cross = covariance(fit, new, old)
    weights = cross @ np.linalg.inv(covariance(fit, old, old) + np.diag(fit.sigma2 / old.w))
    mean = fixed(new) @ coefficients + weights @ (old.y - fixed(old) @ coefficients)
    return mean, np.diag(covariance(fit, new, new) - weights @ cross.T) + fit.sigma2 / new.w


@pytest.fixture(scope="module")
def ragged():
    """Uneven times, gaps, weights and up to six rows a time, with no shared effect."""
    rows = drifting(3, 20, 16, 1, drift=2.0, carried=0.85, shared=0.0, kept=0.6).data
    rng = np.random.default_rng(0)
    rows = rows.loc[rows.index.repeat(rng.integers(1, 7, len(rows)) // 3 + 1)].reset_index(
        drop=True
    )
    moved, rows["w"] = rng.normal(size=len(rows)), rng.uniform(0.5, 2, len(rows))
    rows["x"] += moved
    rows["y"] += 0.5 * moved + rng.normal(size=len(rows)) / np.sqrt(rows.w)
    rows["time"] += 0.3 * np.sin(rows.time)
    return rows.sample(frac=1, random_state=0)


@pytest.fixture
def nothing_shared(monkeypatch):
    monkeypatch.setattr(series, "_SIGNIFICANT", np.inf)


@pytest.mark.usefixtures("nothing_shared")
def test_estimates_smoothing_and_forecasts(ragged):
    fit = mtl.fit(ragged, FORMULA, weights="w", **ONE)
    weight = np.linalg.inv(covariance(fit, ragged, ragged) + np.diag(fit.sigma2 / ragged.w))
    errors = np.linalg.inv(fixed(ragged).T @ weight @ fixed(ragged))
    coefficients = errors @ fixed(ragged).T @ weight @ ragged.y
    np.testing.assert_allclose(fit.coef_table().estimate, coefficients, atol=1e-7)
    np.testing.assert_allclose(fit.vcov(clustered=False), errors, atol=1e-8)

    for times in (ragged.time, ragged.time + 0.4, ragged.time - 20, ragged.time / 4 + 16):
        new = ragged.assign(time=times).head(60)
        found, (mean, variance) = (
            fit.predict(new, interval=0.95),
            kriging(fit, ragged, new, coefficients),
        )
        np.testing.assert_allclose(found.prediction, mean, atol=1e-5)
        # Ours also has the error of alpha, and between a unit's times it is only near.
        np.testing.assert_allclose((found.upper - found.lower) / 3.92, variance**0.5, rtol=0.12)


@pytest.mark.usefixtures("nothing_shared")
def test_the_law_is_the_likeliest(ragged):
    fit = mtl.fit(ragged, FORMULA, weights="w", **ONE)

    def deviance(ratio, reach):
        drift = fit.solution.drift
        law = drift.law._replace(ratio=drift.law.ratio * ratio, reach=drift.law.reach * reach)
        other = replace(fit, solution=replace(fit.solution, drift=replace(drift, law=law)))
        whole = covariance(other, ragged, ragged) + np.diag(fit.sigma2 / ragged.w)
        rest = ragged.y - fixed(ragged) @ fit.coef_table().estimate
        return np.linalg.slogdet(whole)[1] + rest @ np.linalg.solve(whole, rest)

    others = [deviance(*times) for times in ((0.6, 1), (1.6, 1), (1, 0.6), (1, 1.6))]
    assert deviance(1, 1) < min(others)


@pytest.mark.usefixtures("nothing_shared")
def test_new_rows_move_the_units_on_exactly(ragged):
    early = (ragged.time < 11) & (ragged.unit > 1)
    fit = mtl.fit(ragged[early], FORMULA, weights="w", **ONE)
    updated = fit.with_units(ragged[~early & (ragged.time < 13)])
    updated = updated.with_units(ragged[ragged.time >= 13])
    new = ragged.assign(time=ragged.time / 4 + 16).head(60)
    mean, _ = kriging(fit, ragged, new, fit.coef_table().estimate.to_numpy())
    np.testing.assert_allclose(updated.predict(new), mean, atol=1e-5)
    assert updated.n_rows == len(ragged)


def test_a_balanced_panel_has_the_estimates_of_fixed_periods():
    rows = drifting(1, 60, 12, 1, drift=2.0, kept=1.0).data
    fit = mtl.fit(rows, "y ~ x + (1 | unit)", **ONE)
    lags = np.abs(np.arange(12)[:, None] - np.arange(12))
    own = fit.psi.iloc[0, 0] + fit.drift.unit**2 * 0.5 ** (lags / fit.drift.half_life)
    weight = np.kron(np.eye(60), np.linalg.inv(own + fit.sigma2 * np.eye(12)))
    columns = np.column_stack([rows.x, pd.get_dummies(rows.time)]).astype(float)
    beta, *periods = np.linalg.solve(columns.T @ weight @ columns, columns.T @ weight @ rows.y)
    assert fit.beta["x"] == pytest.approx(beta, abs=1e-4)
    process = fit.solution.drift.shared
    np.testing.assert_allclose(process.values + fit.alpha.iloc[0, 0], periods, atol=1e-3)

    # The shared effect is forecast by kriging, with its level unknown.
    whole = process.kernel(process.times, process.times) + np.diag(process.shock + process.noise)
    system = np.block([[whole, np.ones((12, 1))], [np.ones(12), 0]])
    weights = np.linalg.solve(system, np.append(process.kernel(process.times, np.array([13.0])), 1))
    assert process.at(np.array([13.0]))[0, 0] == pytest.approx(
        weights[:12] @ process.values, abs=0.01
    )


def test_a_long_series_is_solved_in_windows(monkeypatch):
    rows = drifting(2, 12, 150, 1, kept=1.0).data
    process = mtl.fit(rows, FORMULA, **ONE).solution.drift.shared
    times = np.array([-3, 20.5, 77.0, 149, 151])
    whole = process.at(times), process.whitened(process.values[None])
    monkeypatch.setattr(shared, "WINDOW", 80)
    np.testing.assert_allclose(replace(process).at(times), whole[0], atol=0.15)
    np.testing.assert_allclose(process.whitened(process.values[None]), whole[1], atol=0.1)


def test_a_season_is_found_and_forecast():
    rows = drifting(0, 20, 96, 1, shared=0.2).data
    rows["y"] += 3 * np.cos(rows.time * np.pi / 6)
    rows["time"] = pd.date_range("2001-01-01", periods=96, freq="MS")[rows.time]
    old, new = rows[rows.time < "2008"], rows[rows.time >= "2008"]
    fit = mtl.fit(old, FORMULA, time="time")
    assert fit.drift.season == pytest.approx(365.25, abs=1)
    assert np.std(fit.predict(new) - new.y) < 1.6  # drift and noise give 1.41, and the season 2.5


def test_few_knots_still_forecast_exactly(monkeypatch):
    rows = drifting(0, 20, 30, 1, drift=2.0, carried=0.97).data
    whole = mtl.fit(rows, FORMULA, **ONE)
    monkeypatch.setattr(states, "MOST_KNOTS", 200)
    fit, later = mtl.fit(rows, FORMULA, **ONE), rows.assign(time=31)
    assert len(fit.solution.drift.knots.time) < 220
    pd.testing.assert_frame_equal(
        fit.predict(later, interval=0.9), whole.predict(later, interval=0.9)
    )
    assert np.std(fit.predict(rows) - whole.predict(rows)) < 0.25


def test_a_sample_of_units_gives_the_law(monkeypatch):
    monkeypatch.setattr(search, "_SAMPLE_ROWS", 5000)
    drawn = drifting(0, 450, 40)
    fit = mtl.fit(drawn.data, drawn.formula, time="time")
    assert fit.n_subgroups == 3
    assert all(share > 0.8 for share in covered(fit, drawn).values())
    assert fit.drift.unit == pytest.approx(1, rel=0.15)
    assert fit.drift.half_life == pytest.approx(np.log(0.5) / np.log(0.8), rel=0.3)


@pytest.mark.parametrize("seed", range(3))
def test_without_drift_nothing_is_lost(seed):
    rows = drifting(seed, drift=0.0, shared=0.0).data
    old, new = rows[rows.time < 32], rows[rows.time >= 32]
    errors = [np.std(mtl.fit(old, FORMULA, time=t).predict(new) - new.y) for t in ("time", None)]
    assert errors[0] < 1.01 * errors[1]
