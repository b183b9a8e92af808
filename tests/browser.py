"""Headless Chromium, for the tests that look at a page."""

import contextlib
import os
import shutil
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import sync_playwright

QUIET = "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update"
PATIENCE_MS = 120_000


@contextlib.contextmanager
def chromium():
    if not (program := shutil.which("chromium")):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("no chromium: run .ci/install-chromium")
    with sync_playwright() as playwright:
        args = [*QUIET.split(), "--disable-sync", "--no-proxy-server"]
        with playwright.chromium.launch(executable_path=program, args=args) as browser:
            yield browser


def new_page(browser, width, height):
    """It cannot reach beyond loopback, and lists what it would have asked for there in `outside`."""
    page = browser.new_page(viewport={"width": width, "height": height})
    page.set_default_timeout(PATIENCE_MS)
    page.outside = []

    def refuse(route):
        page.outside.append(route.request.url)
        route.abort()

    page.route(lambda url: urlsplit(url).hostname != "127.0.0.1", refuse)
    return page
