"""Clustered standard errors, and tests between subgroups."""

import numpy as np
import pandas as pd
from scipy.stats import chi2

import mtl_stream as mtl
from tests.support.dense import FORMULA, PSI, RAGGED, make_case


def test_clustered_errors_and_wald_tests_equal_the_dense_ones():
    case = make_case(3, RAGGED)
    fit = mtl.fit(case.data, FORMULA, labels=case.labels, psi=PSI, sigma2=1.0, weights="w")
    coefficients, bread, _ = case.gls(fit.labels, PSI, 1.0, weighted=True)
    design = case.design(fit.labels)
    white = np.linalg.inv(np.linalg.cholesky(case.covariance(PSI, 1.0, True)))
    design, rest = white @ design, white @ (case.data.y - design @ coefficients)
    scores = []  # Bell and McCaffrey's CR2
    for rows in case.rows():
        values, vectors = np.linalg.eigh(np.eye(len(rows)) - design[rows] @ bread @ design[rows].T)
        scores.append(design[rows].T @ (vectors / np.sqrt(values)) @ vectors.T @ rest[rows])
    errors = np.linalg.norm(np.array(scores) @ bread, axis=0)
    np.testing.assert_allclose(np.roll(fit.coef_table(clustered=True).std_error, -2), errors)

    contrast = np.hstack([np.eye(2), -np.eye(2), np.zeros((2, 2))])
    gap, spread = contrast @ coefficients, contrast @ bread @ contrast.T
    tests, wald = fit.compare_subgroups(clustered=False), gap @ np.linalg.solve(spread, gap)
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
