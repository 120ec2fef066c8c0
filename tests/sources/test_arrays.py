"""Zarr layouts, feature arrays and grids."""

import dask.array as da
import dask.dataframe as dd
import numcodecs
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import mtl_stream as mtl
from mtl_stream.sources import arrays
from mtl_stream.sources.base import POSITION
from mtl_stream.sources.chunks import plain_chunks
from mtl_stream.sources.opening import open_source
from mtl_stream.sources.xarray_data import from_arrays
from tests.support.source_rows import assert_same, cells, read

RNG = np.random.default_rng(0)
ZSTD, BLOSC, CRC = zarr.codecs.ZstdCodec(), zarr.codecs.BloscCodec(), zarr.codecs.Crc32cCodec()


@given(
    shape=st.lists(st.integers(1, 7), min_size=1, max_size=3),
    chunk=st.integers(2, 4),
    dtype=st.sampled_from(["f8", "f4", "i2", "u8"]),
    layout=st.sampled_from(
        [
            *((3, codecs) for codecs in (None, "auto", [BLOSC], [ZSTD, CRC], [CRC])),
            *((2, codec) for codec in (None, "auto", numcodecs.Blosc("lz4"))),
        ]
    ),
)
def test_the_direct_path_agrees_with_zarr(shape, chunk, dtype, layout, tmp_path_factory):
    path = tmp_path_factory.mktemp("direct") / "a.zarr"
    array = zarr.open_group(path, zarr_format=layout[0]).create_array(
        "v", shape=shape, chunks=[chunk] * len(shape), dtype=dtype, compressors=layout[1]
    )
    array[...] = np.random.default_rng(1).uniform(1, 1000, shape)
    assert plain_chunks(array) is not None
    got = read(path, ["v", POSITION]).sort_values(POSITION)
    assert got["v"].tolist() == array[...].ravel().tolist()


@pytest.mark.parametrize(
    ("version", "options"),
    [
        (3, {"serializer": zarr.codecs.BytesCodec(endian="big")}),
        (3, {"filters": [zarr.codecs.TransposeCodec(order=(1, 0))]}),
        (3, {"shards": (4, 4)}),
        (2, {"order": "F"}),
        (2, {"filters": [numcodecs.Delta("f8")]}),
        (2, {"dtype": ">f8"}),
    ],
)
def test_other_layouts_are_left_to_zarr(version, options, tmp_path):
    group = zarr.open_group(tmp_path / "a.zarr", zarr_format=version)
    array = group.create_array("v", shape=(5, 3), chunks=(2, 2), **{"dtype": "f8"} | options)
    array[...] = np.arange(1, 16).reshape(5, 3)
    assert plain_chunks(array) is None
    assert read(tmp_path / "a.zarr", ["v"])["v"].tolist() == list(range(1, 16))


def test_arrays_of_unequal_length_are_refused(tmp_path):
    dataset = xr.Dataset({"x": ("row", np.ones(300)), "y": ("row", np.ones(300))})
    dataset.to_zarr(path := tmp_path / "a", consolidated=False)
    zarr.open_array(path / "y").resize(200)
    with pytest.raises(mtl.DataError, match="does not match the other variables"):
        read(path)


def test_feature_arrays_are_named_by_label_or_place(tmp_path):
    x = RNG.normal(size=(40, 3))
    dataset = xr.Dataset(
        {
            "X": (("row", "feature"), x),
            "Z": (("k", "row"), x.T[:2]),
            "y": ("row", x.sum(axis=1)),
            "unit": ("row", np.arange(40) % 4),
        },
        {"feature": np.array(["price", "deal", "size"], object)},
    )
    dataset.chunk(row=15, feature=2).to_zarr(tmp_path / "a.zarr", consolidated=False)
    expected = pd.DataFrame({"X_price": x[:, 0], "X_size": x[:, 2], "Z_1": x[:, 1]})
    for data in (dataset, dataset.chunk(row=15), tmp_path / "a.zarr"):
        assert_same(read(data), expected)
        with pytest.raises(mtl.DataError, match="X_price, X_deal"):
            mtl.summarize(data, "y ~ X + (1 | unit)")
    assert_same(read({"Z": x, "y": x[:, 0]}, ["Z_1"]), expected[["Z_1"]])


