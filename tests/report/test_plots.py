"""What the plots draw."""

import io
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.report.drawing import axis_label, colour
from tests.support.fitted import AWKWARD_FORMULA, FORMULA, GRID_FORMULA, awkward_rows, draw, grid


@pytest.fixture(scope="module")
def fit():
    return mtl.fit(draw(), FORMULA)


def drawn(figure):
    """Render, which is when matplotlib warns or fails, and return the axes."""
    figure.savefig(io.BytesIO(), dpi=30)
    return figure.axes


def test_units_are_their_own_estimates_by_subgroup(fit):
    [axes] = drawn(fit.plot.units())
    assert len(axes.lines) == 3
    x, z = draw()[["x", "z"]].mean()
    own, alpha = (
        each.assign(Intercept=each.Intercept + each.z * z + fit.beta.x * x)
        for each in (fit.unit_estimates, fit.alpha)
    )
    for subgroup, line in enumerate(axes.lines):
        np.testing.assert_allclose(line.get_xydata(), own[fit.labels == subgroup])
        assert line.get_color() == colour(subgroup)
    np.testing.assert_allclose([text.get_position() for text in axes.texts], alpha)
    [histogram] = drawn(fit.plot.units(["z"], shrunk=True))
    assert histogram.patches[-1].get_data().values.sum() == fit.n_units
    with pytest.raises(mtl.ModelError, match="no heterogeneous term 'x'"):
        fit.plot.units(["x"])


def test_intervals_are_the_table(fit):
    table = fit.coef_table(level=0.8, clustered=True).set_index("term")
    panels = drawn(fit.plot.coefficients(level=0.8, clustered=True))
    for axes, term in zip(panels, ["Intercept", "z", "x"], strict=True):
        ends = np.array(axes.collections[0].get_segments())[:, :, 0]
        np.testing.assert_allclose(ends, table.loc[[term], ["ci_low", "ci_high"]])


def test_the_path_and_the_criterion(fit):
    top, _, criterion = drawn(fit.plot.path("z"))
    lines = np.array(top.collections[0].get_segments())
    np.testing.assert_allclose(lines[:, :, 1].T, fit.path["theta"].sel(term="z"))
    np.testing.assert_allclose(criterion.lines[0].get_ydata(), fit.selection)
    with pytest.raises(mtl.ModelError, match="no solution path"):
        mtl.fit(draw(), FORMULA, n_subgroups=1).plot.path()


def test_a_grid_maps_itself():
    fit = mtl.fit(grid(), GRID_FORMULA)
    [axes] = drawn(fit.plot.map())
    cells = axes.collections[0].get_array().filled(np.nan)
    np.testing.assert_array_equal(cells, fit.to_xarray()["labels"].sortby("lat"))
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("lon", "lat")


def test_many_subgroups_are_numbered_on_the_map():
    fit = mtl.fit(draw(), FORMULA, labels={unit: unit // 3 for unit in range(45)})
    [axes] = drawn(fit.plot.map(pd.DataFrame({"x": fit.labels, "y": fit.units % 3})))
    numbers = {text.get_text(): text.get_position() for text in axes.texts}
    assert numbers == {str(subgroup): (subgroup, 1) for subgroup in range(15)}


def test_locations_are_matched_by_id(fit):
    ids = np.arange(50)[:2:-1]
    locations = pd.DataFrame({"unit": ids.astype(str), "Latitude": ids % 7, "Longitude": ids})
    [axes] = drawn(fit.plot.map(locations))
    for subgroup, line in enumerate(axes.lines):
        assert set(line.get_xdata()) == set(fit.units[fit.labels == subgroup]) - {0, 1, 2}
    assert axes.get_title("right") == "3 units have no location"
    points = fit.plot.map(locations.set_index("unit"), term="z").axes[0].collections[0]
    np.testing.assert_allclose(points.get_array(), fit.unit_coefs["z"][3:])

    for wrong, message in [
        (None, "Give locations"),
        (locations.drop(columns="Latitude"), "no coordinates"),
        (locations.assign(unit="elsewhere").head(1), "none of the fit's units"),
        (locations.assign(unit=4), "two places"),
    ]:
        with pytest.raises(mtl.DataError, match=message):
            fit.plot.map(wrong)


def test_a_unit_of_two_columns_lies_where_its_store_does(fit):
    units = pd.MultiIndex.from_product([range(15), list("abc")], names=["store", "brand"])
    stores = pd.DataFrame({"store": range(15), "x": range(15), "y": 0.0})
    [axes] = replace(fit, units=units).plot.map(stores).axes
    assert sorted(np.concatenate([line.get_xdata() for line in axes.lines])) == sorted(
        [*range(15)] * 3
    )


def test_heterogeneity_with_awkward_names():
    result = mtl.heterogeneity(mtl.summarize(awkward_rows(), AWKWARD_FORMULA))
    bars, *spreads = drawn(result.plot())
    np.testing.assert_allclose(
        [bar.get_width() for bar in bars.patches], result.table["variance_explained"]
    )
    assert len(spreads) == 3


def test_a_missing_extra_is_named(fit, monkeypatch, tmp_path):
    from mtl_stream.report import drawing

    drawing._figure_class.cache_clear()
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        fit.plot.units()
    fit.report(tmp_path / "page.html", plots=False)
    assert "<img" not in (tmp_path / "page.html").read_text()


def test_coordinates_from_a_text_file_map_themselves(tmp_path):
    grid().to_dataframe().to_csv(tmp_path / "cells.csv")
    text, cells = (mtl.fit(data, GRID_FORMULA) for data in (tmp_path / "cells.csv", grid()))
    found, expected = (each.plot.map(term="z").axes[0].collections[0] for each in (text, cells))
    np.testing.assert_allclose(found.get_coordinates(), expected.get_coordinates())
    np.testing.assert_allclose(found.get_array(), expected.get_array(), atol=1e-4)


def test_long_names_of_subgroups_stand_in_the_legend_and_letters_mark_them(fit):
    names = np.array(["Price-sensitive suburbs", "Inner-city outlets", "Rural stores"])
    figure = mtl.fit(draw(), FORMULA, labels=fit.labels.map(names.__getitem__)).plot.units()
    assert [text.get_text() for text in drawn(figure)[0].texts] == ["A", "B", "C"]
    assert figure.legends[0].get_texts()[0].get_text().startswith("A: Inner-city outlets (")


def test_a_long_name_of_a_term_takes_several_lines():
    assert (
        axis_label("advertising_spend_in_previous_week") == "advertising_spend_in_\nprevious_week"
    )
    assert axis_label("x" * 21 + "$y") == "x" * 21 + "\n\\$y"
