"""Headless Chromium, which can reach nothing but loopback."""

import shutil
from contextlib import contextmanager

_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--no-proxy-server"),
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def open_page(url, **options):
    """No script of the page may raise, break its security policy, or ask another host for anything."""
    from playwright.sync_api import expect, sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "this test needs chromium on the PATH"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=_FLAGS) as browser:
        page, problems, origin = browser.new_page(**options), [], "/".join(url.split("/")[:3]) + "/"
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Failed to load resource" in line.text or problems.append(line.text))
        page.on("request", lambda request: request.url.startswith(origin) or problems.append(request.url))
        page.goto(url)
        yield page, expect
        assert not problems
