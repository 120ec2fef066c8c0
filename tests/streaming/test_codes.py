"""A code in the argument of a whole-column call leaves the clean rows' fit, and real tails stay."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import mtl_stream as mtl
from mtl_stream.streaming.codes import Tails

SPOILT = [130, 700, 1100]


def draw(x, effect, family="gaussian"):
    rng, unit = np.random.default_rng(0), np.arange(len(x)) // 20
    eta = effect + 0.5 * rng.normal(size=len(x))[unit]
    if family == "gaussian":
        y = eta + rng.normal(size=len(x))
    else:
        y = rng.binomial(1, expit(eta)) if family == "binomial" else rng.poisson(np.exp(eta))
    return pd.DataFrame({"u": unit, "x": x, "y": 1.0 * y})


@cache
def clean(family="gaussian"):
    x = np.random.default_rng(1).uniform(20, 80, 1200)
    return draw(x, np.cos((x - 50) / 12), family)  # no straight line shows this


def spoil(rows, value=-9999.0, columns="x", places=SPOILT):
    rows = rows.copy()
    rows.loc[places, columns] = value
    return rows


def fit(rows, term="ns(x, 3)", **options):
    return mtl.fit(rows, f"y ~ {term} + (1 | u)", max_subgroups=1, **options)


def assert_same(found, expected):
    assert found.design.constants == expected.design.constants
    pd.testing.assert_frame_equal(found.coef_table(), expected.coef_table(), rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "term", "value"),
    [
        *[(family, "ns(x, 3)", -9999) for family in ("binomial", "poisson", "negative_binomial")],
        ("gaussian", "bs(x, 5)", [-9999, 999, 9.96921e36]),
        ("gaussian", "ns(x, 3, Boundary.knots = c(20, 80))", -9999),
        ("gaussian", "I(scale(x)^2)", 9999),
        ("gaussian", "poly(scale(x), 2)", -9999),
    ],
)
def test_a_code_leaves_the_fit_of_the_clean_rows(family, term, value):
    found = fit(spoil(clean(family), value), term, family=family)
    assert found.dropped.to_numpy().tolist() == [["x", "wild", 3]]
    assert_same(found, fit(clean(family).drop(SPOILT), term, family=family))


@pytest.mark.parametrize("kind", ["ns", "bs"])
def test_a_spline_whose_constants_are_written_out_is_judged_beyond_its_ends(kind):
    term = f"{kind}(x, knots = c(40, 60), Boundary.knots = c(20, 80))"
    assert_same(fit(spoil(clean()), term), fit(clean().drop(SPOILT), term))


def test_summaries_leave_out_whole_records_and_whole_units():
    rows = spoil(spoil(clean(), columns=["x", "y"]), places=range(20))
    summaries = mtl.summarize(rows, "y ~ ns(x, 3) + (1 | u)")
    assert (summaries.n_dropped, summaries.lost_units.tolist()) == (23, [0])
    assert_same(mtl.fuse(summaries, max_subgroups=1), fit(clean().drop([*range(20), *SPOILT])))


@pytest.mark.parametrize("response", ["text", "cbind(y, 1 - y)"])
def test_a_level_that_the_outcomes_follow_stays(response):
    x = np.where(np.arange(4000) % 11, np.arange(4000) % 7, 500.0)
    for effect, n_dropped in ((6.0 * (x > 7), 0), (0 * x, np.count_nonzero(x > 7))):
        rows = draw(x, effect - 2, "binomial")
        rows["text"] = rows.y.map({0: "no", 1: "yes"})
        formula = f"{response} ~ scale(x) + (1 | u)"
        assert mtl.fit(rows, formula, family="binomial", n_subgroups=1).n_dropped == n_dropped


def test_a_far_value_that_the_response_follows_is_an_end():
    x = spoil(clean(), 5000.0).x
    found = fit(draw(x, x / 20))
    assert found.n_dropped == 0
    assert next(iter(found.design.constants.values())).text.endswith(", 5000.0))")


@pytest.mark.parametrize("term", ["ns(x, 3)", "bs(x, 5)"])
def test_a_wild_response_at_the_end_of_a_spline_is_dropped(term):
    places = clean().x.nlargest(2).index
    assert fit(spoil(clean(), columns="y", places=places), term).dropped.rows.tolist() == [2]


def test_a_code_in_a_scaled_response_does_not_set_the_scale():
    rows = spoil(clean(), columns="y"), clean().drop(SPOILT)
    assert_same(*(mtl.fit(each, "scale(y) ~ x + (1 | u)", max_subgroups=1) for each in rows))


def test_common_noise_trusts_a_code():
    found = fit(spoil(clean()), noise="common")
    assert (found.n_dropped, found.n_passes) == (0, 2)


@pytest.mark.parametrize("law", ["cauchy", "lognormal", "pareto", "zeros"])
def test_heavy_tails_are_seldom_isolated(law):
    rng, size = np.random.default_rng(2), (100, 2000)
    columns = {
        "cauchy": rng.standard_cauchy(size),
        "lognormal": rng.lognormal(0, 2, size),
        "pareto": rng.pareto(1, size).round(),
        "zeros": rng.lognormal(5, 2, size) * (rng.random(size) < 0.005),
    }[law]
    assert sum(len(Tails().plus(x).isolated()) > 0 for x in columns) <= 2


def test_tails_are_exact_however_the_column_is_cut():
    x = np.random.default_rng(3).normal(size=9000).round(2)
    values, size = np.unique(x, return_counts=True)
    first = Tails().plus(x[:5000]).plus(x[5000:5010]).plus(x[:0])
    found, ends = first.joined([Tails().plus(x[5010:])]), np.r_[:32, -32:0]
    assert found.n_rows == 9000
    np.testing.assert_array_equal([found.values, found.size], [values[ends], size[ends]])


def test_codes_stay_out_when_a_checkpointed_pass_starts_again(tmp_path):
    rows = clean().assign(g=np.arange(1200) % 70)
    spoil(rows).to_parquet(tmp_path / "rows.parquet")
    term = "ns(x, 3) + factor(g)"
    found = fit(tmp_path / "rows.parquet", term, checkpoint=tmp_path / "kept")
    assert_same(found, fit(rows.drop(SPOILT), term))
