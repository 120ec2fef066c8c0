"""Data that change under a pass, or that are given twice, on a disk and on a web server."""

import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import zarr

import mtl_stream as mtl
from mtl_stream.io import web
from mtl_stream.ipd.supplier import IpdSupplier
from mtl_stream.streaming.passes import Reading
from tests.support.summary_checks import assert_same, sales, write_zarr

FORMULA = "y ~ price + (1 | store)"
ROWS = sales(300).drop(columns="kind").assign(y=lambda rows: 1.0 * (rows.y > 0))


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def once_read(change):
    """Return a `progress` that calls `change` when the first pass has read its last row."""
    pending = [change]
    return lambda done, total: pending.pop()() if pending and done and total in (done, None) else 0


def change_chunk():
    zarr.open_array("rows.zarr/y", mode="r+")[100:200] = 1.0


def folder():
    Path("days").mkdir()
    for day in "ab":
        ROWS.to_csv(f"days/{day}.csv", index=False)
    return "days"


def append():
    ROWS[:3].to_csv("days/b.csv", mode="a", header=False, index=False)


CHANGES = {
    "days/b.csv": (folder, append),
    "rows.zarr/zarr.json": (
        lambda: mtl.convert(ROWS, "rows.zarr"),
        lambda: mtl.convert(ROWS[::-1], "rows.zarr", overwrite=True),
    ),
    "rows.zarr/y/c/1": (lambda: write_zarr(ROWS, Path()), change_chunk),
}


@pytest.mark.parametrize("file", CHANGES)
@pytest.mark.parametrize(
    "read",
    [
        partial(mtl.summarize, formula=FORMULA),
        partial(mtl.summarize, formula=FORMULA, checkpoint="kept"),
        partial(mtl.fit, formula=FORMULA, family="binomial"),
        partial(mtl.convert, path="kept"),
        lambda data, progress: IpdSupplier(data, FORMULA, Reading(progress=progress)),
    ],
    ids=["gaussian", "checkpoint", "glm", "convert", "ipd"],
)
def test_a_change_is_named_and_nothing_is_kept(file, read):
    write, change = CHANGES[file]
    with pytest.raises(mtl.DataError, match=f"{file} changed while it was being read"):
        read(write(), progress=once_read(change))
    assert not Path("kept").exists()


def test_prediction_notices_a_change():
    fit, data = mtl.fit(ROWS, FORMULA, n_subgroups=1), folder()
    for out in (None, "out.csv", "out.zarr"):
        with pytest.raises(mtl.DataError, match=r"b\.csv changed"):
            fit.predict(data, out=out, progress=once_read(append))
    assert os.listdir() == ["days"]


def test_a_change_is_blamed_for_the_error_that_it_causes():
    ROWS.to_parquet("rows.parquet")
    with pytest.raises(mtl.DataError, match=r"rows\.parquet changed"):
        mtl.summarize("rows.parquet", FORMULA, progress=lambda *_: os.truncate("rows.parquet", 9))


def test_what_is_not_read_may_change():
    store = write_zarr(ROWS, Path())
    assert mtl.summarize(store, "w ~ (1 | store)", progress=once_read(change_chunk)).n_rows == 300
    arrive = once_read(lambda: ROWS.to_csv("days/c.csv", index=False))
    fit = mtl.fit([folder()], FORMULA, family="binomial", n_subgroups=1, progress=arrive)
    assert fit.n_rows == 600


def test_a_file_that_is_reached_twice_is_refused():
    folder()
    os.symlink("days/a.csv", "link.csv")
    for data in (
        ["days/a.csv", "./days/a.csv"],
        ["days", "days/a.csv"],
        ["days/*.csv", "days/a*"],
        ["link.csv", "days"],
    ):
        with pytest.raises(mtl.DataError, match=r"a\.csv is in the data twice"):
            mtl.summarize(data, FORMULA)
    os.symlink("a.csv", "days/latest.csv")
    with pytest.raises(mtl.DataError, match=r"latest\.csv is in the data twice, once as .*a\.csv"):
        mtl.convert("days", "rows.zarr")


def test_a_checkpoint_outlives_a_fit_that_fails():
    with pytest.raises(mtl.MtlError):
        mtl.fit(folder(), FORMULA, n_subgroups=31, checkpoint="kept")
    assert len(os.listdir("kept")) == 3
    assert mtl.fit("days", FORMULA, n_subgroups=1, checkpoint="kept").n_rows == 600
    assert not Path("kept").exists()


class Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        self.server.requests += 1
        if self.server.fails(self.server.requests):
            return self.send_error(503)
        return super().send_head()

    def send_header(self, name, value):
        if self.server.dated or name != "Last-Modified":
            super().send_header(name, value)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(web, "PAUSES", (0, 0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as running:
        running.requests, running.fails, running.dated = 0, lambda number: False, True
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01]).start()
        yield running
        running.shutdown()


def date(paths, seconds):
    for path in paths:
        os.utime(path, (seconds, seconds))


def test_a_changed_chunk_on_a_web_server_is_noticed(server):
    url = f"{server.url}/{mtl.convert(ROWS, 'rows.zarr')}"
    date(Path().rglob("*"), 1e9)
    with pytest.raises(mtl.MtlError):
        mtl.fit(url, FORMULA, n_subgroups=31, checkpoint="kept")
    mtl.summarize(url, FORMULA, cache="cache")
    change_chunk()
    date(["rows.zarr/y/c/0"], 1e9 + 1)
    with pytest.raises(mtl.StoreError, match="The data changed since the checkpoint"):
        mtl.summarize(url, FORMULA, checkpoint="kept")
    assert_same(mtl.summarize(url, FORMULA, cache="cache"), mtl.summarize("rows.zarr", FORMULA))

    server.dated = False
    for kind in ("cache", "checkpoint"):
        with pytest.raises(mtl.StoreError, match=f"so a {kind} could not notice a change"):
            mtl.summarize(url, FORMULA, **{kind: kind})


def test_files_and_other_stores_on_a_web_server_are_checked(server):
    store, data = write_zarr(ROWS, Path()), folder()
    date(Path().rglob("*"), 1e9)
    for name, change, file in [(store, change_chunk, "y/c/1"), (f"{data}/b.csv", append, "b.csv")]:
        with pytest.raises(mtl.DataError, match=f"{file} changed"):
            mtl.summarize(f"{server.url}/{name}", FORMULA, progress=once_read(change))


def test_a_passing_failure_of_a_web_server_is_tried_again(server):
    url = f"{server.url}/{mtl.convert(ROWS, 'rows.zarr')}"
    server.fails = lambda number: number % 7 == 1
    assert_same(mtl.summarize(url, FORMULA, threads=1), mtl.summarize(ROWS, FORMULA))
    server.fails = lambda number: True
    with pytest.raises(mtl.DataError, match=r"rows\.zarr: the server answered 503 4 times"):
        mtl.summarize(url, FORMULA)


def test_summaries_hold_nothing_that_depends_on_a_password(server):
    mtl.convert(ROWS, "rows.zarr")
    urls = [server.url.replace("//", f"//me:{word}@") + "/rows.zarr" for word in ("one", "two")]
    first, second = (mtl.summarize(url, FORMULA) for url in urls)
    assert first.origins == second.origins != ()
    first.save("saved.zarr")
    assert not any(word in Path("saved.zarr/zarr.json").read_text() for word in ("127.", "rows.z"))
