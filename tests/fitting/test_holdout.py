"""Held-out rows choose the number of subgroups."""

import pytest

import mtl_stream as mtl
from tests.support import fitted
from tests.support.dense import FORMULA, make_case


def test_held_out_units_choose_the_number_of_subgroups():
    data = make_case(2, [15] * 240, n_subgroups=3).data
    train, test = (
        mtl.summarize(data, FORMULA, where=where) for where in ("unit < 90", "unit >= 90")
    )
    fit = mtl.fuse(train, holdout=test, max_subgroups=8)
    assert fit.n_subgroups == 3
    gap = fit.score(test).log_density - mtl.fuse(train, n_subgroups=1).score(test).log_density
    assert fit.selection[1] == pytest.approx(2 * gap * test.n_rows)
    assert "held-out" in fit.summary()


def test_later_rows_of_known_units_do_not_upset_the_number_of_subgroups():
    for seed in range(11, 15):
        rows = fitted.draw(rows=40, seed=seed)
        holdout = mtl.summarize(rows[1400:], fitted.FORMULA)
        assert mtl.fit(rows[:1400], fitted.FORMULA, holdout=holdout).n_subgroups == 3
