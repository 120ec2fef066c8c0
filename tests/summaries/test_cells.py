"""Summaries with sums by unit and level: merged, saved and used for other models."""

import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.periods import (
    ABSORBED,
    CROSSED,
    assert_same_fit,
    dated,
    plain,
    weekly,
    with_columns,
)
from tests.support.summary_checks import assert_same

ROWS = weekly()
WIDE = "y ~ factor(week) * x + (1 + z | u) + (1 | site)"


def merged(parts, formula, **options):
    return mtl.merge([mtl.summarize(part, formula, **options) for part in parts])


@pytest.mark.parametrize("formula", [ABSORBED, CROSSED])
def test_a_saved_total_grows_past_the_levels_that_have_columns(formula, tmp_path):
    rows, total = dated(ROWS), tmp_path / "total.zarr"
    mtl.summarize(rows[ROWS.week < 55], formula).save(total)
    for part in (rows[ROWS.week.between(55, 64)], rows[ROWS.week > 64]):
        mtl.merge([total, mtl.summarize(part, formula)]).save(total, overwrite=True)
    assert mtl.load(total).mean.shape[1] == 3
    assert_same_fit(plain(mtl.load(total)), plain(rows, formula))


@pytest.mark.parametrize(
    "rows", [dated(ROWS), ROWS.assign(week=ROWS.week / 4)], ids=["dates", "fractions"]
)
def test_a_part_with_columns_meets_one_that_absorbs(rows):
    total = merged([rows[ROWS.week < 5], rows[ROWS.week >= 5]], ABSORBED, weights="w")
    assert_same_fit(plain(total), plain(rows, ABSORBED, weights="w"))


def test_levels_of_different_types_are_one():
    parts = [ROWS[n::3].astype({"week": kind}) for n, kind in enumerate([int, float, str])]
    assert_same_fit(plain(merged(parts, CROSSED)), plain(ROWS, CROSSED))


def test_columns_that_cannot_be_absorbed_are_met_with_columns(monkeypatch):
    rows = pd.concat([ROWS, ROWS.assign(x=ROWS.z, y=ROWS.y + ROWS.w)] * 2)  # so that cells fold
    total = merged([rows[rows.week < 5], rows[rows.week >= 5]], WIDE, weights="w")
    assert total.mean.shape[1] == 143
    expected = with_columns(monkeypatch, mtl.summarize, rows, WIDE, weights="w")
    assert_same(total, expected)
    assert_same_fit(plain(total), plain(expected))


def test_past_the_limit_on_columns_the_remedy_works():
    rows, formula = weekly(6, 210), ABSORBED + " + (1 | site)"
    parts = rows[rows.week < 5], rows[rows.week >= 5]
    with pytest.raises(mtl.ModelError, match=r"again with absorb\(factor\(week\)\)"):
        merged(parts, formula)
    assert_same_fit(plain(merged(parts, formula + " + absorb(factor(week))")), plain(rows, formula))


def test_a_fit_with_columns_takes_summaries_that_absorb(monkeypatch):
    fit = with_columns(monkeypatch, plain, ROWS[ROWS.u > 1], ABSORBED)
    new = ROWS[ROWS.u < 2]
    pd.testing.assert_series_equal(fit.score(mtl.summarize(new, ABSORBED)), fit.score(new))
    found, expected = fit.with_units(mtl.summarize(new, ABSORBED)), fit.with_units(new)
    pd.testing.assert_frame_equal(found.unit_coefs, expected.unit_coefs)


def test_factors_and_clusters_in_another_order_merge():
    one, other = CROSSED + " + (1 | site)", "y ~ (1 + z | u) + (1 | site) + x + (1 | week)"
    parts = [
        mtl.summarize(ROWS[::2], one, clustered=["week", "g"]),
        mtl.summarize(ROWS[1::2], other, clustered=["g", "week"]),
    ]
    found, expected = plain(mtl.merge(parts)), plain(ROWS, one, clustered=["week", "g"])
    pd.testing.assert_frame_equal(found.coef_table(), expected.coef_table(), rtol=1e-5)
    with pytest.raises(mtl.ModelError, match="differ in clustered"):
        mtl.merge([parts[0], mtl.summarize(ROWS[1::2], one)])


def test_correlated_and_uncorrelated_terms_are_different_models():
    with pytest.raises(mtl.ModelError, match="different models"):
        mtl.merge([mtl.summarize(ROWS, f"y ~ (z {bar} u)") for bar in ("|", "||")])


def test_summaries_serve_other_models_of_their_factor():
    summaries = mtl.summarize(ROWS, ABSORBED)
    for formula in (CROSSED, "y ~ factor(week) + (x | u)", "y ~ x + (1 | u)"):
        assert_same_fit(plain(summaries, formula), plain(ROWS, formula))
    with pytest.raises(mtl.FormulaError, match="needs sums by level"):
        plain(summaries, "y ~ (1 | u) + (x | week)")


def test_small_units_are_withheld_only_where_no_cells_are_saved(tmp_path):
    rows = ROWS[(ROWS.u > 0) | (ROWS.week < 2)]
    mtl.summarize(rows, ABSORBED).save(tmp_path / "s.zarr", min_unit_size=3)
    assert mtl.load(tmp_path / "s.zarr").cells is None
    assert_same_fit(plain(mtl.load(tmp_path / "s.zarr")), plain(rows[rows.u > 0], ABSORBED))
    for data, formula in ((rows, CROSSED), (weekly(3, 201), ABSORBED)):
        with pytest.raises(mtl.ModelError, match="cannot protect"):
            mtl.summarize(data, formula).save(tmp_path / "t.zarr", min_unit_size=3)
