"""Headless Chromium, for the tests that look at a page."""

import contextlib
import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

QUIET = [
    "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-sync",
    "--disable-component-update", "--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]  # fmt: skip
PATIENCE_MS = 90_000


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium: run .ci/install-chromium")
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=QUIET) as browser:
        yield browser


def new_page(browser, width, height):
    """It cannot reach beyond loopback, and lists what it has asked for there in `outside`."""
    page = browser.new_page(viewport={"width": width, "height": height})
    page.set_default_timeout(PATIENCE_MS)
    page.outside = []

    def note(request):
        if urlsplit(request.url).hostname not in (None, "127.0.0.1"):
            page.outside.append(request.url)

    page.on("request", note)
    return page


def cut_off(page):
    """The words that reach beyond their chart."""
    return page.locator("svg:visible text").evaluate_all(
        """texts => texts.filter(text => {
            const [own, all] = [text, text.ownerSVGElement].map(each => each.getBoundingClientRect())
            return Math.max(all.left - own.left, own.right - all.right, all.top - own.top, own.bottom - all.bottom) > 1
        }).map(text => text.textContent)"""
    )


def check_on_a_phone(page):
    """Nothing scrolls sideways, and the charts can be read."""
    assert cut_off(page) == []
    page.set_viewport_size({"width": 390, "height": 844})
    assert cut_off(page) == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    sizes_px = page.locator("svg:visible text").evaluate_all(
        "texts => texts.map(t => parseFloat(getComputedStyle(t).fontSize) * t.ownerSVGElement.getScreenCTM().a)"
    )
    assert min(sizes_px) >= 11
