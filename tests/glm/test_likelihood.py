"""The marginal likelihood, against a dense grid, lme4's quadrature and glmmTMB."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logsumexp
from scipy.stats import binom, nbinom, norm, poisson

import mtl_stream as mtl
from mtl_stream.families import FAMILIES
from mtl_stream.glm import kernels, passes
from tests.support import public
from tests.support.glm_scenarios import SCENARIOS, SMALL_UNITS, Scenario, draw


def log_density(family, y, eta, phi=1.0, trials=1):
    if family == "binomial":
        return binom.logpmf(np.rint(y * trials), trials, expit(eta))
    if family == "poisson":
        return poisson.logpmf(y, np.exp(eta))
    if family == "gaussian":
        return norm.logpdf(y, eta, np.sqrt(phi))
    return nbinom.logpmf(y, 1 / phi, 1 / (1 + phi * np.exp(eta)))


def on_a_grid(fit, rows, n_points=161):
    """Return the log-likelihood, the membership (S, M) and each unit's posterior mean."""
    q, line = len(fit.psi), np.linspace(-6, 6, n_points)
    u = np.stack(np.meshgrid(*[line] * q), axis=-1).reshape(-1, q)
    theta = fit.alpha.to_numpy()[:, None] + u @ np.linalg.cholesky(fit.psi).T
    eta = theta @ rows.assign(Intercept=1)[fit.psi.index].T.to_numpy()
    eta += rows[fit.beta.index].to_numpy() @ fit.beta.to_numpy()
    phi, trials = fit.dispersion[fit.family], rows.n.to_numpy() if "n" in rows else 1
    logs = log_density(fit.family, rows.y.to_numpy(), eta, phi, trials)
    logs = logs.reshape(*theta.shape[:2], fit.n_units, -1).sum(axis=3)
    logs += (norm.logpdf(u) + np.log(line[1] - line[0])).sum(axis=1)[:, None]
    logs += np.log(fit.membership.mean().to_numpy())[:, None, None]
    joint = np.exp(logs - (own := logsumexp(logs, axis=(0, 1))))
    return own.sum(), joint.sum(axis=1), np.einsum("skm,skq->mq", joint, theta)


def fitted(sample, **options):
    options = {"family": sample.family, "weights": sample.weights, **options}
    return mtl.fit(sample.data, sample.formula, **options)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "negative_binomial"])
def test_a_rows_score_and_curvature_are_the_derivatives_of_its_density(family):
    code, eta = FAMILIES[family].code, np.linspace(-6, 5, 1000)
    y, out = 1.0 * (np.arange(1000) % 2), np.empty((4, 1000))
    low, at, high = (log_density(family, y, eta + step, 0.4) for step in (-1e-3, 0, 1e-3))
    kernels.linearise(code, 0.4, eta, y, np.ones(1000), out)
    np.testing.assert_allclose(out[0] * out[1], (high - low) / 2e-3, rtol=1e-5, atol=1e-6)
    np.testing.assert_allclose(out[0], (2 * at - high - low) / 1e-6, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(("binomial",), 200, 3, 1, -1.0, psi=16.0, slope=False),
        Scenario(("binomial",), 200, 4, 2, 0.4, gap=5.0, psi=0.2, slope=False, trials=(2, 9)),
        Scenario(("poisson",), 200, 4, 2, 0.4, gap=4.0, psi=0.1, slope=False),
        Scenario(("negative_binomial",), 200, 4, 2, 1.0, 6.0, 0.2, shape=3.0, slope=False),
        Scenario(("binomial",), 60, 8, 1, 0.0, psi=3.0),
    ],
)
def test_loglik_membership_and_coefficients_equal_a_dense_grid(scenario):
    fit = fitted(sample := draw(scenario, 0), n_subgroups=scenario.n_subgroups)
    loglik, membership, theta = on_a_grid(fit, sample.data, 41 if scenario.slope else 161)
    assert fit.loglik == pytest.approx(loglik, abs=0.02)
    np.testing.assert_allclose(fit.membership.T, membership, atol=1e-3)
    np.testing.assert_allclose(fit.unit_coefs, theta, atol=5e-3)


