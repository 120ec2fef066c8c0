"""Periods of few rows, against dense algebra and simulated truth."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag
from scipy.optimize import minimize

import mtl_stream as mtl
from mtl_stream.drift.periods import weighed
from mtl_stream.drift.timeline import Chunk, Law
from tests.support.forecasts import drifting


def quick(drawn, **options):
    return mtl.fit(drawn.data, drawn.formula, time="time", n_subgroups=1, **options)


def drift_of(times, ratio, reach):
    return ratio * np.exp(-np.abs(times[:, None] - times) / reach)


def test_rows_are_weighed_by_their_inverse_covariance():
    rng = np.random.default_rng(0)
    times, one = np.array([0, 1, 1, 4.5, 2, 3, 9]), rng.uniform(0.5, 2, 7)
    chunk = Chunk(np.array([5, 2]), np.array([0, 4, 7]), one, times, rng.normal(size=(4, 7)))
    z, weight = chunk.columns[:2], np.array([1.0, 0.3])
    noise = np.outer(one, one) * drift_of(times, 2.0, 3.0) + np.eye(7)
    whole = noise / weight.repeat([4, 3]) + z.T @ z
    inverse = np.linalg.inv(block_diag(whole[:4, :4], whole[4:, 4:]))
    rest, diagonal = weighed(chunk, Law(2.0, 3.0), 2, weight)
    np.testing.assert_allclose(rest, chunk.columns[2:] @ inverse)
    np.testing.assert_allclose(diagonal, np.diag(inverse))


def test_the_drift_is_near_that_of_the_exact_likelihood():
    """With large shocks, which are as good as fixed."""
    rows = drifting(0, 15, 70, 1, drift=2.0, carried=0.95, shared=0.0, kept=0.2).data
    rows["y"] = rows.y - rows.z + 10 * np.random.default_rng(0).normal(size=70)[rows.time]
    fit = mtl.fit(rows, "y ~ x + (1 | unit)", time="time", n_subgroups=1, noise="common")
    columns = np.column_stack([rows.x, pd.get_dummies(rows.time), rows.y]).astype(float)
    same, dof = np.equal.outer(*[rows.unit.to_numpy()] * 2), len(rows) - columns.shape[1] + 1

    def restricted(logs):
        psi, *law = np.exp(logs)
        whole = np.eye(len(rows)) + same * (psi + drift_of(rows.time.to_numpy(), *law))
        pivots = np.diag(np.linalg.cholesky(columns.T @ np.linalg.solve(whole, columns))) ** 2
        deviance = dof * np.log(pivots[-1]) + np.log(pivots[:-1]).sum()
        return deviance + np.linalg.slogdet(whole)[1], pivots[-1] / dof

    best = minimize(lambda logs: restricted(logs)[0], [0, 1, 3], tol=1e-2).x
    sigma2 = restricted(best)[1]
    assert fit.drift.unit == pytest.approx(np.sqrt(np.exp(best[1]) * sigma2), rel=0.15)
    assert fit.sigma2 == pytest.approx(sigma2, rel=0.15)


@pytest.mark.parametrize("shared", [0.0, 2.0])
def test_two_rows_a_time_show_the_drift(shared):
    drawn = drifting(0, 20, 800, 1, carried=0.98, shared=shared, kept=0.1)
    fit = quick(drawn)
    assert [fit.drift.unit, fit.sigma2] == pytest.approx([1, 1], abs=0.2)
    assert fit.drift.shared == pytest.approx(shared, rel=0.2)
    assert fit.beta["x"] == pytest.approx(0.5, abs=0.15)


def test_thin_periods_leave_psi_its_size():
    """The same rows without shocks need no effects, and so show it."""
    plain, shocked = (drifting(0, 300, 1500, 1, drift=0.0, shared=s, kept=0.007) for s in (0, 1))
    np.testing.assert_allclose(np.diag(quick(shocked).psi), np.diag(quick(plain).psi), rtol=0.2)


def test_the_mean_of_few_units_drifts_is_not_shared():
    assert quick(drifting(0, 4, 150, 1, drift=2.0, shared=0.0, kept=1.0)).drift.shared == 0


def test_a_shared_effect_does_not_widen_the_intercepts():
    fits = [quick(drifting(0, 40, 40, 1, shared=size)) for size in (0.0, 3.0)]
    errors = [[f.coef_table().std_error[1], f.unit_table().std_error[0]] for f in fits]
    np.testing.assert_allclose(*errors, rtol=0.1)
    drawn = drifting(0, 40, 40, 1, shared=3.0)
    gap = fits[1].alpha.iloc[0, 0] - fits[0].alpha.iloc[0, 0]
    assert gap == pytest.approx(drawn.alpha[0, 0] - 1, abs=0.05)
