"""Absent and damaged chunks, and stores that are sharded, rectilinear or zipped."""

import json
import pickle
import shutil

import fsspec
import numpy as np
import pytest
import xarray as xr
import zarr

import mtl_stream as mtl
from mtl_stream.io.location import locate
from mtl_stream.sources.base import Opening
from mtl_stream.sources.zarr_store import ZarrSource
from tests.support.source_rows import cells, read

FORMULA = "y ~ (1 | unit)"
UNIT, Y = np.arange(600) % 7, np.random.default_rng(0).normal(size=600)
COUNTS = np.random.default_rng(1).poisson(3, 600)


def write(path, version=3, **columns):
    dataset = xr.Dataset({name: ("row", values) for name, values in columns.items()})
    encoding = {name: {"chunks": 100} for name in columns}
    dataset.to_zarr(path, zarr_format=version, consolidated=False, encoding=encoding)
    return path


def chunk_file(path, name, number):
    return path / name / (f"c/{number}" if (path / "zarr.json").exists() else str(number))


def zeroed(values, start, stop):
    return np.where((start <= np.arange(600)) & (np.arange(600) < stop), 0, values).tolist()


@pytest.mark.parametrize("version", [2, 3])
class TestAbsentChunks:
    def test_of_floats_count_as_dropped(self, version, tmp_path):
        path = write(tmp_path / "a", version, unit=UNIT, y=Y)
        chunk_file(path, "y", 2).unlink()
        summaries = mtl.summarize(path, FORMULA)
        assert (summaries.n_rows, summaries.n_dropped) == (500, 100)

    @pytest.mark.parametrize("name", ["unit", "y", "x"])
    def test_of_integers_are_refused_unless_filled(self, version, name, tmp_path):
        columns = {"unit": UNIT, "y": COUNTS, "x": COUNTS % 2}
        path = write(tmp_path / "a", version, **columns)
        chunk_file(path, name, 2).unlink()
        message = rf'{name}/(c/)?2 is absent.*absent_chunks="fill"'
        with pytest.raises(mtl.StoreError, match=message):
            mtl.summarize(path, "y ~ x + (1 | unit)")
        with pytest.raises(mtl.StoreError, match=message):
            mtl.convert(path, tmp_path / "b")
        copy = mtl.convert(path, tmp_path / "b", absent_chunks="fill")
        assert read(copy)[name].tolist() == zeroed(columns[name], 200, 300)

    @pytest.mark.parametrize("attrs", [{"missing_value": -1}, {"valid_min": 0}])
    def test_whose_fill_value_means_missing_are_dropped(self, version, attrs, tmp_path):
        group = zarr.open_group(path := tmp_path / "a", zarr_format=version)
        group.create_array("y", data=COUNTS, chunks=(100,), fill_value=-1, attributes=attrs)
        chunk_file(path, "y", 0).unlink()
        assert cells(read(path)["y"]) == [None] * 100 + COUNTS[100:].tolist()

    @pytest.mark.parametrize("size", [0, 3, 40, -1])
    def test_are_not_confused_with_cut_ones(self, version, size, tmp_path):
        file = chunk_file(write(tmp_path / "a", version, y=Y), "y", 4)
        file.write_bytes(file.read_bytes()[:size])
        with pytest.raises(mtl.StoreError, match=r"y/(c/)?4 is damaged"):
            read(tmp_path / "a", absent_chunks="fill")


def test_our_own_stores_are_never_filled(tmp_path):
    path = mtl.convert({"unit": UNIT, "y": Y}, tmp_path / "a.zarr")
    (tmp_path / "a.zarr/y/c/0").unlink()
    with pytest.raises(mtl.StoreError, match=r"y/c/0 is absent\. Restore"):
        mtl.summarize(path, FORMULA, absent_chunks="fill")


@pytest.mark.parametrize("dtype", ["i4", "f8", "bool", "str"])
def test_a_shard_says_which_chunks_it_holds(dtype, tmp_path):
    values = np.array(zeroed(COUNTS, 250, 300))
    values = (np.where(values, "a", "") if dtype == "str" else values.astype(dtype)).tolist()
    for name, whole in (("whole", True), ("sparse", False)):
        zarr.open_group(tmp_path / name).create_array(
            "y", shape=(600,), dtype=dtype, chunks=(50,), shards=(200,)
        ).with_config({"write_empty_chunks": whole})[:] = values
    assert read(tmp_path / "whole")["y"].tolist() == values
    with pytest.raises(mtl.StoreError, match=r"chunk \[5\] in the shard .*y/c/1 is absent"):
        read(tmp_path / "sparse")
    assert read(tmp_path / "sparse", absent_chunks="fill")["y"].tolist() == values
    (tmp_path / "whole/y/c/2").unlink()
    with pytest.raises(mtl.StoreError, match=r'y/c/2 is absent.*absent_chunks="fill"'):
        read(tmp_path / "whole")


def test_absent_chunks_of_nan_in_shards_are_dropped(tmp_path):
    y = np.where(np.arange(600) < 250, np.nan, Y)
    group = zarr.open_group(tmp_path / "a")
    group.create_array("y", data=y, chunks=(50,), shards=(200,), fill_value=np.nan)
    np.testing.assert_array_equal(read(tmp_path / "a")["y"], y)


