import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support import ROOT
from tests.support.forecasts import drifting
from tests.support.periods import ABSORBED, assert_same_fit, plain, weekly
from tests.support.summary_checks import FORMULA, Blocks, assert_same, sales, write_zarr

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")


class Fatal(Blocks):
    """Rows whose reader logs each part, and is killed once in the middle of the `victim`th."""

    stored = True

    def __init__(self, folder, victim):
        super().__init__(sales(), 90)
        self.folder, self.victim = Path(folder), victim

    def parts(self, roles, n_parts):
        parts = super().parts(roles, n_parts)
        return [partial(self.watch, number, part) for number, part in enumerate(parts)]

    def watch(self, number, part):
        with open(self.folder / "log", "a") as log:
            print(number, os.getpid(), file=log)
        for block in part():
            yield block
            if len(self.log()) >= (self.victim or np.inf) and not (self.folder / "killed").exists():
                (self.folder / "killed").write_text(str(number))
                os.kill(os.getpid(), signal.SIGKILL)

    def log(self):
        return [
            tuple(map(int, line.split())) for line in (self.folder / "log").read_text().splitlines()
        ]


def test_workers_give_the_local_result_even_if_one_is_killed(cluster, tmp_path):
    source, calls = Fatal(tmp_path, victim=5), []
    store = write_zarr(many := sales(400_000), tmp_path, 50_000)
    with distributed.Client(cluster):
        cold = mtl.summarize(store, FORMULA, weights="w")
        found = mtl.summarize(
            source, FORMULA, weights="w", progress=lambda *call: calls.append(call)
        )
    assert_same(cold, mtl.summarize(many, FORMULA, weights="w"))
    assert_same(found, mtl.summarize(sales(), FORMULA, weights="w"))
    numbers, readers = zip(*source.log(), strict=True)
    assert numbers.count(int((tmp_path / "killed").read_text())) >= 2
    assert os.getpid() not in readers
    assert calls[-1] == (8, 8)


def test_an_address_a_checkpoint_and_an_error_from_a_worker(cluster, tmp_path):
    path, address = write_zarr(sales(), tmp_path, 1000), cluster.scheduler_address
    found = mtl.summarize(path, FORMULA, scheduler=address, checkpoint=tmp_path / "c")
    assert_same(found, mtl.summarize(sales(), FORMULA))
    with pytest.raises(mtl.DataError, match=r"'log\(day\)' has an infinite"):
        mtl.summarize(path, "y ~ log(day) + (1 | store)", scheduler=address, progress=max)


def test_further_factors_on_workers(cluster, tmp_path, monkeypatch):
    rows, formula = weekly().sort_values("week"), ABSORBED + " + (1 | site)"
    path, expected = write_zarr(rows.drop(columns="g"), tmp_path), plain(rows, formula)
    with distributed.Client(cluster):
        assert_same_fit(plain(path, formula), expected)
        monkeypatch.setattr("mtl_stream.suppliers.cell_room", lambda: 1000)
        assert_same_fit(spilled := plain(path, formula), expected)
        lazy = expected.predict(dd.from_pandas(rows.reset_index(), 2)).compute()
    assert spilled.n_passes == 2
    np.testing.assert_allclose(lazy, expected.predict(rows))


def test_a_pass_starts_again_without_a_failure_on_the_workers(cluster, tmp_path):
    rows, formula = weekly(), ABSORBED
    with distributed.Client(cluster) as client:
        summaries = mtl.summarize(write_zarr(rows.drop(columns="g"), tmp_path), formula)
        assert "ManyLevelsError" not in str(client.get_worker_logs())
    assert summaries.formula == formula + " + absorbed(factor(week))"
    assert summaries.n_rows == len(rows)


def test_a_time_on_workers(cluster, tmp_path):
    rows = (drawn := drifting(0, n_units=20, n_periods=20)).data
    path, options = write_zarr(rows, tmp_path, 100), {"time": "time", "n_subgroups": 1}
    expected = mtl.fit(rows, drawn.formula, **options).predict(rows)
    with distributed.Client(cluster):
        found = mtl.fit(path, drawn.formula, **options).predict(path)
    np.testing.assert_allclose(found, expected, atol=1e-6)


