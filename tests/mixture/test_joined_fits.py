"""What a fit can do, it can do with joined components, with outliers and with `group_on`."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

import mtl_stream as mtl
from tests.support.factors import shocks
from tests.support.panels import BETA, FORMULA
from tests.support.shapes import scatter

M, ERRATIC = 300, [0, 1, 2]
KINDS = ["joined", "outliers", "group_on"]


@cache
def planted(kind, n_rows=20):
    """Return rows, labels and theta: two skewed subgroups, with three erratic units if asked."""
    truth = scatter("gamma", 1, M, 2, n_rows)
    theta = truth.theta.copy()
    if kind == "outliers":
        theta[ERRATIC] += [[0, 40], [-35, -30], [45, 10]]
    if kind == "group_on":
        theta[:, 1] -= 6 * truth.labels
    return with_theta(truth.data, theta, 0), truth.labels, theta


def with_theta(rows, theta, seed):
    own, noise = theta[rows.unit], np.random.default_rng(seed).normal(size=len(rows))
    return rows.assign(y=own[:, 0] + own[:, 1] * rows.z + rows[["x1", "x2"]] @ BETA + noise)


def options(kind):
    return {"group_on": "z"} if kind == "group_on" else {}


@cache
def fitted(kind):
    return mtl.fit(planted(kind)[0], FORMULA, **options(kind))


def check(fit, kind):
    assert fit.n_subgroups == 2
    assert adjusted_rand_score(planted(kind)[1][3:], fit.labels[3:]) > 0.95
    assert fit.outliers.tolist() == ERRATIC * (kind == "outliers")


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_agree_with_the_tables(kind):
    fit, rows = fitted(kind), planted(kind)[0]
    check(fit, kind)
    assert fit.n_components > 2
    means = fit.membership @ fit.alpha
    for level, theta in {"unit": fit.unit_coefs, "subgroup": means}.items():
        own = theta.to_numpy()[rows.unit]
        expected = own[:, 0] + own[:, 1] * rows.z + rows[["x1", "x2"]] @ fit.beta
        np.testing.assert_allclose(fit.predict(rows, level=level), expected, atol=1e-8)
    origin = rows[:1].assign(z=0.0, x1=0.0, x2=0.0)
    assert fit.predict(origin, level="population")[0] == pytest.approx(means.Intercept.mean())
    usual = fit.unit_coefs.drop(fit.outliers)
    np.testing.assert_allclose(usual.groupby(fit.labels).mean(), fit.alpha, atol=0.03)


@pytest.mark.parametrize("kind", KINDS)
def test_intervals_cover(kind):
    fit, (rows, _, theta) = fitted(kind), planted(kind)
    table, new = fit.unit_table(), with_theta(rows, theta, 1)
    covered = (table.ci_low < theta.ravel()) & (theta.ravel() < table.ci_high)
    assert covered.mean() == pytest.approx(0.95, abs=0.025)
    for level in ("unit", "subgroup"):
        limits = fit.predict(new, level=level, interval=0.95)
        assert new.y.between(limits.lower, limits.upper).mean() == pytest.approx(0.95, abs=0.02)


def test_outliers_have_no_say_and_keep_their_own_coefficients():
    rows = planted("outliers", 5)[0]
    fit, without = mtl.fit(rows, FORMULA), mtl.fit(rows[rows.unit > 2], FORMULA)
    assert fit.outliers.tolist() == ERRATIC
    assert "Outliers" in fit.summary()
    np.testing.assert_allclose(np.sort(fit.alpha, 0), np.sort(without.alpha, 0), atol=0.02)
    np.testing.assert_allclose(fit.psi, without.psi, atol=0.03)
    np.testing.assert_allclose(fit.unit_coefs[:3], fit.unit_estimates[:3], atol=0.01)
    inverses = [np.linalg.inv(z.T @ z) for z in np.c_[np.ones(15), rows.z[:15]].reshape(3, 5, 2)]
    errors = np.sqrt(fit.sigma2 * np.einsum("maa->ma", inverses)).ravel()
    np.testing.assert_allclose(fit.unit_table().std_error[:6], errors, rtol=0.05)


@pytest.mark.parametrize("kind", KINDS)
def test_a_copy_of_a_unit_is_placed_as_the_unit_was(kind):
    fit = fitted(kind)
    grown = fit.with_units(planted(kind)[0].eval("unit = unit + 1000"))
    np.testing.assert_allclose(grown.membership[M + 3 :], fit.membership[3:], atol=0.01)
    np.testing.assert_allclose(grown.unit_coefs[M:], fit.unit_coefs, atol=0.01)
    assert grown.outliers.tolist() == [*fit.outliers, *(fit.outliers + 1000)]


@pytest.mark.parametrize("kind", KINDS)
def test_held_out_rows(kind):
    fit, (rows, _, theta) = fitted(kind), planted(kind)
    new = with_theta(rows, theta, 1)
    score, limits = fit.score(new), fit.predict(new)
    assert score.rmse == pytest.approx(np.sqrt(np.mean((new.y - limits) ** 2)))
    assert score.log_density == pytest.approx(-np.log(2 * np.pi * np.e * 1.07) / 2, abs=0.03)
    others = mtl.summarize(new.eval("unit = unit + 1000"), FORMULA)
    check(mtl.fit(rows, FORMULA, holdout=others, **options(kind)), kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_fit_is_the_same(kind, tmp_path):
    fit, new = fitted(kind), planted(kind)[0][:100].eval("unit = unit + 1000")
    fit.save(tmp_path / "fit.zarr")
    ours, loaded = fit.with_units(new), mtl.load(tmp_path / "fit.zarr").with_units(new)
    assert loaded.summary() == ours.summary()
    for name in ("boundaries", "subgroup_psi", "unit_coefs", "membership"):
        pd.testing.assert_frame_equal(getattr(loaded, name), getattr(ours, name))
    pd.testing.assert_frame_equal(*(each.predict(new, interval=0.9) for each in (loaded, ours)))


@pytest.mark.parametrize("kind", KINDS)
def test_estimates_from_sites(kind):
    sites = mtl.from_estimates(fitted(kind).unit_estimates, np.tile(np.eye(2) / 18, (M, 1, 1)))
    check(fit := mtl.fuse(sites, **options(kind)), kind)
    np.testing.assert_allclose(np.sort(fit.alpha, 0), np.sort(fitted(kind).alpha, 0), atol=0.05)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("kind", KINDS)
def test_other_families(kind, family):
    (rows, _, theta), rng = planted(kind), np.random.default_rng(0)
    theta = theta / 20
    eta = theta[rows.unit, 0] + theta[rows.unit, 1] * rows.z + 0.2 * rows.x1
    events = (
        rng.binomial(2000, expit(eta)) if family == "binomial" else rng.poisson(2000 * np.exp(eta))
    )
    rows = rows.assign(y=events / 2000, n=2000)
    check(fit := mtl.fit(rows, FORMULA, family=family, weights="n", **options(kind)), kind)
    assert fit.n_components > 2
    assert fit.beta.x1 == pytest.approx(0.2, abs=0.003)
    np.testing.assert_allclose(fit.unit_coefs, theta, atol=0.05, rtol=0.03)
    grown = fit.with_units(rows[rows.unit < 20].eval("unit = unit + 1000"))
    np.testing.assert_allclose(grown.unit_coefs[M + 3 :], fit.unit_coefs[3:20], atol=0.005)
    silent = fit.with_units(rows[:20].assign(unit=-1, y=0.0))
    assert 0 < silent.predict(rows[:1].assign(unit=-1))[0] < 0.15


def test_terms_that_do_not_vary_hide_no_valley():
    drawn = shocks(0)
    rows = drawn.data.assign(w=np.random.default_rng(1).normal(size=len(drawn.data)))
    fit = mtl.fit(rows, "y ~ (1 + z + x + w | unit) + (1 | period)")
    assert adjusted_rand_score(drawn.labels, fit.labels) > 0.95
