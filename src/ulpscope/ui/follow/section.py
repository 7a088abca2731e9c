"""The controls that choose an output, and the four panels that follow it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
import streamlit as st

from ulpscope.devices.base import Device
from ulpscope.lab.distribution import counted_in
from ulpscope.lab.following import Followed, follow_runs
from ulpscope.lab.links import FOLLOWED_KEYS
from ulpscope.lab.phrases import WHAT_DIGITS_MEAN
from ulpscope.lab.scenario import Result
from ulpscope.steps import Steps
from ulpscope.text import counted
from ulpscope.traces.provenance import weakest
from ulpscope.ui import fixing, plain
from ulpscope.ui.charts.distribution import bar_labels
from ulpscope.ui.controls import bound
from ulpscope.ui.follow.bill import gap_parts
from ulpscope.ui.follow.choice import choose, chosen, follow_click, take_click
from ulpscope.ui.follow.panels import panels
from ulpscope.ui.follow.stepper import steps_of
from ulpscope.ui.page import Page
from ulpscope.ui.shell import load_view
from ulpscope.ui.view import Section

P = TypeVar("P")
# The numbers are the row of the distribution that was clicked, and the output that was chosen.
Follower = Callable[[P, Device, int | None, int | None], Steps[Followed]]

_ROOT = '<div class="ulp-follow"></div>'
_CSS, _JS = (
    Path(__file__).with_name(f"follow.{kind}").read_text("utf-8") for kind in ("css", "js")
)


@dataclass(frozen=True)
class Trials(Generic[P]):
    """For a run made of many trials, of which one is followed."""

    numbers: Callable[[Page[P]], range]
    followed: Callable[[Page[P]], int]
    alone: Callable[[P, int], P]
    describe: Callable[[Page[P], int], str]


def show_distribution(page: Page[Any], whose: str = "All") -> None:
    """The view's distribution, under its key. A click on a bar follows an output from it."""
    outputs = counted(int(page.result.tables["rows"]["total"].max()), "output")
    key = f"{whose} {outputs}, against the exact answer. Click a bar to follow one."
    plain.paragraph(key, "key")
    chart: Any = load_view(page.scenario.name).chart(page.result, page.params)
    page.chart(chart, page.scenario.name, on_click=follow_click)
    if not page.presenting:
        st.caption(WHAT_DIGITS_MEAN)


def follow_section(
    follower: Follower[P] | None = None, trials: Trials[P] | None = None
) -> Section[P]:
    """A view's `mechanism`. While presenting, it draws only the four panels.

    With no `follower`, it follows the scenario's first two runs, or its only run against the CPU.
    """
    return Section("Follow one number", partial(_show, follower, trials))


def _show(follower: Follower[P] | None, trials: Trials[P] | None, page: Page[P]) -> None:
    def work() -> Steps[Followed]:
        if follower:
            return follower(params, page.device, row, index)
        assert page.scenario.runs is not None
        return follow_runs(page.device, list(islice(page.scenario.runs(params), 2)), index)

    trial = trials.followed(page) if trials else None
    params = trials.alone(page.params, trial) if trials and trial is not None else page.params
    row, index = chosen("row"), chosen("output")
    key = ("follow", page.scenario.name, repr(params), row, index)
    followed = page.compute(key, work, "Following one number")
    if followed is None:
        return
    choice = {"trial": trial, "output": followed.index, "row": row}
    with st.container():
        for name in FOLLOWED_KEYS:
            if (asked := st.query_params.get(name)) and asked != str(choice[name]):
                plain.warning(f"This run has no {name} {asked[:40]!r}, so that is ignored.")
    choose(choice)
    source = weakest(*(answer.provenance for answer in reversed(followed.answers)))
    if not page.presenting:
        _pickers(page, choice, followed, trials.numbers(page) if trials else None)
        with st.container(horizontal=True, vertical_alignment="center"):
            plain.badge(source)
            plain.paragraph(_which(followed))
    if trials and trial is not None:
        plain.paragraph(trials.describe(page, trial))
    # A component belongs to one Streamlit runtime, and declaring it again changes nothing.
    component = st.components.v2.component(
        "ulpscope.follow", html=_ROOT, css=_CSS, js=_JS, isolate_styles=False
    )
    component(data={"html": panels(followed), "click": take_click()}, key="follow")
    page.details_shown["one-number"] = Result("", source, tables=_tables(followed, trial))


def _place(followed: Followed) -> str:
    return f"[{', '.join(map(str, np.unravel_index(followed.index, followed.shape)))}]"


def _which(followed: Followed) -> str:
    words = f"This is output{_place(followed)}, or number {followed.index} counting from 0."
    if not followed.differing:
        words += " No output differs between these two sides."
    elif followed.is_worst:
        words += " It has the widest gap."
    return f"{words} {followed.note}".strip()


def _pickers(
    page: Page[Any], choice: dict[str, int | None], followed: Followed, trials: range | None
) -> None:
    def box(label: str, key: str, among: range, kept: dict[str, int | None]) -> None:
        value = choice[key]
        state = bound(f"follow:{key}:{among}", value, lambda new: choose(kept | {key: new}))
        st.number_input(label, among[0], among[-1], value, width=120, **state)

    with st.container(horizontal=True, vertical_alignment="bottom", key="follow-pickers"):
        _bar_list(page.result.tables["bars"], choice)
        if trials:
            box("Trial", "trial", trials, {})
        box("Output number", "output", range(int(np.prod(followed.shape))), choice)
        st.button("Widest gap", on_click=choose, args=({},))
        fix = load_view(page.scenario.name).fix_for(page.params)
        if fix and fix.values:  # the switch at the top is out of sight by now
            fixing.show_toggle(page.scenario, page.params, fix, "With the fix", "follow:fix")


def _bar_list(bars: pd.DataFrame, choice: dict[str, int | None]) -> None:
    """The keyboard's way to the bars of the chart at the top."""
    noun = counted_in(bars)
    marks = dict(zip(bar_labels(bars), bars[["row", noun]].to_dict("records"), strict=True))
    followed = {"row": choice["row"], noun: choice[noun]}
    showing = next((label for label, mark in marks.items() if mark == followed), None)
    st.selectbox(
        f"Follow the worst {noun} in a bar of the chart above",
        list(marks),
        None,
        placeholder="Click a bar, or choose one here",
        width=520,
        **bound("follow:bar", showing, lambda label: choose(marks.get(label, {}))),  # type: ignore[arg-type]
    )


def _tables(followed: Followed, trial: int | None) -> dict[str, pd.DataFrame]:
    which = {"output": followed.index, "place": _place(followed), "exact": followed.exact}
    if trial is not None:
        which["trial"] = trial
    steps = [
        (followed.stages[step.stage].name, step.caption, answer.name, moment.total, moment.error)
        for step in steps_of(followed)
        for answer, moment in zip(followed.answers, step.moments, strict=True)
        if moment
    ]
    return {
        "answers": pd.DataFrame(
            {**which, "side": answer.name, "value": answer.value} for answer in followed.answers
        ),
        "steps": pd.DataFrame(steps, columns=["layer", "step", "side", "total", "error"]),
        "bill": pd.DataFrame(gap_parts(followed).items(), columns=["cause", "gap"]),
    }
