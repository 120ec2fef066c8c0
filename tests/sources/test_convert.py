"""Our stores: nothing is lost on the way in, and nothing lost afterwards is read."""

import json
import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mtl_stream as mtl
from mtl_stream.io.atomic import FORMAT_VERSION
from mtl_stream.sources import column_writer, convert
from tests.support.source_rows import assert_same, cells, read

FRAME = pd.DataFrame(
    {
        "unit": np.arange(10) // 5,
        "y": np.linspace(0, 1, 10),
        "single": np.float32(0.1),
        "count": pd.array([None, *range(9)], "Int64"),
        "flag": [True, False] * 5,
        "city": ["Köln", "", None, "NA", "0101"] * 2,
        "grade": pd.Categorical([3, 1] * 5),
        "day": pd.to_datetime([None, *["1999-12-31T23:59:59.123456"] * 9]),
        "empty": np.nan,
    }
)


@pytest.fixture(autouse=True, scope="module")
def small_chunks():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convert, "chunk_rows", lambda *_: 4)
        yield


@pytest.fixture
def store(tmp_path):
    mtl.convert(FRAME, tmp_path / "a.zarr")
    return tmp_path / "a.zarr"


def test_every_type_comes_back(store):
    got = read(store)
    assert list(got) == list(FRAME)
    assert_same(got, FRAME)
    assert (got["count"].dtype, got["grade"].dtype) == (float, object)


def test_xarray_opens_the_store(store, tmp_path):
    dataset = xr.open_zarr(store).load()
    plain = ["unit", "y", "single", "count", "flag", "day"]
    assert_same(dataset[plain].to_dataframe(), FRAME[plain])
    assert dataset["city_levels"].values[dataset["city"].values[0]] == "Köln"
    assert dataset.attrs["format_version"] == FORMAT_VERSION
    assert_same(read(dataset), FRAME)
    dataset.isel(row=slice(7)).to_zarr(tmp_path / "cut.zarr", consolidated=False)
    assert_same(read(tmp_path / "cut.zarr"), FRAME[:7])


def test_awkward_names_stay_inside_the_store(tmp_path):
    names = ["a/b", "../up", "..", "zarr.json", "row", "Y", "y", "__x", "", "t", "t_levels"]
    frame = pd.DataFrame({name: [name, "v"] for name in names})
    got = read(mtl.convert(frame, tmp_path / "a.zarr"))
    assert list(got) == names
    assert_same(got, frame)
    assert [path.name for path in tmp_path.iterdir()] == ["a.zarr"]


INTEGERS = st.integers(-(2**40), 2**40)
PIECES = {
    "Int64": st.none() | INTEGERS,
    "int8": st.integers(-128, 127),
    "float64": st.floats(width=32) | st.none(),
    "str": st.none() | st.text("0ab", max_size=2),
}


@given(data=st.data(), last=st.sampled_from(["float64", "str"]), levels=st.sampled_from([2, 99]))
def test_a_column_may_change_type_late(data, last, levels, tmp_path_factory):
    dtypes = [*data.draw(st.lists(st.sampled_from(["Int64", "int8", last]), max_size=4)), last]
    pieces = [pd.Series(data.draw(st.lists(PIECES[t], min_size=1)), dtype=t) for t in dtypes]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(column_writer, "MAX_LEVELS", levels)
        path = mtl.convert([p.to_frame("v") for p in pieces], tmp_path_factory.mktemp("s") / "a")
    expected = [value for piece in pieces for value in cells(piece)]
    got = cells(read(path, ids=["v"])["v"])
    if last == "str":
        got, expected = ([v if v is None else str(v) for v in side] for side in (got, expected))
    assert got == expected


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [([2**60 + 1], [0.5], "too long for a float"), ([0.5], ["a"], "changes type after row 1")],
)
def test_a_change_that_would_lose_values_is_refused(first, second, message, tmp_path):
    with pytest.raises(mtl.DataError, match=message):
        mtl.convert([pd.DataFrame({"v": first}), pd.DataFrame({"v": second})], tmp_path / "a")
    assert not list(tmp_path.iterdir())


