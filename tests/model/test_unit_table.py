"""Units' intervals, the covariance of the coefficients, and what a saved fit keeps of them."""

import shutil

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support import ROOT
from tests.support.panels import FORMULA, simulate

KINDS = [None, True, False]
TWO = [(0, 3), (4, 0)]


@pytest.fixture(scope="module")
def rows():
    rows = simulate(0, n_units=60, alpha=TWO, unequal=0.5, ar=0.6).data
    rows.loc[7, "x1"] = -9999
    return rows


@pytest.fixture(scope="module")
def fit(rows):
    return mtl.fit(rows, FORMULA)


def test_the_table_has_each_units_coefficients(fit):
    table = fit.unit_table().set_index(["unit", "term"])
    np.testing.assert_array_equal(table.estimate.unstack()[fit.unit_coefs.columns], fit.unit_coefs)
    np.testing.assert_array_equal(table.subgroup.xs("z", level="term"), fit.labels)
    narrow = fit.unit_table(level=0.5).set_index(["unit", "term"])
    assert ((table.ci_low < narrow.ci_low) & (narrow.ci_high < table.ci_high)).all()
    with pytest.raises(mtl.ModelError, match="between 0 and 1"):
        fit.unit_table(level=95)


@pytest.mark.parametrize(
    "options",
    [{}, {"n_units": 15}, {"n_rows": 4}, {"unequal": 0.7}, {"alpha": TWO, "unequal": 0.5}],
    ids=str,
)
def test_units_intervals_cover(options):
    held = []
    for seed in range(600 // options.get("n_units", 100)):
        sample = simulate(seed, **options)
        table = mtl.fit(sample.data, FORMULA, n_subgroups=len(sample.alpha)).unit_table()
        held.append((table.ci_low < sample.theta.ravel()) & (sample.theta.ravel() < table.ci_high))
    assert 0.92 < np.mean(held) < 0.98


@pytest.mark.parametrize("clustered", KINDS)
def test_vcov_has_the_tables_errors(fit, clustered):
    covariance, table = fit.vcov(clustered=clustered), fit.coef_table(clustered=clustered)
    np.testing.assert_allclose(np.diag(covariance), table.std_error**2)
    np.testing.assert_allclose(covariance, covariance.T, atol=1e-15)
    assert covariance.index.get_level_values("term").tolist() == table.term.tolist()
    gap = np.array([0, 0, 0, 1, 0, -1])  # of the two subgroups' slopes
    error = fit.compare_subgroups(clustered=clustered).std_error[1]
    assert gap @ covariance.to_numpy() @ gap == pytest.approx(error**2)


@pytest.mark.parametrize("verb", ["coef_table", "vcov", "compare_subgroups", "summary"])
def test_clustered_takes_no_column(fit, verb):
    with pytest.raises(mtl.ModelError, match=r"clustered is None.*'region'"):
        getattr(fit, verb)(clustered="region")


@pytest.mark.parametrize("clustered", KINDS)
def test_comparing_with_a_subgroup_of_one_unit(clustered):
    sample = simulate(0, n_units=41, alpha=TWO)
    fit = mtl.fit(sample.data, FORMULA, labels=pd.Series(np.append(2, sample.labels[1:])))
    table = fit.compare_subgroups(clustered=clustered)
    tests, alone = table[["std_error", "p_value", "ci_low", "wald_p_value"]], table.other == 2
    assert table.estimate.notna().all()
    assert (table.wald_p_value[~alone] < 1e-6).all()
    if clustered:
        assert tests[alone].isna().all(axis=None)
    else:
        assert tests.notna().all(axis=None)
        # One unit's estimate varies by Psi and by the noise of its 20 rows.
        expected = np.sqrt(np.diag(fit.psi) + fit.sigma2 / 20)
        np.testing.assert_allclose(table.std_error[alone], np.tile(expected, 2), rtol=0.15)


def test_a_saved_fit_keeps_noise_errors_and_findings(fit, rows, tmp_path):
    fit.save(tmp_path / "fit.zarr")
    loaded = mtl.load(tmp_path / "fit.zarr")
    assert loaded.findings == fit.findings
    assert any(note.startswith("x1 has wild values") for note in loaded.findings)
    assert loaded.unit_sigma2.nunique() == 60
    pd.testing.assert_series_equal(loaded.unit_sigma2, fit.unit_sigma2)
    new = rows.assign(unit=rows.unit + 30)  # half of them unseen
    for table in (
        lambda each: each.dropped,
        lambda each: each.unit_table(),
        lambda each: each.predict(new, interval=0.9),
        lambda each: each.with_units(new[new.unit == 70]).unit_table(),
        lambda each: pd.concat([each.coef_table(clustered=kind) for kind in KINDS]),
        lambda each: pd.concat([each.vcov(clustered=kind) for kind in KINDS]),
    ):
        pd.testing.assert_frame_equal(table(loaded), table(fit))


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_a_fit_of_format_1_keeps_its_errors_and_one_noise(family, tmp_path):
    shutil.unpack_archive(ROOT / "tests" / "fixtures" / "format-1.zip", tmp_path)
    fit = mtl.load(tmp_path / f"{family}.zarr")
    table = pd.read_csv(tmp_path / f"{family}-coefficients.csv", dtype={"subgroup": "Int64"})
    pd.testing.assert_frame_equal(fit.coef_table(clustered=False), table)
    np.testing.assert_allclose(np.diag(fit.vcov()), table.std_error**2)
    assert (fit.coef_table(clustered=True).std_error > 0).all()
    assert (fit.unit_sigma2 == fit.sigma2).all()
    assert (fit.unit_table().std_error > 0).all()
