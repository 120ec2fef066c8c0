"""The HTML report, opened in a real browser at the widths of a desktop and a phone."""

import json
from dataclasses import replace
from html import escape

import numpy as np
import pandas as pd
import pytest

import mtl_stream as mtl
from mtl_stream.io.tables import unescaped
from mtl_stream.report import pictures, plain, unit_list
from mtl_stream.report.text import answer
from tests.support.browser import chromium
from tests.support.fitted import AWKWARD, AWKWARD_FORMULA, FORMULA, awkward_rows, draw
from tests.support.spreadsheets import is_formula

TITLE = "</title><script>document.title = 'ran'</script> $answer"
SLOPE = "<b>$z_$</b>"
NUMBERS = ["-10", "-9.5", "-2", "0.25", "0.5", "3", "10", "9007199254740992", "9007199254740993"]
TOWNS = ["Zürich HB", "Łódź", 'São "Paulo", SP', "12", "2"]
BOX = "return document.querySelector(arguments[0]).getBoundingClientRect()"


@pytest.fixture(scope="module")
def fit():
    rows = awkward_rows()
    rows.loc[rows["unit"] == "store 9", "=x"] = np.nan
    rows.loc[rows.index[rows["unit"] == "store 1"][:7], "y"] = np.nan
    known = pd.DataFrame({"unit": rows["unit"].unique(), "<i>area": np.arange(45.0)})
    return mtl.fit(rows, AWKWARD_FORMULA, unit_features=known)


def with_units(fit, ids, places, **changes):
    """Return `fit` with copies of the units at `places`, under other ids."""
    own = {k: v if v is None else v[places] for k, v in vars(fit.solution.units).items()}
    solution = replace(fit.solution, units=replace(fit.solution.units, **own | changes))
    return replace(fit, units=ids, count=fit.count[places], solution=solution)


