"""Names given with `labels=` are kept."""

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from tests.support.fitted import ALPHA, FORMULA, GRID_FORMULA, draw, grid

ROWS = draw().query("unit % 3 != 2 or unit < 20")  # so that sizes and names differ in order
UNITS = np.unique(ROWS.unit)
NAMES = ["west", "north", "east $1$"]


def given(names):
    return pd.Series([names[unit % 3] for unit in UNITS], UNITS)


@pytest.fixture(scope="module")
def fit():
    return mtl.fit(ROWS, FORMULA, labels=given(NAMES))


def test_tables_have_the_names(fit):
    order = sorted(NAMES)
    assert fit.labels.tolist() == given(NAMES).tolist()
    assert fit.sizes.to_dict() == {"east $1$": 6, "north": 15, "west": 15}
    np.testing.assert_allclose(fit.alpha.loc[NAMES], ALPHA, atol=0.5)
    assert fit.membership.idxmax(axis=1).tolist() == given(NAMES).tolist()
    assert fit.coef_table().subgroup.dropna().unique().tolist() == order
    assert fit.unit_table().subgroup[::2].tolist() == given(NAMES).tolist()
    assert fit.compare_subgroups().iloc[-1][["subgroup", "other"]].tolist() == order[1:]
    assert fit.to_xarray().alpha.sel(subgroup="west").values.tolist() == [*fit.alpha.loc["west"]]
    assert "Subgroup 'east $1$' has 6 units" in fit.summary()


def test_exports_and_predictions_follow_them(fit, tmp_path):
    fit.export(tmp_path / "units.csv")
    assert pd.read_csv(tmp_path / "units.csv").subgroup.tolist() == given(NAMES).tolist()
    fit.export(tmp_path / "shares.csv", table="membership")
    assert pd.read_csv(tmp_path / "shares.csv").subgroup_north[1] == 1
    row = pd.DataFrame({"unit": [1], "x": 0.0, "z": 0.0})
    found = fit.predict(row, level="subgroup", interval=0.9).prediction[0]
    assert found == pytest.approx(fit.alpha.Intercept["north"])
    assert fit.with_units(ROWS.query("unit == 2").assign(unit=99)).labels[99] == "east $1$"


@pytest.mark.parametrize(
    ("names", "kept"),
    [
        ([2, 1, 0], [0, 1, 2]),
        ([30, 10, 2.5], [2.5, 10, 30]),
        ([True, False, False], [False, True]),
        (["10", "9", "01"], ["01", "9", "10"]),
        ([1, "a", (2, 3)], ["(2, 3)", "1", "a"]),
    ],
)
def test_any_names_are_saved(names, kept, tmp_path):
    mtl.fit(ROWS, FORMULA, labels=given(names)).save(tmp_path / "fit.zarr")
    loaded = mtl.load(tmp_path / "fit.zarr")
    assert loaded.subgroups.tolist() == kept
    assert loaded.coef_table().subgroup.dropna().unique().tolist() == kept
    assert loaded.alpha.z[loaded.labels[0]] == pytest.approx(2, abs=0.4)


def test_an_ordered_category_keeps_its_order():
    labels = given(NAMES).astype(pd.CategoricalDtype([*NAMES, "unused"], ordered=True))
    assert mtl.fit(ROWS, FORMULA, labels=labels).subgroups.tolist() == NAMES


def test_counts_keep_them_too():
    counts = ROWS.assign(y=np.random.default_rng(0).poisson(np.exp(ROWS.y / 4)))
    fit = mtl.fit(counts, FORMULA, family="poisson", labels=given(NAMES))
    assert fit.labels.tolist() == given(NAMES).tolist()
    np.testing.assert_allclose(fit.alpha.loc[NAMES], ALPHA / 4, atol=0.35)


def test_plots_show_them(fit):
    shown = ["east \\$1\\$", "north", "west"]
    assert [text.get_text() for text in fit.plot.units().axes[0].texts] == shown
    assert [t.get_text() for t in fit.plot.coefficients().axes[0].get_yticklabels()] == shown
    cells = mtl.fit(grid(), GRID_FORMULA).labels.map(["left", "right"].__getitem__)
    mapped = mtl.fit(grid(), GRID_FORMULA, labels=cells)
    assert mapped.plot.map().legends[0].texts[1].get_text() == "right (23)"
    assert set(mapped.to_xarray().labels.values.flat) == {"left", "right", ""}
