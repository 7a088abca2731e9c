"""The slide that the link names, on the Tour page and in an export alike."""

import html
from pathlib import Path
from typing import Any

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from ulpscope.talks.slides import Slide, Talk
from ulpscope.ui import plain, state, waiting
from ulpscope.ui.navigation import link_to
from ulpscope.ui.page import Frame, Page
from ulpscope.ui.shell import Stage, load_view, title_row
from ulpscope.ui.view import View

KEYS = Path(__file__).with_name("keys.js")


class Tour:
    """A way through a talk. It stops once at each slide, and before that at its question."""

    def __init__(self, talk: Talk) -> None:
        self.slides = talk.slides
        # Each is a slide's index, and whether its question is showing.
        self.stops = [
            (index, is_asking)
            for index, slide in enumerate(self.slides)
            for is_asking in ((True, False) if slide.question else (False,))
        ]
        self.nexts = [min(stop + 1, len(self.stops) - 1) for stop in range(len(self.stops))]
        # Going back does not ask again.
        self.backs = [
            self.stops.index((index - 1, False)) if index else stop
            for stop, (index, _) in enumerate(self.stops)
        ]

    def link(self, stop: int, choice: int | None = None) -> dict[str, str]:
        """It says which answer was revealed, so a reload keeps that and a fresh visit asks."""
        index, is_asking = self.stops[stop]
        name = self.slides[index].name
        if is_asking or not self.slides[index].question:
            return {"slide": name}
        return {"slide": name, "revealed": f"{name}.{choice}" if choice else name}

    def arrive(self) -> int:
        """The stop that the URL names, with its slide's parameters unless the URL has some."""
        names = [slide.name for slide in self.slides]
        name = st.query_params.get("slide", names[0])
        index = names.index(name) if name in names else 0
        if name not in names:
            _open(self.slides[0], [f"There is no slide {name[:40]!r}, so the first is shown."])
        elif st.query_params.keys() <= {"slide", "revealed", "device", "present"}:
            _open(self.slides[index])
        is_revealed = st.query_params.get("revealed", "").partition(".")[0] == names[index]
        return self.stops.index((index, bool(self.slides[index].question) and not is_revealed))

    def go_to(self, stop: int, choice: int | None = None) -> None:
        index, _ = self.stops[stop]
        if index != self.stops[self.arrive()][0]:
            _open(self.slides[index])
        st.query_params.pop("revealed", None)
        st.query_params.update(self.link(stop, choice))

    def show(self, stop: int, frame: Frame) -> None:
        index, is_asking = self.stops[stop]
        slide = self.slides[index]
        view = load_view(slide.page)
        params, problems = state.current(view.scenario)

        title = plain.escape(slide.title) or view.scenario.question
        source = title_row("What do you predict?" if is_asking else title)
        with st.container(horizontal=True, vertical_alignment="center", key="tour-bar"):
            caption = "Decide, then reveal the result." if is_asking else _caption(slide, params)
            plain.paragraph(caption, "caption")
            self._buttons(stop)
        with st.container():
            for problem in problems:
                plain.warning(problem)
        if is_asking:
            plain.paragraph(slide.question, "prediction")
            with st.container(horizontal=True, horizontal_alignment="center", key="choices"):
                for n, choice in enumerate(slide.choices, 1):
                    self._button(plain.escape(f"{n}. {choice}"), f"choice-{n}", stop + 1, n)
        elif slide.follows:
            with st.container(key=f"follows-{slide.follows}"):
                _follow(view, frame, params, source)
        else:
            Stage(view, frame, params, source).present()

    def _buttons(self, stop: int) -> None:
        index, is_asking = self.stops[stop]
        back, ahead = self.backs[stop], self.nexts[stop]
        with st.container(horizontal=True, vertical_alignment="center", width="content"):
            if (notes := html.escape(self.slides[index].notes)) and not is_asking:
                folded = f'<details class="ulp-notes"><summary>Notes</summary>{notes}</details>'
                st.html(folded, width="content")
            if ahead == stop:
                link_to("diagnose", "Judge your own outputs")
            st.caption(f"{index + 1} of {len(self.slides)}", width="content")
            self._button("← Back", "back", back, disabled=index == 0)
            label = "Reveal →" if is_asking else "Next →"
            self._button(label, "next", ahead, type="primary", disabled=ahead == stop)

    def _button(self, label: str, key: str, *target: int, **look: Any) -> None:
        st.button(label, f"tour-{key}", on_click=self.go_to, args=target, **look)


def _open(slide: Slide, problems: list[str] | None = None) -> None:
    state.show(slide.view().scenario, slide.params(), problems, slide=slide.name, **slide.followed)


def _caption(slide: Slide, params: Any) -> str:
    if params != slide.params():  # it was written for those, and may be false of others
        return f"Before your change: {slide.caption}" if slide.caption else ""
    for number, choice in enumerate(slide.choices, 1):
        if st.query_params.get("revealed") == f"{slide.name}.{number}":
            return f"You chose “{choice}”. {slide.caption}"
    return slide.caption


def _follow(view: View[Any], frame: Frame, params: Any, source: DeltaGenerator) -> None:
    if obstacle := state.obstacle_to(view.scenario, params):
        plain.error(f"This can't be run: {obstacle}.")
    elif view.mechanism and (result := waiting.run_experiment(view.scenario, params, frame.device)):
        # As a presenting page it draws only its panels, and leaves their source to the title row.
        page = Page(frame.device, True, view.scenario, params, result)
        view.mechanism.draw(page)
        with source:
            plain.badge(page.details_shown.get("one-number", result).provenance)