@pytest.fixture(scope="module")
def grid():
    shape, dims = (30, 4, 5), ("time", "lat", "lon")
    y = RNG.normal(size=shape)
    y[:, 0, :2] = np.nan
    return xr.Dataset(
        {
            "y": (dims, y),
            "z": (dims[::-1], RNG.normal(size=shape[::-1])),
            "trend": ("time", np.linspace(0, 1, 30)),
            "height": (("lon", "lat"), RNG.normal(size=(5, 4))),
        },
        {"time": pd.date_range("2020", periods=30), "lat": [1.5, 0.5, -0.5, -1.5]},
    )


@pytest.mark.parametrize("form", ["memory", "dask", "zarr", "netcdf", "converted"])
def test_a_grid_is_read_cell_by_cell(form, grid, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "rows_across", lambda width: 40)
    data = grid if form == "memory" else grid.chunk(time=30, lat=3, lon=2)
    if form == "zarr":
        data.to_zarr(data := tmp_path / "a.zarr", consolidated=False)
    elif form == "netcdf":
        grid.to_netcdf(data := tmp_path / "a.nc", encoding={"y": {"chunksizes": (7, 4, 2)}})
    elif form == "converted":
        data = mtl.convert(data, tmp_path / "a.zarr")
    table = grid.to_dataframe(["time", "lat", "lon"]).reset_index()
    got = read(data, ids=["lat", "lon"])
    assert_same(got.sort_values(["time", "lat", "lon"], ascending=[True, False, True]), table)

    summaries = mtl.summarize(data, "y ~ trend + height + (1 + z | lat:lon)")
    assert (summaries.n_units, summaries.n_dropped) == (18, 60)
    assert {dim: list(axis) for dim, axis in summaries.grid.items()} == {
        "lat": [1.5, 0.5, -0.5, -1.5],
        "lon": [0, 1, 2, 3, 4],
    }
    if form != "converted":
        assert list(open_source(data).layout(["y", "trend"])) == ["time", "lat", "lon"]
        placed = read(data, ["y", POSITION]).sort_values(POSITION)
        assert cells(placed["y"]) == cells(table["y"])


def test_yearly_netcdf_files_share_their_grid(grid, tmp_path):
    grid.isel(time=slice(12)).to_netcdf(tmp_path / "2020.nc")
    grid.isel(time=slice(12, None)).to_netcdf(tmp_path / "2021.nc")
    summaries = mtl.summarize(f"{tmp_path}/*.nc", "y ~ (1 + z | lat:lon)")
    assert (summaries.n_rows, list(summaries.grid)) == (540, ["lat", "lon"])


def test_variables_that_do_not_line_up_are_refused():
    dataset = xr.Dataset({"y": ("a", [1.0, 2.0]), "x": ("b", [1.0, 2.0])})
    with pytest.raises(mtl.DataError, match="do not line up"):
        read(dataset, ["y", "x"])


def test_a_variable_over_one_dimension_twice_is_refused(tmp_path):
    group = zarr.open_group(tmp_path / "a")
    group.create_array("v", data=np.ones((3, 3)), dimension_names=["unit", "unit"])
    with pytest.raises(mtl.DataError, match="one dimension twice"):
        read(tmp_path / "a", ["v"])


@pytest.mark.parametrize("form", ["memory", "coords", "dask", "netcdf", "zarr"])
def test_time_bounds_are_no_columns(form, grid, tmp_path):
    edges = np.stack([grid.time, grid.time + np.timedelta64(1, "D")], axis=1)
    data = grid.assign(time_bnds=(("time", "nv"), edges)).copy(deep=True)
    data.time.attrs["bounds"] = "time_bnds"
    data.time.encoding["units"] = "days since 2000-01-01"
    if form == "zarr":
        data.to_zarr(data := tmp_path / "a.zarr", consolidated=False)
    elif form != "memory":
        data.to_netcdf(data := tmp_path / "a.nc")
    if form in ("coords", "dask"):
        options = {"decode_coords": "all"} if form == "coords" else {"chunks": {"time": 7}}
        with xr.open_dataset(data, **options) as opened:
            data = opened.load() if form == "coords" else opened.persist()
    copy = read(mtl.convert(data, tmp_path / "rows.zarr"))
    assert (len(copy), set(copy)) == (600, {"y", "z", "trend", "height", "time", "lat", "lon"})
    assert read(data, ["time_bnds_1"])["time_bnds_1"].tolist() == list(edges[:, 1])
    assert mtl.summarize(data, "y ~ month(time) + (1 | lat:lon)").n_rows == 540


