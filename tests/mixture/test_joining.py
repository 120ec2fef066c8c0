"""Subgroups are what valleys part, whatever their shape."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import adjusted_rand_score

import mtl_stream as mtl
from mtl_stream.fitting.members import Members, Purpose
from mtl_stream.mixed.evidence import gather_evidence
from tests.support import public
from tests.support.panels import FORMULA, simulate
from tests.support.shapes import satellite, scatter


def said(fit):
    return " ".join(fit.summary().split())


def true_of(fit, truth):
    """Return the true subgroup of each fitted one."""
    return pd.Series(truth.labels).groupby(fit.labels.to_numpy()).median().astype(int).to_numpy()


@pytest.mark.parametrize("shape", ["gamma", "lognormal", "curve", "floor"])
def test_one_population_of_any_shape_is_the_usual_mixed_model(shape):
    summaries = mtl.summarize(scatter(shape, 0, 400, 1).data, FORMULA)
    fit, usual = mtl.fuse(summaries), mtl.fuse(summaries, n_subgroups=1)
    assert fit.n_components > fit.n_subgroups == 1
    assert fit.boundaries.empty
    assert "continuum, though not a normal one" in said(fit)
    if fit.outliers.empty:
        pd.testing.assert_frame_equal(fit.coef_table(), usual.coef_table(), rtol=1e-3, atol=1e-6)
        np.testing.assert_allclose(fit.psi, usual.psi, atol=1e-3)


@pytest.mark.parametrize("shape", ["gamma", "curve", "floor"])
def test_three_such_populations_have_the_intervals_of_their_means(shape):
    truth = scatter(shape, 1, 600, 3)
    fit = mtl.fit(truth.data, FORMULA)
    assert fit.n_subgroups == 3
    assert fit.n_components > 3 or shape == "floor"
    assert adjusted_rand_score(truth.labels, fit.labels) > 0.97
    assert len(fit.boundaries) == 2
    assert fit.boundaries.evidence.min() > 8
    table = fit.coef_table().dropna(subset="subgroup")
    own = fit.unit_estimates.groupby(truth.labels)
    np.testing.assert_allclose(fit.alpha, own.mean().loc[true_of(fit, truth)], atol=0.06)
    errors = own.sem().loc[true_of(fit, truth)].to_numpy().ravel()
    np.testing.assert_allclose(table.std_error, errors, rtol=0.2)


def test_each_subgroup_has_its_own_spread():
    truth = scatter("spreads", 0, 450, 3)
    fit = mtl.fit(truth.data, FORMULA)
    assert fit.n_subgroups == 3
    spreads = [np.cov(truth.theta[truth.labels == true].T) for true in true_of(fit, truth)]
    np.testing.assert_allclose(fit.subgroup_psi, np.vstack(spreads), rtol=0.1, atol=0.04)
    np.testing.assert_allclose(fit.psi, np.mean(spreads, axis=0), atol=0.06)
    errors = fit.coef_table().dropna(subset="subgroup").std_error
    means = fit.unit_estimates.groupby(fit.labels).sem().to_numpy().ravel()
    assert (errors / means).between(0.9, 1.6).all()  # doubt about labels adds to the narrowest


def lines(level, slope, noise, rng, n_rows=7):
    unit, t = np.divmod(np.arange(len(level) * n_rows), n_rows)
    y = level[unit] + slope[unit] * t + rng.normal(0, noise, len(t))
    return pd.DataFrame({"unit": unit, "t": t, "y": y})


def test_growth_that_is_normal_in_its_logarithm_is_one_population():
    rng = np.random.default_rng(4)
    rows = lines(rng.normal(3, 0.35, 600), np.full(600, 0.01), 0.05, rng)
    assert mtl.fit(rows, "exp(y) ~ (1 + t | unit)").n_subgroups == 1


def test_a_wide_subgroup_beside_a_narrow_one_stays_whole():
    rng, wide = np.random.default_rng(4), np.arange(450) < 150
    level, slope = rng.normal(size=(2, 450)) * (1 + 2 * wide)
    fit = mtl.fit(lines(level, 0.2 * slope - 3 * wide, 1, rng), "y ~ (1 + t | unit)")
    assert fit.n_subgroups == 2
    assert adjusted_rand_score(wide, fit.labels) > 0.95


def test_heavy_tails_are_kept_with_one_subgroup():
    rng = np.random.default_rng(0)
    theta = rng.normal(size=(2, 400)) / np.sqrt(rng.chisquare(4, 400) / 4)
    fit = mtl.fit(lines(*theta, 0.5, rng), "y ~ (1 + t | unit)")
    assert fit.n_subgroups == 1
    assert 2.5 < 1 / fit.solution.mixture.tail < 7
    assert "heavy tails" in said(fit)


@pytest.mark.parametrize("k", [2, 3, 6])
def test_tiers_of_a_continuum_are_as_asked(k):
    rows = simulate(1, n_units=150).data
    fit = mtl.fit(rows, FORMULA, n_subgroups=k)
    assert len(fit.sizes) == k
    assert fit.sizes.min() > 0
    assert fit.boundaries.empty
    assert f"{k} subgroups as asked" in said(fit)
    assert "asked for, not found" in said(fit)
    again = fit.with_units(rows.assign(unit=rows.unit + 150)).labels.to_numpy()
    assert np.mean(again[:150] == again[150:]) > 0.85


def test_tiers_keep_their_least_size():
    summaries = mtl.summarize(simulate(1, n_units=150).data, FORMULA)
    fit = mtl.fuse(summaries, n_subgroups=3)
    forms = gather_evidence(summaries.moments(fit.design), fit.solution.basis).forms
    members = Members.of(forms, fit.solution.mixture, Purpose(asked=True, least=45))
    assert fit.sizes.min() < 45 <= np.bincount(members.labels).min()


@pytest.mark.parametrize("options", [{}, {"lam": 0.01}])
def test_max_subgroups_joins_whole_subgroups(options):
    truth = scatter("gamma", 1, 150, 3)
    fit = mtl.fit(truth.data, FORMULA, max_subgroups=2, **options)
    assert fit.n_subgroups == 2
    assert pd.crosstab(truth.labels, fit.labels.to_numpy()).max(axis=1).min() >= 49


@pytest.mark.parametrize("seed", range(3))
def test_a_gap_along_the_edge_of_a_skewed_population_is_seen(seed):
    truth = satellite("lognormal", seed, 600, 25)
    fit = mtl.fit(truth.data, FORMULA)
    assert fit.sizes.tolist() == pytest.approx([575, 25], abs=2)


def test_real_subgroups_follow_what_the_fit_never_saw():
    rats = public.load("BodyWeight")
    fit = mtl.fit(rats, "weight ~ (1 + Time | Rat)")
    assert adjusted_rand_score(fit.labels, rats.groupby("Rat").Diet.first() == 1) == 1

    rows = public.load("gapminder")
    fit = mtl.fit(rows, "log(pop) ~ (1 + year | country)")
    european = rows.groupby("country").continent.first() == "Europe"
    assert fit.n_subgroups == 2
    assert european[fit.labels == 1].mean() > 0.7
    assert european[fit.labels == 0].mean() < 0.05
