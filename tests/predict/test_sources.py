"""Every source gives the same predictions, in its own shape, or streamed to a file."""

import pickle

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import mtl_stream as mtl
from mtl_stream.predict.predictor import Predictor
from mtl_stream.streaming import passes
from tests.support.fitted import FORMULA, GRID_FORMULA, draw, grid


@pytest.fixture(scope="module")
def rows():
    rows = draw(ids=[f"u{number}" for number in range(45)])
    rows.loc[7, "z"] = np.nan
    return rows.set_axis(pd.Index(np.arange(len(rows)) * 3, name="visit"))


@pytest.fixture(scope="module")
def fit(rows):
    return mtl.fit(rows, FORMULA)


@pytest.fixture(scope="module")
def expected(fit, rows):
    return fit.predict(rows, interval=0.9)


def never(*_, **__):
    raise AssertionError("lazy input was computed")


def test_pandas_keeps_its_index(fit, rows, expected):
    assert expected.index.equals(rows.index)
    assert list(expected) == ["prediction", "lower", "upper"]
    pd.testing.assert_series_equal(fit.predict(rows), expected["prediction"])
    by_unit = rows.set_index("unit")
    assert fit.predict(by_unit).index.equals(by_unit.index)
    assert fit.predict(rows.iloc[:0]).empty


def test_dask_frames_stay_lazy(fit, rows, expected):
    frame = dd.from_pandas(rows, npartitions=4)
    with dask.config.set(scheduler=never):
        table, series = fit.predict(frame, interval=0.9), fit.predict(frame)
    pd.testing.assert_frame_equal(table.compute(), expected)
    pd.testing.assert_series_equal(series.compute(), expected["prediction"])


def test_polars_and_arrow(fit, rows, expected):
    frame = pl.from_pandas(rows)
    series = fit.predict(frame)
    assert isinstance(series, pl.Series)
    assert series.null_count() == 1
    np.testing.assert_allclose(series.to_numpy(), expected["prediction"])
    np.testing.assert_allclose(fit.predict(frame.lazy(), interval=0.9).collect(), expected)
    np.testing.assert_allclose(fit.predict(pa.table(frame), interval=0.9).to_pandas(), expected)


def test_arrays(fit, rows, expected):
    arrays = {name: column.to_numpy() for name, column in rows.items()}
    np.testing.assert_allclose(fit.predict(arrays), expected["prediction"])
    with dask.config.set(scheduler=never):
        lazy = fit.predict(arrays | {"x": da.from_array(arrays["x"], 200)})
    np.testing.assert_allclose(lazy, expected["prediction"])
    along = fit.predict(rows.to_xarray())
    pd.testing.assert_series_equal(along.to_series(), expected["prediction"])


def test_a_predictor_travels(fit, rows, expected):
    predictor = Predictor(fit, "unit", None, "response")
    block = {"unit": np.array([1]), "x": np.ones(1), "z": np.ones(1)}
    assert predictor(block) == pickle.loads(pickle.dumps(predictor))(block)


def test_grids_come_back_on_the_grid(tmp_path):
    data = grid()
    fit = mtl.fit(data, GRID_FORMULA)
    coefs = fit.to_xarray()["unit_coefs"]
    slope, intercept = (coefs.sel(term=term, drop=True) for term in ("z", "Intercept"))
    expected = data["z"] * slope + intercept + fit.beta["x"] * data["x"]
    xr.testing.assert_allclose(fit.predict(data), expected)

    chunked = data.chunk(time=10, lon=3)
    with dask.config.set(scheduler=never):
        lazy = fit.predict(chunked, interval=0.9)
    assert lazy["lower"].chunksizes["lon"] == (3, 3, 2)
    xr.testing.assert_allclose(lazy.compute(), fit.predict(data, interval=0.9))

    chunked.to_zarr(tmp_path / "grid.zarr", consolidated=False)
    xr.testing.assert_allclose(fit.predict(tmp_path / "grid.zarr").drop_vars("time"), expected)
    fit.predict(tmp_path / "grid.zarr", out=tmp_path / "cells.parquet")
    cells = pd.read_parquet(tmp_path / "cells.parquet").set_index(["time", "lat", "lon"])
    on_grid = cells["prediction"].to_xarray().drop_vars("time")
    xr.testing.assert_allclose(on_grid.reindex_like(expected), expected)


