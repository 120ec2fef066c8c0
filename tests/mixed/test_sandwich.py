"""Errors by unit against dense algebra, and the cover of default intervals off the model."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.linalg import block_diag
from scipy.optimize import brentq

import mtl_stream as mtl
from tests.support.panels import BETA, FORMULA, plant, simulate

THREE = [(0, 3), (4, 0), (0, -3)]


def power(matrix, exponent):
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values**exponent @ vectors.T


def bell_mccaffrey(rows, fit):
    """Return CR2 and its degrees of freedom from the whitened rows, in the table's order."""
    parts = []
    for unit, own in rows.groupby("unit"):
        z = np.column_stack([np.ones(len(own)), own.z])
        by_subgroup = np.kron(np.eye(fit.n_subgroups)[fit.labels[unit]], z)
        white = power(z @ fit.psi.to_numpy() @ z.T + fit.sigma2 * np.eye(len(own)), -0.5)
        parts.append(white @ np.column_stack([own.x1, own.x2, by_subgroup, own.y]))
    x, y = np.vstack(parts)[:, :-1], np.vstack(parts)[:, -1]
    bread = np.linalg.inv(x.T @ x)
    residual_maker, pulls = np.eye(len(x)) - x @ bread @ x.T, []
    for part in parts:
        own = part[:, :-1]
        pulls.append(power(np.eye(len(own)) - own @ bread @ own.T, -0.5) @ own @ bread)
    # (D, M, N): a coefficient's variance is the sum of squares of its matrix times y.
    maps = np.array(
        [block_diag(*[pull[:, j] for pull in pulls]) @ residual_maker for j in range(len(bread))]
    )
    grams = maps @ maps.mT
    df = np.trace(grams, axis1=1, axis2=2) ** 2 / (grams**2).sum(axis=(1, 2))
    return (maps @ y) @ (maps @ y).T, df


def degrees_of_freedom(table):
    widths = (table.ci_high - table.estimate) / table.std_error
    return [brentq(lambda df, t: stats.t.ppf(0.975, df) - t, 0.5, 1e6, (t,)) for t in widths]


@pytest.mark.parametrize(
    "options", [{}, {"leverage": 1.2}, {"alpha": THREE, "ar": 0.7}], ids=["even", "leverage", "S 3"]
)
def test_clustered_errors_are_bell_and_mccaffreys(options):
    sample = simulate(0, n_units=15, n_rows=10, **options)
    fit = mtl.fit(sample.data, FORMULA, labels=pd.Series(sample.labels), noise="common")
    covariance, df = bell_mccaffrey(sample.data, fit)
    np.testing.assert_allclose(fit.vcov(clustered=True), covariance, rtol=1e-5, atol=1e-10)
    # The fit takes a unit's leverage on each coefficient alone, so these are only near.
    np.testing.assert_allclose(degrees_of_freedom(fit.coef_table(clustered=True)), df, rtol=0.1)


def cover(draw, n_draws, **options):
    """Return the shares of intervals for beta and for alpha that hold the truth."""
    held = []
    for sample in map(draw, range(n_draws)):
        fit = mtl.fit(sample.data, FORMULA, labels=pd.Series(sample.labels))
        true_label = pd.Series(sample.labels).groupby(fit.labels).first()
        table, truth = fit.coef_table(**options), np.append(BETA, sample.alpha[true_label])
        held.append((table.ci_low < truth) & (truth < table.ci_high))
    return np.array(held)[:, :2].mean(), np.array(held)[:, 2:].mean()


@pytest.mark.parametrize(
    "options",
    [
        {"ar": 0.9, "n_units": 40},
        {"ar": 0.9, "n_units": 15, "unequal": 0.5},
        {"ar": 0.7, "n_units": 30, "leverage": 1.2},
        {"ar": 0.7, "n_units": 12, "alpha": THREE},
    ],
    ids=["serial", "15 units", "leverage", "small subgroups"],
)
def test_default_intervals_cover(options):
    assert min(cover(lambda seed: simulate(seed, **options), 40)) >= 0.88


def test_default_intervals_cover_on_a_real_panel_where_the_models_do_not():
    assert min(cover(lambda seed: plant("Cigar", seed), 25)) >= 0.88
    assert cover(lambda seed: plant("Cigar", seed), 25, clustered=False)[0] < 0.8


def test_default_intervals_cost_little_where_the_model_holds():
    ratios = []
    for seed in range(10):
        fit = mtl.fit(simulate(seed, n_units=50).data, FORMULA, n_subgroups=1)
        default, model = fit.coef_table(), fit.coef_table(clustered=False)
        ratios.append((default.ci_high - default.ci_low) / (model.ci_high - model.ci_low))
    assert 0.95 < np.mean(ratios) < 1.1
