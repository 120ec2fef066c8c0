"""The full-data estimator, and Theorem 2.1: summaries lose nothing."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import mtl_stream as mtl
from mtl_stream.comparison.child import Job
from mtl_stream.datasets import simulate
from mtl_stream.fitting.given import known_components
from mtl_stream.fitting.options import FitOptions
from mtl_stream.fusion.paper import unit_problem
from mtl_stream.fusion.penalties import PENALTIES
from mtl_stream.ipd import system
from mtl_stream.ipd.supplier import IpdSupplier
from mtl_stream.mixed.evidence import gather_evidence
from mtl_stream.mixed.reml import fit_mixed
from mtl_stream.options import pick
from mtl_stream.streaming.passes import Reading
from tests.support import public
from tests.support.dense import FORMULA, PSI, RAGGED, make_case
from tests.support.memory import leave_free

SIGMA2 = 1.3


def fit_ipd(data, formula, **options):
    return Job("ipd", data, formula, pick(Reading, options), pick(FitOptions, options)).fit()


def dense_units(case, weighted):
    """Yield each unit's [z x], y and n x n matrix W."""
    features = np.column_stack([case.z, case.data[["x1", "x2"]]])
    weight = np.linalg.inv(case.covariance(PSI, SIGMA2, weighted))
    for rows in case.rows():
        yield features[rows], case.data.y.to_numpy()[rows], weight[np.ix_(rows, rows)]


def full_data_loss(case, theta, beta, weighted=False):
    """Equation (5) without its penalty, which equation (8) shares."""
    total = 0.0
    for (features, y, weight), own in zip(dense_units(case, weighted), theta, strict=True):
        residual = y - features @ np.append(own, beta)
        total += residual @ weight @ residual
    return total / (2 * len(case.data))


def solver_loss(evidence, theta, beta):
    """The loss that ADMM minimises, at coefficients in the user's terms."""
    forms, basis = evidence.forms, evidence.basis
    pooled = fit_mixed(forms, np.ones((1, len(theta))), known_components(evidence, PSI, SIGMA2))
    user = np.column_stack([theta, np.tile(np.append(beta, -1), (len(theta), 1))])
    working = np.linalg.solve(basis.jacobian, user.T).T
    problem = unit_problem(forms, basis, pooled)
    theta, tail = working[:, :2] @ basis.jacobian[:2, :2].T, np.append(-working[0, 2:-1], 1.0)
    own = np.einsum("ma,mab,mb->", theta, problem.units[:, :, :2], theta)
    mixed = np.sum(theta * (problem.units[:, :, 2:] @ tail))
    return (own - 2 * mixed + tail @ problem.pooled @ tail) / 2


def random_points(seed, n_units):
    rng = np.random.default_rng(seed)
    return [(rng.normal(0, 5, (n_units, 2)), rng.normal(0, 3, 2)) for _ in range(4)]


@settings(max_examples=8)
@given(st.integers(0, 1000), st.booleans())
def test_both_routes_give_the_solver_the_full_data_objective(seed, weighted):
    case, weights = make_case(seed, RAGGED), "w" if weighted else None
    streamed = gather_evidence(mtl.summarize(case.data, FORMULA, weights=weights).moments())
    full = IpdSupplier(case.data, FORMULA, Reading(weights, threads=1)).gather()
    for point in random_points(seed, len(RAGGED)):
        expected = full_data_loss(case, *point, weighted)
        assert_allclose([solver_loss(each, *point) for each in (streamed, full)], expected, 1e-10)


def test_confidence_densities_differ_from_the_full_data_objective_by_a_constant():
    case = make_case(0, [9, 12, 30, 1, 7, 15])
    case.data = case.data[case.data.unit != 3]  # equation (7) needs full rank
    streamed = gather_evidence(mtl.summarize(case.data, FORMULA).moments())
    gaps = []
    for theta, beta in random_points(0, 5):
        densities = 0.0
        for (features, y, weight), own in zip(dense_units(case, False), theta, strict=True):
            precision = features.T @ weight @ features
            gap = np.linalg.solve(precision, features.T @ weight @ y) - np.append(own, beta)
            densities += gap @ precision @ gap / (2 * len(case.data))
        losses = [full_data_loss(case, theta, beta), solver_loss(streamed, theta, beta)]
        gaps += [loss - densities for loss in losses]
    assert gaps[0] > 0.1
    assert_allclose(gaps, gaps[0], rtol=1e-9)