def test_prediction_on_workers_and_from_data_that_they_hold(cluster, tmp_path):
    rows = sales().reset_index(drop=True)
    fit, path = mtl.fit(rows, FORMULA, n_subgroups=1), write_zarr(rows, tmp_path, 1000)
    local = fit.predict(rows).to_numpy()
    with distributed.Client(cluster):
        held = dd.from_pandas(rows, 3).persist()
        fit.predict(held, out=tmp_path / "out.parquet")
        written = pd.read_parquet(tmp_path / "out.parquet")["prediction"]
        for found in (fit.predict(path), fit.predict(held).compute(), written):
            np.testing.assert_allclose(found, local, rtol=1e-12)


def test_a_killed_pass_resumes(tmp_path):
    path, checkpoint = tmp_path, tmp_path / "checkpoint"
    script = (
        "import sys; from tests.streaming.test_cluster import *; "
        "mtl.summarize(Fatal(sys.argv[1], 9), FORMULA, checkpoint=sys.argv[2], threads=1)"
    )
    command = [sys.executable, "-c", script, path, checkpoint]
    assert subprocess.run(command, cwd=ROOT, check=False).returncode == -signal.SIGKILL
    source = Fatal(path, victim=None)
    finished = {number for number, _ in source.log()} - {int((path / "killed").read_text())}
    assert len(finished) >= 2
    damaged = finished.pop()
    entry = next(checkpoint.glob(f"*-16-{damaged}"))
    entry.write_bytes(entry.read_bytes()[:-100])

    with pytest.raises(mtl.StoreError, match="The model changed"):
        mtl.summarize(source, FORMULA, where="day > 1", checkpoint=checkpoint)
    resumed = mtl.summarize(source, FORMULA, checkpoint=checkpoint, threads=2)
    assert_same(resumed, mtl.summarize(sales(), FORMULA))
    assert {number for number, pid in source.log() if pid == os.getpid()} == set(
        range(16)
    ) - finished
    assert not checkpoint.exists()


def test_a_checkpoint_notices_new_data_and_keeps_to_its_own_folder(tmp_path):
    frame, checkpoint = sales(), tmp_path / "checkpoint"
    frame.assign(price=0.0).to_parquet(tmp_path / "rows.parquet")
    with pytest.raises(mtl.DataError, match="infinite"):
        mtl.summarize(tmp_path / "rows.parquet", FORMULA, checkpoint=checkpoint)
    frame.to_parquet(tmp_path / "rows.parquet")
    for data, path, message in [
        (tmp_path / "rows.parquet", checkpoint, "The data changed"),
        (tmp_path / "rows.parquet", tmp_path, "is not a checkpoint"),
        (Blocks(frame), checkpoint, "needs data given by path"),
    ]:
        with pytest.raises(mtl.StoreError, match=message):
            mtl.summarize(data, FORMULA, checkpoint=path)


def test_a_checkpoint_at_a_url_with_parts_that_have_no_rows(tmp_path):
    source, where, url = Fatal(tmp_path, victim=None), "day > 20", f"memory://{tmp_path.name}/c"
    source.frames = [sales().query(part) for part in ("day < 3", "day == 4", "day > 4")]

    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        mtl.summarize(source, FORMULA, where=where, checkpoint=url, threads=1, progress=interrupt)
    resumed = mtl.summarize(source, FORMULA, where=where, checkpoint=url)
    assert_same(resumed, mtl.summarize(sales().query(where), FORMULA))
    assert source.reads == 3
    assert not fsspec.filesystem("memory").find(url)


def test_a_cache_on_workers(cluster, tmp_path):
    options = {"cache": tmp_path / "cache", "scheduler": cluster.scheduler_address}
    for days in (range(6), [2]):
        for day in days:
            sales(50 * len(days) + day).to_parquet(tmp_path / f"{day}.parquet")
        found = mtl.summarize(tmp_path / "*.parquet", FORMULA, progress=max, **options)
        assert_same(found, mtl.summarize(tmp_path / "*.parquet", FORMULA))


def test_progress_inside_tasks_that_fill_every_thread(cluster, tmp_path):
    sales().to_parquet(file := tmp_path / "rows.parquet")
    with distributed.Client(cluster) as client:
        tasks = [
            client.submit(mtl.summarize, file, FORMULA, progress=max, workers=[worker], pure=False)
            for worker in client.nthreads()
        ]
        assert [task.result(timeout=120).n_rows for task in tasks] == [3000, 3000]