def test_many_terms_in_the_bar_give_the_linear_models_likelihood():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(1200, 4)), columns=list("abcd")).assign(
        u=np.arange(1200) // 12
    )
    z = rows.assign(one=1)[["one", *"abcd"]].to_numpy().reshape(100, 12, 5)
    y = (z @ rng.normal(size=(100, 5, 1)))[..., 0] + rng.normal(size=(100, 12))
    family = dict.fromkeys(range(100), "gaussian")
    fit = mtl.fit(rows.assign(y=y.ravel()), "y ~ (a + b + c + d | u)", family=family, n_subgroups=1)
    spread, errors = (
        z @ fit.psi.to_numpy() @ z.mT + fit.sigma2 * np.eye(12),
        y - z @ fit.alpha.loc[0].to_numpy(),
    )
    squares = np.sum(errors * np.linalg.solve(spread, errors[..., None])[..., 0])
    assert -2 * fit.loglik == pytest.approx(
        squares + np.linalg.slogdet(2 * np.pi * spread)[1].sum()
    )
    assert squares == pytest.approx(1200, abs=0.1)  # as at any maximum


@pytest.mark.parametrize(
    ("unit", "estimates", "errors", "psi", "loglik"),
    [
        ("mom", [1.67503, -1.07989, -0.91061], [0.21430, 0.22651, 0.24271], 6.35628, -1370.0718),
        ("comm", [0.99020, -0.68341, -0.54479], [0.11971, 0.17030, 0.16917], 0.54497, -1392.4435),
    ],
)
def test_tiny_units_equal_glmer_with_25_nodes(unit, estimates, errors, psi, loglik):
    formula = f"I(immun == 'Y') ~ kid2p + rural + (1 | {unit})"
    fit = mtl.fit(public.load("guImmun"), formula, family="binomial")
    table = fit.coef_table(clustered=False)
    np.testing.assert_allclose(table.estimate, estimates, atol=1e-3)
    np.testing.assert_allclose(table.std_error, errors, rtol=0.005)
    assert fit.psi.iloc[0, 0] == pytest.approx(psi, rel=0.002)
    assert fit.loglik == pytest.approx(loglik, abs=0.01)


def test_the_negative_binomial_equals_glmmtmb():
    rows, formula = public.load("grouseticks"), "TICKS ~ factor(YEAR) + cHEIGHT + (1 | BROOD)"
    fit = mtl.fit(rows, formula, family="negative_binomial")
    table, errors = fit.coef_table(clustered=False), np.array([0.2447, 0.2718, 0.003023, 0.1888])
    assert (np.abs(table.estimate - [1.13415, -1.00206, -0.024007, 0.56737]) < 0.05 * errors).all()
    np.testing.assert_allclose(table.std_error, errors, rtol=0.01)
    assert fit.psi.iloc[0, 0] == pytest.approx(0.81055, rel=0.03)
    assert fit.dispersion == {"negative_binomial": pytest.approx(0.30244, rel=0.03)}
    assert "variance m + 0.305 m^2" in fit.summary()

    # glmmTMB's -890.2 is Laplace's value, so a grid is the reference.
    u = np.linspace(-6, 6, 401)[:, None]
    year = rows.YEAR.astype(int).map({95: 0, 96: fit.beta.iloc[0], 97: fit.beta.iloc[1]})
    eta = (year + fit.beta.cHEIGHT * rows.cHEIGHT + fit.alpha.iloc[0, 0]).to_numpy()
    phi, eta = fit.dispersion[fit.family], eta + np.sqrt(fit.psi.iloc[0, 0]) * u
    logs = log_density(fit.family, rows.TICKS.to_numpy(), eta, phi)
    logs = logs @ pd.get_dummies(rows.BROOD).to_numpy() + norm.logpdf(u) + np.log(0.03)
    assert fit.loglik == pytest.approx(logsumexp(logs, axis=0).sum(), abs=0.02)


def test_the_criterion_follows_from_the_loglik():
    sample = draw(Scenario(("binomial",), 300, 10, 2, 0.0, gap=4.0, psi=0.2), 0)
    fit, one = fitted(sample), fitted(sample, n_subgroups=1)
    price = 3 * np.log(300) * 300 / (300 - 5) + 2 * np.log(10)
    assert fit.n_components == 2
    assert fit.selection[1] == pytest.approx(2 * (fit.loglik - one.loglik) - price, abs=0.1)


@pytest.mark.parametrize("name", ["7 binary rows a unit, SD 3", "up to 90,000 trials, SD 4"])
def test_a_wide_intercept_is_one_normal_population(name):
    fit = fitted(sample := draw(SMALL_UNITS[name], 0))
    assert (fit.n_components, fit.converged, fit.n_passes) == (1, True, 2)
    assert np.sqrt(fit.psi.iloc[0, 0]) == pytest.approx(np.sqrt(SMALL_UNITS[name].psi), rel=0.25)
    assert fit.loglik == pytest.approx(fitted(sample, n_subgroups=1).loglik)


