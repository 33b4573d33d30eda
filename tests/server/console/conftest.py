import shutil
import uuid

import pytest
from playwright.sync_api import expect, sync_playwright

import quorlite

PATIENCE_MILLISECONDS = 30_000


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    if not chromium:
        pytest.skip("the console's tests need chromium on PATH")
    expect.set_options(timeout=PATIENCE_MILLISECONDS)
    # Not for the whole session: while Playwright runs, so does an event loop in this thread.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def page(browser):
    """It fails its test on a script's error, a breach of the policy, or a request elsewhere."""
    faults, hosts = [], set()
    with browser.new_page() as opened:
        opened.on("pageerror", lambda error: faults.append(error.stack))
        opened.on("console", lambda said: "Failed to load" in said.text or faults.append(said.text))
        opened.on("request", lambda request: hosts.add(request.url.split("/")[2]))
        opened.on("dialog", lambda dialog: dialog.accept())
        yield opened
    assert faults == []
    assert len(hosts) == 1


@pytest.fixture
def db(cluster):
    with quorlite.connect(cluster.url) as database:
        yield database


@pytest.fixture
def name():
    return f"t{uuid.uuid4().hex[:12]}"


@pytest.fixture
def press(page):
    return lambda label: page.get_by_role("button", name=label, exact=True).click()
