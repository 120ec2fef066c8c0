"""The mixed model against dense algebra and lme4."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

import mtl_stream as mtl
from mtl_stream.mixed.evidence import gather_evidence
from tests.support import lme4
from tests.support.dense import FORMULA, PSI, RAGGED, make_case


@given(seed=st.integers(0, 1000), rank=st.integers(0, 2), weighted=st.booleans())
def test_woodbury_statistics_equal_the_dense_ones(seed, rank, weighted):
    case = make_case(seed, RAGGED)
    summaries = mtl.summarize(case.data, FORMULA, weights="w" if weighted else None)
    evidence = gather_evidence(summaries.moments())
    forms, basis = evidence.forms, evidence.basis
    factor = np.random.default_rng(seed).normal(size=(2, 2)) * (np.arange(2) < rank)
    found = forms.weigh(factor)

    raw = np.column_stack([case.z, case.data[["x1", "x2", "y"]]])
    columns = (raw - basis.centre) @ basis.matrix
    weights = case.data.w.to_numpy() if weighted else np.ones(len(raw))
    pooled, log_det = 0, 0
    for unit, rows in enumerate(case.rows()):
        z = columns[rows, :2] @ factor
        covariance = np.diag(1 / weights[rows]) + z @ z.T
        gram = columns[rows].T @ np.linalg.solve(covariance, columns[rows])
        np.testing.assert_allclose(found.units[:, :, unit], gram[:2], atol=1e-11)
        pooled += gram[2:, 2:]
        log_det += np.linalg.slogdet(covariance)[1] + np.log(weights[rows]).sum()
    np.testing.assert_allclose(found.pooled, pooled, atol=1e-10)
    assert found.log_det == pytest.approx(log_det, abs=1e-10)
    assert forms.rank.tolist() == [1, 2, 2, 1] + [2] * 8


@pytest.mark.parametrize("weighted", [False, True])
def test_oracle_estimator_equals_dense_gls(weighted):
    case = make_case(1, RAGGED)
    options = {"weights": "w" if weighted else None, "psi": PSI, "sigma2": 1.3}
    fit = mtl.fit(case.data, FORMULA, labels=case.labels, **options)
    coefficients, covariance, loglik = case.gls(fit.labels, PSI, 1.3, weighted)
    np.testing.assert_allclose(np.append(fit.alpha, fit.beta), coefficients, rtol=1e-10)
    errors = np.roll(fit.coef_table(clustered=False).std_error, -2)
    np.testing.assert_allclose(errors, np.sqrt(np.diag(covariance)), rtol=1e-10)
    assert fit.loglik == pytest.approx(loglik, abs=1e-9)
    np.testing.assert_allclose(fit.psi, PSI)

    rest = case.data.y - case.design(fit.labels) @ coefficients
    scores = case.z * np.linalg.solve(case.covariance(PSI, 1.3, weighted), rest)[:, None]
    blups = np.array([PSI @ scores[rows].sum(axis=0) for rows in case.rows()])
    np.testing.assert_allclose(fit.unit_coefs, fit.alpha.to_numpy()[fit.labels] + blups, rtol=1e-9)


@pytest.mark.parametrize("known", [{}, {"sigma2": 0.8}, {"psi": PSI}])
def test_reml_reaches_the_maximum_of_the_dense_likelihood(known):
    case = make_case(2, RAGGED)
    fit = mtl.fit(case.data, FORMULA, labels=case.labels, **known)

    def deviance(x):
        root = np.array([[x[0], 0], [x[1], x[2]]])
        psi, sigma2 = known.get("psi", root @ root.T), known.get("sigma2", np.exp(x[3]))
        return -case.gls(case.labels, psi, sigma2)[2]

    assert fit.loglik == pytest.approx(-minimize(deviance, [1, 0, 1, 0]).fun, abs=1e-6)
    assert fit.loglik == pytest.approx(case.gls(case.labels, fit.psi.to_numpy(), fit.sigma2)[2])


def test_many_given_subgroups_equal_dense_gls():
    case = make_case(3, [4] * 80, n_subgroups=40)
    fit = mtl.fit(case.data, FORMULA, labels=case.labels)
    coefficients, _, loglik = case.gls(fit.labels, fit.psi.to_numpy(), fit.sigma2)
    np.testing.assert_allclose(np.append(fit.alpha, fit.beta), coefficients, atol=1e-8)
    assert fit.loglik == pytest.approx(loglik)
    assert fit.membership.shape == (80, 40)


def test_psi_on_the_boundary_is_a_valid_flagged_fit():
    case = make_case(4, [10] * 30, n_subgroups=1, psi=np.diag([0.5, 0.0]))
    # Every unit gets exactly the same least-squares slope.
    for rows in case.rows():
        z, y = case.z[rows], case.data.y[rows] - case.data.loc[rows, ["x1", "x2"]] @ case.beta
        case.data.loc[rows, "y"] -= z[:, 1] * np.linalg.lstsq(z, y)[0][1]
    fit = mtl.fit(case.data, FORMULA, n_subgroups=1)
    assert fit.singular
    assert fit.converged
    assert abs(np.linalg.det(fit.psi)) < 1e-10
    assert fit.psi.iloc[0, 0] > 0.1
    assert "singular" in fit.summary()


def test_a_coefficient_that_no_row_informs_is_missing():
    case = make_case(5, RAGGED)
    fit = mtl.fit(case.data, FORMULA, labels=case.labels.mask(case.labels.index == 3, 2))
    assert fit.alpha.isna().to_numpy().tolist() == [[False] * 2, [False] * 2, [True] * 2]
    assert np.isfinite(fit.unit_coefs).all(axis=None)


@pytest.mark.parametrize("number", range(6))
def test_one_subgroup_equals_lme4(tmp_path, number):
    reference = lme4.REFERENCES[number]
    rows = lme4.rows(reference, tmp_path)
    options = {"weights": reference["weights"], "n_subgroups": 1, "noise": "common"}
    fit = mtl.fit(rows, reference["formula"], **options)
    table = lme4.by_lme4_name(fit)
    errors = pd.Series(reference["se"])
    assert set(table.index) == set(errors.index)
    assert ((table.estimate - pd.Series(reference["coef"])) / errors).abs().max() < 0.01
    assert (table.std_error / errors - 1).abs().max() < 0.01
    assert fit.loglik == pytest.approx(reference["loglik"], abs=0.01)
    assert fit.sigma2 == pytest.approx(reference["sigma2"], rel=0.01)
    np.testing.assert_allclose(fit.psi, reference["psi"], rtol=0.01)
    assert fit.singular == reference["singular"]


def test_a_nearly_exact_response_keeps_its_noise():
    data = make_case(0, [10] * 60, n_subgroups=1).data
    signal = data.x1 + data.z * (data.unit % 2)
    rough, fine = (
        mtl.fit(data.assign(y=signal + size * data.y), FORMULA, n_subgroups=1)
        for size in (1e-3, 1e-6)
    )
    assert fine.sigma2 == pytest.approx(1e-6 * rough.sigma2, rel=0.01)
