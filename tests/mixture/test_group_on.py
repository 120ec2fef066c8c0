"""With `group_on`, the other terms vary by unit and have no say in the subgroups."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

import mtl_stream as mtl

FORMULA = "y ~ x + (1 + z | unit)"
M = 120
TIER, BAND = np.arange(M) % 2, np.arange(M) % 3


def stores(gap=2.0, n_rows=20, size=10.0):
    """Return two tiers of slope among three bands of level."""
    rng, unit = np.random.default_rng(0), np.repeat(np.arange(M), n_rows)
    level, slope = rng.normal([size * (BAND - 1), gap * (TIER - 0.5)], 0.2)
    z, x, noise = rng.normal(size=(3, len(unit)))
    eta = level[unit] + slope[unit] * z + 0.5 * x
    return pd.DataFrame({"unit": unit, "z": z, "x": x, "eta": eta, "y": eta + noise})


@cache
def fitted(gap=2.0, **options):
    return mtl.fit(stores(gap), FORMULA, group_on="z", **options)


def finds_the_tiers(fit):
    return fit.n_subgroups == 2 and adjusted_rand_score(TIER, fit.labels[:M]) > 0.93


def test_two_tiers_of_slope_among_three_bands_of_size():
    fit = fitted()
    assert finds_the_tiers(fit)
    assert sorted(fit.alpha.z) == pytest.approx([-1, 1], abs=0.1)
    assert fit.beta.x == pytest.approx(0.5, abs=0.06)
    np.testing.assert_allclose(fit.unit_coefs.Intercept, 10 * (BAND - 1), atol=1)
    assert "Only z had a say" in fit.summary()


@pytest.mark.parametrize(("gap", "options"), [(2.0, {}), (0.0, {}), (0.0, {"n_subgroups": 3})])
@pytest.mark.parametrize("scale", [3, 1e6])
def test_a_constant_for_each_unit_changes_no_label(scale, gap, options):
    rows = stores(gap)
    rows["y"] += scale * np.random.default_rng(1).normal(size=M)[rows.unit]
    fit, before = mtl.fit(rows, FORMULA, group_on="z", **options), fitted(gap, **options)
    assert fit.labels.equals(before.labels)
    np.testing.assert_allclose(fit.alpha.z, before.alpha.z, atol=0.05)


def test_a_few_units_of_another_size_change_no_label():
    rows = stores().eval("y = y + 1e6 * (unit < 2)")
    assert mtl.fit(rows, FORMULA, group_on="z").labels.equals(fitted().labels)


@pytest.mark.parametrize("change", ["z = z + 2000", "x = x - 1e4", "z = z + 5 * (unit % 7)"])
def test_shifting_a_feature_changes_no_label(change):
    assert mtl.fit(stores().eval(change), FORMULA, group_on="z").labels.equals(fitted().labels)


@pytest.mark.parametrize(("gap", "options"), [(2.0, {}), (0.0, {"n_subgroups": 3})])
def test_the_level_of_a_new_unit_has_no_say(gap, options):
    fit, rows = fitted(gap, **options), stores(gap).eval("unit = unit + 1000")
    same, raised = (fit.with_units(new) for new in (rows, rows.eval("y = y + 300")))
    np.testing.assert_allclose(same.membership, raised.membership, atol=1e-6)
    assert np.mean(same.labels.to_numpy()[M:] == fit.labels) > 0.85


def test_a_category_is_one_term():
    rows = stores().assign(kind=np.resize(["a", "b", "c"], 20 * M))
    rows["y"] += 4 * (rows.kind == "c") * (rows.unit < M / 2)
    fit = mtl.fit(rows, "y ~ x + (1 + z + kind | unit)", group_on="kind")
    assert len(fit.group_on) == 2
    assert adjusted_rand_score(np.arange(M) < M / 2, fit.labels) == 1


@pytest.mark.parametrize(
    "known",
    [{"sigma2": 1}, {"psi": np.diag([67, 0.04])}, {"sigma2": 1, "psi": np.diag([67, 0.04])}],
)
def test_known_variances(known):
    fit = mtl.fit(stores(), FORMULA, group_on="z", **known)
    assert finds_the_tiers(fit)
    np.testing.assert_allclose(fit.membership, fitted().membership, atol=0.1)


def test_a_feature_of_whole_units_keeps_its_coefficient():
    rows = stores().eval("band = unit % 3")
    fit = mtl.fit(rows, "y ~ x + band + (1 + z | unit)", group_on="z")
    assert fit.labels.equals(fitted().labels)
    assert fit.beta.band == pytest.approx(10, abs=0.1)


def test_a_unit_of_one_row_could_be_in_either():
    rows = stores()
    fit = mtl.fit(
        pd.concat([rows, rows[:10].assign(unit=M + np.arange(10))]), FORMULA, group_on="z"
    )
    assert finds_the_tiers(fit)
    np.testing.assert_allclose(fit.membership[M:], 0.5, atol=0.03)


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_other_families(family):
    rows, rng = stores(n_rows=120, size=1.2), np.random.default_rng(2)
    rows["y"] = (
        rng.poisson(np.exp(rows.eta)) if family == "poisson" else rng.binomial(1, expit(rows.eta))
    )
    fit = mtl.fit(rows, FORMULA, family=family, group_on="z")
    assert finds_the_tiers(fit)
    assert sorted(fit.alpha.z) == pytest.approx([-1, 1], abs=0.12)
    again = fit.with_units(rows.eval("unit = unit + 1000"))
    np.testing.assert_allclose(again.unit_coefs[M:], fit.unit_coefs, atol=0.05)


def test_estimates_from_sites():
    own = fitted().unit_estimates
    sites = mtl.from_estimates(own, np.tile(np.eye(2) / 18, (M, 1, 1)))
    assert finds_the_tiers(mtl.fuse(sites, group_on="z"))


def test_all_terms_are_the_default():
    fit = mtl.fit(stores(), FORMULA, group_on=["Intercept", "z"])
    assert fit.n_subgroups == 6
    assert not fit.group_on


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"group_on": "x"}, "heterogeneous term"),
        ({"group_on": []}, "heterogeneous term"),
        ({"group_on": 1}, "heterogeneous term"),
        ({"group_on": "z", "method": "paper"}, "do not take group_on"),
        ({"group_on": "z", "labels": dict(enumerate(TIER))}, "do not take group_on"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(mtl.ModelError, match=message):
        mtl.fit(stores(), FORMULA, **options)


def test_a_term_that_is_constant_in_each_unit_is_refused():
    with pytest.raises(mtl.ModelError, match="does not vary within units"):
        mtl.fit(stores().eval("z = unit % 5"), FORMULA, group_on="z")
