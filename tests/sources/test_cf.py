"""Missing values and packing by the CF conventions, in every form that data can take."""

import gc

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr

import mtl_stream as mtl
from tests.support.source_rows import assert_same, cells, read

HALVES = {"scale_factor": 0.5, "add_offset": 10.0}
FILL = 9.969209968386869e36
CASES = {
    "range": ("f8", [-1, 0, 9, 10], {"valid_range": [0.0, 9.0]}, [None, 0, 9, None]),
    "minimum": ("i4", [-1, 0, 9], {"valid_min": 0}, [None, 0, 9]),
    "maximum": ("f4", [0.1, 0.2], {"valid_max": 0.1}, [np.float32(0.1), None]),
    "range as text": ("f8", [-1, 5], {"valid_range": "0, 9"}, [None, 5]),
    "packed range": ("i2", [-1, 0, 8, 9], HALVES | {"valid_range": [0, 8]}, [None, 10, 14, None]),
    "packed range as floats": (
        "i2",
        [-1, 20_000],
        HALVES | {"valid_range": [0.0, 30_000.0]},
        [None, 10_010],
    ),
    "unpacked range": ("i2", [-3, -2, 9], HALVES | {"valid_range": [9.0, 14.0]}, [None, 9, None]),
    "negative scale": ("i2", [1, 5], {"scale_factor": -2.0, "valid_max": 4}, [-2, None]),
    "default double": ("f8", [1, FILL], {}, [1, None]),
    "default float": ("f4", [1, FILL], {}, [1, None]),
    "default packed": ("i2", [2, -32_767], HALVES, [11, None]),
    "no default for bytes": ("i1", [1, -127], {}, [1, -127]),
    "no default beside a fill": ("i2", [-32_767, -1], {"_FillValue": -1}, [-32_767, None]),
    "mark and scale": ("i2", [2, -99], HALVES | {"missing_value": -99}, [11, None]),
    "double mark and scale": ("f4", [2, 1e20], HALVES | {"missing_value": 1e20}, [11, None]),
    "unpacked mark": ("i2", [2, -219], HALVES | {"missing_value": -99.5}, [11, None]),
    "mark and unsigned": ("i1", [-2, -1], {"_Unsigned": "true", "missing_value": -1}, [254, None]),
    "unsigned range": ("i1", [-6, -5], {"_Unsigned": "true", "valid_range": [0, -6]}, [250, None]),
}


@pytest.mark.parametrize("form", ["undecoded", "decoded", "netcdf", "zarr"])
@pytest.mark.parametrize("case", CASES)
def test_missing_values(case, form, tmp_path):
    dtype, stored, attrs, expected = CASES[case]
    data = xr.Dataset({"v": ("row", np.array(stored, dtype), attrs)})
    if form == "decoded":
        data = xr.decode_cf(data)
    elif form == "netcdf":
        encoding = {} if "_FillValue" in attrs else {"v": {"_FillValue": None}}
        data.to_netcdf(data := tmp_path / "a.nc", engine="h5netcdf", encoding=encoding)
    elif form == "zarr":
        zarr.open_group(data := tmp_path / "a").create_array(
            "v", data=np.array(stored, dtype), dimension_names=["row"], attributes=attrs
        )
    assert cells(read(data, ["v"])["v"]) == expected


@pytest.mark.parametrize("form", ["2.zarr", "3.zarr", "a.nc"])
def test_what_xarray_encodes(form, tmp_path):
    dataset = xr.Dataset(
        {
            "packed": ("row", [10.5, np.nan, 12.0]),
            "filled": ("row", [1.0, 2.0, np.nan]),
            "id": ("row", [2**60 + 1, -1, 2**60]),
            "flag": ("row", [True, False, True]),
            "time": ("row", pd.to_datetime(["2020-01-01", None, "2021-01-01"])),
            "fine": ("row", np.array([1, 2, 2**60 + 1], "datetime64[ns]")),
            "wait": ("row", pd.to_timedelta([1, None, 3], "h")),
        }
    )
    dataset["packed"].encoding = {"dtype": "i2", "_FillValue": -999} | HALVES
    dataset["filled"].encoding = {"_FillValue": 1e20, "dtype": "f4"}
    dataset["id"].encoding = {"_FillValue": -1}
    if form == "a.nc":
        dataset.to_netcdf(tmp_path / form)
    else:
        dataset.to_zarr(tmp_path / form, zarr_format=int(form[0]), consolidated=False)
    expected = dataset.to_dataframe().assign(
        id=pd.array([2**60 + 1, None, 2**60], "Int64"), wait=[3600, None, 10_800]
    )
    assert_same(read(tmp_path / form, ids=["id"]), expected)