BIG = [2**60 + 1, None, 2**60 + 2, 2**63 - 1]
MASKED = np.ma.MaskedArray([value or 0 for value in BIG], [False, True, False, False])
NULLABLE = {
    "list": lambda: BIG,
    "tuple with NaN": lambda: tuple(value or np.nan for value in BIG),
    "masked": lambda: MASKED,
    "masked unsigned": lambda: MASKED.astype("u8"),
    "masked dask": lambda: da.from_array(MASKED, chunks=2),
    "extension array": lambda: pd.array(BIG, "Int64"),
    "series": lambda: pd.Series(BIG, dtype="Int64"),
    "arrow series": lambda: pd.Series(BIG, dtype="int64[pyarrow]"),
    "index": lambda: pd.Index(BIG, dtype="Int64"),
    "categorical": lambda: pd.Categorical(pd.array(BIG, "Int64")),
    "dask series": lambda: dd.from_pandas(pd.Series(BIG, dtype="Int64"), npartitions=2),
    "polars": lambda: pl.Series(BIG),
    "arrow": lambda: pa.array(BIG),
    "chunked arrow": lambda: pa.chunked_array([BIG[:1], BIG[1:]]),
}


@pytest.mark.parametrize("kind", NULLABLE)
@pytest.mark.parametrize("beside", [np.ones, da.ones])
def test_ids_with_gaps_in_a_mapping_stay_exact(kind, beside):
    columns = {"unit": NULLABLE[kind](), "y": beside(4)}
    assert cells(read(columns, ids=["unit"])["unit"]) == BIG


def test_pandas_types_in_a_dataset_stay_exact():
    frame = pd.DataFrame({"unit": pd.array(BIG, "Int64"), "city": pd.Categorical([*"aba", None])})
    frame.index = pd.date_range("2020", periods=4, tz="UTC", name="day")
    expected = frame.tz_convert(None).reset_index()
    assert_same(read(xr.Dataset.from_dataframe(frame), ids=["unit"]), expected)


def test_a_column_of_uneven_arrays_is_refused():
    with pytest.raises(mtl.DataError, match="'y' is no array"):
        from_arrays({"y": [np.ones((2, 2)), np.ones((2, 3))]})


def test_other_columns_of_a_mapping_keep_their_values_and_gaps():
    days = pd.to_datetime(["2020-01-01", None])
    columns = {
        "count": pd.array([3, None], "Int8"),
        "flag": pd.array([True, None], "boolean"),
        "city": pl.Series(["Köln", None]),
        "day": np.ma.MaskedArray(days.values[[0, 0]], [False, True]),
        "X": pl.Series(np.eye(2)),
        "unused": pa.array([[1], [2, 3]]),
    }
    expected = {"count": [3, None], "flag": [1, None], "city": ["Köln", None], "X_1": [0, 1]}
    expected = pd.DataFrame(expected | {"day": days})
    assert_same(read(from_arrays(columns), expected.columns), expected)


def test_lazy_predictions_look_up_the_text_of_our_store(tmp_path):
    unit = np.arange(90) % 3
    rows = pd.DataFrame({"unit": np.array(["c", "b", "a"])[unit], "y": unit + RNG.normal(size=90)})
    fit = mtl.fit(rows, "y ~ (1 | unit)", n_subgroups=1)
    lazy = fit.predict(xr.open_zarr(mtl.convert(rows, tmp_path / "a.zarr")))
    np.testing.assert_allclose(lazy, fit.predict(rows))
