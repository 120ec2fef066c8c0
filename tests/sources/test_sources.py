"""Every kind of input gives the rows that were put in, and so the same fit."""

import pickle
import subprocess
import sys
import uuid
from decimal import Decimal

import dask.array as da
import dask.dataframe as dd
import deltalake
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from hypothesis import given
from hypothesis import strategies as st

import mtl_stream as mtl
from mtl_stream.datasets import simulate
from mtl_stream.sources.base import Opening
from mtl_stream.sources.opening import open_source
from tests.support.source_rows import assert_same, cells, read

TRUTH = simulate(n_units=12, rows_per_unit=50, n_subgroups=2, p=2, q=2, psi=0.05, seed=1)
FRAME = TRUTH.data.assign(season=np.tile(["wet", "dry", "NA"], 200))
FRAME.loc[[3, 77], "x1"] = np.nan
FORMULA = "y ~ x1 + x2 + season + (0 + z1 + z2 | unit)"
DATASET = xr.Dataset({name: ("row", FRAME[name].to_numpy()) for name in FRAME})
UNITS = {unit: rows.drop(columns="unit") for unit, rows in FRAME.groupby("unit")}


def written(name, write):
    def make(folder):
        write(folder / name)
        return folder / name

    return make


def csv(name, **options):
    return written(name, lambda path: FRAME.to_csv(path, index=False, **options))


def store(**options):
    options |= {"consolidated": False, "write_empty_chunks": True}  # unit 0 fills whole chunks
    return written("a.zarr", lambda path: DATASET.to_zarr(path, **options))


def files(suffix, write):
    def make(folder):
        for unit, rows in UNITS.items():
            write(rows, folder / f"{unit}.{suffix}", index=False)
        (folder / "README.md").write_text("notes")
        (folder / "_SUCCESS").touch()
        return folder

    return make


def parquet_glob(folder):
    for start in range(0, 600, 50):
        FRAME[start : start + 50].to_parquet(folder / f"part-{start}.parquet")
    return f"{folder}/part-*.parquet"


def zstd_csv(path):
    with pa.output_stream(path, compression="zstd") as stream:
        stream.write(FRAME.to_csv(index=False).encode())


def unknown_sizes(_):
    keep = da.ones(600, chunks=170) > 0
    return {name: da.from_array(FRAME[name].to_numpy(), chunks=170)[keep] for name in FRAME}


def arrow_dataset(folder):
    FRAME.to_parquet(folder / "a.parquet")
    return pyarrow.dataset.dataset(folder)


SOURCES = {
    "pandas index": lambda _: FRAME.set_index("unit"),
    "pandas nullable": lambda _: FRAME.convert_dtypes(),
    "pandas arrow": lambda _: FRAME.convert_dtypes(dtype_backend="pyarrow"),
    "pandas category": lambda _: FRAME.astype({"season": "category", "unit": "category"}),
    "polars": lambda _: pl.from_pandas(FRAME),
    "polars category": lambda _: pl.from_pandas(FRAME).cast({"season": pl.Categorical}),
    "polars lazy": lambda _: pl.from_pandas(FRAME).lazy().filter(pl.col("unit") >= 0),
    "arrow": lambda _: pa.Table.from_batches(pa.table(FRAME).to_batches(99)),
    "arrow dataset": arrow_dataset,
    "dask frame": lambda _: dd.from_pandas(FRAME, npartitions=4).query("unit >= 0"),
    "dask arrays": unknown_sizes,
    "numpy arrays": lambda _: {name: FRAME[name].to_numpy() for name in FRAME},
    "records": lambda _: FRAME.to_records(index=False),
    "xarray": lambda _: DATASET,
    "xarray dask": lambda _: DATASET.chunk(row=250).assign(y=DATASET.y.chunk(row=70)),
    "frame for each unit": lambda _: UNITS,
    "list of frames": lambda _: [FRAME[:111], pl.from_pandas(FRAME[111:])],
    "zarr 2": store(zarr_format=2, encoding={"y": {"chunks": 70}, "unit": {"chunks": 50}}),
    "zarr 3": store(zarr_format=3, encoding={"y": {"chunks": 70}, "unit": {"chunks": 20}}),
    "zarr shards": store(encoding={n: {"chunks": (50,), "shards": (200,)} for n in FRAME}),
    "zarr gzip": store(encoding={"y": {"compressors": zarr.codecs.GzipCodec()}}),
    "our store": written("a.zarr", lambda path: mtl.convert(FRAME, path)),
    "netcdf 4": written("a.nc", lambda path: DATASET.to_netcdf(path, engine="h5netcdf")),
    "netcdf 3": written("a.nc", lambda path: DATASET.to_netcdf(path, engine="scipy")),
    "parquet": written("a.parquet", lambda path: FRAME.to_parquet(path, row_group_size=130)),
    "parquet glob": parquet_glob,
    "hive": written("a", lambda path: FRAME.to_parquet(path, partition_cols=["unit"])),
    "parquet for each unit": files("parquet", pd.DataFrame.to_parquet),
    "csv for each unit": files("csv", pd.DataFrame.to_csv),
    "feather": written("a.feather", lambda path: FRAME.to_feather(path, chunksize=130)),
    "arrow stream": written("a.arrow", lambda path: pl.from_pandas(FRAME).write_ipc_stream(path)),
    "feather for each unit": files("arrow", lambda rows, path, index: rows.to_feather(path)),
    "json lines": written("a.jsonl", lambda path: pl.from_pandas(FRAME).write_ndjson(path)),
    "stata": written("a.dta", lambda path: FRAME.to_stata(path, write_index=False, version=118)),
    "delta": written("a", lambda path: deltalake.write_deltalake(path, FRAME)),
    "csv": csv("a.csv"),
    "tsv": csv("a.tsv", sep="\t"),
    "european csv": csv("a.csv", sep=";", decimal=",", encoding="utf-8-sig"),
    "csv zst": written("a.csv.zst", zstd_csv),
    **{f"csv {ending}": csv(f"a.csv.{ending}") for ending in ("gz", "bz2", "xz", "zip")},
}


