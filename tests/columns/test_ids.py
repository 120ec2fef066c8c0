"""Unit ids in the forms in which people hold them."""

import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.fitted import FORMULA, draw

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
