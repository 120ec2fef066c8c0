"""Unit ids and gaps in the forms in which people hold them."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from fitted import FORMULA, GRID_FORMULA, draw, grid

import mtl_stream as mtl

NUMBERS = np.arange(12)


@pytest.mark.parametrize(
    "ids",
    [
        pd.Index([uuid.UUID(int=number) for number in range(12)]),
        pd.Index([Decimal(number) for number in range(12)]),
        pd.period_range("2020-01", periods=12, freq="M"),
        pd.date_range("2020-01-01", periods=12, tz="Europe/Paris"),
        pd.Index(NUMBERS.astype(np.uint64) + np.uint64(2**63)),
    ],
    ids=lambda ids: type(ids[0]).__name__,
)
def test_labels_are_keyed_by_the_ids_as_the_data_hold_them(ids):
    rows = draw(12)
    expected = mtl.fit(rows, FORMULA, labels=dict(enumerate(NUMBERS % 3))).predict(rows)
    rows["unit"] = ids[rows["unit"]]
    fit = mtl.fit(rows, FORMULA, labels=pd.Series(NUMBERS % 3, ids))
    np.testing.assert_allclose(fit.predict(rows), expected, atol=1e-6)


def test_a_label_without_an_id_shifts_no_other():
    labels = pd.Series([0, *NUMBERS // 8], [np.nan, *NUMBERS])
    assert mtl.fit(draw(12), FORMULA, labels=labels).labels.tolist() == list(NUMBERS // 8)


@pytest.mark.parametrize("name", ["x", "unit", "kind"])
def test_masked_values_are_missing(name):
    rows = draw(12).assign(kind=lambda rows: np.where(rows["z"] > 0, "a", "b"))
    columns, gaps = {key: np.array(rows[key].tolist()) for key in rows}, rows["y"] > 2
    columns[name] = np.ma.MaskedArray(columns[name], gaps)
    found, expected = (mtl.summarize(data, f"{FORMULA} + kind") for data in (columns, rows[~gaps]))
    assert found.n_dropped == gaps.sum()
    np.testing.assert_allclose(found.cross, expected.cross, atol=1e-9)


def test_a_stacked_dimension_is_named_by_its_levels():
    stacked = grid().stack(cell=["lat", "lon"])
    assert mtl.summarize(stacked, GRID_FORMULA).n_units == 47
    with pytest.raises(mtl.DataError, match="Write lat:lon in its place"):
        mtl.summarize(stacked, "y ~ x + (1 + z | cell)")


def test_a_masked_cell_gets_no_prediction_and_is_not_counted_as_unseen(tmp_path):
    counts = mtl.fit(grid(), GRID_FORMULA, n_subgroups=1).predict(grid(), out=tmp_path / "a.csv")
    assert counts == {"n_rows": 1200, "n_missing": 25, "n_unseen": 0}


def test_a_single_record_and_weights_as_values_are_explained():
    with pytest.raises(mtl.DataError, match=r"pandas\.DataFrame"):
        mtl.summarize({"unit": 1, "x": 0.5, "z": 0.5, "y": 1.0}, FORMULA)
    rows = draw(12)
    with pytest.raises(mtl.FormulaError, match="weights is the name of a column"):
        mtl.fit(rows, FORMULA, family="poisson", weights=rows["x"])
