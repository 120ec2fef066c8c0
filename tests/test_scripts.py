"""The scripts, run as the manual says, in a copy of the checkout."""

import shutil
import subprocess
import sys

import pandas as pd

from tests.support import ROOT


def test_a_case_is_studied_once_and_fills_the_page(tmp_path):
    for folder in ("scripts", "tests"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    (page := tmp_path / "docs" / "paper.md").parent.mkdir()
    layout = "a\n" + "".join(
        f"<!-- {name} -->\n{{}}\n<!-- /{name} -->\nb\n"
        for name in ("recovery", "perfect", "inference")
    )
    page.write_text(layout.format("old", "old", "old"))
    arguments = "scripts/reproduce_paper.py cache --docs --only study --cases 1 --draws 2"
    command = [sys.executable, *arguments.split()]

    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    (cached,) = (tmp_path / "cache").iterdir()
    results, written = pd.read_csv(cached), cached.stat().st_mtime_ns
    assert results.query("method in ['MCP', 'SCAD', 'TLP', 'default']").perfect.tolist() == [1] * 8
    assert subprocess.check_output(command, cwd=tmp_path, text=True) == printed
    assert cached.stat().st_mtime_ns == written

    table, *others = printed.split("\n\n")
    assert page.read_text() == layout.format(table, *others)
    assert "| 1 | MCP | 2, 2 (2, 2) | 1.000 | 1.00 | 2, 2 (2, 2) | 0.998 | 0.99 |" in table
