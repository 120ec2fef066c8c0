"""Further factors, clusters and a time, for binary and count responses."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, logsumexp

import mtl_stream as mtl
from mtl_stream.fitting.levels import Levels
from mtl_stream.mixed.gls import ConfoundedError
from tests.support import factors, public
from tests.support.forecasts import drifting

TICKS = "TICKS ~ cHEIGHT + factor(YEAR) + (1 | BROOD)"


def test_nested_binary_rows_against_quadrature_over_both_levels():
    d = public.load("guImmun")
    fit = mtl.fit(d, "immun ~ kid2p + rural + (1 | comm / mom)", family="binomial")
    sign, x = (
        2 * (d.immun == "Y").to_numpy() - 1,
        np.c_[d.kid2p == "Y", d.rural == "Y", np.ones(len(d))],
    )
    nodes, weights = np.polynomial.hermite_e.hermegauss(15)
    weights /= weights.sum()
    moms = np.flatnonzero(np.diff(d.mom.factorize()[0], prepend=-1))
    communities = np.flatnonzero(np.diff(d.comm.factorize()[0][moms], prepend=-1))

    def minus_loglik(p):
        eta = (x @ p[:3])[:, None, None] + p[3] * nodes[:, None] + p[4] * nodes
        by_mom = np.add.reduceat(-np.logaddexp(0, -sign[:, None, None] * eta), moms)
        inner = np.add.reduceat(logsumexp(by_mom, axis=1, b=weights[:, None]), communities)
        return -logsumexp(inner, axis=1, b=weights).sum()

    table = fit.coef_table()
    ours = [*table.estimate, *(each.iloc[0, 0] ** 0.5 for each in fit.variances.values())]
    exact = minimize(minus_loglik, ours, method="L-BFGS-B", options={"ftol": 1e-7})
    assert fit.n_subgroups == 1
    assert (np.abs(table.estimate - exact.x[:3]) / table.std_error).max() < 0.2
    np.testing.assert_allclose(ours[3:], exact.x[3:], rtol=0.06)
    assert fit.loglik == pytest.approx(-exact.fun, abs=3)


def test_two_bars_against_glmer():
    fit = mtl.fit(public.load("grouseticks"), TICKS + " + (1 | LOCATION)", family="poisson")
    table = fit.coef_table()
    known = [-0.023546, 1.165580, -0.977928, 0.466868]  # by Laplace's approximation
    assert (np.abs(table.estimate - known) / table.std_error).max() < 0.05
    np.testing.assert_allclose(
        [v.iloc[0, 0] for v in fit.variances.values()], [0.5924, 0.3297], rtol=0.1
    )
    assert fit.loglik == pytest.approx(-987.94, abs=0.5)


@pytest.mark.parametrize("family", ["poisson", "negative_binomial"])
def test_an_absorbed_term_gives_the_fit_with_columns(family, tmp_path):
    d = public.load("grouseticks")
    old, new = d[d.index < 380], d[~d.BROOD.isin(d.BROOD[:380])]
    expanded = mtl.fit(old, TICKS, family=family)
    mtl.fit(old, TICKS + " + absorb(factor(YEAR))", family=family).save(tmp_path / "fit")
    fit = mtl.load(tmp_path / "fit")
    pd.testing.assert_series_equal(fit.beta, expanded.beta, atol=0.01)
    assert fit.loglik == pytest.approx(expanded.loglik, abs=0.01)
    ours, theirs = (
        each.with_units(new).predict(d.iloc[:380], scale="link") for each in (fit, expanded)
    )
    np.testing.assert_allclose(ours, theirs, atol=0.02)
    np.testing.assert_allclose(
        *(each.with_units(new).unit_coefs for each in (fit, expanded)), atol=0.02
    )


def test_many_periods_are_absorbed_unasked_and_through_a_file(monkeypatch):
    drawn = factors.shocks(0, "factor(period)", n_units=60, n_periods=220)
    drawn = factors.as_family(drawn, "poisson", 0)
    drawn.data.loc[drawn.data.period == 7, "y"] = 0  # separated
    monkeypatch.setattr("mtl_stream.glm.working.cell_room", lambda: 1000)
    fit = mtl.fit(drawn.data, drawn.formula, family="poisson", threads=2)
    assert (fit.n_subgroups, fit.converged, len(fit.effects("period"))) == (3, True, 220)
    assert fit.beta["x"] == pytest.approx(0.25, abs=0.03)
    assert fit.effects("period").Intercept.idxmin() == 7


def test_errors_clustered_by_a_period_whose_shocks_are_left_out():
    drawn = factors.as_family(factors.shocks(0, n_subgroups=1), "binomial", 0)
    formula, options = "y ~ x + (1 + z | unit)", {"family": "binomial", "n_subgroups": 1}
    fit = mtl.fit(drawn.data, formula, clustered="period", **options)
    rows = drawn.data.assign(chance=fit.predict(drawn.data))
    weight = rows.chance * (1 - rows.chance)
    x = rows.x - np.average(rows.x, weights=weight)
    scores = (x * (rows.y - rows.chance)).groupby(rows.period).sum()
    assert fit.coef_table().std_error[0] == pytest.approx(
        (scores @ scores) ** 0.5 / (weight @ x**2), rel=0.15
    )
    assert fit.coef_table().std_error[0] > 1.3 * fit.coef_table(clustered=True).std_error[0]


@pytest.mark.parametrize(("family", "scale"), [("poisson", 0.5), ("binomial", 1.0)])
def test_drift(family, scale, tmp_path):
    drawn = drifting(0, 80, 70, 1, drift=1.5, carried=0.95)
    rows = factors.as_family(drawn, family, 0, scale).data
    old, new, next_ = rows[rows.time < 60], rows[rows.time.between(60, 68)], rows[rows.time == 69]
    mtl.fit(old, drawn.formula, family=family, time="time").save(tmp_path / "fit")
    fit, plain = mtl.load(tmp_path / "fit"), mtl.fit(old, drawn.formula, family=family)
    assert (fit.n_subgroups, fit.converged) == (1, True)
    assert fit.drift.unit == pytest.approx(1.5 * scale, rel=0.3)
    assert abs(fit.beta["x"] - 0.5 * scale) < 3 * fit.coef_table().std_error[0]
    truth = scale * next_["mean"] - 1
    errors = [
        np.std(each.predict(next_, scale="link") - truth)
        for each in (fit.with_units(new), fit, plain)
    ]
    assert errors == sorted(errors)


def test_the_turns_settle_on_rare_counts():
    drawn = factors.as_family(drifting(1, 45, 10, drift=0.0, kept=1), "poisson", 1, 1.0, -4.0)
    options = {"family": "poisson", "time": "time", "labels": dict(enumerate(drawn.labels))}
    fit = mtl.fit(drawn.data, drawn.formula, **options)
    assert fit.converged
    assert fit.beta["x"] == pytest.approx(0.5, abs=0.1)


def test_what_these_families_refuse():
    rows = factors.as_family(drifting(0, 20, 10, 1), "poisson", 0).data
    with pytest.raises(mtl.ModelError, match="time is for the gaussian, binomial and poisson"):
        mtl.fit(rows, "y ~ (1 | unit)", family="negative_binomial", time="time")
    with pytest.raises(mtl.FormulaError, match="always correlated in this family"):
        mtl.fit(rows, "y ~ (z || unit)", family="poisson")
    fit = mtl.fit(
        rows.query("unit > 0 and time > 0"), "y ~ (1 | unit) + (1 | time)", family="poisson"
    )
    with pytest.raises(mtl.ModelError, match="levels of time that the fit has not seen"):
        fit.with_units(rows.query("unit == 0"))


def test_the_effects_of_small_schools_do_not_hide_subgroups():
    drawn = factors.schools(3, n_schools=50, n_children=4, n_rows=6)
    y = np.random.default_rng(3).binomial(20, expit(drawn.data["mean"] / 2 - 1))
    formula = drawn.formula.replace("y ~", "cbind(y, 20 - y) ~")
    fit = mtl.fit(drawn.data.assign(y=y), formula, family="binomial")
    assert fit.n_subgroups > 1
    truth = drawn.labels[fit.units.get_level_values("child")]
    shares = pd.crosstab(truth, fit.labels.to_numpy(), normalize="index")
    assert (shares.max(axis=1) > 0.75).all()


def test_an_effect_that_rounding_hides_is_named(monkeypatch):
    def lost(*_):
        raise ConfoundedError(0)

    monkeypatch.setattr(Levels, "begin", lost)
    drawn = factors.as_family(drifting(0, 20, 10, 1), "poisson", 0)
    with pytest.raises(mtl.ModelError, match="'x' has an effect that is lost to rounding"):
        mtl.fit(drawn.data, drawn.formula, family="poisson", time="time")
