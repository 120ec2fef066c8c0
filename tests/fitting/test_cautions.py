"""Findings about formulas that mislead, and none about those that are right."""

import re

import numpy as np
import pytest

import mtl_stream as mtl
from tests.support.factors import as_family, schools, shocks
from tests.support.panels import FORMULA, simulate


def found(fit, words):
    return [note for note in fit.findings if words in note]


def test_levels_that_differ_under_a_bar_without_intercept():
    rows = simulate(0).data
    summaries = mtl.summarize(rows.assign(z=rows.z + 5), FORMULA)
    fit = mtl.fuse(summaries, formula="y ~ x1 + x2 + (0 + z | unit)", n_subgroups=1)
    (note,) = found(fit, "differ in level")
    assert note.endswith(f"Write {FORMULA}")
    assert not found(mtl.fuse(summaries, n_subgroups=1), "differ in level")


@pytest.mark.parametrize("seed", range(3))
def test_equal_levels_need_no_intercept_in_the_bar(seed):
    sample = simulate(seed, unequal=0.4)
    rows = sample.data.assign(y=sample.data.y - sample.theta[sample.data.unit, 0] + 3)
    fit = mtl.fit(rows, "y ~ x1 + x2 + (0 + z | unit)", n_subgroups=1)
    assert not found(fit, "differ in level")


def with_means(seed, between, **options):
    """Return rows in which x1 has the effect 0.5 within units, and `between` between them."""
    rows = simulate(seed, n_units=200, **options).data
    shift = np.random.default_rng(seed + 100).normal(size=200)[rows.unit]
    rows = rows.assign(x1=rows.x1 + shift, y=rows.y + 0.5 * shift)
    mean = rows.groupby("unit").x1.transform("mean")
    return rows.assign(mean_x1=mean, y=rows.y + (between - 0.5) * mean)


def test_an_effect_that_differs_within_and_between_units():
    rows = with_means(0, between=-1.0)
    (note,) = found(mtl.fit(rows, FORMULA, n_subgroups=1), "within units")
    told = re.match(r"The effect of x1 is (\S+) within units and clearly lower between", note)
    assert float(told[1]) == pytest.approx(0.5, abs=0.05)
    assert "each unit's mean of x1" in note

    parted = mtl.fit(rows, "y ~ x1 + x2 + mean_x1 + (1 + z | unit)", n_subgroups=1)
    assert not found(parted, "within units")
    np.testing.assert_allclose(parted.beta[["x1", "mean_x1"]], [0.5, -1.5], atol=0.1)


@pytest.mark.parametrize("options", [{}, {"ar": 0.9}, {"unequal": 0.7}], ids=str)
def test_a_right_formula_gets_no_caution(options):
    for seed in range(4):
        fit = mtl.fit(with_means(seed, between=0.5, **options), FORMULA, n_subgroups=1)
        assert not found(fit, "within units") + found(fit, "differ in level") + found(fit, "wild")


def in_family(drawn, family):
    return drawn if family == "gaussian" else as_family(drawn, family, 0)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
def test_shocks_that_a_term_follows_are_better_absorbed(family):
    drawn = in_family(shocks(0, n_units=50, n_periods=50, n_subgroups=1), family)
    (note,) = found(mtl.fit(drawn.data, drawn.formula, family=family), "blends")
    told = re.match(r"The effect of x is (\S+) within levels of period and clearly higher", note)
    assert note.endswith("write absorb(period) in place of (1 | period).")
    formula = drawn.formula.replace("(1 | period)", "absorb(period)")
    absorbed = mtl.fit(drawn.data, formula, family=family)
    assert not found(absorbed, "blends")
    assert float(told[1]) == pytest.approx(absorbed.beta["x"], abs=0.03)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson"])
@pytest.mark.parametrize("between", [0.0, 2.0])
def test_a_bar_with_slopes_needs_the_means_of_its_levels(family, between):
    drawn = schools(0, n_children=5, n_subgroups=1, spread=0.7)
    rows = drawn.data
    shift = np.random.default_rng(1).normal(size=40)[rows.school]
    rows["x"] += shift
    rows[["y", "mean"]] += (0.5 - between) * shift[:, None]
    fit = mtl.fit(in_family(drawn, family).data, drawn.formula, family=family, n_subgroups=1)
    assert len(found(fit, "each school's mean of x")) == (between > 0)
    assert not found(fit, "effect of w")


@pytest.mark.parametrize("between", [0.5, -1.0])
def test_units_of_a_binary_response_are_judged_by_their_plain_means(between):
    rows = with_means(0, between)
    rows["y"] = rows.y > 1 + np.random.default_rng(0).logistic(size=len(rows))
    fit = mtl.fit(rows, FORMULA, family="binomial", n_subgroups=1)
    assert len(found(fit, "within units and clearly lower")) == (between < 0)
