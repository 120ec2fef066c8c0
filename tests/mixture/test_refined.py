"""The default method on simulated truth."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import approx_fprime
from scipy.special import logsumexp
from scipy.stats import multivariate_normal
from sklearn.metrics import adjusted_rand_score

import mtl_stream as mtl
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.mixed.reml import Known
from mtl_stream.mixture import likelihood as mixtures
from tests.support.dense import FORMULA, PSI, RAGGED, make_case
from tests.support.scenarios import FRESH, MESSY, PAPER, Scenario, draw

SCENARIOS = MESSY | FRESH | {"case 7": replace(PAPER["case 7"], rows=256)}
SEEDED = [
    *MESSY,
    "case 7",
    "q 1",
    "q 10",
    "S 20",
    "intercept",
    "binary features",
    "all of 1-2 rows",
]


@pytest.mark.parametrize("name", SEEDED)
def test_finds_the_true_subgroups(name):
    sample = draw(SCENARIOS[name], seed=7)
    fit = mtl.fit(sample.data, sample.scenario.formula)
    assert fit.n_subgroups == sample.scenario.n_subgroups
    best = adjusted_rand_score(sample.labels, sample.best_labels())
    assert adjusted_rand_score(sample.labels, fit.labels) > best - 0.04
    assert fit.sizes.is_monotonic_decreasing
    np.testing.assert_allclose(fit.membership.sum(axis=1), 1)


def test_finds_a_subgroup_of_a_thousandth():
    sample = draw(Scenario(20_000, 3, 20, p=1, shares=(0.6, 0.399, 0.001)), seed=0)
    fit = mtl.fit(sample.data, sample.scenario.formula)
    assert fit.n_subgroups == 3
    assert (fit.labels[sample.labels == 2] == 2).mean() > 0.8


def test_no_subgroups_is_an_answer():
    fit = mtl.fit(make_case(0, [30] * 60, n_subgroups=1).data, FORMULA)
    assert fit.n_subgroups == 1
    assert "There are no subgroups" in repr(fit)
    assert "n_subgroups=k" in " ".join(fit.findings)


def test_heavy_tails_are_not_taken_for_subgroups():
    sample = draw(Scenario(300, 1, 100, df=4), seed=0)
    fit = mtl.fit(sample.data, sample.scenario.formula)
    assert fit.n_subgroups == 1
    assert "heavy tails" in " ".join(fit.findings)


def test_summary_tells_islands_from_a_continuum():
    assert "A valley parts" in mtl.fit(make_case(0, [30] * 60).data, FORMULA).summary()
    close = make_case(0, [30] * 400, gap=1.2)
    assert "continuum" in mtl.fit(close.data, FORMULA).summary()


def test_certain_membership_gives_the_oracle():
    case = make_case(1, [40] * 30, n_subgroups=3, gap=15)
    fit, oracle = mtl.fit(case.data, FORMULA), mtl.fit(case.data, FORMULA, labels=case.labels)
    pd.testing.assert_frame_equal(fit.coef_table(), oracle.coef_table(), rtol=1e-8)
    np.testing.assert_allclose(fit.psi, oracle.psi, rtol=1e-8)


def dense_loglik(case, alpha, beta, share, psi, sigma2):
    """Return (M, S) the log of share times density."""
    rest = (case.data.y - case.data[["x1", "x2"]] @ beta).to_numpy()
    return np.log(share) + [
        multivariate_normal(cov=z @ psi @ z.T + sigma2 * np.eye(len(z))).logpdf(
            rest[rows] - alpha @ z.T
        )
        for rows in case.rows()
        for z in [case.z[rows]]
    ]


def test_mixture_equals_the_dense_one_and_intervals_follow_its_curvature():
    case = make_case(2, [1, 2, 4, 3] * 50, gap=2.5)
    fit = mtl.fit(case.data, FORMULA, n_subgroups=2, psi=PSI, sigma2=1.0)
    mixture, basis = fit.solution.mixture, fit.solution.basis
    alpha, beta = basis.theta(mixture.alpha, mixture.beta), basis.beta(mixture.beta)
    logs = dense_loglik(case, alpha, beta, mixture.share, PSI, 1.0)
    assert fit.loglik == pytest.approx(logsumexp(logs, axis=1).sum())
    np.testing.assert_allclose(fit.membership, np.exp(logs - logsumexp(logs, 1, keepdims=True)))
    assert (fit.membership.max(axis=1) < 0.95).mean() > 0.2

    weight = np.linalg.inv(case.covariance(PSI, 1.0))
    of_unit = case.data.unit.to_numpy() == np.arange(200)[:, None]

    def loglik(x):
        rests = case.data.y.to_numpy() - case.data[["x1", "x2"]].to_numpy() @ x[4:6]
        rests = rests - x[:4].reshape(2, 2) @ case.z.T
        squares = of_unit @ (rests * (rests @ weight)).T
        return logsumexp(-squares / 2, b=[x[6], 1 - x[6]], axis=1).sum()

    x = np.concatenate([alpha.ravel(), beta, mixture.share[:1]])
    hessian = approx_fprime(x, lambda x: approx_fprime(x, loglik, 1e-4), 1e-4)
    errors = np.sqrt(np.diag(np.linalg.inv(-hessian)))[:6]
    found = fit.coef_table(clustered=False).std_error
    np.testing.assert_allclose(np.roll(found, -2), errors, rtol=0.02)
    certain = mtl.fit(case.data, FORMULA, labels=fit.labels, psi=PSI, sigma2=1.0)
    assert (found > 1.03 * certain.coef_table(clustered=False).std_error).all()


@pytest.mark.parametrize("tail", [0.0, 0.2])
@pytest.mark.parametrize("known", [Known(), Known(np.eye(2) * 0.3), Known(sigma2=0.2)])
def test_mixture_gradient_equals_finite_differences(monkeypatch, known, tail):
    forms = gather_evidence(mtl.summarize(make_case(3, RAGGED).data, FORMULA).moments()).forms
    rng = np.random.default_rng(0)
    start = mixtures.Mixture(
        rng.normal(size=(3, 2)), rng.normal(size=2) / 9, np.ones(3) / 3, np.eye(2) + 0.2, 0.3, tail
    )
    monkeypatch.setattr(mixtures, "minimise", lambda evaluate, x, **_: (evaluate, x))
    evaluate, x = mixtures.maximise(forms, known, start, tolerance=1)
    numeric = approx_fprime(x, lambda x: evaluate(x).deviance, 1e-7)
    np.testing.assert_allclose(evaluate(x).gradient, numeric, atol=1e-3)


@pytest.fixture(scope="module")
def with_outlier():
    case = make_case(4, [30] * 61, n_subgroups=3)
    case.data.loc[case.data.unit == 60, "y"] += 500
    return mtl.summarize(case.data, FORMULA)


@pytest.mark.parametrize("penalty", ["mcp", "scad", "tlp", "l1"])
def test_a_wild_unit_is_an_outlier(with_outlier, penalty):
    fit = mtl.fuse(with_outlier, penalty=penalty)
    assert fit.sizes.tolist() == [21, 20, 20]
    assert fit.outliers.tolist() == [60]
    assert fit.alpha.Intercept.max() < 14
    assert fit.unit_coefs.Intercept[60] == pytest.approx(501, abs=2)


def test_limits_on_the_subgroups_hold(with_outlier):
    for n_subgroups in (1, 2, 7):
        assert mtl.fuse(with_outlier, n_subgroups=n_subgroups).n_subgroups == n_subgroups
    assert mtl.fuse(with_outlier, min_subgroup_size=5).sizes.tolist() == [21, 20, 20]
    capped = mtl.fuse(with_outlier, max_subgroups=2)
    assert capped.n_subgroups == 2
    assert "max_subgroups" in capped.summary()


def test_lam_fixes_the_number_that_fusion_leaves():
    summaries = mtl.summarize(make_case(4, [30] * 60, n_subgroups=3).data, FORMULA)
    path = mtl.fuse(summaries).path
    for wanted in (1, 3):
        lam = float(path.lam[path.n_subgroups == wanted].median())
        assert mtl.fuse(summaries, lam=lam).n_subgroups == wanted


@pytest.mark.parametrize("n_units", [2, 3, 4, 5, 8])
@pytest.mark.parametrize("method", ["refined", "paper"])
def test_a_handful_of_units_can_be_fitted(n_units, method):
    fit = mtl.fit(make_case(5, [20] * n_units, n_subgroups=1).data, FORMULA, method=method)
    assert np.isfinite(fit.coef_table().std_error[:2]).all()
    assert fit.n_subgroups == 1 or method == "paper"


@pytest.mark.parametrize("scale", [1e3, 1e5])
def test_differences_between_units_may_dwarf_the_noise(scale):
    data = make_case(0, [10] * 60, n_subgroups=1).data
    plain = mtl.fit(data, FORMULA, n_subgroups=1)
    levels = np.random.default_rng(0).normal(size=60)
    for offsets, n_subgroups in ((levels[data.unit], 1), (data.unit % 3, 3)):
        fit = mtl.fit(data.assign(y=data.y + scale * offsets), FORMULA)
        assert fit.n_subgroups == n_subgroups
        assert fit.sigma2 == pytest.approx(plain.sigma2, rel=0.02)


def test_rare_subgroups_are_found_beside_a_long_tail():
    """The tail would take components without end, and the search must outlast it."""
    rng = np.random.default_rng(3)
    theta, rare = rng.gamma(2, 0.7, (12_000, 2)), np.arange(180) % 6
    theta[:180] = rng.normal(np.c_[-4 - 4 * (rare % 2), 4 * (rare // 2)], 0.3)
    unit = np.arange(len(theta)).repeat(20)
    rows = pd.DataFrame(rng.normal(size=(len(unit), 2)), columns=["a", "b"])
    rows = rows.assign(unit=unit, y=(rows * theta[unit]).sum(axis=1) + rng.normal(size=len(unit)))
    fit = mtl.fit(rows, "y ~ (0 + a + b | unit)")
    assert adjusted_rand_score(np.r_[rare + 1, np.zeros(11_820)], fit.labels) > 0.99
    assert fit.n_subgroups == 7
