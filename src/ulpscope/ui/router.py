"""The way in, for app.py and for each file in pages/.

Nothing heavy is imported up here, so that a cold server can show its menu while torch loads.
"""

import threading
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import streamlit as st

from ulpscope.errors import InputError
from ulpscope.ui import navigation, scripting, startup, uploads

if TYPE_CHECKING:
    from ulpscope.ui.page import Frame

_STYLE = Path(__file__).with_name("style.css")
_NAME = Path(__file__).with_name("name.svg").read_text("utf-8")
_HISTORY = Path(__file__).with_name("history.js")
_run = threading.local()


def route() -> None:
    page = _dress()
    _run.is_routed = True
    try:
        page.run()
    finally:
        _run.is_routed = False


def scenario_page(name: str) -> None:
    def draw(frame: "Frame") -> None:
        from ulpscope.ui import plain
        from ulpscope.ui.shell import load_view, show_scenario

        try:
            view = load_view(name)
        except InputError as error:
            plain.error(f"The server is not set up correctly: {error}")
        else:
            show_scenario(view, frame)

    _enter(draw)


def custom_page(name: str) -> None:
    """A page that is drawn by `show(frame)` in scenarios/NAME/view.py."""
    _enter(lambda frame: import_module(f"ulpscope.scenarios.{name}.view").show(frame))


def _dress() -> st.Page:
    page = st.navigation(navigation.menu(), position="top")
    # An emoji is drawn in place. A Material icon would be fetched from Google.
    st.set_page_config(f"{page.title} · ulpscope", "🔬", layout="wide")
    st.logo(_NAME)
    st.html(_STYLE)
    scripting.run_in_browser(_HISTORY)
    uploads.keep_in_memory()
    return page


def _enter(draw: Callable[["Frame"], None]) -> None:
    # On a fresh server, Streamlit runs a deep link's file without app.py.
    if not getattr(_run, "is_routed", False):
        _dress()
        # The next run goes through app.py and gives every widget a new identity, which would lose
        # the visitor's first click or upload. So make that run now.
        if not st.session_state.get("has-rerouted"):
            st.session_state["has-rerouted"] = True
            st.rerun()
    with st.empty():
        if not startup.is_ready():
            with st.spinner("Loading PyTorch"):
                startup.wait()

    from ulpscope.ui.toolbar import open_frame

    if frame := open_frame():
        draw(frame)
