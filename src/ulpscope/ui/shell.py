"""The layout that every scenario shares: the answer at the top, and the reasons below."""

import html
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any, Generic, TypeVar

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from ulpscope.lab.scenario import Result
from ulpscope.registry import module_name
from ulpscope.ui import below_fold, controls, drawing, fixing, plain, state, waiting
from ulpscope.ui.charts.specs import Spec, to_spec
from ulpscope.ui.follow.choice import take_click
from ulpscope.ui.page import Frame, Page
from ulpscope.ui.view import Figure, View, names_for

P = TypeVar("P")

_HEAD_START_SECONDS = 0.2


def load_view(name: str, query: Mapping[str, str] | None = None) -> View[Any]:
    """A `VIEW` may be a function of the link's query. By default, that is this page's."""
    found = import_module(f"ulpscope.scenarios.{module_name(name)}.view").VIEW
    if callable(found):
        found = found(st.query_params.to_dict() if query is None else query)
    view: View[Any] = found
    return view


def show_scenario(view: View[P], frame: Frame) -> None:
    stage, params = _set_stage(view, frame)
    if frame.presenting:
        stage.present()
        return
    with st.container():
        below_fold.show_controls(view, params)
    # While a long run streams, the last run's reasons must not stand under its chart.
    reasons = _Slot(st.container())
    if page := stage.show(on_partial=reasons.clear):
        let_the_browser_draw()
        reasons.finish(lambda: below_fold.show_reasons(view, page))


def let_the_browser_draw() -> None:
    """Pause, so that the main chart is drawn first.

    The browser draws all the charts that it has together, so those out of sight would delay it.
    """
    if st.runtime.exists():
        time.sleep(_HEAD_START_SECONDS)


def _set_stage(view: View[P], frame: Frame) -> tuple["Stage[P]", P]:
    params, problems = state.current(view.scenario)
    heading = title_row(view.scenario.question)
    with st.container(key="problem"):
        if view.scenario.story and not frame.presenting:
            plain.prose([view.scenario.story(params).problem])
        for problem in problems:
            plain.warning(problem)
    if view.scenario.presets:
        with st.container(key="presets"):
            controls.preset_control(view.scenario, params)
    return Stage(view, frame, params, heading), params


def _claim_for(page: Page[Any]) -> str:
    """The preset's point, if it adds to the finding or this run does not bear it out."""
    preset = page.scenario.preset_showing(page.params)
    if preset is None or page.presenting:
        return ""
    if not preset.holds(page.result):
        return f"On an H100, but not in this run: {preset.claim}"
    return preset.claim if preset.show_claim else ""


def title_row(title: str) -> DeltaGenerator:
    """Draw the title, and return the place beside it for the source."""
    with st.container(horizontal=True, vertical_alignment="center", key="title-row"):
        st.title(title, anchor=False, width="content")
        return st.container(width="content")


