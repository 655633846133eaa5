"""Real Chromium."""

import json
import os
import shutil
from contextlib import contextmanager
from importlib.util import find_spec

import pytest

from tests.commands import REQUIRED, eventually

_HAS_BROWSER = shutil.which("chromium") and shutil.which("chromedriver") and find_spec("selenium")
needs_browser = pytest.mark.skipif(
    not _HAS_BROWSER and not REQUIRED, reason="needs chromium, chromedriver and selenium"
)
_FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextmanager
def chromium():
    from selenium import webdriver

    # Without both paths, Selenium would try to download them.
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    assert browser
    assert driver
    options = webdriver.ChromeOptions()
    options.binary_location = browser
    for flag in (*_FLAGS, *(["--no-sandbox"] if os.geteuid() == 0 else [])):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as running:
        yield running


def resize(browser, width, height=900):
    metrics = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
    browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)


def texts(browser, selector):
    """Read in one call, since the page replaces its parts as it updates."""
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)"
    return [" ".join(text.split()) for text in browser.execute_script(script, selector)]


def events(browser, method):
    """The parameters of each such event since the last call."""
    logged = (json.loads(entry["message"])["message"] for entry in browser.get_log("performance"))
    return [each["params"] for each in logged if each["method"] == method]


def requested(browser):
    """The URLs that pages asked for since the last call."""
    return {each["request"]["url"] for each in events(browser, "Network.requestWillBeSent")} - {"data:,"}


def until(condition):
    return eventually(condition, timeout_s=60, interval_s=0.3)


def require_sound(browser):
    """No markup came from a caller's text, the styles apply, and nothing is wider than a phone or a desktop."""
    assert texts(browser, "img, main script, [onclick], [onerror]") == []
    assert browser.execute_script("return getComputedStyle(document.querySelector('main')).display") == "grid"
    for width in (360, 1280):
        resize(browser, width)
        assert browser.execute_script("return document.documentElement.scrollWidth") <= width
    assert browser.get_log("browser") == []
