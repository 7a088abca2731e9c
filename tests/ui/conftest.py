import sys

import pytest

from tests.ui.reading import open_folds


@pytest.fixture(autouse=True)
def own_main_module(monkeypatch):
    """AppTest leaves its page as `__main__`, which a later test's worker processes would run."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])


@pytest.fixture
def open_page():
    """`open_page("batch-size", batch=8)` runs a page in AppTest, on "h100" unless told."""
    testing = pytest.importorskip("streamlit.testing.v1")
    from ulpscope.ui.navigation import page_file

    def open_page(name, /, folds=(), **query):
        app = testing.AppTest.from_file(str(page_file(name)), default_timeout=120)
        app.query_params.update({"device": "h100"} | {k: str(v) for k, v in query.items()})
        open_folds(app, *folds)
        app.run()
        assert not app.exception, app.exception[0].value
        return app

    return open_page
