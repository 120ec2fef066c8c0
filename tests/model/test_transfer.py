"""New units, their donors, and held-out scores."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import mtl_stream as mtl
from tests.support import fitted
from tests.support.dense import FORMULA, RAGGED, make_case
from tests.support.scenarios import MESSY, draw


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


def test_donors_lend_by_their_chance_of_sharing_a_subgroup():
    sample = draw(MESSY["overlap"], seed=2)
    fit = mtl.fit(sample.data, sample.scenario.formula)
    chances, information = fit.membership.to_numpy(), fit.solution.units.information
    shares = chances / (information @ chances) @ chances.T * information
    np.fill_diagonal(shares, 0)
    for unit, own in zip(fit.units, shares, strict=True):
        donors = fit.donors(unit)
        assert donors.is_monotonic_decreasing
        np.testing.assert_allclose(donors.reindex(fit.units).fillna(0), own / own.sum(), atol=2e-4)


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