def test_a_fill_value_of_zero_in_v2_is_ambiguous(tmp_path):
    group = zarr.open_group(path := tmp_path / "a", zarr_format=2)
    for name, values in {"unit": UNIT, "y": Y, "row": np.arange(600)}.items():
        group.create_array(name, data=values, attributes={"_ARRAY_DIMENSIONS": ["row"]})
    assert len(read(path, ["y", "row"]).dropna()) == 600  # no zeros, or those of an axis
    with pytest.raises(mtl.StoreError, match=r'unit holds zeros.*"fill".*missing_value = 0'):
        mtl.summarize(path, FORMULA)
    assert mtl.summarize(path, FORMULA, absent_chunks="fill").n_units == 7
    assert mtl.summarize(xr.open_zarr(path, consolidated=False), FORMULA).n_units == 6
    group["unit"].attrs["missing_value"] = 0
    summaries = mtl.summarize(path, FORMULA)
    assert (summaries.n_units, summaries.n_dropped) == (6, 86)


def test_zeros_in_a_v2_store_that_xarray_cannot_have_written_are_values(tmp_path):
    zarr.open_group(tmp_path / "a", zarr_format=2).create_array("unit", data=UNIT)
    assert read(tmp_path / "a")["unit"].tolist() == UNIT.tolist()


def rewrite_metadata(path, **changes):
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in metadata.items() if value != ...}))


def test_rectilinear_chunks(tmp_path):
    group = zarr.open_group(path := tmp_path / "a")
    group.create_array("y", data=Y, chunks=(100,))
    group.create_array("unit", data=UNIT, compressors=None)
    grid = {"kind": "inline", "chunk_shapes": [[50, 350, 200]]}
    rewrite_metadata(
        path / "unit/zarr.json", chunk_grid={"name": "rectilinear", "configuration": grid}
    )
    for number, chunk in enumerate(np.split(UNIT, [50, 400])):
        chunk.tofile(path / f"unit/c/{number}")
    if not hasattr(zarr.Array, "read_chunk_sizes"):
        with pytest.raises(mtl.StoreError, match=r"rectilinear chunks.*zarr 3\.2"):
            read(path)
        return
    assert read(path).to_dict("list") == {"unit": UNIT.tolist(), "y": Y.tolist()}
    assert not zarr.config.get("array.rectilinear_chunks")
    (path / "unit/c/1").unlink()
    with pytest.raises(mtl.StoreError, match="unit/c/1 is absent"):
        read(path)
    assert read(path, absent_chunks="fill")["unit"].tolist() == zeroed(UNIT, 50, 400)


def zipped(folder, base_dir="."):
    root = folder if base_dir == "." else folder.parent
    return shutil.make_archive(str(folder), "zip", root, base_dir)


@pytest.mark.parametrize("form", ["v2", "v3", "ours", "in a folder", "remote"])
def test_a_zipped_store(form, tmp_path):
    columns, path = (
        {"city": np.array(list("abcdefg"), object)[UNIT], "y": Y},
        tmp_path / "a[1].zarr",
    )
    if form == "ours":
        mtl.convert(columns, tmp_path / "a")
    else:
        write(tmp_path / "a", 2 if form == "v2" else 3, **columns)
    file = zipped((tmp_path / "a").rename(path), path.name if form == "in a folder" else ".")
    if form == "remote":
        with open(file, "rb") as local:
            fsspec.filesystem("memory").pipe_file(file := "memory://a.zarr.zip", local.read())
    source = ZarrSource(locate(file), Opening())
    assert read(source).to_dict("list") == {name: list(v) for name, v in columns.items()}
    parts = pickle.loads(pickle.dumps(source.parts({"y": "value", "city": "id"}, 1)))
    assert sum(len(block["y"]) for block in parts[0]()) == 600
    assert [location.name for location in source.locations()] == [locate(file).name]


def test_faults_of_a_zipped_store_are_named(tmp_path):
    chunk_file(write(tmp_path / "a", unit=UNIT), "unit", 3).unlink()
    file = zipped(tmp_path / "a")
    with pytest.raises(mtl.StoreError, match=r"a\.zip/unit/c/3 is absent"):
        read(ZarrSource(locate(file), Opening()))
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes()[:-40])
    with pytest.raises(mtl.DataError, match=r"Cannot read .*a\.zip"):
        ZarrSource(locate(file), Opening())


@pytest.mark.parametrize(
    ("version", "changes"),
    [
        (2, {"compressor": {"id": "unheard"}}),
        (3, {"codecs": [{"name": "unheard"}]}),
        (3, {"data_type": "unheard"}),
        (3, {"shape": ...}),
    ],
)
def test_an_array_that_zarr_cannot_open_is_named(version, changes, tmp_path):
    path = write(tmp_path / "a", version, unit=UNIT, y=Y)
    rewrite_metadata(path / "y" / ("zarr.json" if version == 3 else ".zarray"), **changes)
    with pytest.raises(mtl.StoreError, match=r"a/y: .*install the package"):
        mtl.convert(path, tmp_path / "b")


def test_a_group_of_groups_is_no_table(tmp_path):
    zarr.open_group(tmp_path / "a").create_group("run").create_array("y", data=Y)
    with pytest.raises(mtl.StoreError, match="subgroup"):
        read(tmp_path / "a")
    with pytest.raises(mtl.StoreError, match="one Zarr array"):
        read(tmp_path / "a/run/y")
