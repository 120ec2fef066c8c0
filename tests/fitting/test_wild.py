"""Wild values leave the answer of the clean rows, and real extremes stay."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import adjusted_rand_score

import mtl_stream as mtl
from tests.support.panels import BETA, FORMULA, simulate

SPOILT, THEIR_UNITS = [130, 1500, 3000], [3, 37, 75]
THREE = [(0, 3), (4, 0), (0, -3)]


@cache
def clean(family="gaussian"):
    sample = simulate(0, n_units=90, n_rows=40, alpha=THREE if family == "gaussian" else (1, -1))
    rows, own, rng = sample.data, sample.theta[sample.data.unit], np.random.default_rng(0)
    eta = (own[:, 0] + own[:, 1] * rows.z + rows[["x1", "x2"]] @ BETA) / 2
    draws = {"binomial": rng.binomial(1, expit(eta)), "poisson": rng.poisson(np.exp(eta))}
    return rows.assign(y=1.0 * draws.get(family, rows.y))


def spoil(rows, columns, value=-9999.0):
    rows = rows.copy()
    rows.loc[SPOILT, columns] = value
    return rows


@cache
def without_those_rows(family="gaussian"):
    return mtl.fit(clean(family).drop(SPOILT), FORMULA, family=family)


def named(fit, column, outcome):
    start = f"{column} has wild values in 3 of the units: 3, 37, 75."
    return any(note.startswith(start) and outcome in note for note in fit.findings)


@pytest.mark.parametrize(
    ("family", "column", "value"),
    [
        *[("gaussian", column, -9999) for column in ("y", "x1", "z")],
        *[(family, column, -9999) for family in ("binomial", "poisson") for column in ("x1", "z")],
        ("poisson", "y", 9999),
    ],
)
def test_wild_rows_are_dropped_and_named(family, column, value):
    fit = mtl.fit(spoil(clean(family), column, value), FORMULA, family=family)
    expected = without_those_rows(family)
    assert fit.dropped.to_numpy().tolist() == [[column, "wild", 3]]
    assert (fit.n_rows, fit.n_dropped, fit.n_passes) == (3597, 3, expected.n_passes + 1)
    pd.testing.assert_frame_equal(fit.coef_table(), expected.coef_table(), rtol=1e-4)
    pd.testing.assert_series_equal(fit.labels, expected.labels)
    assert named(fit, column, "dropped")


@pytest.mark.parametrize("family", ["binomial", "poisson"])
@pytest.mark.parametrize("n_wild", [12, 40])
def test_where_units_have_no_weights_many_wild_rows_of_one_are_dropped(family, n_wild):
    rows, places = clean(family).copy(), range(120, 120 + n_wild)
    expected = mtl.fit(rows.drop(places), FORMULA, family=family)
    rows.loc[places, "x1"] = -9999
    fit = mtl.fit(rows, FORMULA, family=family)
    assert (fit.n_dropped, fit.lost_units.tolist()) == (n_wild, [3] * (n_wild == 40))
    pd.testing.assert_frame_equal(fit.coef_table(), expected.coef_table(), rtol=1e-4)


def test_a_record_that_is_wild_in_every_column_counts_once():
    fit = mtl.fit(spoil(clean(), ["y", "x1", "x2", "z"]), FORMULA)
    assert fit.n_dropped == 3
    pd.testing.assert_frame_equal(fit.coef_table(), without_those_rows().coef_table())


def test_a_wild_binary_response_is_an_error():
    with pytest.raises(mtl.DataError, match="y holds -9999"):
        mtl.fit(spoil(clean("binomial"), "y"), FORMULA, family="binomial")


@pytest.mark.parametrize("column", ["y", "x1", "z"])
@pytest.mark.parametrize("way", ["summaries", "cache"])
def test_without_the_rows_wild_units_lose_their_weight(way, column, tmp_path):
    rows, expected = spoil(clean(), column), without_those_rows()
    if way == "cache":
        rows.to_parquet(tmp_path / "rows.parquet")
        fit = mtl.fit(tmp_path / "rows.parquet", FORMULA, cache=tmp_path / "cache")
    else:
        fit = mtl.fuse(mtl.summarize(rows, FORMULA))
    assert (fit.n_subgroups, fit.n_dropped, fit.n_passes) == (3, 0, 1)
    assert adjusted_rand_score(*(each.labels.drop(THEIR_UNITS) for each in (fit, expected))) == 1
    others = rows[~rows.unit.isin(THEIR_UNITS)]
    absent = mtl.fit(others, FORMULA, labels=fit.labels.drop(THEIR_UNITS))
    np.testing.assert_allclose(fit.beta, absent.beta, atol=1e-3)
    assert named(fit, column, "no say")


def test_a_few_tenfold_responses_do_not_merge_subgroups():
    sample = simulate(1, n_units=240, n_rows=8, alpha=THREE)
    rows = sample.data.assign(y=sample.data.y + 30)
    rows.loc[[5, 400, 901, 1700], "y"] *= 10
    fit = mtl.fit(rows, FORMULA)
    assert (fit.n_subgroups, fit.n_dropped) == (3, 4)
    assert adjusted_rand_score(sample.labels, fit.labels) > 0.95


@pytest.mark.parametrize("column", ["y", "x1"])
def test_wild_values_where_every_unit_has_two_rows(column):
    rows = simulate(0, n_units=1600, n_rows=2).data
    expected = mtl.fit(rows.drop(SPOILT), FORMULA, n_subgroups=1)
    fit = mtl.fit(spoil(rows, column), FORMULA, n_subgroups=1)
    pd.testing.assert_frame_equal(fit.coef_table(), expected.coef_table(), rtol=1e-4)
    fused = mtl.fuse(mtl.summarize(spoil(rows, column), FORMULA), n_subgroups=1)
    np.testing.assert_allclose(fused.coef_table().estimate, fit.coef_table().estimate, atol=0.01)
    assert fused.sigma2 == pytest.approx(expected.sigma2, rel=0.03)


def test_a_wild_response_in_a_unit_of_one_row_is_no_subgroup():
    rows = clean()[(clean().unit != 3) | (clean().index == SPOILT[0])].copy()
    rows.loc[SPOILT[0], "y"] = -9999
    fit, expected = mtl.fit(rows, FORMULA), mtl.fit(rows[rows.unit != 3], FORMULA)
    np.testing.assert_allclose(np.sort(fit.alpha, None), np.sort(expected.alpha, None), atol=0.01)
    assert any(note.startswith("y has wild values in 1 of the units: 3.") for note in fit.findings)


def test_a_far_subgroup_keeps_its_units_of_one_row():
    rows = simulate(0).data
    rows = rows.assign(y=rows.y + 500 * (rows.unit < 10))
    fit = mtl.fit(rows[(rows.unit % 5 > 0) | (rows.index % 20 == 0)], FORMULA)
    assert fit.labels.tolist() == [1] * 10 + [0] * 90
    assert not any("wild" in note for note in fit.findings)


def test_a_large_count_beside_a_wild_feature_does_not_hide_it():
    rows = spoil(clean("poisson"), "y", 14.0)
    fit = mtl.fit(spoil(rows, "z"), FORMULA, family="poisson", n_subgroups=1)
    assert fit.dropped.to_numpy().tolist() == [["z", "wild", 3]]


def test_common_noise_trusts_every_value():
    fit = mtl.fit(spoil(clean(), "x1"), FORMULA, noise="common")
    assert (fit.n_dropped, fit.n_passes) == (0, 1)
    assert abs(fit.beta["x1"]) < 0.01


@pytest.mark.parametrize("column", ["x1", "z"])
@pytest.mark.parametrize(("seed", "n_rows"), [(0, 20), (1, 20), (2, 20), (0, 2), (1, 2), (2, 2)])
def test_a_heavy_tailed_feature_keeps_its_rows(seed, n_rows, column):
    sample, rng = simulate(seed, n_units=2000 // n_rows, n_rows=n_rows), np.random.default_rng(seed)
    rows = sample.data
    values = rng.standard_t(1.5, len(rows))
    effect = BETA[0] if column == "x1" else sample.theta[rows.unit, 1]
    rows = rows.assign(y=rows.y + effect * (values - rows[column]), **{column: values})
    fit = mtl.fit(rows, FORMULA, n_subgroups=1)
    assert np.abs(values).max() > 50
    assert (fit.n_dropped, fit.n_passes) == (0, 1)
    assert not any("wild" in note for note in fit.findings)
    np.testing.assert_allclose(fit.beta, BETA, atol=0.07)


THREE_APART = [(0, 3), (4, 0), (0, -3)]


def test_large_counts_that_the_features_explain_are_kept():
    sample = simulate(4, n_units=90, n_rows=40, alpha=[(0, 1), (1.5, -1)])
    rows, theta = sample.data, sample.theta[sample.data.unit]
    eta = theta[:, 0] + theta[:, 1] * rows.z + rows[["x1", "x2"]] @ BETA
    counts = np.random.default_rng(4).poisson(np.exp(eta / 2))
    assert counts.max() > 500
    assert mtl.fit(rows.assign(y=counts), FORMULA, family="poisson").n_dropped == 0


def test_a_new_unit_with_a_wild_feature_stays_in_the_population():
    sample = simulate(0, alpha=THREE_APART)
    rows = sample.data.copy()
    rows.loc[5, "x1"] = -9999
    fit = mtl.fit(rows[rows.unit > 0], FORMULA).with_units(rows[rows.unit == 0])
    own = fit.unit_table().query("unit == 0")
    assert ((own.ci_low < sample.theta[0]) & (sample.theta[0] < own.ci_high)).all()


def test_wild_responses_make_no_term_heterogeneous():
    rows = simulate(0, alpha=THREE_APART).data.copy()
    rows.loc[[5, 900], "y"] = -9999
    table = mtl.heterogeneity(mtl.summarize(rows, FORMULA)).table
    assert table.index[table.heterogeneous].tolist() == ["Intercept", "z"]


@pytest.mark.parametrize("n_subgroups", [None, 1])
def test_a_unit_that_is_wild_throughout_has_no_say(n_subgroups):
    rows = simulate(0).data
    fit = mtl.fit(
        rows.assign(y=rows.y.mask(rows.unit == 3, -9999)), FORMULA, n_subgroups=n_subgroups
    )
    np.testing.assert_allclose(fit.alpha, [[1, -1]], atol=0.2)
    assert "y has wild values in 1 of the units: 3" in " ".join(fit.findings)


@pytest.mark.parametrize("value", [1e6, 1e9, 9.96921e36])
@pytest.mark.parametrize("columns", [["y"], ["y", "x1", "x2", "z"]])
@pytest.mark.parametrize("spoilt", [[5, 900], range(20)])
def test_summaries_survive_fill_values_of_any_size(value, columns, spoilt):
    rows = simulate(0, alpha=THREE_APART).data.copy()
    clean = mtl.fit(rows, FORMULA)
    rows.loc[spoilt, columns] = value
    fit = mtl.fuse(mtl.summarize(rows, FORMULA))
    assert fit.n_subgroups == 3
    np.testing.assert_allclose(fit.beta, clean.beta, atol=0.02)


@pytest.mark.parametrize(
    ("term", "spoilt"), [("bs(age, 5)", False), ("poly(age, 4)", False), ("poly(w, 2)", True)]
)
def test_the_ends_of_a_curve_are_not_wild(term, spoilt):
    rng, unit = np.random.default_rng(0), np.arange(1200) // 12
    rows = pd.DataFrame({"u": unit, "age": rng.normal(size=100)[unit], "w": rng.normal(size=1200)})
    rows["y"] = 2 * np.sin(rows.age) + rows.w + rng.normal(size=100)[unit] + rng.normal(size=1200)
    rows.loc[5, "w"] = -9999
    fit = mtl.fit(rows, f"y ~ {term} + (1 | u)", n_subgroups=1)
    assert (fit.n_dropped, "wild" in " ".join(fit.findings)) == (spoilt, spoilt)
