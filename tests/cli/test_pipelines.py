"""The commands of a daily job."""

import os
from pathlib import Path

import pytest

import mtl_stream as mtl
from mtl_stream.cli import main
from tests.support.summary_checks import FORMULA, assert_same, sales


@pytest.fixture(autouse=True)
def _days(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("days").mkdir()
    for day in range(3):
        sales(600)[day::3].to_parquet(f"days/{day}.parquet")


def test_a_merge_that_another_overtakes_adds_to_its_total(monkeypatch):
    for day, name in enumerate(["total", "one", "two"]):
        mtl.summarize(f"days/{day}.parquet", FORMULA).save(name)
    save = mtl.Summaries.save

    def overtaken(*arguments, **options):
        monkeypatch.setattr(mtl.Summaries, "save", save)
        assert main(["merge", "total", "two", "-o", "total", "--overwrite"]) == 0
        save(*arguments, **options)

    monkeypatch.setattr(mtl.Summaries, "save", overtaken)
    assert main(["merge", "total", "one", "-o", "total", "--overwrite"]) == 0
    assert_same(mtl.load("total"), mtl.summarize("days", FORMULA))


def test_a_name_is_reused_only_on_request(capsys):
    for day in "01":
        os.replace(f"days/{day}.parquet", "today.parquet")
        assert main(["summarize", "today.parquet", FORMULA, "-o", day]) == 0
    assert main(["merge", "0", "1", "-o", "total"]) == 1
    assert "--reused-names" in capsys.readouterr().err
    assert main(["merge", "0", "1", "-o", "total", "--reused-names"]) == 0
    assert mtl.load("total").n_rows == 400


@pytest.mark.parametrize("command", [["summarize"], ["fit", "--n-subgroups", "1"]])
def test_the_checkpoint_stays_until_the_output_is_saved(command, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    arguments = [*command, "days", FORMULA, "-o", "out", "--checkpoint", "kept"]
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert main(arguments) == 1
    assert len(os.listdir("kept")) == 4
    assert main(arguments) == 0
    assert sorted(os.listdir()) == ["days", "out"]


def test_a_cache_follows_the_folder():
    arguments = ["summarize", "days", FORMULA, "-o", "total", "--overwrite", "--cache", "cache"]
    assert main(arguments) == 0
    os.remove("days/1.parquet")
    assert main(arguments) == 0
    assert mtl.load("total").n_rows == 400
    assert len(os.listdir("cache")) == 3


def test_an_update_adds_units_with_their_own_families():
    rows = mtl.datasets.simulate(n_units=12, rows_per_unit=40).data.eval("y = 1 * (y > 0)")
    families = rows[["unit"]].drop_duplicates().assign(family=["binomial", "poisson"] * 6)
    families.to_csv("families.csv", index=False)
    rows.to_parquet("rows.parquet")
    given = ["--families", "families.csv", "--where"]
    assert main(["fit", "rows.parquet", "y ~ x1 + (1 | unit)", *given, "unit < 10", "-o", "a"]) == 0
    assert main(["update", "a", "rows.parquet", *given, "unit >= 10", "-o", "b"]) == 0
    assert list(mtl.load("b").unit_family) == families.family.tolist()