@pytest.fixture(scope="module")
def reference():
    fit = mtl.fit(FRAME, FORMULA, n_subgroups=1)
    assert fit.beta[["x1", "x2"]].to_numpy() == pytest.approx(TRUTH.beta, abs=0.2)
    return fit


@pytest.mark.parametrize("name", SOURCES)
def test_every_source_gives_the_same_rows_and_fit(name, tmp_path, reference):
    data = SOURCES[name](tmp_path)
    assert_same(read(data, FRAME.columns, ids=["unit"]), FRAME)
    fit = mtl.fit(data, FORMULA, n_subgroups=1)
    pd.testing.assert_series_equal(fit.beta, reference.beta, rtol=1e-9)
    pd.testing.assert_frame_equal(fit.unit_coefs, reference.unit_coefs, rtol=1e-7)


@pytest.mark.parametrize(
    "name",
    [
        "zarr shards",
        "our store",
        "netcdf 4",
        "hive",
        "csv gz",
        "feather",
        "json lines",
        "stata",
        "delta",
    ],
)
def test_parts_travel_and_sources_convert(name, tmp_path):
    source = open_source(SOURCES[name](tmp_path))
    parts = pickle.loads(pickle.dumps(source.parts({"y": "value"}, 2)))
    y = np.concatenate([block["y"].copy() for part in parts for block in part()])
    assert y.tolist() == FRAME["y"].tolist()
    assert_same(read(mtl.convert(source, tmp_path / "copy.zarr")), FRAME)


BIG = [2**63 - 1, 2**53 + 1, None, 2**53]


@pytest.mark.parametrize("form", ["pandas", "polars", "parquet", "csv", "store", "csv store"])
def test_ids_keep_their_identity(form, tmp_path):
    frame = pd.DataFrame(
        {
            "big": pd.array(BIG, "Int64"),
            "code": ["101", "0101", None, "1001"],
            "country": ["NA", "null", None, "DE"],
            "y": 1.5,
        }
    )
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    data = {
        "pandas": lambda: frame,
        "polars": lambda: pl.from_pandas(frame),
        "parquet": lambda: tmp_path / "a.parquet",
        "csv": lambda: tmp_path / "a.csv",
        "store": lambda: mtl.convert(frame, tmp_path / "a.zarr"),
        "csv store": lambda: mtl.convert(tmp_path / "a.csv", tmp_path / "a.zarr"),
    }[form]()
    assert_same(read(data, ids=["big", "code", "country"]), frame)
    assert read(data, ["big"])["big"].dtype == float


@given(st.lists(st.lists(st.none() | st.sampled_from("abcde"), min_size=1), min_size=1, max_size=6))
def test_text_keeps_its_values_as_levels_come_and_go(blocks):
    table = pa.table({"t": pa.chunked_array(blocks, pa.string())})
    assert cells(read(table)["t"]) == table["t"].to_pylist()


def test_unusual_column_types():
    frame = pd.DataFrame(
        {
            "zoned": pd.to_datetime(["2020-01-01T01:00+01:00", None]),
            "duration": pd.to_timedelta(["90s", None]),
            "decimal": [Decimal("1.5"), None],
            "flag": [True, None],
            "uuid": [uuid.UUID(int=1), None],
            "band": pd.cut([1, 9], [0, 5]),
            "month": pd.PeriodIndex(["2020-01", None], freq="M"),
            7: np.array([0.5, np.nan], np.float16),
        }
    )
    got = read(frame)
    assert got.iloc[1].isna().all()
    first = [pd.Timestamp("2020-01-01"), 90, 1.5, 1, str(uuid.UUID(int=1)), "(0, 5]", "2020-01"]
    assert got.iloc[0].tolist() == [*first, 0.5]


def test_hive_keys_keep_their_spelling_and_may_be_missing(tmp_path):
    for folder in ["code=0101", "code=101", "code=__HIVE_DEFAULT_PARTITION__"]:
        (tmp_path / folder / "city=S%C3%A3o%20Paulo").mkdir(parents=True)
        pq.write_table(pa.table({"y": [1.0]}), tmp_path / folder / "city=S%C3%A3o%20Paulo/00_0")
    got = read(tmp_path, ids=["code"])
    assert set(cells(got["code"])) == {"0101", "101", None}
    assert set(got["city"]) == {"São Paulo"}
    assert set(cells(read(tmp_path, ["code"])["code"])) == {101.0, None}


