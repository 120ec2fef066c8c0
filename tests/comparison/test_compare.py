"""`compare` runs each method in a process of its own."""

import json
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import mtl_stream as mtl
from mtl_stream.comparison import process
from mtl_stream.comparison.result import Comparison, Run
from mtl_stream.datasets import simulate
from tests.support.periods import ABSORBED, CROSSED, PLAIN, weekly

# No main guard, and a ballast that a forked or mismeasured child would report as its own.
SCRIPT = """
import json
import numpy as np
import mtl_stream as mtl
from mtl_stream.datasets import simulate

print("started")
ballast = np.ones(80_000_000)
truth = simulate(n_units=20, rows_per_unit=100)
result = mtl.compare(truth.data, truth.formula, where="x1 < 2", labels=truth.labels)
assert result.ipd.fit.labels.equals(truth.labels) and result.ipd.fit.n_rows < 2000
assert "load" in result.ipd.fit.stages and "stream" in result.streamed.fit.stages
print(json.dumps(result.to_dict()))
"""


@pytest.fixture(scope="module")
def truth():
    return simulate(n_units=12, rows_per_unit=40, n_subgroups=2)


def test_from_a_script_with_data_in_memory(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], cwd=tmp_path, capture_output=True)
    assert done.stderr == b""
    _, printed = done.stdout.splitlines()
    figures = json.loads(printed)
    assert figures.pop("same_labels") is True
    assert figures.pop("max_abs_difference") < 1e-8
    assert list(figures) == ["streamed", "ipd"]
    for cost in figures.values():
        assert list(cost) == ["seconds", "peak_bytes"]
        assert cost["seconds"] > 0
        assert 50e6 < cost["peak_bytes"] < 640e6
    assert [file.name for file in tmp_path.iterdir()] == ["script.py"]


def test_an_error_in_the_process_is_raised_as_itself(truth, tmp_path, monkeypatch):
    truth.data.assign(x1=np.inf).to_parquet(path := tmp_path / "rows.parquet")
    calls, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: calls.append((a, k)) or start(*a, **k))
    secret = "secret-" + tmp_path.name[::-1]
    with pytest.raises(mtl.DataError, match="'x1' has an infinite"):
        mtl.compare(path, truth.formula, storage_options={"token": secret})
    assert len(calls) == 1
    assert secret not in repr(calls)


def test_a_process_that_dies_is_reported(truth, monkeypatch):
    monkeypatch.setattr(process, "_PROGRAM", "import os; os._exit(9)")
    with pytest.raises(mtl.MtlError, match="streamed method ended with status 9"):
        mtl.compare(truth.data, truth.formula)


def test_data_that_cannot_be_sent(truth):
    data, before = truth.data.assign(lock=threading.Lock()), psutil.Process().children()
    with pytest.raises(mtl.DataError, match="cannot be sent"):
        mtl.compare(data, truth.formula)
    assert set(psutil.Process().children()) <= set(before)


def test_memory_includes_workers():
    hold = "import sys; ballast = b'x' * 100_000_000; print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*command, sys.executable, "-c", hold], **pipes) as parent:
        parent.stdout.readline()
        own = psutil.Process(parent.pid).memory_info().rss
        assert process._resident_bytes(parent.pid, None) > own + 100e6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "binomial"}, "gaussian family only"),
        ({"penalti": "mcp"}, "Did you mean 'penalty'"),
        ({"checkpoint": "folder"}, "no option 'checkpoint'"),
        ({"penalty": "ridge"}, "no penalty 'ridge'"),
        ({"weights": "w"}, "no column 'w'"),
        ({"weights": np.ones(3)}, "name of a column"),
        ({"threads": 0}, "whole number"),
    ],
)
def test_mistakes_are_refused_before_a_process_starts(truth, options, message, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    with pytest.raises(mtl.MtlError, match=message):
        mtl.compare(truth.data, truth.formula, **options)


def test_the_table_shows_a_disagreement(truth):
    two, one = (mtl.fit(truth.data, truth.formula, n_subgroups=size) for size in (2, 1))
    result = Comparison(Run(two, 0.5, 200_000_000, 0.25), Run(one, 2.0, 1_000_000_000, 0.75))
    assert result.max_abs_difference == pytest.approx(
        np.abs(two.alpha.to_numpy() - one.alpha.to_numpy()).max()
    )
    lines = [line.split() for line in str(result).splitlines()]
    assert ["seconds", "0.50", "2.00", "4.0x"] in lines
    assert ["peak", "memory,", "MB", "200", "1,000", "5.0x"] in lines
    assert "The labels differ" in str(result)


def test_further_factors_are_refused_unless_they_can_be_columns(monkeypatch):
    def run_here(job, client=None):
        return SimpleNamespace(run=Run(job.fit(), 1.0, 1, 0.0), warnings=[])

    monkeypatch.setattr("mtl_stream.comparison.compare.run_apart", run_here)
    formula = "y ~ factor(week) + g + x + (1 + z | u)"
    assert mtl.compare(weekly(), formula, **PLAIN).max_abs_difference < 1e-4
    with pytest.raises(mtl.LimitError, match=r"cannot absorb factor\(week\)"):
        mtl.compare(weekly(6, 201), ABSORBED, **PLAIN)
    with pytest.raises(mtl.FormulaError, match=r"cannot fit \(1 \| week\)"):
        mtl.compare(weekly(), CROSSED)
