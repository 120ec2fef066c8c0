"""New units, held-out scores, tests between subgroups, and the choice of features."""

import fitted
import numpy as np
import pandas as pd
import pytest
from dense import FORMULA, PSI, RAGGED, make_case
from scipy.stats import chi2, multivariate_normal

import mtl_stream as mtl


@pytest.fixture(scope="module")
def case():
    case = make_case(0, [6, 12, 3, 20] * 20, gap=4.0)
    case.data["shift"] = np.resize(["day", "late", "night"], len(case.data))
    return case


def test_a_new_unit_is_placed_as_its_twin_in_the_fit_was(case):
    formula = FORMULA.replace("x2", "x2 + shift")
    data = case.data.assign(shift=case.data["shift"].mask(case.data.unit == 2, "late"))
    fit = mtl.fit(data, formula)
    grown = fit.with_units(data[data.unit == 2].assign(unit=1000))
    assert grown.n_units == 81
    np.testing.assert_allclose(grown.membership.loc[1000], fit.membership.loc[2])
    np.testing.assert_allclose(grown.unit_coefs.loc[1000], fit.unit_coefs.loc[2])
    pd.testing.assert_frame_equal(grown.coef_table(clustered=True), fit.coef_table(clustered=True))
    assert 1000 not in grown.donors(2).index
    with pytest.raises(mtl.DataError, match="Unit 0 is in the fit already"):
        fit.with_units(data)
    with pytest.raises(mtl.DataError, match="category 'dawn'"):
        fit.with_units(data[:3].assign(unit=1000, shift="dawn"))


def test_a_unit_borrows_from_its_own_subgroup(case):
    fit = mtl.fit(case.data, FORMULA, labels=case.labels)
    donors = fit.donors(4)
    assert set(donors.index) == set(range(0, 80, 2)) - {4}
    assert donors.sum() == pytest.approx(1)
    assert donors.loc[[0, 8, 12]].mean() > donors.loc[[2, 6, 10]].mean()  # 6 rows against 3
    with pytest.raises(mtl.DataError, match="no unit 'nowhere'"):
        fit.donors("nowhere")


def test_score_equals_the_dense_predictive_density():
    whole = make_case(1, np.array(RAGGED) + 2, n_subgroups=1)
    late = (whole.data.groupby("unit").cumcount(ascending=False) < 2) | (whole.data.unit == 11)
    fit = mtl.fit(whole.data[~late], FORMULA, n_subgroups=1)
    covariance = whole.covariance(fit.psi.to_numpy(), fit.sigma2)
    rest = (whole.data.y - whole.design(whole.labels) @ np.append(fit.alpha, fit.beta)).to_numpy()
    gain = np.linalg.solve(covariance[~late][:, ~late], covariance[~late][:, late]).T
    errors = rest[late] - gain @ rest[~late]
    spread = covariance[late][:, late] - gain @ covariance[~late][:, late]
    score = fit.score(whole.data[late])
    assert score.rmse == pytest.approx(np.sqrt(np.mean(errors**2)))
    assert score.log_density == pytest.approx(
        multivariate_normal(cov=spread).logpdf(errors) / late.sum()
    )


def test_held_out_units_choose_the_number_of_subgroups():
    data = make_case(2, [15] * 240, n_subgroups=3).data
    train, test = (
        mtl.summarize(data, FORMULA, where=where) for where in ("unit < 90", "unit >= 90")
    )
    fit = mtl.fuse(train, holdout=test, max_subgroups=8)
    assert fit.n_subgroups == 3
    gap = fit.score(test).log_density - mtl.fuse(train, n_subgroups=1).score(test).log_density
    assert fit.selection[1] == pytest.approx(2 * gap * test.n_rows)
    assert "held-out" in fit.summary()


