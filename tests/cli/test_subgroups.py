"""Boundaries, outliers, --group-on and --stability on the command line."""

import json
import sys

import pytest

import mtl_stream as mtl
from mtl_stream.cli import console, main
from mtl_stream.streaming.passes import Pass
from tests.support.fitted import FORMULA, draw, erratic_rows

SOURCES = pytest.mark.parametrize("source", [["rows.parquet", FORMULA], ["sums.zarr"]], ids=str)


@pytest.fixture(autouse=True)
def summaries(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    draw().to_parquet("rows.parquet")
    (summaries := mtl.summarize("rows.parquet", FORMULA)).save("sums.zarr")
    return summaries


@pytest.fixture
def payload(capsys):
    def run(*words):
        assert main([*words, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


def test_the_payload_has_boundaries_and_outliers(payload):
    erratic_rows().to_parquet("erratic.parquet")
    found, fit = payload("fit", "erratic.parquet", FORMULA), mtl.fit("erratic.parquet", FORMULA)
    assert (found["outliers"], found["group_on"], found["stability"]) == (["7"], [], None)
    assert found["n_components"] == fit.n_components
    assert found["boundaries"] == fit.boundaries.to_dict("records") != []
    assert found["subgroup_psi"][2]["z"]["z"] == fit.subgroup_psi.loc[(2, "z"), "z"]


@SOURCES
def test_group_on(payload, source):
    found = payload("fit", *source, "--group-on", "z")
    assert (found["group_on"], found["sizes"]) == (["z"], [30, 15])


def test_compare_takes_group_on(payload, monkeypatch):
    made, compare = [], mtl.compare
    monkeypatch.setitem(
        vars(mtl), "compare", lambda *a, **k: made.append(compare(*a, **k)) or made[0]
    )
    found = payload("compare", "rows.parquet", FORMULA, "--group-on", "z")
    assert found["same_labels"]
    assert made[0].ipd.fit.sizes.tolist() == [30, 15]


def test_stability_is_the_librarys_and_reads_the_rows_once(summaries, capsys, monkeypatch):
    passes, run = [], Pass.run
    monkeypatch.setattr(Pass, "run", lambda *a, **k: passes.append(1) or run(*a, **k))
    assert main(["fit", "rows.parquet", FORMULA, "--stability", "--group-on", "z"]) == 0
    assert capsys.readouterr().out.endswith(f"\n\n{mtl.stability(summaries, group_on='z')}\n")
    assert passes == [1]


def test_stability_as_json_with_progress_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(console, "_BAR_DELAY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["fit", "sums.zarr", "--stability", "--json"]) == 0
    out, err = capsys.readouterr()
    found = json.loads(out)["stability"]
    assert (found["share"], found["counts"]) == (1, {"3": 20})
    assert found["subgroups"][0] == {"subgroup": 0, "units": 15, "found": 1, "jaccard": 1}
    assert "Searching: 0 steps" in err
    assert "Refitting" in err


@pytest.mark.parametrize(
    ("option", "named"),
    [
        ("--labels l.csv", "--labels"),
        ("--holdout h.csv", "--holdout"),
        ("--lam 1", "--lam"),
    ],
)
def test_stability_is_refused_before_a_file_is_opened(capsys, option, named):
    assert main(["fit", "absent.csv", FORMULA, "--stability", *option.split()]) == 1
    message = capsys.readouterr().err
    assert "--stability" in message
    assert named in message
