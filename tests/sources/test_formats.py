"""What is particular to Parquet, Feather, JSON Lines, spreadsheets and Stata."""

import datetime
import sys
import uuid
from decimal import Decimal

import deltalake
import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mtl_stream as mtl
from mtl_stream.cli.unit_files import read_mapping
from mtl_stream.sources import json_lines, stata_file
from mtl_stream.sources.opening import open_source
from tests.support.source_rows import assert_same, cells, read


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def both(path):
    return path, mtl.convert(path, "copy.zarr")


@pytest.mark.parametrize("scale", [0, 10])
@pytest.mark.parametrize("start", [2**60, 10**24])
def test_decimal_ids_keep_every_digit(start, scale):
    ids = [7, start, start + 1, 7]
    table = pa.table({"id": pa.array(map(Decimal, ids), pa.decimal128(38, scale)), "y": [1.0] * 4})
    pq.write_table(table, "a.parquet", row_group_size=3)
    for data in both("a.parquet"):
        assert [*map(str, read(data, ids=["id"])["id"])] == [*map(str, ids)]
        assert read(data)["id"].tolist() == pytest.approx(ids, rel=1e-15)


def test_fractional_decimals_are_exact_as_ids_and_floats_as_values():
    ids = ["1.00000000000000000001", "1.00000000000000000002", "100", "0"]
    pq.write_table(pa.table({"id": [*map(Decimal, ids), None]}), "a.parquet")
    assert cells(read("a.parquet", ids=["id"])["id"]) == [*ids, None]
    assert cells(read(mtl.convert("a.parquet", "a.zarr"))["id"]) == [1, 1, 100, 0, None]


def test_int96_times_reach_the_year_9999():
    ends = [datetime.datetime(1, 1, 1), datetime.datetime(9999, 12, 31)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"end": ends}), "a.parquet", **options)
    for data in both("a.parquet"):
        assert read(data)["end"].tolist() == ends
    with pytest.raises(mtl.DataError, match="cannot reach"):
        mtl.convert(["a.parquet", {"end": np.zeros(1, "M8[ns]")}], "mixed.zarr")


@pytest.mark.parametrize("name", ["a.parquet", "a.feather"])
def test_a_named_range_index_is_a_column(name):
    frame = pd.DataFrame({"y": np.arange(9.0)}, pd.RangeIndex(30, 3, -3, name="day"))
    frame.to_parquet("a.parquet", row_group_size=2)
    frame.to_feather("a.feather", chunksize=2)
    for data in both(name):
        assert_same(read(data), frame.reset_index())
        assert read(data, ["day"])["day"].tolist() == list(frame.index)
    pq.write_table(pa.table(frame)[2:], "cut.parquet")
    assert list(read("cut.parquet")) == ["y"]


def test_uuids_and_periods_read_as_in_a_dataframe():
    months = pa.table(pd.DataFrame({"month": pd.PeriodIndex(["2020-01", None], freq="M")}))
    table = months.append_column("id", pa.array([uuid.UUID(int=255).bytes, None], pa.uuid()))
    pq.write_table(table, "a.parquet")
    expected = pd.DataFrame({"month": ["2020-01", None], "id": [str(uuid.UUID(int=255)), None]})
    for data in (table, *both("a.parquet")):
        assert_same(read(data), expected)
    # As Arrow reads the file in a process where pandas has not registered its types.
    notes = {"ARROW:extension:name": "pandas.period", "ARROW:extension:metadata": '{"freq": "M"}'}
    bare = pa.table([[600]], pa.schema([pa.field("month", pa.int64(), metadata=notes)]))
    assert read(bare)["month"].tolist() == ["2020-01"]


def test_json_lines_may_change_as_they_go(tmp_path, monkeypatch):
    monkeypatch.setattr(json_lines, "_BLOCK_BYTES", 256)
    early = '{"id": 18446744073709551615, "y": 1, "tags": [1], "open": true}\n' * 40_000
    late = '\n{"y": 2.5, "id": 18446744073709551614, "open": null, "x": "3"}'
    (tmp_path / "a.jsonl").write_text("\ufeff" + early + late, "utf-8")
    got = read("a.jsonl", ["id", "y", "open", "x"], ids=["id"]).iloc[[0, -1]]
    expected = {"id": [2**64 - 1, 2**64 - 2], "y": [1, 2.5], "open": [1, None], "x": [None, 3]}
    assert_same(got, pd.DataFrame(expected))
    with pytest.raises(mtl.DataError, match=r"'tags' .* lists or objects"):
        mtl.convert("a.jsonl", "a.zarr")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"y": 1}\n\n{"y": ', "Line 3 of"),
        ('[{"y": 1}]', "not one JSON object"),
        ("\n", "empty"),
        ('{"y": "\\ud800"}', "Cannot read"),
    ],
)
def test_other_json_names_the_cause(text, message, tmp_path):
    (tmp_path / "a.json").write_text(text)
    with pytest.raises(mtl.DataError, match=message):
        read("a.json")


