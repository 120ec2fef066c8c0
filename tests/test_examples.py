"""The examples run, and find what they say."""

import re
import runpy
import sys

import numpy as np
import pytest

from tests.support import ROOT, public

EXAMPLES = ROOT / "examples"
ORANGE_JUICE = EXAMPLES / "orange_juice.py"


def test_the_stores_form_a_continuum(tmp_path, monkeypatch, capsys):
    table, page = public.csv_file("orangeJuice", tmp_path), tmp_path / "page.html"
    monkeypatch.setattr(sys, "argv", [ORANGE_JUICE.name, str(table), "--report", str(page)])
    example = runpy.run_path(str(ORANGE_JUICE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "There are no subgroups" in printed
    assert "There are no subgroups" in page.read_text()

    rows = example["read_sales"](table).eval("price = log(price)\nrivals = log(rivals)")
    features = ["price", "rivals", "deal", "feat"]
    measured = [*features, "logmove"]
    rows[measured] = rows[measured] - rows.groupby(["store", "brand"])[measured].transform("mean")
    separate = {
        store: np.linalg.lstsq(own[features], own["logmove"])[0][0]
        for store, own in rows.groupby("store")
    }
    most, least = (
        int(re.search(rf"{end} sensitive: +store (\d+)", printed)[1]) for end in ("Most", "Least")
    )
    low, high = np.quantile(list(separate.values()), [0.1, 0.9])
    assert separate[most] < low < high < separate[least]


def run_example(name, arguments, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    return capsys.readouterr().out


def test_the_climate_example_agrees_with_table_3(monkeypatch, capsys):
    out = run_example("nclimdiv.py", [public.shared("nclimdiv")], monkeypatch, capsys)
    assert "503,616 rows" in out
    lines = {line.split()[0]: line.split() for line in out.splitlines() if line.strip()}
    table = {"summer": 18.26, "fall": 4.06, "winter": -15.12, "pdsi": 0.18, "phdi": 0.20}
    assert {term: float(lines[term][1]) for term in table} == pytest.approx(table, abs=0.15)


def test_updated_forecasts_are_the_closest(tmp_path, monkeypatch, capsys):
    arguments = [public.csv_file("Cigar", tmp_path), "--plot", tmp_path / "plot.png"]
    out = run_example("forecast.py", arguments, monkeypatch, capsys)
    _, plain, once, updated = map(float, re.search(r"^1992 .*", out, re.MULTILINE)[0].split())
    assert updated < once < plain
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_the_workstation_example_finds_the_subgroups(monkeypatch, capsys):
    out = run_example("workstation.py", [], monkeypatch, capsys)
    assert "100 of 100 units are in their true subgroup" in out


@pytest.mark.parametrize("name", ["cluster", "pipeline"])
def test_examples(name, cluster, monkeypatch, capsys):
    arguments = ["--scheduler", cluster.scheduler_address] if name == "cluster" else []
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert "60 of 60 units are in their true subgroup" in capsys.readouterr().out
