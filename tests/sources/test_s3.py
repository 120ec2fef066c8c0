"""Object stores, on an S3-compatible server that the tests start on loopback."""

import json
import logging
import pickle
import traceback
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pytest
import xarray as xr

import mtl_stream as mtl
from mtl_stream.cli import commands
from mtl_stream.cli.parser import build_parser
from mtl_stream.datasets import simulate
from mtl_stream.io import lock
from mtl_stream.io.location import locate
from mtl_stream.sources.base import Opening
from mtl_stream.sources.opening import open_source
from tests.support.source_rows import assert_same, read

pytest.importorskip("s3fs")
moto_server = pytest.importorskip("moto.server")

TRUTH = simulate(n_units=6, rows_per_unit=40, n_subgroups=2, p=1, q=1)
SECRET = "dummy-secret-4711"


@pytest.fixture(scope="module")
def options():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        options = {"key": "dummy-key", "secret": SECRET, "endpoint_url": endpoint}
        fsspec.filesystem("s3", **options).mkdir("rows")
        yield options
        server.stop()


@pytest.mark.parametrize("name", ["a.csv.gz", "a.parquet", "hive", "a.nc", "xarray.zarr", "a.zarr"])
def test_s3_gives_the_local_result(name, options, tmp_path, caplog):
    frame, local, url = TRUTH.data, tmp_path / name, f"s3://rows/{name}"
    dataset = xr.Dataset({column: ("row", frame[column].to_numpy()) for column in frame})
    {
        "a.csv.gz": lambda: frame.to_csv(local, index=False),
        "a.parquet": lambda: frame.to_parquet(local),
        "hive": lambda: frame.to_parquet(local, partition_cols=["unit"]),
        "a.nc": lambda: dataset.to_netcdf(local),
        "xarray.zarr": lambda: dataset.chunk(100).to_zarr(local, zarr_format=2),
        "a.zarr": lambda: mtl.convert(frame, url, storage_options=options),
    }[name]()
    if local.exists():
        fsspec.filesystem("s3", **options).put(str(local), url, recursive=True)
    with caplog.at_level(logging.INFO):
        assert_same(read(url, frame.columns, ids=["unit"], storage_options=options), frame)
        remote = mtl.summarize(url, TRUTH.formula, storage_options=options)
    assert remote.cross == pytest.approx(mtl.summarize(frame, TRUTH.formula).cross, rel=1e-9)

    source = open_source(url, Opening(storage_options=options))
    [part] = pickle.loads(pickle.dumps(source.parts({"y": "value"}, 1)))
    assert sum(len(block["y"]) for block in part()) == len(frame)
    source.snapshot(None, lasting=True).check()
    assert SECRET not in caplog.text + repr(part)


def test_a_lost_object_is_named_and_secrets_are_not(options):
    mtl.convert(TRUTH.data, "s3://rows/lost.zarr", storage_options=options)
    fs = fsspec.filesystem("s3", **options)
    assert not any(SECRET.encode() in fs.cat_file(path) for path in fs.find("rows/lost.zarr"))
    fs.rm_file("rows/lost.zarr/y/c/0")
    for url, message in [
        ("s3://rows/lost.zarr", "lost.zarr/y/c/0 is absent"),
        (f"s3://rows/none.csv?token={SECRET}", "s3://rows/none.csv"),
        ("s3://no-such-bucket/a.csv", "s3://no-such-bucket/a.csv"),
    ]:
        with pytest.raises(mtl.MtlError, match=message) as caught:
            read(url, storage_options=options)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_results_and_their_errors_hold_no_secret(options, tmp_path):
    fs, remote = fsspec.filesystem("s3", **options), {"storage_options": options}
    fs.pipe_file("rows/kept/rows.csv", TRUTH.data.to_csv(index=False).encode())

    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    rows = "s3://rows/kept/rows.csv"
    with pytest.raises(KeyboardInterrupt):
        mtl.summarize(rows, TRUTH.formula, checkpoint=tmp_path / "c", progress=interrupt, **remote)
    summaries = mtl.summarize(rows, TRUTH.formula, **remote)
    summaries.save("s3://rows/kept/summaries.zarr", **remote)
    fit = mtl.fuse(mtl.load("s3://rows/kept/summaries.zarr", **remote), n_subgroups=1)
    fit.save(tmp_path / "fit.zarr", **remote)
    fit.report("s3://rows/kept/report.html", plots=False, **remote)
    fit.predict(rows, out=tmp_path / "predicted.zarr", **remote)
    saved = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(
        b"dummy-" in content for content in [*saved, *fs.cat(fs.find("rows/kept")).values()]
    )

    for call in (summaries.save, mtl.load):
        with pytest.raises(mtl.StoreError, match=r"s3://rows/a\.zarr") as caught:
            call(f"s3://dummy-key:{SECRET}@rows/a.zarr", **remote)
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_a_destination_is_no_pattern(options):
    fs, remote = fsspec.filesystem("s3", **options), {"storage_options": options}
    others = dict.fromkeys(["rows/raw/run1.zarr/a", "rows/raw/out1.csv"], b"mine")
    fs.pipe(others)
    summaries = mtl.summarize(TRUTH.data, TRUTH.formula)
    for _ in range(2):
        summaries.save("s3://rows/raw/run[1].zarr", overwrite=True, **remote)
    mtl.convert(TRUTH.data[["y"]], "s3://rows/raw/*", **remote)
    mtl.fuse(summaries, n_subgroups=1).export("s3://rows/raw/out[1].csv", **remote)
    assert {path: fs.cat_file(path) for path in others} == others
    names = {path.split("/")[2] for path in fs.find("rows/raw")}
    assert names == {"run1.zarr", "out1.csv", "run[1].zarr", "*", "out[1].csv"}
    assert mtl.load("s3://rows/raw/run[1].zarr", **remote).n_rows == 240


