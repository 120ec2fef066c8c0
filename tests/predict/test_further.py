"""Predictions and results by level of a further factor."""

import json

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.cli import main
from tests.support.periods import (
    ABSORBED,
    CROSSED,
    dated,
    plain,
    weekly,
)

ROWS = weekly()
SLOPED = "y ~ x + (1 + z | u) + (1 + x | week)"


@pytest.fixture(scope="module")
def fit():
    return mtl.fit(ROWS, SLOPED)


def by_week(fit, rows):
    effects = fit.effects("week").reindex(rows.week, fill_value=0.0)
    return effects.Intercept.to_numpy() + effects.x.to_numpy() * rows.x


def test_a_prediction_adds_the_level_s_effects(fit, tmp_path):
    own = fit.unit_coefs.loc[ROWS.u].to_numpy()
    expected = fit.beta.x * ROWS.x + own[:, 0] + own[:, 1] * ROWS.z + by_week(fit, ROWS)
    fit.save(tmp_path / "fit.zarr")
    fit.predict(ROWS, out=tmp_path / "out.parquet")
    for found in (
        mtl.load(tmp_path / "fit.zarr").predict(ROWS.astype({"week": str})),
        fit.predict(dd.from_pandas(ROWS, 2)).compute(),
        pd.read_parquet(tmp_path / "out.parquet").prediction,
    ):
        np.testing.assert_allclose(found, expected)
    assert fit.score(ROWS).rmse == pytest.approx(np.sqrt(np.mean((expected - ROWS.y) ** 2)))


@pytest.mark.parametrize("level", ["unit", "subgroup"])
def test_a_new_level_has_no_effect_and_a_wider_interval(fit, level):
    rows = ROWS.head(5)
    seen, new, missing = (
        fit.predict(rows.assign(week=week), level=level, interval=0.9)
        for week in (rows.week, 99, np.nan)
    )
    np.testing.assert_allclose(seen.prediction - new.prediction, by_week(fit, rows))
    assert (new.upper - new.lower > 1.1 * (seen.upper - seen.lower)).all()
    assert missing.isna().all(axis=None)


def test_the_population_needs_no_level(fit):
    mean = fit.membership.mean() @ fit.alpha
    expected = fit.beta.x * ROWS.x + mean.Intercept + mean.z * ROWS.z
    np.testing.assert_allclose(
        fit.predict(ROWS[["x", "z"]], level="population"), expected, atol=1e-3
    )


def test_a_new_level_of_an_absorbed_term_is_named():
    fit, later = plain(dated(ROWS), ABSORBED), dated(ROWS.assign(week=ROWS.week + 1))
    for use in (fit.predict, fit.score):
        with pytest.raises(mtl.DataError, match="category '2021-05-10', which the model has not"):
            use(later)


@pytest.mark.parametrize("formula", [ABSORBED, CROSSED])
def test_every_way_to_find_or_extend_the_subgroups(formula):
    old, held = ROWS[(ROWS.u > 1) & (ROWS.site > 1)], ROWS[(ROWS.site < 2) & (ROWS.week < 9)]
    summaries, parity = mtl.summarize(old, formula), {u: u % 2 for u in range(24)}
    for options in (
        {"holdout": mtl.summarize(held, formula)},
        {"method": "paper", "n_subgroups": 2},
        {"labels": parity},
        {"psi": 0.25, "sigma2": 1.5},
        {"group_on": "z"},
    ):
        fit = mtl.fuse(summaries, **options)
        assert fit.beta.x == pytest.approx(1, abs=0.1)
        labels = fit.with_units(ROWS[ROWS.u < 2]).labels.sort_index()
        assert labels.tolist() == labels.iloc[:2].tolist() * 12
        assert labels.nunique() == 2
    assert mtl.stability(summaries, refits=2).n_subgroups == 2
    assert mtl.heterogeneity(summaries).table.heterogeneous.z


def test_the_dataset_has_the_effects_and_variances(fit):
    results = fit.to_xarray()
    slopes = results.effect_estimate[results.effect_term == "x"]
    np.testing.assert_array_equal(slopes, fit.effects("week").x)
    variances = results.variance_estimate[results.variance_factor == "week"]
    np.testing.assert_array_equal(variances, fit.variances["week"].to_numpy().ravel())


def test_the_command_line(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    dated(ROWS).to_parquet("rows.parquet")
    formula = ABSORBED + " + (1 | site)"
    expected = mtl.fit("rows.parquet", formula, clustered="week")
    assert (
        main(["summarize", "rows.parquet", formula, "--clustered-by", "week", "-o", "s.zarr"]) == 0
    )
    capsys.readouterr()
    assert main(["fit", "s.zarr", "--export-effects", "effects.csv", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["formula"], result["clustered_by"]) == (formula, ["week"])
    assert result["coefficients"][0]["std_error"] == pytest.approx(
        expected.coef_table().std_error[0]
    )
    effects = pd.read_csv("effects.csv").set_index(["factor", "level"]).estimate
    assert effects["week", "2020-01-13"] == pytest.approx(expected.beta["factor(week)[2020-01-13]"])
    np.testing.assert_allclose(effects["site"], expected.effects("site").Intercept)
    assert main(["fit", "s.zarr", "--clustered-by", "site"]) == 1
    assert "--clustered-by needs the rows" in capsys.readouterr().err