def read(path):
    if path.suffix == ".zarr":
        return xr.open_zarr(path)[["x", "prediction"]].to_pandas()
    return pd.read_parquet(path) if path.suffix == ".parquet" else pd.read_csv(path)


@pytest.mark.parametrize("ending", ["csv", "csv.gz", "parquet", "zarr"])
def test_files_in_and_out(fit, rows, expected, tmp_path, ending):
    source, out = tmp_path / f"rows.{ending}", tmp_path / f"out.{ending}"
    writers = {"zarr": lambda path: mtl.convert(rows, path), "parquet": rows.to_parquet}
    writers.get(ending, rows.to_csv)(source)
    np.testing.assert_allclose(fit.predict(source, interval=0.9), expected)
    counts = fit.predict(source, out=out, keep=["x"], where="unit != 'u3'")
    assert counts == {"n_rows": len(rows) - 20, "n_missing": 1, "n_unseen": 0}
    kept, written = (rows["unit"] != "u3").to_numpy(), read(out)
    np.testing.assert_allclose(written["prediction"], expected["prediction"][kept])
    np.testing.assert_allclose(written["x"], rows["x"][kept])
    with pytest.raises(mtl.StoreError, match="exists"):
        fit.predict(source, out=out)
    with pytest.raises(mtl.StoreError, match="input"):
        fit.predict(source, out=source, overwrite=True)


@pytest.mark.parametrize("part_rows", [1 << 17, 1 << 30])
def test_many_blocks_keep_their_order(fit, rows, expected, tmp_path, monkeypatch, part_rows):
    monkeypatch.setattr(passes, "_PART_ROWS", part_rows)
    monkeypatch.setattr(passes, "_BLOCKS_AHEAD", 2)
    taken = np.random.default_rng(0).integers(len(rows), size=600_000)
    store = mtl.convert(rows.iloc[taken].assign(taken=taken), tmp_path / "rows.zarr")
    values = expected["prediction"].to_numpy()[taken]
    np.testing.assert_allclose(fit.predict(store, threads=3), values)
    fit.predict(store, out=tmp_path / "out.parquet", keep=["taken"], threads=3)
    written = pd.read_parquet(tmp_path / "out.parquet")
    np.testing.assert_allclose(written["prediction"], values)
    np.testing.assert_array_equal(written["taken"], taken)


def test_kept_columns_keep_their_spelling(fit, tmp_path):
    source, out = tmp_path / "rows.csv", tmp_path / "out.csv"
    source.write_text("unit,x,z,zip,key\nu1,1,2,0101,9007199254740993\n=new,,1,0202,\n")
    counts = fit.predict(source, out=out, keep=["zip", "key"])
    assert counts == {"n_rows": 2, "n_missing": 1, "n_unseen": 0}
    written = pd.read_csv(out, dtype=str, keep_default_na=False)
    assert written.iloc[0, :3].tolist() == ["u1", "0101", "9007199254740993"]
    assert written.iloc[1].tolist() == ["'=new", "0202", "", ""]


def test_a_failure_leaves_the_earlier_file(fit, rows, tmp_path):
    out = tmp_path / "out.csv"
    out.write_text("earlier")
    with pytest.raises(mtl.DataError, match="infinite"):
        fit.predict([rows, rows.assign(x=np.inf)], out=out, overwrite=True)
    with pytest.raises(mtl.DataError, match="none passes the filter"):
        fit.predict(rows, out=out, where="x > 99", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_a_masked_cell_gets_no_prediction_and_is_not_counted_as_unseen(tmp_path):
    counts = mtl.fit(grid(), GRID_FORMULA, n_subgroups=1).predict(grid(), out=tmp_path / "a.csv")
    assert counts == {"n_rows": 1200, "n_missing": 25, "n_unseen": 0}
