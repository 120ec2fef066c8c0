"""The commands, the report and the plots give the errors and the noise that were asked for."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.cli import main
from tests.support.panels import FORMULA, simulate

FLAGS = [([], None), (["--clustered"], True), (["--no-clustered"], False)]


@pytest.fixture(scope="module")
def rows():
    rows = simulate(0, n_units=16, alpha=[(0, 5), (6, 0)], ar=0.8, unequal=0.5).data
    rows.loc[45, "y"] = -9999
    return rows


@pytest.fixture(scope="module")
def fit(rows):
    return mtl.fit(rows, FORMULA, n_subgroups=2)


@pytest.fixture
def run_fit(rows, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rows.to_parquet("rows.parquet")

    def run(*flags):
        assert main(["fit", "rows.parquet", FORMULA, "--n-subgroups=2", "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_three_kinds_of_error_differ_on_these_rows(fit):
    assert len({f"{fit.coef_table(clustered=kind).ci_low[2]:.2f}" for _, kind in FLAGS}) == 3


@pytest.mark.parametrize(("flags", "clustered"), FLAGS)
def test_every_output_of_the_commands_has_the_chosen_errors(
    run_fit, fit, tmp_path, flags, clustered
):
    result = run_fit("-o", "fit.zarr", "--export-coefficients", "table.csv", *flags)
    expected = fit.coef_table(clustered=clustered)
    assert result["clustered"] is clustered
    for table in (pd.DataFrame(result["coefficients"]), pd.read_csv("table.csv")):
        np.testing.assert_allclose(table.ci_low, expected.ci_low)

    assert main(["report", "fit.zarr", "-o", "page.html", "--no-plots", *flags]) == 0
    page = (tmp_path / "page.html").read_text()
    shown = re.findall(r">(-?[\d.]+) to (-?[\d.]+)</small>", page)
    for (low, high), row in zip(shown, expected.iloc[[2, 3, 4, 5, 0, 1]].itertuples(), strict=True):
        digits = len(low.partition(".")[2])
        assert (low, high) == (f"{row.ci_low:.{digits}f}", f"{row.ci_high:.{digits}f}")
    assert "y has wild values" in page


@pytest.mark.parametrize("options", [{}, {"clustered": True}, {"clustered": False}], ids=str)
def test_the_plot_draws_the_tables_intervals(fit, options):
    pytest.importorskip("matplotlib")
    bars = fit.plot.coefficients(**options).axes[0].collections[0].get_segments()
    table = fit.coef_table(**options).query("term == 'Intercept'")
    np.testing.assert_allclose(np.array(bars)[:, :, 0], table[["ci_low", "ci_high"]])


def test_the_dataset_has_the_default_errors(fit):
    np.testing.assert_allclose(fit.to_xarray().beta_std_error, fit.coef_table().std_error[:2])


def test_the_unit_table_is_exported(run_fit, fit):
    result = run_fit("--export-unit-table", "units.csv")
    pd.testing.assert_frame_equal(pd.read_csv("units.csv"), fit.unit_table(), check_dtype=False)
    assert (result["n_dropped"], result["findings"]) == (1, fit.findings)


def test_common_noise_keeps_every_row(run_fit, rows):
    result = run_fit("--noise", "common")
    expected = mtl.fit(rows, FORMULA, n_subgroups=2, noise="common")
    assert (result["n_dropped"], result["sigma2"]) == (0, pytest.approx(expected.sigma2))
