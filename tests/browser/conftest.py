import pytest

from tests.browser.harness import chromium, find_chromium, serving, settle


@pytest.fixture(scope="package")
def browser(require_program):
    require_program("Chromium", find_chromium())
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="package")
def server(browser):
    with serving() as started:
        yield started


@pytest.fixture
def fresh_server(browser):
    """Streamlit routes a server's first request differently from the rest."""
    with serving() as started:
        yield started


@pytest.fixture(scope="package")
def visitor(browser):
    """One browser profile, so that Streamlit's scripts are fetched and compiled once."""
    context = browser.new_context(viewport={"width": 1280, "height": 720})
    context.set_default_timeout(60_000)
    yield context
    context.close()


@pytest.fixture
def new_tab(visitor):
    """Opens a URL. The test fails if a tab asks for anything that is not on this machine."""
    tabs, requested = [], []

    def open_tab(url):
        tabs.append(visitor.new_page())
        tabs[-1].on("request", lambda request: requested.append(request.url))
        tabs[-1].goto(url)
        return tabs[-1]

    yield open_tab
    for tab in tabs:
        tab.close()
    assert [u for u in requested if not u.startswith(("http://127.0.0.1:", "data:", "blob:"))] == []


@pytest.fixture
def visit(new_tab, server):
    """`visit("tf32?k=64")` gives a Playwright page that has finished its first run."""

    def open_path(path, on=server):
        page = new_tab(f"{on.url}/{path}")
        settle(page)
        return page

    return open_path
