"""Which terms are absorbed, and that this changes no result."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.periods import (
    assert_same_fit,
    dated,
    plain,
    weekly,
    with_columns,
)

ROWS = weekly()
NAMED = ROWS.assign(name="w" + ROWS.week.astype(str), day=dated(ROWS).week)
NAMED["ranked"] = pd.Categorical(NAMED.name, [f"w{n}" for n in range(75, -1, -1)], ordered=True)


@pytest.mark.parametrize(
    "terms",
    [
        "factor(week) + (1 + z | u)",
        "factor(day) + g + offset(site / 4) + (1 + z | u)",
        "ranked + (1 + z || u)",
        "relevel(name, ref = 'w5') + (1 + z | u)",
        "factor(week) * w + (1 + z | u)",
        "w:factor(week) + (1 + z | u)",
        "factor(week):I(w * (week != 7)) + (1 + z | u)",
        "0 + g + name + (0 + z | u)",
        "name + (1 + z | u) + (1 | site)",
    ],
)
def test_an_absorbed_term_gives_what_its_columns_give(terms, monkeypatch):
    formula, options = f"y ~ x + {terms}", {"weights": "w", "where": "z > -2"}
    fit = plain(NAMED, formula, **options)
    expected = with_columns(monkeypatch, plain, NAMED, formula, **options)
    assert fit.absorbed
    assert not expected.absorbed
    assert fit.formula == formula
    # Costly blocks stop within 0.001 of the deviance, which leaves 24 units' Psi loose by 1%.
    assert_same_fit(fit, expected, 5e-3)
    np.testing.assert_allclose(fit.predict(NAMED), expected.predict(NAMED), atol=1e-3)


@pytest.mark.parametrize(
    ("terms", "n_weeks", "n_absorbed"),
    [
        ("factor(week)", 60, 0),
        ("factor(week)", 61, 1),
        ("factor(week) * g", 100, 0),
        ("factor(week) * g", 101, 1),
        ("absorb(week)", 3, 1),
        ("absorb(1 + w | week)", 3, 2),
    ],
)
def test_how_many_levels_are_absorbed(terms, n_weeks, n_absorbed):
    summaries = mtl.summarize(weekly(12, n_weeks), formula := f"y ~ {terms} + (1 | u)")
    assert len(summaries.design().further) == n_absorbed
    assert repr(summaries).startswith(f"Summaries of {formula}\n")


def test_an_absorbed_interaction_has_the_fitted_values_of_its_columns():
    fit, expected = (
        plain(ROWS, f"y ~ {t} + (1 | u)") for t in ("absorb(g:week)", "g * factor(week)")
    )
    assert len(fit.beta) == len(expected.beta) == 139
    np.testing.assert_allclose(fit.predict(ROWS), expected.predict(ROWS), atol=1e-4)


def test_a_trend_beside_its_absorbed_periods_is_dropped_with_a_finding():
    fit = plain(ROWS, "y ~ week + factor(week) + (1 | u)")
    assert any(note.startswith("week is a linear combination") for note in fit.findings)


@pytest.mark.parametrize("spelling", ["{}.5", "{},5", "${},200", "{}%"])
def test_amounts_in_text_do_not_pass_for_a_category(spelling):
    text = pd.Series([spelling.format(n % 400) for n in ROWS.index]).mask(
        ROWS.index == 9, "refused"
    )
    with pytest.raises(mtl.LimitError, match=r"as.numeric\(price\)"):
        mtl.summarize(ROWS.assign(price=text), "y ~ price + (1 | u)")
    assert len(plain(ROWS.assign(price=text), "y ~ factor(price) + (1 | u)").beta) == 400


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("(y | week)", "both the response and a term"),
        ("x:absorb(week)", "on its own"),
        ("absorb(0 | week)", "no term that differs"),
        ("absorb(g | week)", r"write absorb\(g:week\)"),
        ("(1 | week) + factor(week)", r"twice, the second time in the term factor\(week\)"),
    ],
)
def test_mistakes_are_named(term, message):
    with pytest.raises(mtl.FormulaError, match=message):
        mtl.fit(ROWS, f"y ~ (1 | u) + {term}")


def test_the_limit_on_absorbed_levels():
    rows = pd.DataFrame({"week": np.arange(100_001), "u": 0, "y": 1.0})
    assert mtl.summarize(rows[1:], "y ~ factor(week) + (1 | u)").n_rows == 100_000
    with pytest.raises(mtl.LimitError, match="limit is 100,000"):
        mtl.summarize(rows, "y ~ factor(week) + (1 | u)")


def test_a_nesting_is_its_bars():
    rows = ROWS.assign(town=ROWS.u // 8, school=ROWS.u // 2 % 4, child=ROWS.u % 2)
    nested = plain(rows, "y ~ x + (1 | town / school / child)")
    assert list(nested.variances) == ["town:school:child", "town:school", "town"]
    assert_same_fit(nested, plain(rows, "y ~ x + (1 | u) + (1 | town:school) + (1 | town)"))