def test_only_netcdf_reserves_the_largest_unsigned_integer(tmp_path):
    dataset = xr.Dataset({"v": ("row", np.array([1, 65_535], "u2"))})
    dataset.to_netcdf(tmp_path / "a.nc", engine="h5netcdf")
    assert cells(read(dataset)["v"]) == [1, 65_535]
    for data in (tmp_path / "a.nc", xr.load_dataset(tmp_path / "a.nc")):
        assert cells(read(data)["v"]) == [1, None]


def test_an_axis_outside_its_range_keeps_its_cells():
    lon = ("lon", [90.0, 270.0], {"valid_range": [-180.0, 180.0]})
    assert read(xr.Dataset({"v": ("lon", [1, 2])}, {"lon": lon}))["lon"].tolist() == [90, 270]


def test_what_xarray_has_made_unclear_is_refused():
    attrs = HALVES | {"valid_range": np.array([0, 8], "i2")}
    ids = ("row", [2**60, -1], {"_FillValue": -1})
    dataset = xr.decode_cf(xr.Dataset({"v": ("row", np.array([1, 2], "i2"), attrs), "id": ids}))
    with pytest.raises(mtl.DataError, match="lost the encoding"):
        read(dataset.drop_encoding(), ["v"])
    with pytest.raises(mtl.DataError, match="mask_and_scale=False"):
        read(dataset, ["id"], ids=["id"])


def test_lazy_predictions_see_the_same_missing_values():
    rng = np.random.default_rng(0)
    x = ("row", np.arange(60, dtype="i2"), HALVES | {"valid_max": 49})
    columns = {"x": x, "y": ("row", rng.normal(size=60)), "unit": ("row", np.arange(60) % 4)}
    dataset = xr.decode_cf(xr.Dataset(columns))
    fit = mtl.fit(dataset, "y ~ x + (1 | unit)", n_subgroups=1)
    assert np.flatnonzero(fit.predict(dataset.chunk(25)).isnull()).tolist() == list(range(50, 60))


@pytest.mark.parametrize("attrs", [{"scale_factor": "half"}, {"valid_range": [1, 2, 3]}])
def test_a_senseless_attribute_is_named_if_its_variable_is_used(attrs):
    dataset = xr.Dataset({"v": ("row", [1, 2], attrs), "y": ("row", [1, 2])})
    assert len(read(dataset, ["y"])) == 2
    with pytest.raises(mtl.DataError, match=f"'v' has {next(iter(attrs))}"):
        read(dataset)


@pytest.mark.filterwarnings("ignore:unclosed file", "ignore:Cannot close a netcdf_file")
@pytest.mark.parametrize("engine", ["h5netcdf", "scipy"])
def test_a_cut_netcdf_file_is_named(engine, tmp_path):
    xr.Dataset({"v": ("row", np.arange(900.0))}).to_netcdf(tmp_path / "a.nc", engine=engine)
    for size in (0, 6, 100, -800):
        (cut := tmp_path / f"cut{size}.nc").write_bytes((tmp_path / "a.nc").read_bytes()[:size])
        with pytest.raises(mtl.DataError, match=rf"cut{size}\.nc.*cut short"):
            read(cut)
    gc.collect()  # SciPy leaves a file that it fails to open to the collector, and then warns


def test_a_netcdf_file_of_groups_is_no_table(tmp_path):
    xr.Dataset({"v": ("row", [1.0])}).to_netcdf(tmp_path / "a.nc", group="run")
    with pytest.raises(mtl.DataError, match="group="):
        read(tmp_path / "a.nc")


def test_a_damaged_chunk_of_a_netcdf_file_is_named(tmp_path):
    dataset, path = xr.Dataset({"v": ("row", np.arange(900.0))}), tmp_path / "a.nc"
    dataset.to_netcdf(path, engine="h5netcdf", encoding={"v": {"zlib": True}})
    with h5py.File(path, "r+") as file:
        file["v"].id.write_direct_chunk((0,), b"damage")
    with xr.open_dataset(path) as opened:
        for data in (path, opened):
            with pytest.raises(mtl.DataError, match=r"Cannot read .*a\.nc"):
                read(data)