def test_overdispersion_leaves_the_model_as_it_is():
    sample = draw(SCENARIOS["overdispersed counts, no subgroups"], 0)
    searched, asked = fitted(sample), fitted(sample, n_subgroups=1)
    pd.testing.assert_frame_equal(searched.coef_table(), asked.coef_table(), rtol=1e-3)
    assert searched.loglik == pytest.approx(asked.loglik)
    assert searched.dispersion == asked.dispersion
    assert "negative_binomial" in searched.summary()
    # The model's own errors widen too, to about what the units show.
    errors = (asked.coef_table(clustered=each).std_error for each in (False, True))
    np.testing.assert_allclose(*errors, rtol=0.35)


@pytest.mark.parametrize(
    "scenario",
    [
        Scenario(("binomial",), 150, 40, 1, -2.5, psi=1.0),
        Scenario(("poisson",), 150, 40, 1, -2.0, psi=1.0),
        Scenario(("negative_binomial",), 100, 40, 2, 1.0, gap=3.0, shape=1.0),
        Scenario(("binomial", "gaussian", "negative_binomial"), 90, 50, 1, 0.0, shape=2.0),
    ],
)
def test_stand_ins_give_what_the_rows_do(scenario, monkeypatch):
    sample = draw(scenario, 0)
    sample = replace(
        sample, data=sample.data.query("unit % 5 > 0 or index % 4 == 0")
    )  # some are small
    exact = fitted(sample)
    monkeypatch.setattr(passes, "_FEW_ROWS", 0)
    monkeypatch.setattr("mtl_stream.streaming.plan._MIN_TASK_ROWS", 1000)
    streamed = fitted(sample, threads=2)
    ours, theirs = streamed.coef_table(), exact.coef_table()
    assert exact.n_passes == 2 < streamed.n_passes < 9
    assert ((ours.estimate - theirs.estimate) / theirs.std_error).abs().max() < 0.1
    np.testing.assert_allclose(ours.std_error, theirs.std_error, rtol=0.03)
    np.testing.assert_allclose(streamed.psi, exact.psi, atol=0.03)
    assert streamed.dispersion == pytest.approx(exact.dispersion, rel=0.01)
    assert streamed.loglik == pytest.approx(exact.loglik, abs=1)


def test_a_unit_torn_between_subgroups_does_not_keep_the_passes_going():
    fit = fitted(draw(SCENARIOS["logistic, 1% events"], (1, 72)))
    assert fit.converged
    assert fit.n_passes < 15


def test_intervals_allow_for_the_shift_that_overdispersion_gives_alpha():
    sample = draw(Scenario(("poisson",), 2000, 8, 1, 1.0, shape=0.5, slope=False), 0)
    intercept = fitted(sample).coef_table().iloc[-1]
    assert intercept.estimate < 0.93
    assert intercept.ci_low < 1 < intercept.ci_high


def test_very_noisy_gaussian_units_do_not_spoil_the_others():
    sample = draw(Scenario(("poisson", "gaussian"), 60, 40, 1, 0.0), 0)
    noise = np.random.default_rng(0).normal(0, 1e4, 2400) * (sample.data.unit % 2)
    fit = fitted(replace(sample, data=sample.data.assign(y=sample.data.y + noise)))
    alone = mtl.fit(sample.data, sample.formula, family="poisson", where="unit % 2 == 0")
    np.testing.assert_allclose(fit.beta, alone.beta, atol=1e-3)
    assert fit.sigma2 == pytest.approx(1e8, rel=0.1)


