"""Terms of many levels are shown apart."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.model.levels import long_terms
from mtl_stream.report import plots

rng = np.random.default_rng(0)
ROWS = pd.DataFrame({"u": np.arange(2000) % 20, "week": np.arange(2000) // 50})
ROWS["x"], ROWS["g"] = rng.normal(size=2000), rng.choice(["<a>", "b", "c"], 2000)
ROWS["y"] = ROWS.week + ROWS.x + rng.normal(size=20)[ROWS.u] + rng.normal(0, 0.1, 2000)


@pytest.fixture(scope="module")
def fit():
    return mtl.fit(ROWS, "y ~ g + factor(week) + x + (1 | u)", n_subgroups=1)


def test_the_rows_of_each_long_term():
    fit = mtl.fit(ROWS, "y ~ factor(week %% 13) * g + x:factor(week %% 14) + (1 | u)")
    assert [(t.name, t.rows.tolist(), t.n_levels, t.references) for t in long_terms(fit)] == [
        ("factor(week %% 13):g", [*range(14, 38)], 39, ["factor(week %% 13)[0]", "g[<a>]"]),
        ("x:factor(week %% 14)", [*range(38, 52)], 14, []),
    ]


def test_the_summary_and_the_page_give_its_ends(fit, tmp_path):
    fit.report(tmp_path / "report.html", plots=False)
    for text in (fit.summary(), (tmp_path / "report.html").read_text(), fit._repr_html_()):
        assert "39 coefficients for 40 levels, against factor(week)[0]" in text
        assert f"{fit.beta.iloc[2:-1].std():.4g}" in text
        assert [w for w in range(1, 40) if f"(week)[{w}]" in text] == [1, 2, 3, 37, 38, 39]
        assert text.index("g[c]") < text.index("(week)[39]") < text.index("(week)[1]")


@pytest.mark.parametrize(("most", "weeks"), [(39, range(1, 40)), (4, [1, 20, 21, 39])])
def test_the_plot_gives_it_a_strip(fit, monkeypatch, most, weeks):
    monkeypatch.setattr(plots, "_MOST_LEVELS", most)
    _, shared, strip = fit.plot.coefficients().axes
    assert [tick.get_text() for tick in shared.get_yticklabels()] == ["g[b]", "g[c]", "x"]
    assert strip.get_xticklabels()[-1].get_text() == "39"
    np.testing.assert_allclose(strip.collections[1].get_offsets()[:, 1], weeks, atol=0.1)


def test_many_empty_cells_are_one_finding():
    fit = mtl.fit(ROWS, "y ~ factor(week) * factor(week %% 2) + (1 | u)", n_subgroups=1)
    [found] = [note for note in fit.findings if "dropped" in note]
    assert found.startswith("40 columns are constant or linear combinations")
