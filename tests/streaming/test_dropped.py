"""Dropped rows are counted by column and cause, with the units that lost every row."""

import numpy as np
import pytest

import mtl_stream as mtl
from mtl_stream.comparison.child import Job
from mtl_stream.fitting.options import FitOptions
from mtl_stream.streaming.passes import Reading
from tests.support.fitted import draw
from tests.support.summary_checks import Blocks

FORMULA = "y ~ log(x) + (1 + z | unit)"
OPTIONS = {"weights": "w", "where": "day > 0"}
ROWS = draw(12, 300).assign(x=lambda d: d.x.abs(), y=lambda d: d.y.abs().round(), w=1.0, day=1.0)
ROWS.loc[ROWS.unit == 3, "x"] = np.nan
ROWS.loc[ROWS.unit == 5, "w"] = 0.0
ROWS.loc[ROWS.unit == 7, "day"] = np.nan
ROWS.loc[ROWS.index[ROWS.unit == 3][:2].union(ROWS.index[ROWS.unit == 0][:4]), "y"] = np.nan
COUNTS = [["day", "missing", 300], ["w", "zero", 300], ["x", "missing", 300], ["y", "missing", 6]]


def assert_counted(result):
    assert result.n_dropped == 904
    assert result.dropped.to_numpy().tolist() == COUNTS
    assert result.lost_units.tolist() == [3, 5, 7]


@pytest.mark.parametrize("data", [ROWS, ROWS.sort_values("unit"), Blocks(ROWS, 100)], ids=type)
def test_a_pass_counts_them_in_any_order(data):
    assert_counted(mtl.summarize(data, FORMULA, **OPTIONS))


def test_every_kind_of_fit_counts_them_and_keeps_the_counts(tmp_path):
    assert_counted(mtl.fit(ROWS, FORMULA, family="poisson", n_subgroups=1, **OPTIONS))
    assert_counted(Job("ipd", ROWS, FORMULA, Reading(**OPTIONS), FitOptions()).fit())
    summaries = mtl.summarize(ROWS, FORMULA, **OPTIONS)
    for result in (summaries, mtl.fuse(summaries)):
        result.save(tmp_path / "saved", overwrite=True)
        assert_counted(saved := mtl.load(tmp_path / "saved"))
    text = " ".join(saved.summary().split())
    assert "x missing in 300" in text
    assert "The fit lacks 3 units that lost every row: 3, 5, 7." in text


def test_a_unit_with_rows_in_another_part_is_not_lost():
    later = mtl.summarize(ROWS[ROWS.unit == 5].assign(w=2.0), FORMULA, **OPTIONS)
    assert mtl.merge([mtl.summarize(ROWS, FORMULA, **OPTIONS), later]).lost_units.tolist() == [3, 7]


def test_a_store_without_small_units_does_not_name_the_lost(tmp_path):
    mtl.summarize(ROWS, FORMULA, **OPTIONS).save(tmp_path / "shared", min_unit_size=300)
    shared = mtl.load(tmp_path / "shared")
    assert not len(shared.lost_units)
    assert ["unit", "under min_unit_size", 296] in shared.dropped.to_numpy().tolist()
