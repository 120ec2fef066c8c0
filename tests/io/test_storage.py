import errno
import json
import os
import signal
import subprocess
import sys
import uuid

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from mtl_stream.errors import StoreError
from mtl_stream.io import indexes, lock, stores
from mtl_stream.io.location import locate

INDEXES = {
    "text": pd.Index(["0101", "101", "NA", "", "é\n=1"], name="a b/c"),
    "int64": pd.Index([-(2**63), 2**53 + 1], name="id"),
    "uint64": pd.Index(np.array([0, 2**64 - 1], np.uint64), name="id"),
    "float": pd.Index(np.array([0.1, 2.5], np.float32), name="lat"),
    "bool": pd.Index([False, True], name="flag"),
    "date": pd.Index(np.array(["1500-01-01", "2020-02-29"], "M8[s]"), name="day"),
    "zoned": pd.DatetimeIndex(["2020-01-01 00:00:00.000000001"], tz="Asia/Tokyo", name="t"),
    "duration": pd.to_timedelta([1, 2], unit="h").rename("lead"),
    "mixed": pd.Index([1, "1"], name=None),
    "several": pd.MultiIndex.from_arrays([["a", "a"], [2**60 + 1, 2]], names=["store", "brand"]),
}


def result(value):
    return xr.Dataset({"v": ("unit", np.full(3, value)), "s": ((), value)}, attrs={"a": [1, None]})


def stored(path):
    return float(stores.load(locate(path), kind="fit").s)


@pytest.mark.parametrize("index", INDEXES.values(), ids=INDEXES)
def test_ids_round_trip(tmp_path, index):
    stores.save(
        locate(tmp_path / "r"), xr.Dataset(coords=indexes.encode_index(index, "unit")), kind="fit"
    )
    back = indexes.decode_index(stores.load(locate(tmp_path / "r"), kind="fit"), "unit")
    pd.testing.assert_index_equal(back, index, exact=True)


@pytest.mark.parametrize("remote", [False, True])
def test_overwrites_only_when_asked(tmp_path, remote):
    path = f"memory://{uuid.uuid4().hex}/r" if remote else tmp_path / "r"
    stores.save(locate(path), result(0.0), kind="fit")
    xr.testing.assert_identical(stores.load(locate(path), kind="fit"), result(0.0))
    with pytest.raises(StoreError, match="exists"):
        stores.save(locate(path), result(1.0), kind="fit")
    stores.save(locate(path), result(2.0), kind="fit", overwrite=True)
    assert stored(path) == 2
    assert os.listdir(tmp_path) == ([] if remote else ["r"])


def test_xarray_reads_a_store(tmp_path):
    dataset = result(1.0).assign_coords(day=("day", INDEXES["date"].values[1:]), term=["a", "b"])
    stores.save(locate(tmp_path / "r"), dataset, kind="fit")
    back = xr.open_zarr(tmp_path / "r", consolidated=False)
    assert back.term.values.tolist() == ["a", "b"]
    assert back.day.values[0] == np.datetime64("2020-02-29")


def test_never_overwrites_what_is_not_a_result(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    stores.save(locate(tmp_path / "rows"), result(1.0), kind="table")
    for path in (tmp_path, tmp_path / "notes.txt", tmp_path / "rows"):
        with pytest.raises(StoreError, match="not overwritten"):
            stores.save(locate(path), result(1.0), kind="fit", overwrite=True)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize("damage", [os.remove, lambda chunk: chunk.write_bytes(b"\1" * 24)])
def test_damage_is_named(tmp_path, damage):
    stores.save(locate(tmp_path / "r"), result(1.0), kind="fit")
    damage(tmp_path / "r/v/c/0")
    with pytest.raises(StoreError, match="part of 'v' is lost"):
        stored(tmp_path / "r")


def test_other_versions_and_kinds_are_refused(tmp_path):
    stores.save(locate(tmp_path / "r"), result(1.0), kind="fit")
    with pytest.raises(StoreError, match="is a fit store"):
        stores.load(locate(tmp_path / "r"), kind="summaries")
    root = json.loads((tmp_path / "r/zarr.json").read_text())
    root["attributes"]["format_version"] = 99
    (tmp_path / "r/zarr.json").write_text(json.dumps(root))
    with pytest.raises(StoreError, match=r"version 99.*Upgrade"):
        stored(tmp_path / "r")


def test_full_disk_keeps_the_earlier_store(tmp_path, monkeypatch):
    stores.save(locate(tmp_path / "r"), result(1.0), kind="fit")

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StoreError, match="No space left"):
        stores.save(locate(tmp_path / "r"), result(2.0), kind="fit", overwrite=True)
    assert stored(tmp_path / "r") == 1
    assert os.listdir(tmp_path) == ["r"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_failed_write_and_a_kill_between_the_moves_keep_the_earlier_store(tmp_path):
    stores.save(locate(tmp_path / "r"), result(1.0), kind="fit")
    script = """
import os, resource, sys, numpy as np, xarray as xr
from mtl_stream import StoreError
from mtl_stream.io import stores
from mtl_stream.io.location import locate
resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
try:
    stores.save(locate(sys.argv[1]), xr.Dataset({"v": ("n", np.ones(9999))}), "fit", overwrite=True)
    sys.exit("A write past the limit went unnoticed.")
except StoreError:
    pass
rename = os.rename
os.rename = lambda old, new: (rename(old, new), os.kill(os.getpid(), 9))
stores.save(locate(sys.argv[1]), xr.Dataset({"s": 2.0}), kind="fit", overwrite=True)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path / "r"], check=False)
    assert done.returncode == -signal.SIGKILL
    assert stored(tmp_path / "r") == 1
    with pytest.raises(StoreError, match="exists"):
        stores.save(locate(tmp_path / "r"), result(3.0), kind="fit")
    [ticket] = (tmp_path / ".r.mtl-lock").iterdir()
    os.utime(ticket, (0, ticket.stat().st_mtime - lock.LEASE_SECONDS))
    stores.save(locate(tmp_path / "r"), result(3.0), kind="fit", overwrite=True)
    assert stored(tmp_path / "r") == 3
    assert not ticket.parent.exists()


def test_a_store_that_is_replaced_while_it_is_read_is_read_again(tmp_path, monkeypatch):
    stores.save(locate(tmp_path / "r"), result(1.0), kind="fit")
    read = stores._read_array

    def overtaken(*arguments):
        monkeypatch.setattr(stores, "_read_array", read)
        array = read(*arguments)
        stores.save(locate(tmp_path / "r"), result(2.0), kind="fit", overwrite=True)
        return array

    monkeypatch.setattr(stores, "_read_array", overtaken)
    xr.testing.assert_identical(stores.load(locate(tmp_path / "r"), kind="fit"), result(2.0))
