"""Weights on a 0/1 response: survey weights, and tables of counts."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.glm import survey
from tests.support.glm_scenarios import Scenario, draw

FORMULA = "y ~ x1 + x2 + (1 | unit)"
ROWS = draw(Scenario(("binomial",), 400, 4, 1, -1.0, psi=1.0, slope=False), 0).data
ROWS["w"] = np.random.default_rng(0).integers(200, 3000, len(ROWS))


def fitted(rows, formula=FORMULA, **options):
    return mtl.fit(rows, formula, **{"family": "binomial", "weights": "w", **options})


@pytest.mark.parametrize("formula", [FORMULA, "y ~ I(x1 > 0) + (1 | unit)", "y ~ (1 | unit)"])
def test_equal_weights_give_the_fit_without_any(formula):
    fit, plain = fitted(ROWS.assign(w=300), formula), fitted(ROWS, formula, weights=None)
    pd.testing.assert_frame_equal(fit.coef_table(), plain.coef_table(), atol=1e-4)
    assert "survey weights" in fit.summary()


def test_tiny_units_are_one_subgroup_whatever_the_size_of_the_weights(tmp_path):
    fit, other = fitted(ROWS), fitted(ROWS.eval("w = w * (1 + unit) / 7e4"))
    assert fit.n_subgroups == 1
    assert fit.psi.iloc[0, 0] == pytest.approx(1, abs=0.5)
    pd.testing.assert_frame_equal(fit.coef_table(), other.coef_table(), atol=1e-4)
    fit.save(tmp_path / "fit.zarr")
    grown = mtl.load(tmp_path / "fit.zarr").with_units(ROWS.eval("unit = unit + 400"))
    np.testing.assert_allclose(grown.unit_coefs[400:], fit.unit_coefs, atol=1e-3)


def test_the_usual_mixed_model_takes_them_for_trials_and_its_intervals_cover():
    fit = fitted(ROWS, n_subgroups=1)
    trials = FORMULA.replace("y", "cbind(w * y, w * (1 - y))")
    table, theirs = fit.coef_table(), fitted(ROWS, trials, weights=None, n_subgroups=1).coef_table()
    np.testing.assert_allclose(table.estimate, theirs.estimate, atol=1e-3)
    assert theirs.ci_high.iloc[-1] < -1
    assert ((table.ci_low < [0.5, -0.3, -1]) & (table.ci_high > [0.5, -0.3, -1])).all()
    assert any("max_subgroups=1" in each for each in fit.findings)


@pytest.mark.parametrize(
    ("n_units", "formula"),
    [(4, "y ~ (1 | unit)"), (60, "y ~ (1 | unit)"), (60, "y ~ x + (1 | unit)")],
)
def test_a_table_of_counts_gives_the_fit_of_its_rows(n_units, formula, monkeypatch):
    monkeypatch.setattr(survey, "_MOST_PATTERNS", 50)
    monkeypatch.setattr("mtl_stream.streaming.plan._MIN_TASK_ROWS", 50)
    rows = draw(Scenario(("binomial",), n_units, 60, 1, -1.0, psi=0.5, slope=False), 0).data
    rows["x"] = 1 * (rows.x1 > 0)
    table = rows.groupby(["y", "unit", "x"]).size().reset_index(name="w")
    fit, whole = fitted(table, formula, threads=2), fitted(rows, formula, weights=None)
    assert not fit.survey
    assert fit.loglik == pytest.approx(whole.loglik, abs=0.01)
    np.testing.assert_allclose(fit.unit_coefs, whole.unit_coefs, atol=1e-3)


def test_a_thin_sample_of_the_common_outcome_keeps_what_the_rare_one_tells():
    rows = draw(Scenario(("binomial",), 60, 1000, 2, -4.5, gap=5.0, slope=False), 0).data
    thin = rows.query("y == 1 or index % 10 == 0").eval("w = 10 - 9 * y")
    fit = fitted(thin)
    assert fit.n_subgroups == 2
    np.testing.assert_allclose(np.sort(fit.alpha.Intercept), [-5.75, -3.25], atol=0.25)