def assert_same_fit(data, formula, **options):
    streamed, full = mtl.fit(data, formula, **options), fit_ipd(data, formula, **options)
    pd.testing.assert_series_equal(streamed.labels, full.labels)
    assert (streamed.n_rows, streamed.n_dropped) == (full.n_rows, full.n_dropped)
    for name in ("beta", "alpha", "unit_coefs", "psi", "sigma2"):
        assert_allclose(getattr(full, name), getattr(streamed, name), 0, 1e-8, err_msg=name)
    assert_allclose(full.loglik, streamed.loglik, rtol=1e-9)
    for clustered in (False, True):
        tables = [each.coef_table(clustered=clustered) for each in (full, streamed)]
        pd.testing.assert_frame_equal(*tables, rtol=1e-6, atol=1e-8)
    return streamed, full


@pytest.mark.parametrize("penalty", PENALTIES)
@pytest.mark.parametrize(
    "options", [{"method": "paper", "psi": 0.3, "sigma2": 1.0}, {"method": "paper"}, {}], ids=str
)
def test_the_estimates_agree_for_every_penalty(penalty, options):
    truth = simulate(n_units=24, rows_per_unit=60, seed=3)
    streamed, full = assert_same_fit(truth.data, truth.formula, penalty=penalty, **options)
    assert streamed.path.n_subgroups.max() > 1
    if options:
        assert_allclose(full.path.theta, streamed.path.theta, rtol=0, atol=1e-8)


def test_known_labels_give_dense_gls():
    case = make_case(1, RAGGED)
    fit = fit_ipd(case.data, FORMULA, weights="w", labels=case.labels, psi=PSI, sigma2=SIGMA2)
    coefficients, _, loglik = case.gls(case.labels, PSI, SIGMA2, weighted=True)
    assert_allclose(np.append(fit.alpha, fit.beta), coefficients, atol=1e-10)
    assert_allclose(fit.loglik, loglik, rtol=1e-10)


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x1 + kind * x2 + offset(2 * x1) + (z | unit)",
        "y ~ x1 + far + (0 + z | site:unit)",
        "y ~ 0 + x1 + x2 + (0 + z | site)",
        "y ~ (kind | unit)",
    ],
)
@pytest.mark.parametrize("long_run", [1, 1000])
def test_messy_rows_in_many_pieces(formula, long_run, monkeypatch):
    monkeypatch.setattr(system, "_LONG_RUN", long_run)
    monkeypatch.setattr(system, "_BATCH_ROWS", 50)
    rng = np.random.default_rng(0)
    data = make_case(2, [1, 2, *[25] * 20]).data.sample(frac=1, random_state=0)
    data["kind"], data["far"] = rng.choice(["a", "b", "c"], len(data)), data.x2 + 1e3
    data["site"] = "s" + (data.unit % 12).astype(str)
    for name in ("y", "x1", "w", "kind", "site"):
        data.loc[rng.random(len(data)) < 0.03, name] = None
    data.loc[rng.random(len(data)) < 0.03, "w"] = 0.0
    data.loc[data.w == 0, "kind"] = "only in dropped rows"
    data = data.sort_values("kind")
    tables = [data[start : start + 120] for start in range(0, len(data), 120)]
    _, full = assert_same_fit(tables, formula, weights="w", where="x1 < 1.5", n_subgroups=1)
    assert full.n_dropped > 20


@pytest.mark.parametrize(
    ("name", "formula"),
    [
        ("sleepstudy", "Reaction ~ Days + (Days | Subject)"),
        ("Hsb82", "mAch ~ meanses + sector + minrty + (cses | school)"),
        ("cheese", "log(VOLUME) ~ DISP + (log(PRICE) | RETAILER)"),
    ],
)
def test_public_data(tmp_path, name, formula):
    assert_same_fit(public.csv_file(name, tmp_path), formula, n_subgroups=1)


def test_many_small_interleaved_units_from_a_store(tmp_path):
    truth = simulate(tmp_path / "rows.zarr", n_units=50_000, rows_per_unit=6, interleaved=True)
    assert_same_fit(truth.data, truth.formula, labels=truth.labels, psi=0.3, sigma2=1.0, threads=2)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"x1": np.inf}, {}, "'x1' has an infinite"),
        ({"w": -1.0}, {"weights": "w"}, "'w' .* negative"),
        ({"y": np.nan}, {}, "no rows to use"),
        ({}, {"where": "x1 > 99"}, "none passes"),
        ({"x2": lambda data: 1e200 * data.x2}, {}, "'x2' overflow"),
        ({"unit": 1}, {}, "one unit"),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises(mtl.MtlError, match=message):
        fit_ipd(make_case(0, RAGGED).data.assign(**change), FORMULA, **options)


@pytest.mark.parametrize(("where", "message"), [(None, "98 rows"), ("x1 < 9", "further rows")])
def test_rows_that_do_not_fit_are_refused(where, message, monkeypatch):
    leave_free(monkeypatch, 1000)
    with pytest.raises(mtl.LimitError, match=f"every row in memory. For {message}"):
        fit_ipd(make_case(0, RAGGED).data, FORMULA, where=where)
