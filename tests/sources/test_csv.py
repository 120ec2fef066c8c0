"""Text files as people save them."""

import gzip

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.sources import csv_file
from mtl_stream.sources.opening import open_source
from tests.support.source_rows import assert_same, cells, read

CLEAN = "site,y,x\nA,1.5,10\nB,-2.25,\nC,3,30\n"
EXPECTED = pd.DataFrame({"site": [*"ABC"], "y": [1.5, -2.25, 3], "x": [10, None, 30]})
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def save(tmp_path):
    def write(text):
        (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "a.csv"

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_file, "_HEAD_BYTES", 512)
    monkeypatch.setattr(csv_file, "_BLOCK_BYTES", 2048)
    monkeypatch.setattr(csv_file, "_LEAST_PART_BYTES", 1024)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.rstrip(),
        EUROPEAN,
        "\ufeff" + CLEAN,
        "sep=;\n" + EUROPEAN,
        "Sales, by site\n\n" + EUROPEAN,
        "\ufeffVentes d'été\nExported 2024-01-01\n\n" + CLEAN,
        "Sales,,\n,,\n" + CLEAN,
        "# a comment\n" + CLEAN + "# the end\n",
        *(CLEAN.replace(",", separator) for separator in ("\t", "|", ";", ", ", " , ")),
        *(CLEAN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", "\n  \n", ",\n", "\n,,\n")),
        *(CLEAN.replace(",\n", f",{mark}\n") for mark in ("NA", "NaN", "null", "#N/A", " ")),
        'site,y,x\n"A","1.5","10"\n"B","-2.25",""\n"C","+3","3e1"\n',
        'site,y,x\nA,"1,5",10\nB,"-2,25",\nC,3,30\n',
        '"site","y","x"\n"1","A",1.5,10\n"2","B",-2.25,NA\n"3","C",3,30\n',
        b"site,y,x,note\nA,1.5,10,caf\xe9\nB,-2.25,,\nC,3,30,\n",
    ],
)
def test_saved_forms_give_the_clean_rows(text, save):
    assert_same(read(save(text), EXPECTED.columns, ids=["site"]).dropna(how="all"), EXPECTED)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("1,2\n3,4\n", "names the columns"),
        (CLEAN.encode("utf-16"), "not UTF-8.*read_options.*--encoding"),
        (CLEAN.replace("site", "cité").encode("cp1252"), "not UTF-8.*read_options.*--encoding"),
        (CLEAN.replace("A", "É").encode("cp1252"), "not UTF-8.*read_options.*--encoding"),
        *((CLEAN + row, "Mend or remove") for row in ("#4,1,2,3", "# 4,1", "#4", "#N/A,1")),
        (CLEAN.replace("A", "# 1") + "# 4", "Mend or remove"),
        (CLEAN.replace(",", " "), "one column"),
        (CLEAN + "D,4", "3 columns and a row of 2 cells, 'D,4'"),
        (CLEAN.replace("3,30", "three,30"), "'y' .* row 3 .* 'three'"),
        (CLEAN.replace("10", "$10").replace("30", "$30"), r"'\$10', which is not a plain number"),
        (CLEAN.replace("10", '"1,000"'), "'1,000'"),
        ("y;x\n1,234;1\n2,345;2\n", "'1,234', which may be a fraction or have a thousands"),
        ("y;x\n1.234;1\n987;2\n", "'1.234', which may be a fraction or have a thousands"),
        (EUROPEAN.replace("30", "3.000"), "'3.000', which has a point"),
        (CLEAN + "Total,2.25,40\n", "ends with a row of totals"),
    ],
)
def test_ambiguous_forms_name_the_cause(text, message, save):
    with pytest.raises(mtl.DataError, match=message):
        read(save(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-be", "utf-8-sig"])
def test_an_encoding_and_a_separator_can_be_named(encoding, save, small_blocks):
    path = save(("Été\ncité:y\n" + "Zürich €:1.5\n" * 1000).encode(encoding))
    got = read(path, read_options={"encoding": encoding, "sep": ":"})
    assert_same(got, pd.DataFrame({"cité": ["Zürich €"] * 1000, "y": 1.5}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"encoding": name}, "encoding .* is unknown") for name in ("ansi!", "hex", 8, "")),
        *(({"sep": mark}, "one ASCII mark") for mark in ("", ";;", "\n", '"', "é", 1)),
        ({"encoding": "ascii"}, "is not ASCII text"),
        ({"sep": ";"}, "one column"),
    ],
)
def test_wrong_read_options_are_refused(options, message, save):
    with pytest.raises(mtl.MtlError, match=message):
        read(save(CLEAN.replace("A", "É")), read_options=options)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_footer_in_another_encoding_is_named(save):
    with pytest.raises(mtl.DataError, match="--encoding"):
        read(save((CLEAN + "# © Météo\n").encode("cp1252")))


