"""The rest of a scenario's page: the mechanism, why, the fix and more charts, then the folds."""

import secrets
from typing import Any, TypeVar

import streamlit as st

from ulpscope.lab import exports, scripts
from ulpscope.lab.parameters import parameters_of
from ulpscope.lab.scenario import Fix
from ulpscope.registry import module_name
from ulpscope.ui import controls, fixing, parts, plain, state, story, waiting
from ulpscope.ui.drawing import download
from ulpscope.ui.page import Page
from ulpscope.ui.view import Section, View, names_for

P = TypeVar("P")

_CONTROLS_IN_A_ROW = 4


def show_reasons(view: View[P], page: Page[P]) -> None:
    if view.mechanism:
        _section(view.mechanism, page)
    if not page.is_whole:
        offer_result(page)
        return
    st.header("Why it happens")
    if page.scenario.story:
        story.show_picture(page.scenario.story(page.params))
    plain.prose(page.result.explanation)
    source = f"Source: {page.result.provenance.source}. {page.result.provenance.meaning}"
    st.caption(plain.escape(" ".join((source, *page.device.limitations))))
    with st.container():
        _fix(view.fix_for(page.params))
    for section in view.sections:
        if not section.folded:
            _section(section, page)
    st.header("Go further")
    _folds(view, page)


def _section(section: Section[P], page: Page[P]) -> None:
    st.header(section.title)
    with st.container():
        section.draw(page)


def show_controls(view: View[P], params: P) -> None:
    """Those that are not beside the chart."""
    left_out = {*names_for(view.controls, params), *names_for(view.hidden, params)}
    left_out.add(fixing.mirrored_by(view.fix_for(params)))
    names = [name for name in parameters_of(view.scenario.params_type) if name not in left_out]
    title = view.opens_controls(params) if view.opens_controls else None
    if not names or not (fold := parts.fold(title or "More controls", is_open=bool(title))):
        return
    with fold:
        for start in range(0, len(names), _CONTROLS_IN_A_ROW):
            columns = st.columns(_CONTROLS_IN_A_ROW, vertical_alignment="bottom")
            for column, name in zip(columns, names[start:], strict=False):
                with column:
                    controls.parameter_control(view.scenario, params, name, slide=False)
        # The finding's place, where this is said too, may have scrolled out of sight.
        if obstacle := state.obstacle_to(view.scenario, params):
            plain.error(f"This can't be run: {obstacle}.")


def _fix(fix: Fix | None) -> None:
    if fix:
        st.header("The fix, and its cost")
        st.code(fix.code.strip(), wrap_lines=True)
        plain.prose([fix.cost])


def _folds(view: View[P], page: Page[P]) -> None:
    for section in view.sections:
        if section.folded and (fold := parts.fold(section.title)):
            with fold:
                section.draw(page)
    if page.scenario.runs and (fold := parts.fold("The kernels that ran, and their plans")):
        from ulpscope.ui.kernels_panel import show_kernels

        with fold:
            show_kernels(page)
    has_script = page.scenario.figures or page.scenario.script
    if has_script and (fold := parts.fold("A script, to run it yourself")):
        script = scripts.for_device(scripts.script_of(page.scenario, page.params), page.device)
        with fold:
            st.markdown(scripts.what_it_does(script))
            download("Script", script, f"{module_name(page.scenario.name)}_demo.py")
            st.code(script)
    offer_result(page)


def offer_result(page: Page[Any]) -> None:
    """Call it last, so that it holds every table and picture on the page."""
    name = page.scenario.name
    environment: dict[str, str] = {}

    def document() -> exports.Document:
        summary = exports.summary(name, page.params, page.result, environment)
        if not page.is_whole:
            summary["notes"].append("This run was stopped before its end.")
        return exports.with_tables(summary, page.result, page.details_shown)

    if fold := parts.offer_data(f"ulpscope-{name}", document):
        with fold:
            environment.update(page.compute("environment", page.device.environment) or {})
            st.caption("The address bar holds every parameter: a copied link brings this back.")
    if not page.device.is_emulated:
        st.button(
            "Measure again",
            icon=":material/refresh:",
            on_click=lambda: waiting.run_afresh(secrets.token_hex(8)),
        )
