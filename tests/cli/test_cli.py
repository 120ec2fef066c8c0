"""The commands, end to end."""

import io
import json
import os
import shlex
import signal
import subprocess
import sys
import warnings

import numba
import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.cli import console, main
from tests.support.fitted import AWKWARD_FORMULA, FORMULA, awkward_rows, draw

FIT = f"fit rows.csv '{FORMULA}'"
COMMAND = [sys.executable, "-m", "mtl_stream"]


@pytest.fixture(scope="module")
def rows():
    return draw()


@pytest.fixture(scope="module")
def fit(rows):
    return mtl.fit(rows, FORMULA)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, rows):
    monkeypatch.chdir(tmp_path)
    rows.to_csv("rows.csv", index=False)
    return tmp_path


@pytest.fixture
def run(capsys):
    def run(line, status=0):
        """Return stdout, parsed if it is JSON, and the lines of stderr."""
        returned = main(shlex.split(line))
        out, err = capsys.readouterr()
        assert returned == status, err
        if "--json" in line and not status:
            out = json.loads(out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
        return out, [line for line in err.splitlines() if "compiling" not in line]

    return run


def test_fit_prints_what_the_library_gives(run, fit):
    assert run(FIT) == (f"{fit.summary()}\n", [])
    result, notes = run(f"{FIT} --json --clustered")
    assert (result["n_subgroups"], result["n_rows"], notes) == (3, 900, [])
    assert result["labels"] == {str(unit): label for unit, label in fit.labels.items()}
    np.testing.assert_allclose(pd.DataFrame(result["alpha"]), fit.alpha)
    errors = [row["std_error"] for row in result["coefficients"]]
    np.testing.assert_allclose(errors, fit.coef_table(clustered=True)["std_error"])
    assert result["coefficients"][0]["subgroup"] is None
    assert f"{errors[0]:.5g}" in run(f"{FIT} --clustered")[0]


def test_options_reach_the_library(run, rows):
    options = "--method paper --penalty SCAD --psi '[[0.2,0],[0,0.1]]' --sigma2 1.5 --threads 1"
    result, _ = run(f"{FIT} {options} --where 'x > -1' --n-subgroups 2 --json")
    assert (result["method"], result["penalty"], result["n_subgroups"]) == ("paper", "scad", 2)
    assert result["n_rows"] == (rows["x"] > -1).sum()
    assert (result["sigma2"], result["psi"]["z"]["z"]) == pytest.approx((1.5, 0.1))


def test_summarize_merge_fit_predict_report(run, fit, rows, folder):
    run(f"summarize rows.csv '{FORMULA}' --where 'x > 0' -o a.zarr")
    run(f"summarize rows.csv '{FORMULA}' --where 'x <= 0' -o b.zarr")
    assert run("merge a.zarr b.zarr -o both.zarr --json")[0]["n_rows"] == 900
    result, _ = run("fit both.zarr -o fit.zarr --export units.csv --json")
    assert result["beta"]["x"] == pytest.approx(fit.beta["x"])
    assert pd.read_csv("units.csv")["subgroup"].tolist() == fit.labels.tolist()
    assert run("fit both.zarr 'y ~ (z | unit)' --n-subgroups 1 --json")[0]["beta"] == {}
    assert "held-out" in run("fit a.zarr --holdout b.zarr --max-subgroups 4")[0]
    assert "needs the rows" in run("fit both.zarr --where 'x > 0'", 1)[1][0]

    rows.assign(unit=rows["unit"].mask(rows.index < 2, 99)).to_parquet("new.parquet")
    out, notes = run("predict fit.zarr new.parquet --interval 0.9 --keep y")
    table = pd.read_csv(io.StringIO(out))
    assert list(table) == ["unit", "y", "prediction", "lower", "upper"]
    np.testing.assert_allclose(table.iloc[2:, 2:], fit.predict(rows, interval=0.9)[2:], atol=1e-5)
    assert "2 rows are of unseen units" in notes[0]
    assert run("predict fit.zarr rows.csv -o out.zarr --json")[0]["n_rows"] == 900
    run("report fit.zarr -o page.html --no-plots --title Stores")
    assert "<title>Stores</title>" in (folder / "page.html").read_text()


def test_small_units_are_withheld(run, rows):
    rows.drop(rows.index[rows["unit"] == 4][2:]).to_csv("rows.csv")
    result, _ = run(f"summarize rows.csv '{FORMULA}' -o s.zarr --min-unit-size 5 --json")
    assert (result["n_units"], result["n_units_withheld"], result["n_dropped"]) == (44, 1, 2)
    assert 4 not in mtl.load("s.zarr").units


def test_simulate_convert_and_fit_as_told(run):
    out, _ = run("simulate sim.zarr --n-units 30 --rows-per-unit 50 --p 1 --q 2")
    truth, _ = run(
        "simulate sim.zarr --n-units 30 --rows-per-unit 50 --p 1 --q 2 --overwrite --json"
    )
    result, _ = run(out.splitlines()[-1].strip().removeprefix("mtl-stream") + " --json")
    assert result["beta"]["x1"] == pytest.approx(truth["beta"]["x1"], abs=0.15)
    copied, _ = run("convert rows.csv rows.zarr --columns unit y --json")
    assert copied == {"out": "rows.zarr", "n_rows": 900, "columns": ["unit", "y"]}


def test_demo(run):
    result, _ = run("demo --n-units 60 --rows-per-unit 200 --json")
    pairs = {(label, result["truth"]["labels"][unit]) for unit, label in result["labels"].items()}
    assert (result["n_subgroups"], len(pairs), result["units_placed_rightly"]) == (3, 3, 60)
    assert "truth" in run("demo --n-units 12 --rows-per-unit 50 --n-subgroups 1")[0]


def test_families(run, rows):
    outcome = rows["y"] > np.random.default_rng(0).logistic(0, 5, len(rows))
    rows.assign(y=outcome.astype(int)).to_csv("rows.csv")
    names = np.where(np.arange(45) < 5, "poisson", "binomial")
    pd.DataFrame({"unit": range(45), "family": names}).to_csv("families.csv", index=False)
    for option, family in [("--families families.csv", "mixed"), ("--family binomial", "binomial")]:
        result, _ = run(f"{FIT} {option} --n-subgroups 1 -o fit.zarr --overwrite --json")
        assert result["family"] == family
    predicted = pd.read_csv(io.StringIO(run("predict fit.zarr rows.csv")[0]))["prediction"]
    assert predicted.between(0, 1).all()
    assert predicted.mean() == pytest.approx(outcome.mean(), abs=0.01)


def test_compare(run):
    result, _ = run(f"compare rows.csv '{FORMULA}' --n-subgroups 1 --json")
    assert set(result) == {"streamed", "ipd", "max_abs_difference", "same_labels"}
    assert result["max_abs_difference"] < 1e-8


def test_heterogeneity(run, folder):
    result, _ = run("heterogeneity rows.csv 'y ~ x + z + (1 | unit)' --plot terms.png --json")
    assert result["formula"] == FORMULA
    assert [term["heterogeneous"] for term in result["terms"]] == [True, False, True]
    assert (folder / "terms.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("ids", [np.arange(45), np.arange(45).astype(str), np.arange(45) / 2])
def test_labels_meet_ids_of_any_type(run, ids):
    draw(ids=ids).to_parquet("rows.parquet")
    labels = pd.DataFrame({"unit": ids, "region": np.where(np.arange(45) < 15, "east", "west")})
    labels[::-1].to_csv("labels.csv", index=False, sep=";")
    result, _ = run(f"fit rows.parquet '{FORMULA}' --labels labels.csv --json")
    assert result["labels"] == {
        str(unit): "east" if place < 15 else "west" for place, unit in enumerate(ids)
    }


def test_a_slip_in_the_labels_makes_no_subgroup(run, folder):
    (folder / "labels.csv").write_text("unit,subgroup\n0,North\n1,South\n2,north.\n")
    assert "both 'North' and 'north.'" in run(f"{FIT} --labels labels.csv", 1)[1][0]


def test_an_export_serves_as_labels(run):
    awkward_rows().to_csv("rows.csv", index=False)
    command = f"fit rows.csv '{AWKWARD_FORMULA}' --json"
    found, _ = run(f"{command} --export units.csv")
    given, _ = run(f"{command} --labels units.csv")
    assert given["method"] == "labels"
    assert len({(label, given["labels"][unit]) for unit, label in found["labels"].items()}) == 3


def test_locations_add_a_map(run, folder):
    (folder / "places.csv").write_text("unit,lat,lon\n1,40,-90\n2,41,-91\n3,43,-88\n")
    run(f"{FIT} --n-subgroups 1 --report page.html --locations places.csv")
    assert "coefficient of z." in (folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("", 2, "required: COMMAND"),
        (f"{FIT} --lam much", 2, "--lam"),
        (f"{FIT} --psi '[[1, 2]]'", 2, "give a variance"),
        (f"{FIT} --storage-options '{{secret'", 2, "JSON object"),
        ("fit rows.csv", 1, "a FORMULA must follow"),
        (f"fit row.csv '{FORMULA}'", 1, "Did you mean 'rows.csv'"),
        ("fit rows.csv 'y ~ (1 | units)'", 1, "Did you mean 'unit'"),
        (f"{FIT} --export rows.csv --overwrite", 1, "in use twice"),
        (f"{FIT} -o rows.csv/fit.zarr", 1, "Cannot write in"),
        (f"{FIT} --export units.xlsx", 1, ".csv, .csv.gz, .parquet"),
        (f"{FIT} --labels rows.csv", 1, "no column 'subgroup'"),
        (f"{FIT} --locations places.csv", 1, "Add --report"),
        ("predict rows.csv rows.csv", 1, "not a result saved"),
        ("predict fit.zarr rows.csv --json", 1, "Add -o"),
    ],
)
def test_mistakes_take_a_line_or_two(run, line, status, message):
    out, notes = run(line, status)
    assert out == ""
    assert message in notes[0]
    assert len(notes) <= 2
    assert "secret" not in "".join(notes)


@pytest.mark.parametrize("option", ["-o", "--export", "--report"])
def test_an_output_in_the_way_is_refused_before_reading(run, folder, option):
    (folder / "old.csv").write_text("earlier")
    assert "old.csv exists" in run(f"fit absent.csv '{FORMULA}' {option} old.csv", 1)[1][0]
    assert (folder / "old.csv").read_text() == "earlier"


@pytest.mark.filterwarnings("default::mtl_stream.errors.ConvergenceWarning")
def test_a_warning_is_one_line(run, fit, monkeypatch):
    def unconverged(*_, **__):
        warnings.warn("It reached its cap.", mtl.ConvergenceWarning, stacklevel=1)
        return fit

    monkeypatch.setattr("mtl_stream.cli.commands.fit_model", unconverged)
    assert run(FIT)[1] == ["mtl-stream: warning: It reached its cap."]


def test_a_terminal_gets_a_bar(run, monkeypatch):
    monkeypatch.setattr(console, "_BAR_DELAY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    result, notes = run(f"{FIT} --n-subgroups 1 --json")
    assert result["n_rows"] == 900
    assert any("Reading" in line for line in notes)


def test_compiling_is_announced_once(capsys):
    double = numba.njit(lambda value: 2 * value)
    for expected in (1, 0):
        with console.announce_compiling():
            double(1), double(1.0)
        assert capsys.readouterr().err.count("compiling") == expected


def test_help_loads_nothing_numerical():
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--labels" in done.stdout
    assert not [name for name in ("numpy", "pandas", "dask", "fsspec") if name in done.stderr]


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.parametrize(("status", "said"), [(141, []), (130, ["mtl-stream: interrupted"])])
def test_a_closed_pipe_and_ctrl_c_are_quiet(fit, rows, status, said):
    fit.save("fit.zarr")
    pd.concat([rows] * 100).to_parquet("many.parquet")
    with subprocess.Popen(
        [*COMMAND, "predict", "fit.zarr", "many.parquet"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        # A shell's background job ignores Ctrl-C, and so would its children.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        assert "prediction" in process.stdout.readline()
        if status == 141:
            process.stdout.close()
        else:
            process.send_signal(signal.SIGINT)
            process.stdout.read()
        assert [line for line in process.stderr.read().splitlines() if "compil" not in line] == said
        assert process.wait() == status


def test_an_output_never_replaces_a_file_that_a_folder_or_glob_takes_in(run, rows):
    os.mkdir("days")
    rows.to_csv("days/monday.csv", index=False)
    for data in ("days", "'days/*.csv'"):
        _, [error] = run(f"fit {data} '{FORMULA}' --export days/monday.csv --overwrite", 1)
        assert "overlaps the input" in error
    assert len(pd.read_csv("days/monday.csv")) == len(rows)


def test_the_training_rows_cannot_be_held_out(run):
    _, [error] = run(f"{FIT} --where 'x > 0' --holdout ./rows.csv", 1)
    assert "judged on its own rows" in error


def test_a_file_is_read_where_nothing_else_may_be(run, fit, monkeypatch):
    def refuse(store):
        raise PermissionError(store)

    monkeypatch.setattr("mtl_stream.io.atomic._root_attrs", refuse)
    assert run(FIT) == (f"{fit.summary()}\n", [])
