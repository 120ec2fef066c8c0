"""A headless Chromium that opens reports from files, as a user's would."""

import csv
import itertools
import os
import shutil
import time
from contextlib import contextmanager

import pytest

FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --disable-dev-shm-usage"
)


class Browser:
    def __init__(self, driver, folder):
        self.driver, self.run, self._folder = driver, driver.execute_script, folder
        self._visits = itertools.count()

    def resize(self, width, height):
        screen = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 500}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)

    def open(self, path):
        """Each visit has its own address, since a reload would keep the table's state."""
        self.driver.get(f"{path.as_uri()}?{next(self._visits)}")

    def each(self, selector, attribute="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e[arguments[1]])"
        return self.run(script, selector, attribute)

    def text(self, selector):
        return self.each(selector, "innerText")[0]

    def click(self, selector):
        self.driver.find_element("css selector", selector).click()

    def search(self, words):
        script = "search.value = arguments[0]; search.dispatchEvent(new Event('input'))"
        self.run(script, words)

    def column(self, name):
        place = self.each("#units th").index(name) + 1
        return self.each(f"#units td:nth-child({place})", "innerText")

    def sort(self, name):
        self.click(f"#units th:nth-child({self.each('#units th').index(name) + 1}) button")

    def download(self, name):
        """Press the button, and return the rows of the file that arrives."""
        self.click("#download")
        file, deadline = self._folder / name, time.monotonic() + 30
        while not (file.exists() and file.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.02)
        with file.open(encoding="utf-8-sig", newline="") as text:
            rows = list(csv.reader(text))
        file.unlink()
        return rows


@contextmanager
def chromium(folder):
    webdriver = pytest.importorskip("selenium.webdriver")
    names = ("chromium", "chromium-browser", "google-chrome")
    program, driver = (
        next(filter(None, map(shutil.which, names)), None),
        shutil.which("chromedriver"),
    )
    if not (program and driver):
        pytest.skip("needs Chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    as_root = ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    for flag in [*FLAGS.split(), f"--user-data-dir={folder / 'profile'}", *as_root]:
        options.add_argument(flag)
    # Back then builds the page anew, which is when its state can be lost.
    options.add_argument("--disable-features=BackForwardCache")
    options.add_experimental_option("prefs", {"download.default_directory": str(folder)})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield Browser(running, folder)
