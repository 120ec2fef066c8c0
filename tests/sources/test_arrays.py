"""Zarr layouts, lost chunks, CF encodings and grids."""

import numcodecs
import numpy as np
import pandas as pd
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


def write(path, version=3, **columns):
    dataset = xr.Dataset({name: ("row", values) for name, values in columns.items()})
    dataset.chunk(100).to_zarr(path, zarr_format=version, consolidated=False)
    return path


def chunk_file(path, name, number):
    return path / name / (f"c/{number}" if (path / "zarr.json").exists() else str(number))


@pytest.mark.parametrize("version", [2, 3])
class TestAbsentChunks:
    def test_of_floats_count_as_dropped(self, version, tmp_path):
        path = write(tmp_path / "a", version, unit=np.arange(600) % 7, y=RNG.normal(size=600))
        chunk_file(path, "y", 2).unlink()
        summaries = mtl.summarize(path, "y ~ (1 | unit)")
        assert (summaries.n_rows, summaries.n_dropped) == (500, 100)

    @pytest.mark.parametrize("rows", [100, 130, 200, 250])
    def test_that_held_unit_zero_are_read(self, version, rows, tmp_path):
        unit = np.arange(1000) // rows
        path = write(tmp_path / "a", version, unit=unit, post=(unit > 1).astype(int))
        chunk_file(path, "unit", 0).unlink(missing_ok=True)
        assert_same(read(path, ids=["unit"]), pd.DataFrame({"unit": unit, "post": 1 * (unit > 1)}))

    @pytest.mark.parametrize(
        ("unit", "number"),
        [
            (np.arange(600) // 30, 0),
            (np.arange(600) // 30, 5),
            (np.arange(600) // 110, 2),
            (np.arange(600) // 100, 1),
            (np.arange(600) // 250 + 1, 0),
            (np.arange(600) % 100, 0),
            (np.arange(600) % 7, 3),
        ],
    )
    def test_of_other_ids_are_refused(self, version, unit, number, tmp_path):
        path = write(tmp_path / "a", version, unit=unit, y=RNG.normal(size=600))
        chunk_file(path, "unit", number).unlink()
        for job in (
            lambda: mtl.summarize(path, "y ~ (1 | unit)"),
            lambda: mtl.convert(path, tmp_path / "b"),
        ):
            with pytest.raises(mtl.StoreError, match=r"unit/(c/)?\d is absent"):
                job()

    @pytest.mark.parametrize("y", [RNG.integers(0, 2, 600), RNG.poisson(9, 600)])
    def test_of_an_integer_response_are_refused(self, version, y, tmp_path):
        path = write(tmp_path / "a", version, unit=np.arange(600) % 7, y=y)
        chunk_file(path, "y", 2).unlink()
        with pytest.raises(mtl.StoreError, match=r"y/(c/)?2 is absent"):
            mtl.summarize(path, "y ~ (1 | unit)")

    def test_of_a_feature_that_was_zero_are_read(self, version, tmp_path):
        deal = RNG.integers(0, 2, 600) * (np.arange(600) // 100 != 2)
        path = write(tmp_path / "a", version, deal=deal, y=RNG.normal(size=600))
        chunk_file(path, "deal", 2).unlink(missing_ok=True)
        assert read(path, ["y", "deal"])["deal"].tolist() == deal.tolist()

    def test_of_a_half_written_store_count_as_dropped(self, version, tmp_path):
        path = write(tmp_path / "a", version, unit=np.arange(600) % 7, y=RNG.normal(size=600))
        for name in ("unit", "y"):
            chunk_file(path, name, 5).unlink()
        assert mtl.summarize(path, "y ~ (1 | unit)").n_dropped == 100

    @pytest.mark.parametrize("size", [0, 3, 40, -1])
    def test_are_not_confused_with_cut_ones(self, version, size, tmp_path):
        file = chunk_file(write(tmp_path / "a", version, y=RNG.normal(size=600)), "y", 4)
        file.write_bytes(file.read_bytes()[:size])
        with pytest.raises(mtl.StoreError, match=r"y/(c/)?4 is damaged"):
            read(tmp_path / "a")


def test_a_lost_shard_of_floats_that_default_to_zero_is_refused(tmp_path):
    group = zarr.open_group(tmp_path / "a")
    group.create_array("y", data=RNG.normal(size=600), chunks=(50,), shards=(200,))
    (tmp_path / "a/y/c/1").unlink()
    with pytest.raises(mtl.StoreError, match="y/c/1 is absent"):
        read(tmp_path / "a")


def test_arrays_of_unequal_length_are_refused(tmp_path):
    path = write(tmp_path / "a", x=np.ones(300), y=np.ones(300))
    zarr.open_array(path / "y").resize(200)
    with pytest.raises(mtl.DataError, match="does not match the other variables"):
        read(path)


@pytest.mark.parametrize("form", ["2.zarr", "3.zarr", "a.nc"])
def test_cf_encodings(form, tmp_path):
    times = pd.to_datetime(["2020-01-01", "2020-03-01", "2021-01-01"])
    dataset = xr.Dataset(
        {
            "packed": ("row", [10.5, np.nan, 12.0]),
            "filled": ("row", [1.0, 2.0, np.nan]),
            "id": ("row", [2**60 + 1, -1, 2**60]),
            "flag": ("row", [True, False, True]),
            "time": ("row", times),
        }
    )
    dataset["packed"].encoding = {"dtype": "i2", "scale_factor": 0.5, "add_offset": 10.0}
    dataset["packed"].encoding["_FillValue"] = -999
    dataset["filled"].encoding = {"_FillValue": 1e20, "dtype": "f4"}
    dataset["id"].encoding = {"_FillValue": -1}
    if form == "a.nc":
        dataset.to_netcdf(tmp_path / form)
    else:
        dataset.to_zarr(tmp_path / form, zarr_format=int(form[0]), consolidated=False)
    expected = dataset.to_dataframe().assign(id=pd.array([2**60 + 1, None, 2**60], "Int64"))
    assert_same(read(tmp_path / form, ids=["id"]), expected)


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
    monkeypatch.setattr(arrays, "BLOCK_ROWS", 40)
    monkeypatch.setattr(arrays, "_MAX_BLOCK_ROWS", 160)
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


def test_times_that_are_no_dates_stay_numbers():
    dataset = xr.Dataset({"t": ("row", [0.5, 1.5], {"units": "months since 1960-01-01"})})
    assert read(dataset)["t"].tolist() == [0.5, 1.5]


def test_variables_that_do_not_line_up_are_refused():
    dataset = xr.Dataset({"y": ("a", [1.0, 2.0]), "x": ("b", [1.0, 2.0])})
    with pytest.raises(mtl.DataError, match="do not line up"):
        read(dataset, ["y", "x"])