class Stage(Generic[P]):
    """The finding, the main chart and the key controls."""

    def __init__(self, view: View[P], frame: Frame, params: P, source: DeltaGenerator) -> None:
        self._view, self._frame, self._params = view, frame, params
        self._source = _Slot(source)
        self._finding = _Slot(st.container(key="finding"))
        main, side = st.columns((2.8, 1), gap="medium")
        self._side = side.container(key="key-controls")
        with main:
            self._chart = _Slot(st.container(key="main-chart"))
            self._status = st.container(key="status")
        self._notes = _Slot(st.container())
        with self._side:
            self._draw_controls()

    def show(self, on_partial: Callable[[], None] = lambda: None) -> Page[P] | None:
        """The page, if the run gave a result or a part of one."""
        scenario = self._view.scenario
        so_far: Result | None = None

        def draw_partial(result: Result) -> None:
            nonlocal so_far
            so_far = result
            on_partial()
            self._draw_words(result, _Slot.fill)
            self._chart.fill(lambda: drawing.show(self._charts(result), self._frame.presenting))

        if obstacle := state.obstacle_to(scenario, self._params):
            self._finding.finish(lambda: plain.error(f"This can't be run: {obstacle}."))
            if tell := self._view.without_running:
                self._chart.finish(lambda: tell(self._frame, self._params))
            return None
        with self._status:
            result = waiting.run_experiment(
                scenario, self._params, self._frame.device, on_partial=draw_partial
            )
        if result is None:
            if so_far is None:
                return None
            stopped = self._page(so_far, is_whole=False)
            self._chart.finish(partial(self._view.main or self._draw_main, stopped))
            return stopped

        page = self._page(result)
        # The chart takes longest to make. Sent first, it reaches the browser along with the words,
        # and the page is laid out once for both.
        self._chart.finish(lambda: (self._view.main or self._draw_main)(page))
        self._draw_words(result, _Slot.finish, _claim_for(page))
        if self._view.custom_controls:
            with self._side:
                self._view.custom_controls(page)
        return page

    def present(self) -> None:
        """As `show`, with nothing below. So a clicked output is followed in a dialog."""
        page, mechanism = self.show(), self._view.mechanism
        if page and mechanism and take_click():
            slide = replace(page, presenting=True)
            st.dialog(mechanism.title, width="large")(lambda: mechanism.draw(slide))()

    def _page(self, result: Result, *, is_whole: bool = True) -> Page[P]:
        frame, scenario = self._frame, self._view.scenario
        return Page(frame.device, frame.presenting, scenario, self._params, result, is_whole)

    def _draw_controls(self) -> None:
        scenario = self._view.scenario
        fix = self._view.fix_for(self._params)
        for name in names_for(self._view.controls, self._params):
            if name != fixing.mirrored_by(fix):
                also = fixing.unfixed(scenario, fix) if fix and name in self._view.topics else {}
                controls.parameter_control(scenario, self._params, name, slide=True, also=also)
        if fix:
            fixing.show_switch(scenario, self._params, fix)
        if self._view.inputs:
            self._view.inputs(self._frame, self._params)

    def _draw_words(
        self, result: Result, into: Callable[["_Slot", Callable[[], None]], None], claim: str = ""
    ) -> None:
        def draw() -> None:
            plain.paragraph(result.finding, "finding")
            if claim:
                plain.paragraph(claim, "claim")

        def draw_notes() -> None:
            for note in dict.fromkeys(() if self._frame.presenting else result.notes):
                st.info(plain.escape(note), icon=":material/info:")

        into(self._source, lambda: plain.badge(result.provenance))
        into(self._finding, draw)
        into(self._notes, draw_notes)

    def _draw_main(self, page: Page[P]) -> None:
        page.charts(self._charts(page.result), self._view.scenario.name)

    def _charts(self, result: Result) -> Sequence[Spec]:
        made = self._view.chart(result, self._params)
        return [to_spec(chart) for chart in (made if isinstance(made, Sequence) else [made])]


class _Slot:
    """A place that can be filled again and again, and shows the last run's content until then."""

    def __init__(self, parent: DeltaGenerator) -> None:
        self._parent = parent
        self._holder: DeltaGenerator | None = None

    def fill(self, draw: Callable[[], None]) -> None:
        if self._holder is None:
            self._holder = self._parent.empty()
        with self._holder.container():
            draw()

    def finish(self, draw: Callable[[], None]) -> None:
        """Fill it for the last time. If it is the first too, the browser keeps what is the same."""
        with (self._holder or self._parent).container():
            draw()

    def clear(self) -> None:
        self._holder = self._holder or self._parent.empty()


def show_figures(figures: Sequence[Figure]) -> None:
    items = "".join(
        f"<div><dd>{html.escape(figure.value)}</dd><dt>{html.escape(figure.label)}</dt></div>"
        for figure in figures
    )
    if items:
        st.html(f'<dl class="ulp-figures">{items}</dl>')
