"""Which files of a folder, a glob, an archive or a versioned table are read."""

import gzip
import shutil
import zipfile

import deltalake
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.sources.opening import open_source
from tests.support.source_rows import read

ROWS = pd.DataFrame({"k": [1, 1, 2, 2], "y": [0.5, 1.5, 2.5, 3.5]})
PARQUET, CSV = ROWS.to_parquet(), ROWS.to_csv(index=False).encode()
LINES = ROWS.to_json(orient="records", lines=True).encode()
NOTES = {
    "README": CSV,
    "notes.txt": b"Sales, by store.\nExported on 3 May 2024 from the tills.\n",
    "plot.png": b"\x89PNG\0",
    "a.csv.metadata": b"\0\1",
    "empty": b"",
    "k=1_$folder$": b"",
    "out.csv.partial-0123abcd": CSV,
    "_tmp.csv": CSV,
    "_tmp.parquet": PARQUET,
    ".a.parquet": PARQUET,
    "_temporary/0/a.parquet": PARQUET,
}


def fill(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("pattern", ["", "*"])
@pytest.mark.parametrize(
    "files",
    [
        dict.fromkeys(["a.snappy.parquet", "20240101_00001_ab", "b.parquet.gzip", "c.x"], PARQUET),
        {"a.csv": CSV, "000000_0": CSV, "b.out": CSV, "c.dat": CSV, "d.gz": gzip.compress(CSV)},
        {"a.jsonl": LINES, "part-0.json": LINES, "b.json.gz": gzip.compress(LINES)},
        {"_k=1/a.parquet": PARQUET},
    ],
)
def test_all_data_and_no_notes_are_read(files, pattern, tmp_path):
    if pattern and "_k=1/a.parquet" in files:
        pattern = "*/*"
    assert read(fill(tmp_path, files | NOTES) / pattern, ["y"])["y"].sum() == 8 * len(files)


def test_json_and_results_beside_data_are_notes(tmp_path):
    fill(tmp_path, {"a.parquet": PARQUET, "a.json": b'{\n "rows": 4\n}', "b.json": b'{"v": 1}'})
    summaries = mtl.summarize(tmp_path, "y ~ (1 | k)")
    for name in ("summaries.zarr", "summaries"):
        summaries.save(tmp_path / name)
    assert len(read(tmp_path)) == len(read(tmp_path / "*")) == 4


def test_a_glob_may_ask_for_hidden_files(tmp_path):
    fill(tmp_path, {"_a.csv": CSV, "_b.csv": CSV, "c.csv": CSV})
    assert [len(read(tmp_path / pattern)) for pattern in ("_*.csv", "*.csv")] == [8, 4]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.parquet": PARQUET, "b": CSV}, "both CSV and Parquet files, such as b and a.parquet"),
        ({"a.parquet": PARQUET, "b.json": LINES}, "both JSON Lines and Parquet"),
        ({"a.csv": CSV, "b.txt": CSV.replace(b",", b" ")}, "b.txt seems to have one column"),
        ({"a.csv": CSV, "b.txt": CSV.decode().encode("utf-16")}, "b.txt is not UTF-8"),
        ({"a.csv": CSV, "b.orc": b"ORC\0"}, "holds b.orc, which is not"),
        ({"a.csv": CSV, "b.zarr/zarr.json": b"{}"}, "both CSV and Zarr"),
        ({"a.csv": CSV, "a.csv.bak": CSV}, "twice"),
    ],
)
def test_what_may_be_data_is_never_skipped(files, message, tmp_path):
    with pytest.raises(mtl.DataError, match=message):
        read(fill(tmp_path, files))


def test_a_zip_is_read_if_it_holds_one_table(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "rows.zip", "w") as archive:
        archive.mkdir("export")
        for name in ("README.txt", "__MACOSX/._a.csv"):
            archive.writestr(name, "notes")
        archive.writestr("export/a.csv", CSV)
    assert read(path)["y"].equals(ROWS["y"])
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("export/b.csv", CSV)
    with pytest.raises(mtl.DataError, match=r"2 files, among them export/a\.csv and export/b\.csv"):
        read(path)


def test_a_zip_of_a_store_is_a_store(tmp_path):
    store = mtl.convert(ROWS, tmp_path / "a.zarr")
    shutil.make_archive(tmp_path / "zipped" / "a.zarr", "zip", store)
    for data in ("zipped/a.zarr.zip", "zipped"):
        assert read(tmp_path / data)["y"].equals(ROWS["y"])


@pytest.fixture
def delta(tmp_path):
    deltalake.write_deltalake(path := tmp_path / "lake" / "sales", ROWS, partition_by=["k"])
    deltalake.DeltaTable(path).delete("y = 1.5")
    return path


def test_a_delta_table_has_only_its_latest_rows(delta):
    for data in (delta, delta.parent, delta.parent / "*", [delta]):
        got = read(data, ["k", "y"]).sort_values("y")
        assert got.to_numpy().tolist() == [[1, 0.5], [2, 2.5], [2, 3.5]]


def test_a_delta_table_changes_with_its_version(delta):
    before = open_source(delta).snapshot(None).token()
    assert open_source(delta).snapshot(None).token() == before
    deltalake.DeltaTable(delta).delete("k = 2")  # touches no data file
    assert open_source(delta).snapshot(None).token() != before
    assert read(delta)["y"].tolist() == [0.5]


@pytest.mark.parametrize("part", ["k=1", "*", "*/*.parquet", "../*/*/*", "../**/*.parquet"])
def test_parts_of_a_delta_table_are_refused(part, delta):
    with pytest.raises(mtl.DataError, match=r"Delta table .*sales include deleted rows.*where="):
        read(delta.parent / part[3:] if part.startswith("../") else delta / part)


@pytest.mark.parametrize("part", ["", "t", "t/data", "t/data/*.parquet", "*", "*/data/*"])
@pytest.mark.parametrize(
    ("kind", "log"),
    [("Hudi", ".hoodie/hoodie.properties"), ("Iceberg", "metadata/v1.metadata.json")],
)
def test_hudi_and_iceberg_are_refused(kind, log, part, tmp_path):
    fill(tmp_path, {"t/data/a.parquet": PARQUET, f"t/{log}": b"{}"})
    with pytest.raises(mtl.DataError, match=f"{kind} table .*/t include deleted rows"):
        read(tmp_path / part)
