"""The rest of a scenario's page: why, the kernels, the fix, a script, controls and downloads."""

import secrets
from typing import Any, TypeVar

import streamlit as st

from ulpscope.lab import exports
from ulpscope.lab.parameters import parameters_of
from ulpscope.lab.scenario import Fix
from ulpscope.registry import module_name
from ulpscope.ui import controls, parts, plain, waiting
from ulpscope.ui.drawing import download
from ulpscope.ui.page import Page
from ulpscope.ui.view import View, names_for

P = TypeVar("P")

_CONTROLS_IN_A_ROW = 4


def show(view: View[P], params: P, page: Page[P] | None) -> None:
    """With no result there are only the controls, which keep their place on the page."""
    reasons, sections, kernels, remedy, others, downloads = (st.container() for _ in range(6))
    with others:
        _other_controls(view, params)
    if page is None:
        return
    with reasons:
        _reasons(page)
    with remedy:
        _fix_and_script(page, view.fix_for(params))
    with downloads:
        _downloads(page)

    # These wait for the worker, so they are filled last.
    with sections:
        for section in view.sections:
            st.header(section.title)
            section.draw(page)
    if page.scenario.workloads:
        from ulpscope.ui.kernels_panel import show_kernels

        with kernels:
            st.header("The kernels that ran")
            show_kernels(page)


def _reasons(page: Page[Any]) -> None:
    result = page.result
    with st.container():
        for note in dict.fromkeys(result.notes):
            st.info(plain.escape(note), icon=":material/info:")
    st.header("Why it happens")
    plain.prose(result.explanation)
    source = f"Source: {result.provenance.source}. {result.provenance.meaning}"
    st.caption(plain.escape(" ".join((source, *page.device.limitations))))


def _fix_and_script(page: Page[Any], fix: Fix | None) -> None:
    scenario = page.scenario
    if fix:
        st.header("The fix")
        st.code(fix.code.strip(), wrap_lines=True)
        st.markdown(fix.cost)
    if scenario.script:
        st.header("Run it yourself")
        script = scenario.script(page.params)
        with st.expander("A standalone script that needs only torch and numpy"):
            st.code(script)
        download("Script", script, f"{module_name(scenario.name)}_demo.py")


def _other_controls(view: View[P], params: P) -> None:
    left_out = {*names_for(view.controls, params), *names_for(view.hidden, params)}
    names = [name for name in parameters_of(view.scenario.params_type) if name not in left_out]
    if names:
        st.header("More controls")
    for start in range(0, len(names), _CONTROLS_IN_A_ROW):
        columns = st.columns(_CONTROLS_IN_A_ROW, vertical_alignment="bottom")
        for column, name in zip(columns, names[start:], strict=False):
            with column:
                controls.parameter_control(view.scenario, params, name, slide=False)


def _downloads(page: Page[Any]) -> None:
    st.header("Keep this result")
    st.markdown("The address bar holds every parameter, so a copied link brings this page back.")
    environment = page.compute("environment", page.device.environment) or {}
    name = page.scenario.name

    def document() -> exports.Document:
        summary = exports.summary(name, page.params, page.result, environment)
        return exports.with_tables(summary, page.result)

    with st.container(horizontal=True):
        parts.offer_data(f"ulpscope-{name}", document)
        if not page.device.is_emulated:
            st.button(
                "Measure again",
                icon=":material/refresh:",
                on_click=lambda: waiting.run_afresh(secrets.token_hex(8)),
            )
