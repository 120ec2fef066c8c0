"""Tables behind URLs, on servers that the tests start on loopback."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import deltalake
import fsspec
import numpy as np
import pandas as pd
import pytest
from moto.server import ThreadedMotoServer

import mtl_stream as mtl
from mtl_stream.sources import csv_file
from tests.support.source_rows import assert_same, read

ROWS = pd.DataFrame({"k": np.arange(400) % 4, "y": np.arange(400) / 4})
WRITERS = {
    **dict.fromkeys(["csv", "csv.gz", "csv.zip", "txt"], partial(ROWS.to_csv, index=False)),
    "parquet": ROWS.to_parquet,
    "feather": ROWS.to_feather,
    "jsonl": partial(ROWS.to_json, orient="records", lines=True),
    "xlsx": partial(ROWS.to_excel, index=False),
    "dta": partial(ROWS.to_stata, write_index=False),
}


class Plain(SimpleHTTPRequestHandler):
    """Ignores `Range`, and under `?unsized` does not say how long a file is."""

    def send_header(self, keyword, value):
        if keyword != "Content-Length" or "unsized" not in self.path:
            super().send_header(keyword, value)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    for ending, write in WRITERS.items():
        write(folder / f"a.{ending}")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Plain, directory=folder)) as server:
        server.handle_error = lambda *_: None  # a reader may hang up early
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("ending", [*WRITERS, "csv?unsized"])
def test_a_server_without_ranges(ending, site, monkeypatch):
    monkeypatch.setattr(csv_file, "_LEAST_PART_BYTES", 512)
    assert_same(read(f"{site[1]}/a.{ending}"), ROWS)


@pytest.fixture(scope="module")
def s3():
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "dummy-key", "secret": "dummy-secret", "endpoint_url": endpoint}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("NO_PROXY", "127.0.0.1")
        (fs := fsspec.filesystem("s3", **options)).mkdir("tables")
        yield fs, partial(read, storage_options=options)
    server.stop()


@pytest.mark.parametrize("ending", ["feather", "jsonl", "xlsx", "dta"])
def test_a_folder_on_s3(ending, site, s3):
    for unit in "ab":
        s3[0].put_file(site[0] / f"a.{ending}", f"tables/{ending}/{unit}.{ending}")
    expected = pd.concat([ROWS.assign(unit="a"), ROWS.assign(unit="b")])
    assert_same(s3[1](f"s3://tables/{ending}", ["k", "y", "unit"]), expected)


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/*/*", "/**", "/*/"])
def test_folder_markers_on_s3(pattern, s3):
    fs, read_s3 = s3
    for key in ("marked/", "marked/d=1/", "marked/d=2/", "marked/d=1_$folder$"):
        fs.call_s3("put_object", Bucket="tables", Key=key, Body=b"")
    fs.pipe_file("tables/marked/d=1/000_0", ROWS.to_parquet())
    assert_same(read_s3(f"s3://tables/marked{pattern}"), ROWS.assign(d=1))


def test_a_delta_table_on_s3(s3, tmp_path):
    fs, read_s3 = s3
    deltalake.write_deltalake(tmp_path, ROWS, partition_by=["k"])
    deltalake.DeltaTable(tmp_path).delete("y >= 50")
    fs.put(f"{tmp_path}/", "tables/lake/t", recursive=True)
    for url in ("s3://tables/lake/t", "s3://tables/lake"):
        assert_same(read_s3(url).sort_values("y"), ROWS[:200])
    for url in ("s3://tables/lake/t/k=1", "s3://tables/lake/*/*/*.parquet"):
        with pytest.raises(mtl.DataError, match="deleted rows"):
            read_s3(url)
