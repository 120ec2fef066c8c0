"""Odd tables in memory, and the length of wide blocks."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow.dataset
import pytest
import xarray as xr

import mtl_stream as mtl
from mtl_stream.columns import blocks
from mtl_stream.sources.opening import open_source
from tests.support.source_rows import cells, read


def test_series_are_aligned_and_keep_their_ids():
    columns = {"unit": pd.Series([2**60, 2**60 + 1], [2, 0]), "y": pd.Series([0.5, 1.5, 2.5])}
    got = read(columns, ids=["unit"])
    assert cells(got["unit"]) == [2**60 + 1, None, 2**60]
    assert cells(got["y"]) == [0.5, 1.5, 2.5]


@pytest.mark.parametrize("values", [[{"a": 1}] * 2, [{"a": 1}, {"a": "b"}], [{1: 2}] * 2, [[1], 2]])
def test_nested_values_are_refused(values):
    with pytest.raises(mtl.DataError, match="Column 'x' holds"):
        read(pd.DataFrame({"x": values}))


def test_a_dask_dataset_whose_file_is_gone(tmp_path):
    path = tmp_path / "a.nc"
    xr.Dataset({"y": ("row", [0.5, 1.5])}).to_netcdf(path)
    with xr.open_dataset(path, chunks={}) as dataset:
        persisted = dataset.persist()
    path.unlink()
    with pytest.raises(mtl.DataError, match=r"a\.nc: no such file"):
        read(dataset, ["y"])
    assert cells(read(persisted, ["y"])["y"]) == [0.5, 1.5]


@pytest.mark.parametrize("form", ["pandas", "polars", "lazy", "arrays", "parquet", "dataset"])
def test_a_wide_block_has_fewer_rows(form, tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_ROWS", 100)
    columns = {f"x{j}": np.arange(100.0) for j in range(160)}
    pd.DataFrame(columns).to_parquet(path := tmp_path / "a.parquet")
    data = {
        **{"pandas": pd.DataFrame(columns), "arrays": columns, "parquet": path},
        **{"polars": pl.DataFrame(columns), "lazy": pl.LazyFrame(columns)},
        "dataset": pyarrow.dataset.dataset(path),
    }[form]
    found = open_source(data).blocks(dict.fromkeys(columns, "value"))
    assert [blocks.length(block) for block in found] == [25] * 4
