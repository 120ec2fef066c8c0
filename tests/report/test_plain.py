"""The plain sentences say what is true of simulated subgroups."""

import re

import numpy as np
import pytest

import mtl_stream as mtl
from mtl_stream.report.plain import answer, number, percent
from tests.support.fitted import FORMULA, draw, erratic_rows

THIRDS = {unit: "abc"[unit % 3] for unit in range(45)}


def figure(pattern, sentence):
    return float(re.search(pattern.replace("#", r"(\d+(?:\.\d+)?)"), sentence)[1])


def test_found_subgroups_and_an_outlier():
    fit = mtl.fit(erratic_rows().eval("z = z + 100"), FORMULA)
    *subgroups, outliers, trust = answer(fit)
    steep, high = subgroups[fit.labels[0]], subgroups[fit.labels[1]]
    assert steep.startswith(f"Subgroup {fit.labels[0]} has 50 units (33%): y rises by")
    assert figure("rises by # when z rises by 1", steep) == pytest.approx(2, abs=0.25)
    assert figure("y is # higher than in the average unit", high) == pytest.approx(4, abs=0.3)
    assert outliers.startswith("1 unit is an outlier")
    assert trust.startswith("The grouping is clear")
    assert " ".join(fit.summary().split()).startswith(" ".join(answer(fit)))


def test_one_population():
    rows = draw(n_units=300).query("unit % 3 == 0")
    first, trust = answer(mtl.fit(rows, FORMULA))
    assert first.startswith("The 100 units form one population")
    assert figure("changes by # to", first) == pytest.approx(2 - 0.8, abs=0.25)
    assert "differ by degree" in trust
    assert answer(mtl.fit(rows, FORMULA, n_subgroups=1))[1] == "No subgroups were looked for."
    assert "may be slices" in answer(mtl.fit(rows, FORMULA, n_subgroups=2))[-1]
    many = answer(mtl.fit(rows, FORMULA, labels={unit: unit % 20 for unit in rows.unit}))
    assert many[12] == "The other subgroups, 8 of them, hold 40 units."


def test_counts_are_told_as_ratios():
    rows = draw()
    rows["y"] = np.random.default_rng(0).poisson(np.exp(rows.y / 4 + 1))
    first, *_, trust = answer(mtl.fit(rows, FORMULA, family="poisson", labels=THIRDS))
    assert figure("mean of y is multiplied by #", first) == pytest.approx(np.exp(0.5), rel=0.1)
    assert "given, not found" in trust


def test_categories_interactions_and_curves():
    rows = draw(rows=60)
    rows["g"] = np.where(rows.x > 0, "on", "off")
    first = rows.unit % 3 == 0
    noise = np.random.default_rng(1).normal(size=len(rows))

    def told(y, formula):
        return answer(mtl.fit(rows.assign(y=y + noise), formula, labels=THIRDS))[0]

    sentence = told(3 * first * (rows.g == "on"), "y ~ (g | unit)")
    assert figure("g is on, y is # higher than where it is off", sentence) == pytest.approx(3, 0.1)
    sentence = told(3 * first * rows.z, "y ~ x:z + (z | unit)")
    assert figure("the coefficient of z is #", sentence) == pytest.approx(3, 0.1)
    rows["t"] = np.random.default_rng(2).uniform(0, 10, len(rows))
    sentence = told(first * rows.t * (10 - rows.t) * 0.24, "y ~ (poly(t, 2) | unit)")
    assert figure("near t = #", sentence) == pytest.approx(5, abs=0.6)
    assert figure("where y is # higher", sentence) == pytest.approx(6 * 2 / 3, 0.1)


def test_the_summary_has_subgroups_first_then_references_and_correlations():
    rows = draw()
    fit = mtl.fit(rows.assign(g=np.where(rows.x > 0, "on", "off")), "y ~ g + (1 + z | unit)")
    text, psi = fit.summary(), fit.psi.to_numpy()
    assert text.index("Coefficients of each subgroup") < text.index("g[on]")
    assert "Reference levels: g = 'off'" in text
    assert f"Intercept and z {psi[0, 1] / np.sqrt(psi[0, 0] * psi[1, 1]):.2f}" in text
    apart = mtl.fit(rows.assign(g=rows.x > 0), "y ~ x + (1 + z || unit)").summary()
    assert "Correlations" not in apart
    assert "Reference" not in apart


def test_numbers_do_not_mislead():
    assert [number(x) for x in (999.7, -0.0, 0.012345)] == ["1,000", "0", "0.0123"]
    assert [percent(x) for x in (0.001, 0.997, 1.0)] == ["under 1%", "over 99%", "100%"]
