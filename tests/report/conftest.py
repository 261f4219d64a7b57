"""Headless Chromium. Tests that use it are skipped where there is none on PATH."""

import shutil

import pytest

OFFLINE = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def tab():
    """One for a module's tests. Not for the session, since playwright's event loop would be in other tests' way."""
    playwright = pytest.importorskip("playwright.sync_api")
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        page, problems = driver.chromium.launch(executable_path=program, args=OFFLINE).new_page(), []
        page.set_default_timeout(20_000)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))
        yield page, problems


@pytest.fixture
def visit(tab):
    """Opens a result's page. The test fails if the page logs anything, throws, or loads another file."""
    page, problems = tab
    problems.clear()

    def go(folder, width=1360):
        page.set_viewport_size({"width": width, "height": 860})
        page.goto((folder / "report.html").as_uri())
        return page

    yield go
    assert problems == []
