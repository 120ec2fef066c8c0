"""Object stores, on an S3-compatible server that the tests start on loopback."""

import logging
import pickle
import traceback

import fsspec
import pytest
import xarray as xr

import mtl_stream as mtl
from mtl_stream.datasets import simulate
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
    assert source.fingerprint() == open_source(url, Opening(storage_options=options)).fingerprint()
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
