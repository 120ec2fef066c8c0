"""Each unit's noise variance, and the intervals that rest on it, against simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import mtl_stream as mtl
from mtl_stream.mixed.noise import log_density
from tests.support.panels import BETA, FORMULA, simulate


def with_noise(deviations, n_rows, seed=0):
    """Return a simulation whose units have these standard deviations of the noise."""
    sample = simulate(seed, n_units=len(deviations), n_rows=n_rows)
    rows, own = sample.data, sample.theta[sample.data.unit]
    mean = own[:, 0] + own[:, 1] * rows.z + rows[["x1", "x2"]] @ BETA
    return rows.assign(y=mean + deviations[rows.unit] * (rows.y - mean))


def test_variances_are_nearer_the_truth_than_own_or_pooled_ones():
    variances = 4 * 6 / np.random.default_rng(1).chisquare(6, 1500)
    rows = with_noise(np.sqrt(variances), 8)
    fit = mtl.fit(rows, FORMULA, n_subgroups=1)
    left = (rows.y - rows[["x1", "x2"]] @ BETA).to_numpy().reshape(-1, 8)
    lines = zip(rows.z.to_numpy().reshape(-1, 8), left, strict=True)
    squares = np.array([np.polyfit(z, y, 1, full=True)[1][0] for z, y in lines])

    def loss(estimate):
        return np.mean(np.log(estimate / variances) ** 2)

    assert loss(fit.unit_sigma2) < 0.6 * min(loss(squares / 6), loss(fit.sigma2))
    # The posterior under the true law, which has the scale 4 and 6 degrees of freedom.
    np.testing.assert_allclose(fit.unit_sigma2, (6 * 4 + squares) / (6 + 6), rtol=0.15)
    assert any("noise differs between units" in note for note in fit.findings)


def test_the_density_of_residuals_is_students_or_normal():
    residuals = np.array([0.3, -2.0, 1.1])
    found = log_density(
        np.full(2, residuals @ residuals), np.full(2, 3), np.full(2, 1.7), np.array([5, np.inf])
    )
    student = stats.multivariate_t(shape=1.7 * np.eye(3), df=5).logpdf(residuals)
    np.testing.assert_allclose(found, [student, stats.norm(0, 1.7**0.5).logpdf(residuals).sum()])


def test_a_unit_of_one_row_gets_the_usual_variance():
    rows = with_noise(np.exp(np.linspace(-1, 1, 120)), 20)
    rows = rows[(rows.unit % 10 > 0) | (rows.index % 20 == 0)]
    fit = mtl.fit(rows, FORMULA)
    single, (low, high) = fit.unit_sigma2[::10], fit.unit_sigma2.quantile([0.25, 0.75])
    np.testing.assert_allclose(single, single[0])
    assert low < single[0] < high
    errors = fit.unit_table().query("term == 'z'").std_error.to_numpy()
    assert errors[::10].min() > np.median(errors)


@pytest.mark.parametrize("noise", ["auto", "unit"])
def test_a_constant_response_does_not_take_over(noise):
    rows = simulate(0).data
    rows["y"] = np.where(rows.unit < 5, 2.0, rows.y - rows[["x1", "x2"]] @ BETA)
    fit = mtl.fit(rows, "y ~ (1 + z | unit)", noise=noise, n_subgroups=1)
    assert fit.unit_sigma2[:5].between(1e-4, 0.6).all()
    assert fit.unit_sigma2[5:].median() == pytest.approx(1, abs=0.15)
    np.testing.assert_allclose(fit.alpha, [[1, -1]], atol=0.2)
    assert (fit.unit_table().std_error > 0).all()


def test_auto_is_common_where_the_noise_is_equal():
    summaries = mtl.summarize(simulate(0).data, FORMULA)
    auto, common = mtl.fuse(summaries), mtl.fuse(summaries, noise="common")
    pd.testing.assert_frame_equal(auto.coef_table(), common.coef_table())
    assert (auto.unit_sigma2 == common.sigma2).all()


def test_only_unit_follows_a_slight_difference():
    summaries = mtl.summarize(simulate(0, unequal=0.08).data, FORMULA)
    assert mtl.fuse(summaries).unit_sigma2.nunique() == 1
    assert mtl.fuse(summaries, noise="unit").unit_sigma2.nunique() == 100


@pytest.mark.parametrize("options", [{"noise": "common"}, {"sigma2": 2.0}, {"method": "paper"}])
def test_one_variance_for_all_when_asked(options):
    fit = mtl.fit(simulate(0, n_units=12, unequal=1).data, FORMULA, **options)
    assert (fit.unit_sigma2 == fit.sigma2).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"noise": "units"}, "noise.*'unit'"),
        ({"noise": "unit", "sigma2": 1.0}, "one variance for all"),
        ({"noise": "unit", "method": "paper"}, "one variance for all"),
        ({"noise": "unit", "family": "binomial"}, "gaussian family only"),
    ],
)
def test_refusals(options, message):
    rows = simulate(0, n_units=10).data
    with pytest.raises(mtl.MtlError, match=message):
        mtl.fit(rows.assign(y=1 * (rows.y > 1)), FORMULA, **options)


def test_sites_estimates_refuse_a_noise_of_their_own():
    summaries = mtl.from_estimates(np.arange(6.0)[:, None], np.ones((6, 1, 1)), terms=["dose"])
    with pytest.raises(mtl.ModelError, match="covariances hold their noise"):
        mtl.fuse(summaries, noise="unit")


def test_alpha_is_unbiased_where_noise_grows_with_the_level():
    sample = simulate(0, n_units=2000, n_rows=6, growth=0.6)
    fit = mtl.fit(sample.data, FORMULA, n_subgroups=1)
    np.testing.assert_allclose(fit.alpha.loc[0], sample.theta.mean(axis=0), atol=0.04)


def test_predictions_cover_in_every_fifth_of_units_by_noise():
    rows = with_noise(np.exp(np.linspace(-1.2, 1.2, 250)), 40)
    old, new = rows[::2], rows[1::2]

    def cover(**options):
        table = mtl.fit(old, FORMULA, n_subgroups=1, **options).predict(new, interval=0.95)
        return new.y.between(table.lower, table.upper).groupby(new.unit // 50).mean()

    assert cover().between(0.92, 0.99).all()
    assert cover(noise="common")[4] < 0.8
