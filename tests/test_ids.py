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


def test_padded_ids_match_those_that_a_text_file_trims(tmp_path):
    rows, path = draw(12, ids=[f"s{number:<3}" for number in NUMBERS]), tmp_path / "rows.csv"
    rows.to_csv(path, index=False)
    for data in (rows, path):
        fit = mtl.fit(data, FORMULA, n_subgroups=1)
        np.testing.assert_allclose(fit.predict(rows), fit.predict(path))


def test_long_ids_that_floats_have_merged_are_refused():
    rows = draw(12, ids=NUMBERS + 2**60)
    with pytest.raises(mtl.DataError, match="float64, which cannot tell it from another"):
        mtl.fit(rows, FORMULA, n_subgroups=1).predict(rows.astype({"unit": float}))


def test_a_folder_named_c_is_no_zarr_chunk(tmp_path):
    (folder := tmp_path / "2024" / "c").mkdir(parents=True)
    draw(12).to_csv(folder / "rows.csv", index=False)
    assert mtl.summarize(tmp_path, FORMULA).n_units == 12


def test_a_lost_chunk_of_any_column_of_the_response_is_refused(tmp_path):
    rows, path = draw(12), tmp_path / "rows.zarr"
    rows = rows.assign(won=(rows["y"] > 0) * 1, lost=(rows["x"] > 0) * 2)
    rows.to_xarray().chunk(60).to_zarr(path, zarr_format=2)
    (path / "lost" / "1").unlink()
    for response, family in [("cbind(won, lost)", "binomial"), ("I(won - lost)", "gaussian")]:
        with pytest.raises(mtl.StoreError, match="lost/1 is absent"):
            mtl.fit(path, f"{response} ~ (1 | unit)", family=family)