def test_a_column_that_only_a_later_file_has_is_not_dropped(tmp_path):
    with pytest.raises(mtl.DataError, match="has the column 'flag'"):
        mtl.convert([FRAME[["y"]], FRAME[["y", "flag"]]], tmp_path / "a")


def test_numerals_serve_as_ids_and_as_numbers(tmp_path):
    (tmp_path / "a.csv").write_text("month,item,n\n" + "01,1.1,1\n12,1.10,2\n12,1.1,n.a.\n" * 3)
    path = mtl.convert(tmp_path / "a.csv", tmp_path / "a.zarr")
    as_ids = read(path, ["month", "item"], ids=["month", "item"])
    assert as_ids[:2].to_numpy().tolist() == [["01", "1.1"], ["12", "1.10"]]
    assert read(path, ["month", "item"])[:2].to_numpy().tolist() == [[1, 1.1], [12, 1.1]]
    with pytest.raises(mtl.DataError, match=r"'n' holds numbers and 'n\.a\.'"):
        read(path, ["n"])


@pytest.mark.parametrize("chunk", ["y/c/1", "unit/c/0", "city/c/2", "city_levels/c/0"])
@pytest.mark.parametrize("harm", ["absent", "flipped", "zeroed", "emptied"])
def test_a_lost_or_changed_chunk_is_named(chunk, harm, store):
    stored = (store / chunk).read_bytes()
    (store / chunk).unlink()
    changed = {"flipped": bytes([stored[0] ^ 1]) + stored[1:], "zeroed": bytes(len(stored))}
    if harm != "absent":
        (store / chunk).write_bytes(changed.get(harm, b""))
    with pytest.raises(mtl.StoreError, match=f"{chunk} is (absent|damaged)"):
        read(store)


def test_a_lost_chunk_is_named_when_xarray_opened_the_store(store):
    (store / "unit/c/1").unlink()
    with pytest.raises(mtl.StoreError, match="unit/c/1 is absent"):
        read(xr.open_zarr(store))


def test_a_newer_format_is_refused(store):
    metadata = json.loads((store / "zarr.json").read_text())
    metadata["attributes"]["format_version"] = 99
    (store / "zarr.json").write_text(json.dumps(metadata))
    with pytest.raises(mtl.StoreError, match="Upgrade"):
        read(store)


def test_only_our_own_store_is_overwritten_and_only_when_asked(store, tmp_path):
    with pytest.raises(mtl.StoreError, match="exists"):
        mtl.convert(FRAME, store)
    (tmp_path / "link").symlink_to(store)
    for data in (store, tmp_path / "link", [store], xr.open_zarr(store)):
        for path in (store, store / "inner", tmp_path):
            with pytest.raises(mtl.StoreError, match="overlaps the input"):
                mtl.convert(data, path, overwrite=True)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/a.txt").write_text("keep")
    with pytest.raises(mtl.StoreError, match="not overwritten"):
        mtl.convert(FRAME, tmp_path / "notes", overwrite=True)
    assert_same(read(store), FRAME)
    assert list(read(mtl.convert(FRAME, store, columns=["y"], overwrite=True))) == ["y"]


def test_progress_and_no_rows(tmp_path):
    calls = []
    mtl.convert(FRAME, tmp_path / "a", progress=lambda *call: calls.append(call))
    assert calls[-1] == (10, 10)
    assert read(mtl.convert(FRAME[:0], tmp_path / "b")).shape == (0, 9)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_conversion_is_not_taken_for_a_store(store, tmp_path):
    code = (
        "import os, sys; from mtl_stream.datasets import simulate;"
        "simulate(sys.argv[1], rows_per_unit=20_000, overwrite=True,"
        " progress=lambda done, total: done > total / 2 and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", code, store]).returncode == -signal.SIGKILL
    assert_same(read(store), FRAME)
    [partial] = tmp_path.glob("a.zarr.partial-*")
    with pytest.raises(mtl.StoreError, match="not a whole store"):
        read(partial)
