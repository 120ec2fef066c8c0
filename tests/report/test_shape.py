"""Boundaries, outliers and each subgroup's spread, in every output."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.fitted import FORMULA, erratic_rows


@pytest.fixture(scope="module")
def fit():
    return mtl.fit(erratic_rows(), FORMULA)


def test_exports(fit, tmp_path):
    def exported(table):
        fit.export(path := tmp_path / f"{table}.parquet", table=table)
        return pd.read_parquet(path)

    assert exported("units").query("outlier")["unit"].tolist() == [7]
    pd.testing.assert_frame_equal(exported("boundaries"), fit.boundaries)
    spreads = exported("subgroup_psi").set_index(["subgroup", "term"])
    np.testing.assert_array_equal(spreads, fit.subgroup_psi)


@pytest.mark.parametrize("ending", ["csv", "parquet"])
def test_no_boundaries_leave_a_header(tmp_path, ending):
    fit = mtl.fit(erratic_rows(), FORMULA, n_subgroups=1)
    fit.export(path := tmp_path / f"none.{ending}", table="boundaries")
    assert list(getattr(pd, f"read_{ending}")(path)) == list(fit.boundaries)


def test_to_xarray(fit):
    found = fit.to_xarray()
    assert np.flatnonzero(found.outlier).tolist() == [7]
    assert (found.n_components, found.group_on.all()) == (fit.n_components, True)
    np.testing.assert_array_equal(found.boundary_evidence, fit.boundaries["evidence"])
    np.testing.assert_array_equal(found.subgroup_psi.sel(subgroup=1), fit.subgroup_psi.loc[1])


def test_the_report(fit, tmp_path):
    fit.report(path := tmp_path / "report.html", plots=False)
    page = path.read_text("utf-8")
    assert f"<td>{fit.boundaries['evidence'][0]:,.0f}</td>" in page
    assert f"<td>{np.sqrt(fit.subgroup_psi.loc[(1, 'z'), 'z']):.4g}</td>" in page
    assert '"name":"outlier"' in page


@pytest.mark.parametrize("terms", [None, ["z"]])
def test_an_outlier_beyond_the_scale_is_marked_at_its_edge(fit, terms):
    [axes] = fit.plot.units(terms).axes
    [crosses] = [line for line in axes.lines if line.get_gid() == "outliers"]
    [(x, y)] = crosses.get_xydata()
    assert x == axes.get_xlim()[0] if terms else y == axes.get_ylim()[0]
