"""Gaps, layouts and records that could be misread."""

import numpy as np
import pytest

import mtl_stream as mtl
from tests.support.fitted import FORMULA, GRID_FORMULA, draw, grid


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


def test_a_single_record_and_weights_as_values_are_explained():
    with pytest.raises(mtl.DataError, match=r"pandas\.DataFrame"):
        mtl.summarize({"unit": 1, "x": 0.5, "z": 0.5, "y": 1.0}, FORMULA)
    rows = draw(12)
    with pytest.raises(mtl.FormulaError, match="weights is the name of a column"):
        mtl.fit(rows, FORMULA, family="poisson", weights=rows["x"])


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
