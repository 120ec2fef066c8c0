"""The worked example, from the CSV file to the page."""

import re
import runpy
import sys
from pathlib import Path

import numpy as np

EXAMPLE = Path(__file__).parents[1] / "examples" / "orange_juice.py"


def test_the_stores_form_a_continuum(public_data, tmp_path, monkeypatch, capsys):
    table, page = public_data / "grouped" / "orangeJuice_yx.csv.gz", tmp_path / "page.html"
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, str(table), "--report", str(page)])
    example = runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out
    assert "There are no subgroups" in printed
    assert "There are no subgroups" in page.read_text()

    rows = example["within_brands"](example["read_sales"](table))
    features = ["price", "rivals", "deal", "feat"]
    separate = {
        store: np.linalg.lstsq(own[features], own["sales"])[0][0]
        for store, own in rows.groupby("store")
    }
    most, least = (
        int(re.search(rf"{end} sensitive: +store (\d+)", printed)[1]) for end in ("Most", "Least")
    )
    low, high = np.quantile(list(separate.values()), [0.1, 0.9])
    assert separate[most] < low < high < separate[least]