def test_ids_that_a_spreadsheet_rounded_are_refused(save):
    path = save("id,y\n1.23457E+17,1\n1.23457E+17,2\n")
    with pytest.raises(mtl.DataError, match="lost digits"):
        read(path, ids=["id"])
    assert read(path)["id"].tolist() == [1.23457e17] * 2


def test_a_cut_archive_is_an_error(tmp_path):
    rows = "y,x\n" + "".join(f"{i},{i * i}\n" for i in range(100_000))
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(rows.encode(), 1)[:-1000])
    with pytest.raises(mtl.DataError, match=r"a\.csv\.gz"):
        read(tmp_path / "a.csv.gz")


def test_na_is_missing_where_r_or_numbers_say_so(save):
    assert cells(read(save('"id","y"\n"NA",1\nNA,2\n"DE",3\n'), ids=["id"])["id"]) == [
        *["NA", None, "DE"]
    ]
    assert cells(read(save("id,y\n7,1\nNA,2\n"), ids=["id"])["id"]) == [7, None]


def test_a_country_called_na_may_fill_the_first_blocks(save, small_blocks, tmp_path):
    path = save("id,y\n" + "NA,1.5\n" * 1000 + "NZ,2.5\n" * 1000)
    for data in (path, mtl.convert(path, tmp_path / "a.zarr")):
        assert read(data, ids=["id"])["id"].tolist() == ["NA"] * 1000 + ["NZ"] * 1000


def test_a_column_that_is_missing_at_first_is_still_numbers(save, small_blocks, tmp_path):
    path = save("y,x\n" + "1.5,NA\n" * 1000 + "1.5,2.5\n" * 1000)
    for data in (path, mtl.convert(path, tmp_path / "a.zarr")):
        assert cells(read(data)["x"]) == [None] * 1000 + [2.5] * 1000


def test_ids_that_pandas_wrote_as_floats_are_integers(save):
    got = read(save("a,b,c\n7.0,1.0,08.01.2024\n,1.10,09.01.2024\n"), ids=["a", "b"])
    assert [cells(got[name]) for name in "ab"] == [[7, None], ["1.0", "1.10"]]
    assert got["c"][0] == "08.01.2024"


def test_booleans_and_dates(save):
    got = read(save("day,at,open\n2020-02-01,2020-02-01T01:00:00+01:00,TRUE\n,,false\n"))
    assert cells(got["day"]) == cells(got["at"]) == [pd.Timestamp("2020-02-01"), None]
    assert got["open"].tolist() == [True, False]


def test_a_column_turns_fractional_after_a_million_rows(save, tmp_path):
    path = save("u,x\n" + "1,2\n" * 1_100_000 + "1,2.5\n")
    for data in (path, mtl.convert(path, tmp_path / "a.zarr")):
        assert read(data, ["x"])["x"].sum() == 2 * 1_100_000 + 2.5


def test_a_late_leading_zero_makes_every_id_text(save, small_blocks, tmp_path):
    ids = ["101"] * 500 + ["7"] * 500 + ["0101", "101"]
    path = save("id,y\n" + "".join(f"{name},{i}\n" for i, name in enumerate(ids)))
    for data in (path, mtl.convert(path, tmp_path / "a.zarr")):
        summaries = mtl.summarize(data, "y ~ (1 | id)")
        counts = dict(zip(summaries.units, summaries.count, strict=True))
        assert counts == {"101": 501, "7": 500, "0101": 1}


@pytest.mark.parametrize("note", ["plain", '"a, b"', '"a\n1,b\nc"'])
def test_parts_of_a_file_hold_each_row_once(note, save, small_blocks):
    rows = [f"{i},{note if i > 100 else 'x'}\n" for i in range(3000)]
    path = save("y,note\n" + "".join(rows))
    assert read(path, ["y"], n_parts=7)["y"].tolist() == list(np.arange(3000))
    assert len(open_source(path).parts({"y": "value"}, 7)) == (1 if "\n" in note else 7)
