"""Splines, dropped columns, and bar terms that the written columns make."""

import json

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.fitting.driver import fit_model
from mtl_stream.fitting.options import FitOptions
from mtl_stream.ipd.supplier import IpdSupplier
from mtl_stream.streaming.passes import Reading
from tests.support import lme4, public

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"u": np.arange(900) % 60, "t": rng.integers(5, size=900)})
ROWS["a"], ROWS["b"] = rng.normal(size=(2, 900))
ROWS["late"] = 2 * ROWS.t + 3
SLOPES = np.where(np.arange(60) < 20, 3, 0) + rng.normal(0, 0.2, 60)
ROWS["y"] = ROWS.a + rng.normal(size=60)[ROWS.u] + SLOPES[ROWS.u] * ROWS.t + rng.normal(size=900)
ONE = {"n_subgroups": 1, "noise": "common"}


@pytest.mark.parametrize("term", ["factor(year)", "poly(exper", "ns(day"])
def test_the_figures_of_lme4(term):
    references = json.loads(public.shared("panels/lme4_reference.json").read_text())
    [known] = [each for each in references if term in each["formula"]]
    fit = mtl.fit(public.shared(f"panels/{known['file']}"), known["formula"], **ONE)
    table, errors = lme4.by_lme4_name(fit), pd.Series(known["se"])
    if term == "ns(day":
        assert table.estimate["I(day / 1000)"] == 0
        assert np.isnan(table.std_error["I(day / 1000)"])
        table = table.drop("I(day / 1000)")
    assert set(table.index) == set(errors.index)
    assert ((table.estimate - pd.Series(known["coef"])) / errors).abs().max() < 0.01
    np.testing.assert_allclose(table.std_error[errors.index], errors, rtol=0.01)
    assert fit.loglik == pytest.approx(known["loglik"], abs=0.01)
    assert fit.sigma2 == pytest.approx(known["sigma2"], rel=0.01)
    np.testing.assert_allclose(fit.psi, *known["variances"].values(), rtol=0.01)


def test_a_unit_that_looks_wild_does_not_hide_the_relation():
    formula = "log(bili) ~ ns(day, df = 3) + bs(age, df = 5) + (1 + I(day / 1000) | id)"
    fit = mtl.fit(public.load("pbcseq"), formula, n_subgroups=1)
    assert fit.alpha["I(day / 1000)"][0] == 0
    np.testing.assert_allclose(fit.beta[:3], [1.07, 2.25, 2.72], rtol=0.15)  # lme4's


def test_estimates_and_errors_are_those_of_the_dense_model_without_the_mean():
    fit = mtl.fit(ROWS, "y ~ a + factor(t) + (1 + t | u)", **ONE)
    x = np.c_[ROWS.a, np.eye(5)[ROWS.t, 1:], np.ones(900)]
    z = (np.eye(60)[ROWS.u, :, None] * np.c_[np.ones(900), ROWS.t][:, None]).reshape(900, -1)
    both = np.c_[x, z]
    precision = both.T @ both / fit.sigma2
    precision[6:, 6:] += np.kron(np.eye(60), np.linalg.inv(fit.psi))
    covariance = np.linalg.inv(precision)
    solved = covariance @ both.T @ ROWS.y / fit.sigma2
    np.testing.assert_allclose(fit.coef_table().estimate, [*solved[:6], 0])
    np.testing.assert_allclose(
        fit.vcov(clustered=False).iloc[:6, :6], covariance[:6, :6], atol=1e-9
    )
    np.testing.assert_allclose(fit.unit_coefs.t, solved[7::2])
    errors = fit.unit_table().query("term == 't'").std_error
    np.testing.assert_allclose(errors, np.sqrt(np.diag(covariance)[7::2]), rtol=0.05)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_subgroups_depart_from_the_written_term(tmp_path, family):
    rows = ROWS if family == "gaussian" else ROWS.assign(y=np.exp(ROWS.y / 4 + 1).round())
    fit, plain = (
        mtl.fit(rows, f"y ~ a + {term} + (1 + t | u)", family=family, n_subgroups=2)
        for term in ("late", "t")
    )
    fit.save(tmp_path / "fit.zarr")
    fit, shares = mtl.load(tmp_path / "fit.zarr"), plain.solution.population.share
    mean = shares @ plain.alpha.t
    np.testing.assert_allclose(fit.beta, [plain.beta.a, mean / 2])
    np.testing.assert_allclose(fit.alpha, plain.alpha - [1.5 * mean, mean])
    np.testing.assert_allclose(fit.unit_coefs, plain.unit_coefs - [1.5 * mean, mean])
    np.testing.assert_allclose(fit.predict(rows, interval=0.9), plain.predict(rows, interval=0.9))
    pd.testing.assert_frame_equal(fit.compare_subgroups(), plain.compare_subgroups())
    assert fit.loglik == pytest.approx(plain.loglik, nan_ok=True)
    assert "t stands only inside the bar" in (found := " ".join(fit.findings))
    assert "dropped" not in found
    np.testing.assert_allclose(fit.to_xarray().beta, fit.beta)
    moved = fit.predict(rows.assign(late=rows.late + 1), scale="link")
    np.testing.assert_allclose(moved - fit.predict(rows, scale="link"), mean / 2)
    if family == "gaussian":  # the mean slope is known as well as 60 units tell it
        error = fit.coef_table().std_error[1]
        assert 2 * error == pytest.approx(SLOPES.std() / np.sqrt(60), rel=0.05)


@pytest.mark.parametrize(
    ("terms", "beta", "zero"),
    [
        ("late + I(3 * t) + (1 + t | u)", ["late"], ["t"]),
        ("t + late + (1 + t | u)", [], []),
        ("I(a + b) + (1 + a + b | u)", [], []),
        ("a + I(a + b) + (1 + a + b | u)", ["I(a + b)"], ["b"]),
        ("I(a + b) + I(a - b) + (1 + a + b | u)", ["I(a + b)", "I(a - b)"], ["a", "b"]),
        ("late + (0 + t | u)", ["Intercept", "late"], ["t"]),
        ("0 + a + I(2 * a) + (1 | u)", ["a"], []),
    ],
)
def test_only_a_term_that_written_columns_make_loses_its_mean(terms, beta, zero):
    fit = mtl.fit(ROWS, f"y ~ {terms}", **ONE)
    assert (fit.beta.index.tolist(), fit.alpha.columns[fit.alpha.loc[0] == 0].tolist()) == (
        beta,
        zero,
    )
    full = fit_model(IpdSupplier(ROWS, f"y ~ {terms}", Reading()), FitOptions(**ONE))
    np.testing.assert_allclose(full.beta, fit.beta, rtol=1e-4)
    by_hand = fit.solution.basis.theta(fit.solution.population.alpha, fit.solution.population.beta)
    plain = ROWS.assign(Intercept=1, **{n: ROWS.eval(n[1:]) for n in beta if n.startswith("I(")})
    expected = plain[list(fit.alpha)] @ by_hand[0]
    expected += plain[list(fit.design.common)] @ fit.solution.basis.beta(
        fit.solution.population.beta
    )
    np.testing.assert_allclose(fit.predict(ROWS, level="population"), expected, atol=1e-9)