def test_ids_agree_across_files(tmp_path):
    (tmp_path / "a.csv").write_text("site,y\n1001,1\n")
    (tmp_path / "b.csv").write_text("y;site\n2;0101\n")
    assert read(tmp_path, ids=["site"])["site"].tolist() == ["1001", "0101"]


def test_a_file_for_namibia_alone_keeps_its_country(tmp_path):
    (tmp_path / "namibia.csv").write_text("country,y\nNA,1\n")
    (tmp_path / "zambia.csv").write_text("country,y\nZM,1\n")
    for data in (tmp_path, mtl.convert(tmp_path, tmp_path / "_all.zarr")):
        assert read(data)["country"].tolist() == ["NA", "ZM"]


def test_only_the_columns_asked_for_are_read(tmp_path):
    table = pa.table({"y": [1.0], "nested": [[1, 2]]})
    pq.write_table(table, tmp_path / "a.parquet")
    for data in (table, tmp_path / "a.parquet", table.to_pandas(), pl.from_arrow(table)):
        assert read(data, ["y"])["y"].tolist() == [1.0]
        with pytest.raises(mtl.DataError, match="'nested' holds"):
            read(data)


def test_the_snapshot_follows_the_files(tmp_path):
    (tmp_path / "a.csv").write_text("y,x\n1,2\n")
    before = open_source(tmp_path).snapshot(None).token()
    assert open_source(tmp_path).snapshot(None).token() == before
    (tmp_path / "b.csv").write_text("y,x\n1,2\n")
    assert open_source(tmp_path).snapshot(None).token() != before


def test_keys_name_the_units_of_globs(tmp_path):
    for unit in "ab":
        (tmp_path / unit).mkdir()
        for day in "12":
            (tmp_path / unit / f"{day}.csv").write_text("y,x\n1,2\n")
    data = {unit: str(tmp_path / unit / "*.csv") for unit in "ab"}
    assert read(data, ["unit", "y"])["unit"].tolist() == ["a", "a", "b", "b"]


def test_a_lost_file_behind_dask_data_is_named(tmp_path):
    import dask.dataframe as dd

    pd.DataFrame({"y": [1.0, 2.0], "unit": [1, 2]}).to_csv(tmp_path / "gone.csv")
    lazy = dd.read_csv(tmp_path / "gone.csv")
    (tmp_path / "gone.csv").unlink()
    with pytest.raises(mtl.DataError, match=r"gone\.csv"):
        mtl.summarize(lazy, "y ~ (1 | unit)")


@pytest.mark.parametrize(
    ("contents", "path", "message"),
    [
        ({"sales.csv": "y,x\n1,2"}, "sale.csv", "does not exist. Did you mean 'sales.csv'"),
        ({}, "*.csv", "No file matches"),
        ({}, "", "holds no table"),
        ({"a.csv": "y,x\n1,2", "a.parquet": ""}, "", "both CSV and Parquet"),
        ({"a.csv": "y,x\n1,2", "a.tsv": ""}, "", "twice"),
        ({"a.csv": "y,x\n1,2", "b.csv": "y,z\n1,2"}, "", r"b\.csv has no column 'x'"),
        ({"a.parquet": "PAR1 cut short"}, "a.parquet", r"Cannot read .*a\.parquet"),
        ({"a.xlsx": "PK"}, "a.xlsx", r"Cannot read .*a\.xlsx"),
        ({"a.sav": "$FL2\0"}, "a.sav", "is not Zarr, Parquet"),
        ({"a.parquet": "", "_delta_log/0.json": ""}, "", "not a Delta table"),
    ],
)
def test_unreadable_paths_name_the_cause(contents, path, message, tmp_path):
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(mtl.DataError, match=message):
        read(tmp_path / path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (3, "type int"),
        ([], "no rows"),
        ({"y": [1, 2], "x": [1]}, "differ in length"),
        (pd.DataFrame({"y": [1, "a"]}), "mixes values of types int and str"),
        (pd.DataFrame([[1, 2]], columns=["y", "y"]), "2 columns named 'y'"),
    ],
)
def test_unreadable_objects_name_the_cause(data, message):
    with pytest.raises(mtl.DataError, match=message):
        read(data)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    with pytest.raises(mtl.MtlError, match=r"mtl-stream\[s3\]"):
        open_source(
            "s3://bucket/a.csv", Opening(storage_options={"endpoint_url": "http://127.0.0.1:1"})
        )


def test_opening_a_csv_imports_no_other_format(tmp_path):
    (tmp_path / "a.csv").write_text("y,x\n1,2\n")
    code = (
        "import sys, mtl_stream.sources.opening as o; o.open_source(sys.argv[1]);"
        "assert not {'zarr', 'xarray', 'polars', 'dask.dataframe'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.csv"], check=True)
