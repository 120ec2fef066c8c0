"""Further factors from every kind of source, kept between calls, and on disk."""

import errno
import io
import tempfile
from types import SimpleNamespace

import dask.dataframe as dd
import pandas as pd
import polars as pl
import pytest

import mtl_stream as mtl
from tests.support.periods import (
    ABSORBED,
    CROSSED,
    assert_same_fit,
    dated,
    plain,
    weekly,
)
from tests.support.summary_checks import Blocks

ROWS = weekly()
both = pytest.mark.parametrize("formula", [ABSORBED, CROSSED], ids=["absorbed", "crossed"])


@pytest.fixture
def files(tmp_path):
    """Seven files of ten weeks, so that only all together have too many levels for columns."""
    (folder := tmp_path / "files").mkdir()
    for number, part in ROWS.groupby(ROWS.week // 10):
        part.to_parquet(folder / f"{number}.parquet")
    return folder


@pytest.fixture
def cramped(monkeypatch, tmp_path):
    """Leave no memory for cells, and return the folder of temporary files."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("mtl_stream.suppliers.cell_room", lambda: 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@both
def test_every_source_and_order_gives_one_fit(formula, tmp_path):
    rows = dated(ROWS)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    rows.to_parquet(tmp_path / "rows.parquet")
    expected = plain(rows, formula)
    for source in (
        tmp_path / "rows.csv",
        tmp_path / "rows.parquet",
        mtl.convert(rows, tmp_path / "rows.zarr"),
        rows.set_index(["u", "week"])[["x", "y", "z"]].to_xarray().chunk(week=20),
        pl.from_pandas(rows),
        dd.from_pandas(rows, 3),
        Blocks(rows.sort_values("week"), 200),
        rows.sample(frac=1, random_state=0),
    ):
        assert_same_fit(fit := plain(source, formula, threads=2), expected)
        assert fit.n_passes == 1


@both
def test_a_row_without_a_level_is_dropped_and_counted(formula):
    rows = ROWS.assign(week=ROWS.week.mask(ROWS.index % 40 == 0), y=ROWS.y.mask(ROWS.week == 3))
    assert_same_fit(fit := plain(rows, formula), plain(rows.dropna(), formula))
    assert fit.dropped.set_index("column").rows.to_dict() == {"week": 42, "y": 24}
    assert 3 not in fit.effects("week").index


@both
def test_a_cache_serves_files_that_outgrow_their_columns(formula, files, tmp_path, monkeypatch):
    last = (files / "6.parquet").rename(tmp_path / "6.parquet")
    plain(files, formula, cache=tmp_path / "cache")
    last.rename(files / "6.parquet")
    expected = plain(ROWS, formula)
    assert_same_fit(plain(files, formula, cache=tmp_path / "cache"), expected)
    monkeypatch.setattr("mtl_stream.streaming.summarize.accumulate", lambda *_: pytest.fail("read"))
    assert_same_fit(plain(files, formula, cache=tmp_path / "cache"), expected)


@both
def test_a_checkpoint_outlives_a_failed_fit(formula, files, tmp_path, monkeypatch):
    expected, checkpoint = plain(ROWS, formula), tmp_path / "checkpoint"
    with pytest.raises(mtl.MtlError, match="labels"):
        mtl.fit(files, formula, checkpoint=checkpoint, labels={0: 0})
    assert checkpoint.exists()
    assert_same_fit(plain(files, formula, checkpoint=checkpoint), expected)
    assert not checkpoint.exists()


@both
@pytest.mark.parametrize("checkpoint", [None, "checkpoint"])
def test_cells_go_to_disk_in_a_second_pass(formula, checkpoint, files, cramped, tmp_path):
    options = {"weights": "w", "where": "z > -1", "clustered": "site"}
    expected = plain(mtl.summarize(ROWS, formula, **options))
    fit = plain(files, formula, checkpoint=checkpoint and tmp_path / checkpoint, **options)
    pd.testing.assert_frame_equal(fit.coef_table(), expected.coef_table(), rtol=1e-5)
    assert fit.n_passes == 2
    assert not list(cramped.iterdir())


def test_a_disk_that_is_too_small_is_refused(cramped, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda folder: SimpleNamespace(free=10))
    with pytest.raises(mtl.LimitError, match="Set TMPDIR"):
        plain(ROWS, CROSSED)


def test_a_disk_that_fills_is_named(cramped, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", lambda **options: Full())
    with pytest.raises(mtl.StoreError, match=r"No space left on device\. Set TMPDIR"):
        plain(ROWS, CROSSED)


def test_summaries_whose_cells_outgrow_memory_are_refused(monkeypatch):
    monkeypatch.setattr("mtl_stream.memory.free_memory", lambda: 2e7)
    with pytest.raises(mtl.LimitError, match="pairs of a unit and a level"):
        mtl.summarize(weekly(600, 3000), CROSSED, threads=1)


@both
def test_wild_rows_are_dropped(formula):
    wild = ROWS.index % 500 == 5
    fit = mtl.fit(ROWS.assign(y=ROWS.y.mask(wild, -9999)), formula)
    assert (fit.n_dropped, fit.n_passes) == (4, 2)
    pd.testing.assert_series_equal(fit.beta, mtl.fit(ROWS[~wild], formula).beta, atol=1e-3)