def test_series_that_seldom_switch_converge():
    rng = np.random.default_rng(2)
    y = (np.cumsum(rng.random((100, 20)) < 0.05, axis=1) + rng.integers(0, 2, (100, 1))) % 2
    rows = pd.DataFrame({"unit": np.arange(2000) // 20, "t": np.arange(2000) % 20, "y": y.ravel()})
    fit, one = (
        mtl.fit(rows, "y ~ (t | unit)", family="binomial", n_subgroups=n) for n in (None, 1)
    )
    assert fit.converged
    assert 0 <= fit.selection[1] <= 2 * (fit.loglik - one.loglik) + 0.1


def test_new_units_of_many_rows_are_placed_as_the_fit_placed_them(monkeypatch):
    monkeypatch.setattr(passes, "_FEW_ROWS", 0)
    fit = fitted(sample := draw(Scenario(("negative_binomial",), 40, 60, 2, 1.0, shape=2.0), 0))
    grown = fit.with_units(sample.data.eval("unit = unit + 100"))
    np.testing.assert_allclose(grown.unit_coefs[40:], fit.unit_coefs, atol=0.005)
    np.testing.assert_allclose(grown.membership[40:], fit.membership, atol=0.005)


@pytest.mark.parametrize("rare", [False, True])
def test_samples_of_many_units_and_threads_change_nothing(rare, monkeypatch):
    sample = draw(Scenario(("binomial",), 1200, 10, 2, 0.0, gap=4.0, psi=0.2), 0)
    if rare:  # a column that the sample of the units lacks, or in which it is separated
        sample.data["x1"] *= sample.data.unit < 2
    monkeypatch.setattr("mtl_stream.glm.sampled._LARGEST_SHARE", 0.5)
    whole = fitted(sample, threads=1)
    monkeypatch.setattr("mtl_stream.glm.sampled.SAMPLE", 600)
    monkeypatch.setattr("mtl_stream.glm.sampled._OF_EACH", 0)
    monkeypatch.setattr("mtl_stream.glm.integral._THREAD_ROWS", 1000)
    sampled = fitted(sample, threads=2)
    ours, theirs = sampled.coef_table(), whole.coef_table()
    np.testing.assert_allclose(ours.estimate, theirs.estimate, atol=1e-3)
    np.testing.assert_allclose(ours.std_error, theirs.std_error, rtol=0.1)
    assert sampled.loglik == pytest.approx(whole.loglik, abs=0.01)


@pytest.mark.parametrize("few_rows", [0, 20_000])
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_a_separated_term_is_named_and_the_rest_stands(family, few_rows, monkeypatch):
    monkeypatch.setattr(passes, "_FEW_ROWS", few_rows)
    sample = draw(Scenario((family,), 50, 60, 1, 0.0), 0)
    rows = sample.data.assign(closed=1 * (sample.data.index % 30 == 0)).eval("y = y * (1 - closed)")
    fit = mtl.fit(rows, sample.formula + " + closed", family=family)
    without = mtl.fit(rows, sample.formula, family=family, where="closed == 0")
    table, columns = fit.coef_table(), ["estimate", "std_error"]
    assert fit.converged
    assert any("separation" in each and "of closed has" in each for each in fit.findings)
    assert not any("separation" in each for each in without.findings)
    assert -30 < table.estimate[2] < -8
    assert table.std_error[2] > 10
    np.testing.assert_allclose(table.drop(2)[columns], without.coef_table()[columns], atol=2e-3)


def test_a_subgroup_that_a_slope_separates_converges_past_the_rows_that_are_kept():
    rows = draw(Scenario(("binomial",), 600, 40, 2, 0.0, gap=3.0), 0).data
    rows["y"] = rows.y.mask(rows.unit < 200, 1.0 * (rows.z > 0))
    fit = mtl.fit(rows, "y ~ x1 + x2 + (1 + z | unit)", family="binomial")
    assert fit.converged
    assert np.mean(fit.labels[:200] == fit.alpha.z.idxmax()) > 0.9
    np.testing.assert_allclose(np.sort(fit.alpha.z)[:2], [-1.5, 1.5], atol=0.15)


def test_units_of_one_outcome_each_leave_psi_finite():
    rows = draw(Scenario(("binomial",), 100, 6, 1, 0.0), 0).data.eval("y = unit % 2")
    fit = mtl.fit(rows, "y ~ x1 + (1 | unit)", family="binomial", n_subgroups=1)
    assert fit.converged
    assert 10 < np.sqrt(fit.psi.iloc[0, 0]) < 11


def test_a_known_psi_is_kept_and_a_zero_one_is_reported():
    sample = draw(Scenario(("poisson",), 100, 10, 1, 0.0, psi=0.0, slope=False), 2)
    sample.data[["y", "x1", "x2"]] = np.tile(sample.data[["y", "x1", "x2"]][:10], (100, 1))
    fit, known = fitted(sample), fitted(sample, psi=0.5)
    assert (fit.singular, known.singular) == (True, False)
    assert known.psi.iloc[0, 0] == pytest.approx(0.5)
    assert known.loglik == pytest.approx(on_a_grid(known, sample.data)[0], abs=0.02)