@pytest.fixture(scope="module")
def pages(fit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    fit.report(folder / "whole.html", title=TITLE)

    # Two columns of ids, and units of chosen slopes and probabilities.
    ids = pd.MultiIndex.from_product([TOWNS, NUMBERS[::-1]], names=["town", "shelf"])
    places = np.full(len(ids), fit.labels.to_numpy().argmin())
    shares = np.tile([1.0, 0, 0], (len(ids), 1))
    shares[:3] = [0.997, 0, 0.003], [0.55, 0.4, 0.05], [0.9998, 0.0002, 0]
    slopes = np.r_[-1e-5, 5000, np.linspace(-0.9, 0.9, len(ids) - 2)]
    theta = fit.solution.units.theta[places]
    step = fit.departures.theta(theta + np.array([0, 1]))[:, 1] - fit.departures.theta(theta)[:, 1]
    theta[:, 1] += (slopes - fit.departures.theta(theta)[:, 1]) / step
    odd = with_units(fit, ids, places, probabilities=shares, theta=theta)
    odd.report(folder / "odd.html", plots=False)
    return folder


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with chromium(tmp_path_factory.mktemp("browser")) as browser:
        yield browser


@pytest.fixture(params=[(1280, 800), (390, 844)], ids=["desktop", "phone"])
def browser(running, request):
    running.resize(*request.param)
    return running


def test_the_answer_and_a_picture_come_first(browser, pages, fit):
    browser.open(pages / "whole.html")
    assert browser.text("h1") == answer(fit)
    assert browser.each("#plain p:not(.alert)") == plain.answer(fit)
    assert fit.formula not in browser.text("header")
    for first in ("#lead img", "#plain p"):
        assert 0 < browser.run(BOX, first)["bottom"] < browser.run("return innerHeight")
    assert browser.each("nav a", "hash") == [f"#{name}" for name in browser.each("section", "id")]
    browser.click("nav a[href='#units']")
    assert abs(browser.run(BOX, "#units")["top"]) < 2
    assert browser.run("return performance.getEntriesByType('resource').length") == 0
    assert browser.driver.get_log("browser") == []


def test_losses_and_features_are_told_and_names_stay_text(browser, pages, fit):
    browser.open(pages / "whole.html")
    assert "27 rows, and with them 1 whole unit" in browser.text("#plain a[href='#dropped']")
    assert browser.each("#dropped td") == ["=x", "missing", "20", "y", "missing", "7"]
    assert "By unit: store 9." in browser.text("#dropped")
    table = fit.feature_table()
    assert browser.each("#features td:first-child") == table["feature"].tolist()
    errors = list(map(float, browser.each("#features td:nth-child(4)")))
    np.testing.assert_allclose(errors, table["std_error"], rtol=1e-3)
    assert "peak memory" in browser.text("#details")

    assert browser.driver.title == TITLE
    assert set(AWKWARD) < set(browser.column("unit"))
    assert SLOPE in browser.each("#coefficients th")
    assert (len(browser.each("script")), browser.each("b, i")) == (2, [])
    browser.driver.find_element("id", "search").send_keys("<SCRIPT")
    assert browser.column("unit") == [AWKWARD[0]]


def test_plots_are_legible_and_nothing_is_hidden_without_a_cue(browser, pages):
    browser.open(pages / "whole.html")
    width = browser.run("return document.documentElement.clientWidth")
    assert browser.run("return document.documentElement.scrollWidth") == width
    dpi = pictures._PHONE_DPI if width < 500 else 130
    shown, drawn = (np.array(browser.each("img", each)) for each in ("width", "naturalWidth"))
    assert len(shown) == 4
    assert (8.5 / 72 * dpi * shown / drawn).min() > 10  # the pixels of a tick's label
    wide = np.greater(*(browser.each(".scroll", each) for each in ("scrollWidth", "clientWidth")))
    assert browser.each(".cue", "hidden") == (~wide).tolist()
    assert wide.any() == (width < 500)
    browser.run("document.querySelector('#units .scroll').scrollLeft = 999")
    assert browser.run(BOX, "#units td")["left"] >= 0
    assert browser.run(BOX, "#units td:last-child")["right"] <= width


def test_the_download_is_the_filtered_sorted_list(browser, pages, fit):
    browser.open(pages / "whole.html")
    browser.sort(SLOPE)
    header, *rows = browser.download("units.csv")
    slopes = fit.unit_coefs[SLOPE].sort_values()
    assert [unescaped(row[0]) for row in rows] == list(slopes.index)
    assert not any(is_formula(cell) for row in (header, *rows) for cell in row)
    np.testing.assert_allclose([float(row[header.index(SLOPE)]) for row in rows], slopes, atol=1e-5)

    browser.click("#subgroup option[value='1']")
    browser.sort(SLOPE)
    slopes = slopes[fit.labels == 1][::-1]
    assert browser.column("unit") == list(slopes.index)
    np.testing.assert_allclose(list(map(float, browser.column(SLOPE))), slopes, atol=0.006)
    assert [unescaped(row[0]) for row in browser.download("units.csv")[1:]] == list(slopes.index)


def test_back_keeps_the_controls_and_the_table_together(browser, pages, fit):
    browser.open(pages / "whole.html")
    browser.search("store")
    browser.sort(SLOPE)
    browser.click("#next")
    browser.click("nav a[href='#units']")
    browser.driver.get("about:blank")
    browser.driver.back()
    assert browser.each("#search", "value") == ["store"]
    stores = fit.unit_coefs[SLOPE].filter(like="store").sort_values()
    assert browser.column("unit") == list(stores.index[20:])
    assert browser.each("#next", "disabled") == [True]

    browser.click("#subgroup option[value='2']")
    browser.driver.refresh()
    assert browser.each("#subgroup", "value") == ["2"]
    assert browser.column("unit") == list(stores[fit.labels == 2].index)


def test_numbers_show_what_they_are(browser, pages):
    browser.open(pages / "odd.html")
    assert browser.column(SLOPE)[:3] == ["0.000", "5,000.000", "-0.900"]
    assert browser.column("probability")[:3] == ["0.997\n0.003", "0.550\n0.400", ">0.999"]
    assert browser.column("subgroup")[:3] == ["● 0\nor ● 2", "● 0\nor ● 1", "● 0"]
    header, *rows = browser.download("units.csv")
    assert header[2:6] == ["subgroup", "probability", "second_subgroup", "second_probability"]
    assert [row[2:6] for row in rows[1:3]] == [["0", "0.55", "1", "0.4"], ["0", "0.9998", "", ""]]
    assert [row[0] for row in rows[:: len(NUMBERS)]] == TOWNS


def test_ids_are_found_as_typed_and_sort_as_numbers(browser, pages):
    browser.open(pages / "odd.html")
    for typed, town in [("zurich 0.25", 0), ("LODZ:0.25", 1), ("0.25 sa\u0303o", 2)]:
        browser.search(typed)
        assert browser.each("#units td:nth-child(-n+2)") == [TOWNS[town], "0.25"]
    browser.search("2 3")
    assert browser.column("town") == ["2", "12"]
    browser.search("zürich")
    browser.sort("shelf")
    assert browser.column("shelf") == NUMBERS


def test_a_huge_fit_lists_a_sample_and_says_so(running, fit, tmp_path, monkeypatch):
    n, labels = 300_000, fit.labels.to_numpy()
    places = np.where(np.arange(n) % 1000 == 7, labels.argmax(), labels.argmin())
    ids = "a store with a long name, " * 12 + pd.RangeIndex(n, name="unit").astype(str)
    huge = with_units(fit, ids, places, outlying=np.arange(n) == 123_456)
    huge.report(tmp_path / "huge.html", plots=False)
    assert 8e6 < (tmp_path / "huge.html").stat().st_size < 10e6

    columns = {
        c["name"]: c["values"] for c in json.loads(unit_list.unit_list(huge, 10**6))["columns"]
    }
    assert columns["subgroup"].count(2) == 300  # the small subgroup is whole
    assert columns["unit"][columns["outlier"].index(True)] == ids[123_456]

    monkeypatch.setattr(unit_list, "_MOST_UNITS", 30)
    fit.report(tmp_path / "cut.html", plots=False)
    running.open(tmp_path / "cut.html")
    assert "lists 30 of the 44 units" in running.text("#sample")
    assert "fit.export" in running.text("#sample")
    assert len(running.download("units-sample.csv")) == 1 + 30


def test_one_population_has_no_columns_of_subgroups(running, tmp_path):
    mtl.fit(draw(), FORMULA, n_subgroups=1).report(tmp_path / "one.html", plots=False)
    running.open(tmp_path / "one.html")
    assert running.each("#units th") == ["unit", "Intercept", "z", "n_rows"]
    assert running.each("#subgroup, #sample", "hidden") == [True, True]
    assert running.each("#dropped, #features, #plots") == []


def test_given_names_stay_in_the_list_and_its_download(running, tmp_path):
    names = pd.Series(np.array(["=north", "<b>south", "west"])[np.arange(45) % 3])
    mtl.fit(draw(), FORMULA, labels=names).report(tmp_path / "named.html", plots=False)
    running.open(tmp_path / "named.html")
    assert running.column("subgroup") == [f"● {name}" for name in names[:20]]
    assert set(running.each("#subgroup option")[1:]) == set(names)
    rows = running.download("units.csv")[1:4]
    assert [row[1] for row in rows] == ["'=north", "<b>south", "west"]


def test_on_a_phone_panels_are_stacked_or_keep_room_for_their_titles():
    long = "average weekly discount in cents"
    rows = draw().rename(columns={"z": long})
    fit = mtl.fit(rows, f"y ~ (1 + x + `{long}` | unit)", labels=pd.Series(np.arange(45) % 3))
    lead, pairs, _, intervals = (figure for figure, _ in pictures._plots(fit, None, None))
    assert [axes.get_ylabel().split() for axes in lead.axes] == [long.split()]
    assert pictures._narrow(pairs) == pictures._PHONE_INCHES
    assert [axes.get_subplotspec().get_geometry()[:2] for axes in pairs.axes] == [(3, 1)] * 3
    pictures._narrow(intervals)
    intervals.draw_without_rendering()
    edges = np.ravel([axes.title.get_window_extent().intervalx for axes in intervals.axes])
    assert (np.diff([0, *edges, intervals.bbox.width]) > 0).all()


def test_a_fit_without_curves_has_its_other_plots():
    fit = mtl.fit(draw(), "y ~ (1 | unit)", labels=pd.Series(np.arange(45) % 3))
    assert len(list(pictures._plots(fit, None, None))) == 2


def test_the_notebook_shows_the_answer_as_text(fit):
    html = fit._repr_html_()
    assert answer(fit) in html
    assert all(escape(sentence) in html for sentence in plain.answer(fit))
    assert "&lt;b&gt;$z_$&lt;/b&gt;" in html
    assert "<b>" not in html
    assert "<script" not in html


def test_estimates_are_not_called_rows(tmp_path):
    estimates = np.random.default_rng(0).normal(size=(10, 2))
    fit = mtl.fuse(mtl.from_estimates(estimates, [np.eye(2) / 9] * 10), n_subgroups=1)
    fit.report(tmp_path / "report.html", plots=False)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "20 estimates from 10 units" in page
    assert not any(words in page for words in ("Rows used", '"n_rows"', "of the noise"))
