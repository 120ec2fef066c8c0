"""Tables for other programs."""

import csv

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.fitted import AWKWARD, AWKWARD_FORMULA, awkward_rows, draw
from tests.support.spreadsheets import is_formula


@pytest.fixture(scope="module")
def fit():
    return mtl.fit(awkward_rows(), AWKWARD_FORMULA)


def test_parquet_holds_the_fit_exactly(fit, tmp_path):
    for table in ("units", "coefficients", "membership"):
        fit.export(tmp_path / f"{table}.parquet", table=table, clustered=True)
    units = pd.read_parquet(tmp_path / "units.parquet").set_index("unit")
    assert set(AWKWARD) < set(units.index)
    assert units["subgroup"].to_dict() == fit.labels.to_dict()
    np.testing.assert_array_equal(units[fit.unit_coefs.columns], fit.unit_coefs)
    np.testing.assert_array_equal(units["probability"], fit.membership.max(axis=1))
    membership = pd.read_parquet(tmp_path / "membership.parquet").set_index("unit")
    np.testing.assert_array_equal(membership, fit.membership)
    coefficients = pd.read_parquet(tmp_path / "coefficients.parquet")
    pd.testing.assert_frame_equal(coefficients, fit.coef_table(clustered=True), check_dtype=False)


@pytest.mark.parametrize(("table", "marked"), [("units", "'=1+1"), ("coefficients", "'=x")])
def test_no_csv_cell_is_a_formula(fit, tmp_path, table, marked):
    fit.export(tmp_path / "table.csv", table=table)
    with open(tmp_path / "table.csv", newline="", encoding="utf-8") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert marked in cells
    assert not list(filter(is_formula, cells))


def test_names_that_clash_are_all_kept(tmp_path):
    rows = draw().rename(columns={"unit": "subgroup", "z": "probability"})
    mtl.fit(rows, "y ~ (0 + probability | subgroup)", n_subgroups=1).export(tmp_path / "t.csv")
    header = ["subgroup", "subgroup_", "probability", "n_rows", "probability_", "outlier"]
    assert list(pd.read_csv(tmp_path / "t.csv")) == header


def test_a_file_is_replaced_only_when_asked(fit, tmp_path):
    (path := tmp_path / "units.csv").write_text("earlier")
    with pytest.raises(mtl.StoreError, match="exists"):
        fit.export(path)
    assert path.read_text() == "earlier"
    fit.export(path, overwrite=True)
    assert [len(pd.read_csv(file)) for file in tmp_path.iterdir()] == [fit.n_units]


def test_to_a_url(fit, tmp_path):
    url = f"memory://{tmp_path.name}/units.csv"
    fit.export(url)
    assert len(pd.read_csv(url)) == fit.n_units