def workbook(**sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def test_a_sheet_as_people_lay_it_out():
    day = datetime.datetime(2024, 1, 31)
    rows = [["id", "code", "y", "day"], [7, "0101", 0.1, day], [None, "101", "NA", day], [8, 5, 3]]
    book = workbook(Notes=[["From the tills"]], Sales=[["Sales"], [], *([None, *r] for r in rows)])
    book["Sales"].merge_cells("B4:B5")
    book.save("a.xlsx")
    expected = {"id": [7, 7, 8], "code": ["0101", "101", "5"], "y": [0.1, None, 3]}
    for data in both("a.xlsx"):
        got = read(data, ids=["id", "code"], read_options={"sep": ";", "encoding": "utf-16"})
        assert_same(got, pd.DataFrame(expected | {"day": [day, day, None]}))


@pytest.mark.parametrize(
    ("sheets", "message"),
    [
        (dict.fromkeys("AB", (["id", "y"], [1, 2], [3, 4])), "sheets 'A', 'B'"),
        ({"A": [["id", "y"], [2**60, 1], [2**60 + 1, 2]]}, "lost digits"),
        ({"A": [["id", "y"], [1, 1], [2, 2], ["Total", 3]]}, "row of totals"),
        ({}, "is empty"),
    ],
)
def test_an_ambiguous_workbook_is_refused(sheets, message):
    workbook(**sheets).save("a.xlsx")
    with pytest.raises(mtl.DataError, match=message):
        read("a.xlsx", ids=["id"])


@pytest.mark.parametrize("version", [114, 118])
def test_stata_labels_and_gaps(version, monkeypatch):
    monkeypatch.setattr(stata_file, "rows_across", lambda width: 2)
    frame = pd.DataFrame({"area": [1, 2, None], "score": [1, 5, 3], "town": ["a", "", "b"]})
    labels = {"area": {1: "north", 2: "south"}, "score": {1: "poor", 5: "good"}}
    frame.to_stata("a.dta", write_index=False, value_labels=labels, version=version)
    for data in both("a.dta"):
        assert_same(read(data), frame.assign(area=["north", "south", None], town=["a", None, "b"]))


@pytest.mark.parametrize("name", ["a.feather", "a.jsonl", "a.xlsx", "a.dta", "delta"])
def test_unit_files_come_in_every_format(name):
    frame = pd.DataFrame({"unit": [7, 8], "kind": ["low", "high"]})
    frame.to_feather("a.feather")
    frame.to_json("a.jsonl", orient="records", lines=True)
    frame.to_excel("a.xlsx", index=False)
    frame.to_stata("a.dta", write_index=False)
    deltalake.write_deltalake("delta", frame)
    labels = read_mapping(open_source(name), "subgroup", ["unit"])
    assert labels.to_dict() == {"7": "low", "8": "high"}


@pytest.mark.parametrize("name", ["a.feather", "a.dta", "a.xlsx", "a.csv.zip", "a.jsonl.xz"])
@pytest.mark.parametrize("content", [b"", b"ARROW1 and then nothing of use"])
def test_a_damaged_file_is_named(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(mtl.DataError, match=name):
        read(name)


@pytest.mark.parametrize(
    ("module", "name", "extra"),
    [("python_calamine", "t/a.xlsx", "excel"), ("deltalake", "t/_delta_log/0.json", "delta")],
)
def test_a_missing_extra_is_named(module, name, extra, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).touch()
    with pytest.raises(mtl.MtlError, match=rf"mtl-stream\[{extra}\]"):
        read("t")


@pytest.mark.parametrize(
    "data",
    [
        pl.scan_parquet("absent.parquet"),
        pl.LazyFrame({"y": ["a"]}).cast(pl.Float64),
        pa.chunked_array([[1]]),
        pa.table({"y": [b"\xff"]}),
        {"y": pd.Series([1, 2], [0, 0]), "x": pd.Series([1, 2])},
    ],
)
def test_no_other_librarys_error_escapes(data):
    with pytest.raises(mtl.DataError):
        read(data)
