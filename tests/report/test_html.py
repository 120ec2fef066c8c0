"""The HTML report, opened in a real browser."""

import os
import shutil

import numpy as np
import pytest

import mtl_stream as mtl
from mtl_stream.report.text import answer
from tests.support.fitted import AWKWARD, AWKWARD_FORMULA, awkward_rows

TITLE = "</title><script>document.title = 'ran'</script> $answer"
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)


@pytest.fixture(scope="module")
def fit():
    rows = awkward_rows()
    rows.loc[:6, "y"] = np.nan
    return mtl.fit(rows, AWKWARD_FORMULA)


@pytest.fixture(scope="module")
def browser(fit, tmp_path_factory):
    webdriver = pytest.importorskip("selenium.webdriver")
    names = ("chromium", "chromium-browser", "google-chrome")
    program, driver = (
        next(filter(None, map(shutil.which, names)), None),
        shutil.which("chromedriver"),
    )
    if not (program and driver):
        pytest.skip("needs Chromium and chromedriver on PATH")
    folder = tmp_path_factory.mktemp("report")
    fit.report(folder / "page.html", title=TITLE)
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in [*FLAGS.split(), f"--user-data-dir={folder / 'profile'}", *as_root]:
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.get((folder / "page.html").as_uri())
        yield browser


def find(browser, selector):
    return browser.find_element("css selector", selector)


def each(browser, selector, attribute="textContent"):
    script = "return [...document.querySelectorAll(arguments[0])].map(e => e[arguments[1]])"
    return browser.execute_script(script, selector, attribute)


def listed(browser):
    return each(browser, "#units td:first-child")


def test_the_page_is_whole_and_the_answer_first(browser, fit):
    assert find(browser, "h1").text == answer(fit)
    widths = each(browser, "img", "naturalWidth")
    assert len(widths) == 3
    assert min(widths) > 500
    details = find(browser, "#details").text
    for fact in ("or no weight) 7", "Converged yes", "stream", "peak memory"):
        assert fact in details
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert browser.get_log("browser") == []


def test_names_stay_text(browser):
    browser.refresh()
    assert browser.title == TITLE
    assert set(AWKWARD) < set(listed(browser))
    assert "<b>$z_$</b>" in each(browser, "#coefficients th")
    assert "<b>$z_$</b>" in each(browser, "#units th")
    assert (len(each(browser, "script")), each(browser, "b")) == (2, [])
    find(browser, "#search").send_keys("<SCRIPT")
    assert listed(browser) == [AWKWARD[0]]


def test_paging_filtering_and_sorting(browser, fit):
    browser.refresh()
    seen = listed(browser)
    while find(browser, "#next").is_enabled():
        find(browser, "#next").click()
        seen += listed(browser)
    assert seen == list(fit.units)

    find(browser, "#subgroup option[value='1']").click()
    find(browser, "#units th:last-child button").click()
    slopes = fit.unit_coefs[fit.labels == 1].iloc[:, -1].sort_values()
    assert listed(browser) == list(slopes.index)
    shown = list(map(float, each(browser, "#units td:last-child")))
    np.testing.assert_allclose(shown, slopes, atol=0.006)


def test_the_notebook_shows_the_answer_as_text(fit):
    html = fit._repr_html_()
    assert answer(fit) in html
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