def test_folder_markers_and_a_cache(options):
    fs, remote = fsspec.filesystem("s3", **options), {"storage_options": options}
    for marker in ("days/", "days/old/", "days/old_$folder$", "total/", "cache/"):
        fs.call_s3("put_object", Bucket="rows", Key=f"marked/{marker}")
    days = {f"rows/marked/days/{day}.parquet": TRUTH.data[day::8] for day in range(8)}
    fs.pipe({path: rows.to_parquet() for path, rows in days.items()})
    assert locate("s3://rows/marked/days", options).files().keys() == days.keys()

    def update():
        cache = "s3://rows/marked/cache"
        return mtl.summarize("s3://rows/marked/days", TRUTH.formula, cache=cache, **remote)

    update().save("s3://rows/marked/total", **remote)
    fs.call_s3("put_object", Bucket="rows", Key="marked/total/mean/")
    fs.pipe_file("rows/marked/days/3.parquet", TRUTH.data[:7].to_parquet())
    update().save("s3://rows/marked/total", overwrite=True, **remote)
    assert mtl.load("s3://rows/marked/total", **remote).n_rows == 217


def test_two_merges_at_once_lose_no_day(options, tmp_path):
    total, flags = "s3://rows/total.zarr", ["--overwrite", "--storage-options", json.dumps(options)]
    for day, path in enumerate([total, tmp_path / "1", tmp_path / "2"]):
        mtl.summarize(TRUTH.data[day::3], TRUTH.formula).save(path, storage_options=options)
    merges = [["merge", total, str(tmp_path / day), "-o", total, *flags] for day in "12"]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(commands.merge, map(build_parser().parse_args, merges)))
    assert mtl.load(total, storage_options=options).n_rows == 240


def test_the_lock_of_a_killed_process_expires(options, monkeypatch):
    fs = fsspec.filesystem("s3", **options)
    fs.pipe_file("rows/.out.csv.mtl-lock/killed", b"")
    monkeypatch.setattr(lock, "LEASE_SECONDS", -1)
    with lock.locked(locate("s3://rows/out.csv", options)):
        assert not fs.exists("rows/.out.csv.mtl-lock/killed")
    assert not fs.find("rows/.out.csv.mtl-lock")


def test_a_first_save_that_is_cut_short_does_not_block_the_next(options, monkeypatch):
    summaries, url = mtl.summarize(TRUTH.data, TRUTH.formula), "s3://rows/cut.zarr"
    fs = locate(url, options).fs
    copy = fs.cp_file
    with monkeypatch.context() as patch:
        patch.setattr(fs, "cp_file", lambda old, new: copy(old + "?" * ("mean" in old), new))
        with pytest.raises(mtl.StoreError):
            summaries.save(url, storage_options=options)
    assert fs.find("rows/cut.zarr")
    summaries.save(url, storage_options=options)
    assert mtl.load(url, storage_options=options).n_rows == 240