def test_clustered_errors_and_wald_tests_equal_the_dense_ones():
    case = make_case(3, RAGGED)
    fit = mtl.fit(case.data, FORMULA, labels=case.labels, psi=PSI, sigma2=1.0, weights="w")
    coefficients, bread, _ = case.gls(fit.labels, PSI, 1.0, weighted=True)
    design = case.design(fit.labels)
    weighted = np.linalg.solve(case.covariance(PSI, 1.0, True), case.data.y - design @ coefficients)
    scores = np.array([weighted[rows] @ design[rows] for rows in case.rows()])
    scores *= np.sqrt(6 / 5)
    errors = np.sqrt(np.diag(bread @ scores.T @ scores @ bread))
    np.testing.assert_allclose(np.roll(fit.coef_table(clustered=True).std_error, -2), errors)

    contrast = np.hstack([np.eye(2), -np.eye(2), np.zeros((2, 2))])
    gap, spread = contrast @ coefficients, contrast @ bread @ contrast.T
    tests, wald = fit.compare_subgroups(), gap @ np.linalg.solve(spread, gap)
    np.testing.assert_allclose(tests.estimate, gap)
    np.testing.assert_allclose(tests.std_error, np.sqrt(np.diag(spread)))
    np.testing.assert_allclose(tests.wald_p_value, chi2.sf(wald, 2))
    assert tests.valid.all()
    assert not mtl.fit(case.data, FORMULA, n_subgroups=2).compare_subgroups().valid.any()


def test_clustered_errors_allow_for_serial_correlation():
    rng, held = np.random.default_rng(0), []
    for _ in range(60):
        x, noise = rng.normal(size=(2, 40, 30)).cumsum(axis=2).reshape(2, -1)
        data = pd.DataFrame({"unit": np.repeat(range(40), 30), "x": x, "y": x + noise})
        fit = mtl.fit(data, "y ~ x + (1 | unit)", n_subgroups=1)
        rows = [fit.coef_table(clustered=clustered).iloc[0] for clustered in (False, True)]
        held.append([row.ci_low < 1 < row.ci_high for row in rows])
    plain, clustered = np.mean(held, axis=0)
    assert plain < 0.7
    assert clustered > 0.88


def test_heterogeneity_finds_the_terms_that_vary():
    data = make_case(4, [150] * 40).data.rename(columns={"unit": "the unit"})
    data["size"] = np.sqrt(data["the unit"])
    found = mtl.heterogeneity(mtl.summarize(data, "y ~ z + x2 + size + (x1 | `the unit`)"))
    assert found.formula == "y ~ x1 + x2 + size + (1 + z | `the unit`)"
    assert found.table.sd["z"] == pytest.approx(np.sqrt(1.5**2 + 0.2), rel=0.15)
    assert found.table.p_value["z"] < 1e-10
    assert np.isnan(found.table.p_value["size"])
    assert list(found.unit_coefs) == ["Intercept", "x1", "z", "x2"]


@pytest.mark.parametrize(("first", "limit"), [(1895, 1.002), (1996, 0.985), (1999, 0.85)])
def test_climate_predictions_against_a_regression_for_each_division(climate, first, limit):
    features = ["summer", "fall", "winter", "pdsi", "phdi", "pcpn", "zndx"]
    train, test = (
        climate[climate.year.between(first, 2000)],
        climate[climate.year.between(2001, 2016)],
    )
    squares = 0
    for (_, past), (_, future) in zip(
        train.groupby("division"), test.groupby("division"), strict=True
    ):
        coefficients = np.linalg.lstsq(past[features].assign(one=1).to_numpy(float), past.tavg)[0]
        squares += ((future.tavg - future[features].assign(one=1) @ coefficients) ** 2).sum()
    summaries = mtl.summarize(train, f"tavg ~ {' + '.join(features)} + (1 | division)")
    fit = mtl.fuse(summaries, formula=mtl.heterogeneity(summaries).formula)
    assert np.mean((fit.predict(test) - test.tavg) ** 2) <= limit**2 * squares / len(test)


def test_later_rows_of_known_units_do_not_upset_the_number_of_subgroups():
    for seed in range(11, 15):
        rows = fitted.draw(rows=40, seed=seed)
        holdout = mtl.summarize(rows[1400:], fitted.FORMULA)
        assert mtl.fit(rows[:1400], fitted.FORMULA, holdout=holdout).n_subgroups == 3


def test_new_units_may_bring_text_ids_or_more_of_the_grid():
    rows = fitted.draw()
    fit = mtl.fit(rows[rows.unit < 44], fitted.FORMULA)
    grown = fit.with_units(rows[rows.unit == 44].assign(unit="new"))
    assert grown.units[-2:].tolist() == ["43", "new"]
    np.testing.assert_allclose(
        grown.predict(rows[rows.unit == 3]), fit.predict(rows[rows.unit == 3])
    )
    assert fit.donors("3").equals(fit.donors(3))

    grid = fitted.grid()
    fit = mtl.fit(grid.isel(lon=slice(6)), fitted.GRID_FORMULA).with_units(
        grid.isel(lon=slice(6, 8))
    )
    assert fit.to_xarray().labels.count() == 47
