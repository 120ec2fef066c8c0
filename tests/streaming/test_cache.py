"""A cached pass equals a fresh one, and reads only what changed."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mtl_stream as mtl
from mtl_stream.io.location import Location
from mtl_stream.streaming import passes
from mtl_stream.streaming.shelf import Shelf
from tests.support import ROOT
from tests.support.summary_checks import FORMULA, assert_same, sales


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("days").mkdir()


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are opened."""
    names, original = set(), Location.open
    monkeypatch.setattr(Location, "open", lambda file: names.add(file.name) or original(file))
    return names


def write_days(n_days, ending="parquet"):
    for day, rows in sales(40 * n_days).groupby(np.arange(40 * n_days) // 40):
        getattr(rows, f"to_{ending}")(f"days/{day}.{ending}", index=False)


def assert_fresh(data="days", formula=FORMULA, **options):
    cached = mtl.summarize(data, formula, cache="cache", **options)
    fresh = mtl.summarize(data, formula, **options)
    assert_same(cached, fresh)
    pd.testing.assert_frame_equal(cached.dropped, fresh.dropped)
    pd.testing.assert_index_equal(cached.lost_units, fresh.lost_units)
    np.testing.assert_equal(cached.grid, fresh.grid)
    assert (cached.bytes_read, cached.origins[1:]) == (fresh.bytes_read, fresh.origins[1:])
    return cached


def test_files_that_change_come_and_go(opened, monkeypatch):
    write_days(40)
    sales(9).assign(store=77, y=np.nan).to_parquet("days/empty.parquet")
    assert assert_fresh().lost_units.tolist() == [77]

    before, corrected = os.stat("days/7.parquet"), pd.read_parquet("days/7.parquet")
    corrected.assign(y=corrected.y[::-1].to_numpy()).to_parquet("days/7.parquet", index=False)
    os.utime("days/7.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    loads, load = [], Shelf.load
    monkeypatch.setattr(Shelf, "load", lambda *call: loads.append(call) or load(*call))
    opened.clear()
    mtl.summarize("days", FORMULA, cache="cache")
    assert opened == {"0.parquet", "7.parquet"}  # the first names the columns
    assert len(loads) < 16
    assert_fresh()

    sales(50).assign(kind="new").to_parquet("days/new.parquet")
    os.remove("days/3.parquet")
    assert assert_fresh().n_rows == 39 * 40 + 50
    mtl.summarize("days", FORMULA, cache="other")
    assert sorted(os.listdir("cache")) == sorted(os.listdir("other"))


def test_another_model_or_version_shares_nothing(monkeypatch, opened):
    write_days(3)
    for options in ({}, {"weights": "w"}, {"where": "day > 9"}, {"formula": "y ~ (1 | kind)"}, {}):
        assert_fresh(**options)
    monkeypatch.setattr(passes, "__version__", "99")
    opened.clear()
    mtl.summarize("days", FORMULA, cache="cache")
    assert len(opened) == 3


def test_one_csv_file_decides_the_spelling_of_ids_in_all(opened):
    write_days(4, "csv")
    assert assert_fresh().units.dtype == np.int64
    opened.clear()
    mtl.summarize("days", FORMULA, cache="cache")
    assert opened == {"0.csv"}
    sales(5).assign(store="007").to_csv("days/9.csv", index=False)
    assert {"7", "007"} <= set(assert_fresh().units)
    os.remove("days/9.csv")
    assert assert_fresh().units.dtype == np.int64


@pytest.mark.parametrize("pattern", ["days/unit={}/rows.parquet", "days/{}.parquet"])
def test_one_path_decides_the_type_of_the_units_that_paths_give(pattern):
    for name, units in [("1", [1]), ("2", [1, 2]), ("02", ["02", "1", "2"])]:
        Path(pattern.format(name)).parent.mkdir(exist_ok=True)
        sales(20).to_parquet(pattern.format(name))
        assert assert_fresh(formula="y ~ day + (1 | unit)").units.tolist() == units


def test_lists_of_folders_stores_and_grids():
    write_days(3)
    mtl.convert(sales(70), "rows.zarr")
    assert assert_fresh(["days", "rows.zarr"]).n_rows == 190
    for names in ("ab", "ba"):
        tables = dict(zip(names, ["rows.zarr", "days/*.parquet"], strict=True))
        assert assert_fresh(tables, "y ~ (1 | unit)").count[names.index("a")] == 70
    mtl.convert(sales(80), "rows.zarr", overwrite=True)
    assert assert_fresh("rows.zarr").n_rows == 80

    values = np.random.default_rng(0).normal(size=(5, 2, 2))
    for year, lat in enumerate([[1, 2], [1, 2], [1, 3]]):
        cells = xr.Dataset({"y": (("t", "lat", "lon"), values + year)}, {"lat": lat, "lon": [7, 8]})
        cells.to_netcdf(f"{year}.nc")
        assert (assert_fresh("*.nc", "y ~ (1 | lat:lon)").grid is None) == (year == 2)


def test_damaged_and_lost_entries_are_made_again():
    write_days(9)
    assert_fresh()
    for number, entry in enumerate(sorted(Path("cache").iterdir())):
        content = entry.read_bytes()
        entry.write_bytes([b"", content[:-9], content[:500] + b"?" + content[501:]][number % 3])
    assert_fresh()


def test_runs_at_once():
    write_days(12)
    filters = [None, None, "day > 9", None, "day > 9"]
    with ThreadPoolExecutor(3) as pool:
        found = list(
            pool.map(lambda w: mtl.summarize("days", FORMULA, where=w, cache="cache"), filters)
        )
    for summaries, where in zip(found, filters, strict=True):
        assert_same(summaries, mtl.summarize("days", FORMULA, where=where))


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_run_keeps_the_files_that_it_finished(opened):
    write_days(12)
    script = (
        "import os, sys, mtl_stream as mtl; mtl.summarize(*sys.argv[1:3], cache=sys.argv[3], "
        "threads=1, progress=lambda done, total: done == 8 and os.kill(os.getpid(), 9))"
    )
    command = [
        sys.executable,
        "-c",
        script,
        Path("days").resolve(),
        FORMULA,
        Path("cache").resolve(),
    ]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == -signal.SIGKILL
    mtl.summarize("days", FORMULA, cache="cache")
    assert len(opened - {"0.parquet"}) in (3, 4)
    assert_fresh()


def test_fits_take_a_cache_or_refuse_it_by_name():
    write_days(5)
    fit = mtl.fit("days", FORMULA, n_subgroups=1, cache="cache")
    assert fit.beta.to_numpy() == pytest.approx(mtl.fit("days", FORMULA, n_subgroups=1).beta)
    assert fit.score("days", cache="cache").rmse == pytest.approx(fit.score("days").rmse)
    sales(20).assign(store=99).to_parquet("new.parquet")
    assert fit.with_units("new.parquet", cache="new").n_units == fit.n_units + 1
    with pytest.raises(mtl.ModelError, match="cache is for the gaussian family"):
        mtl.fit("days", FORMULA, family="poisson", cache="cache")
    with pytest.raises(mtl.MtlError, match="cache needs the rows"):
        fit.score(mtl.summarize("days", FORMULA), cache="cache")


def test_what_cannot_be_cached_is_refused():
    write_days(2)
    mtl.convert(sales(), "rows.zarr")
    for data, options, message in [
        (sales(), {"cache": "cache"}, "A cache needs data given by path"),
        ("days", {"cache": "days"}, "exists and is not a cache"),
        ("days", {"cache": "days/0.parquet"}, "exists and is not a cache"),
        ("rows.zarr", {"cache": "rows.zarr/cache"}, "overlaps the input"),
        ("days", {"cache": "cache", "checkpoint": "c"}, "Leave checkpoint out"),
    ]:
        with pytest.raises(mtl.MtlError, match=message):
            mtl.summarize(data, FORMULA, **options)
    for _ in range(2):
        assert mtl.summarize("days", FORMULA, cache="days/cache").n_rows == 80
