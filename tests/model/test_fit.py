"""A fit as its user reads it, and as it is saved."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mtl_stream as mtl
from tests.support.dense import FORMULA, make_case

DATA = make_case(0, [12] * 24, gap=4.0).data


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        (FORMULA, {}),
        ("y ~ (1 | name)", {"method": "paper"}),
        ("y ~ x1 + factor(odd) + (0 + z | name:odd)", {"n_subgroups": 1, "weights": "w"}),
    ],
)
def test_a_saved_fit_loads_whole(tmp_path, formula, options):
    data = DATA.assign(name=DATA.unit.map("0{}".format), odd=DATA.index % 2)
    fit = mtl.fit(data, formula, **options)
    fit.save(tmp_path / "fit.zarr")
    loaded = mtl.load(tmp_path / "fit.zarr")
    xr.testing.assert_identical(loaded.to_xarray(), fit.to_xarray())
    pd.testing.assert_series_equal(loaded.labels, fit.labels)
    pd.testing.assert_frame_equal(loaded.resources, fit.resources)
    pd.testing.assert_series_equal(loaded.score(data), fit.score(data))
    assert loaded.summary() == fit.summary()
    with pytest.raises(mtl.StoreError, match="exists"):
        fit.save(tmp_path / "fit.zarr")


def test_tables_have_the_documented_shape():
    fit = mtl.fit(DATA, FORMULA)
    table = fit.coef_table()
    assert " ".join(table) == "term subgroup estimate std_error p_value ci_low ci_high"
    assert table.term.tolist() == ["x1", "x2", "Intercept", "z", "Intercept", "z"]
    assert table.subgroup.isna().tolist() == [True] * 2 + [False] * 4
    assert fit.labels.index.name == "unit"
    assert set(fit.resources.index) == {"stream", "variance components", "fusion"}
    assert (fit.resources > 0).all(axis=None)
    assert fit.bytes_read == DATA.drop(columns="w").memory_usage(index=False).sum()
    assert 0 < fit.bytes_kept < fit.bytes_read


def test_unit_estimates_are_each_units_least_squares():
    fit = mtl.fit(DATA, FORMULA)
    rows = DATA[DATA.unit == 5]
    expected = np.polyfit(rows.z, rows.y - rows[["x1", "x2"]] @ fit.beta, 1)[::-1]
    np.testing.assert_allclose(fit.unit_estimates.loc[5], expected)
    assert fit.unit_estimates.loc[3].isna().all()


def test_results_come_back_on_the_grid():
    rng = np.random.default_rng(0)
    z = xr.DataArray(rng.normal(size=50), dims="time")
    slope = xr.DataArray(np.repeat([[5.0], [5.0], [5.0], [-5.0]], 5, 1), dims=("lat", "lon"))
    y = (z * slope).transpose("time", ...) + rng.normal(size=(50, 4, 5))
    y[:, :, 2] = np.nan
    data = xr.Dataset({"y": y, "z": z}, {"lat": [40.0, 30, 20, 10], "lon": np.arange(5)})
    labels = mtl.fit(data, "y ~ (1 + z | lat:lon)").to_xarray().labels
    expected = (slope < 0).where(y.notnull().any("time")).assign_coords(data.coords)
    xr.testing.assert_equal(labels, expected)
