"""Which output to follow, and the four panels that follow it."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
import pandas as pd
import streamlit as st

from ulpscope.devices.base import Device
from ulpscope.lab.following import Followed, Pair, follow
from ulpscope.lab.scenario import Fix, Result
from ulpscope.traces.provenance import weakest
from ulpscope.ui import fixing, plain
from ulpscope.ui.controls import bound
from ulpscope.ui.follow.panels import gap_parts, panels
from ulpscope.ui.follow.stepper import steps_of
from ulpscope.ui.page import Page
from ulpscope.ui.shell import load_view
from ulpscope.ui.view import Section

P = TypeVar("P")

_ROOT = '<div class="ulp-follow"></div>'
_CSS, _JS = (
    Path(__file__).with_name(f"follow.{kind}").read_text("utf-8") for kind in ("css", "js")
)


@dataclass
class _Choice:
    """It lasts while nothing changes but the fix, so that the same output's story changes."""

    run: object
    trial: int | None = None
    index: int | None = None
    is_picked: bool = False  # by the visitor

    def pick(self, trial: int | None, index: int | None) -> None:
        self.trial, self.index, self.is_picked = trial, index, (trial, index) != (None, None)


@dataclass(frozen=True)
class Trials(Generic[P]):
    """For a run made of many trials, of which one is followed."""

    numbers: Callable[[Page[P]], range]
    worst: Callable[[Result], int]
    alone: Callable[[P, int], P]


def follow_section(
    pair: Callable[[P, Device], Pair], trials: Trials[P] | None = None
) -> Section[P]:
    """A view's `mechanism`. While presenting, it draws only the four panels."""
    return Section("Follow one number", partial(_show, pair, trials))


def _show(pair: Callable[[P, Device], Pair], trials: Trials[P] | None, page: Page[P]) -> None:
    fix = fixing.offered(load_view(page.scenario.name), page.params)
    choice, params = _choice(page, fix), page.params
    if trials:
        choice.trial = trials.worst(page.result) if choice.trial is None else choice.trial
        params = trials.alone(params, choice.trial)
    index = choice.index
    followed: Followed | None = page.compute(
        ("follow", page.scenario.name, repr(params), index),
        lambda: follow(pair(params, page.device), index),
        "Following one number",
    )
    if followed is None:
        return
    choice.index = followed.index
    source = weakest(*(answer.provenance for answer in reversed(followed.answers)))
    if not page.presenting:
        with st.container(horizontal=True, vertical_alignment="center"):
            plain.badge(source)
            plain.paragraph(_which(followed))
            _picker(choice, followed, trials.numbers(page) if trials else None)
            if fix and fix.values:  # the switch at the top is out of sight by now
                fixing.show_toggle(page.scenario, page.params, fix, "With the fix", "follow:fix")
    # A component belongs to one Streamlit runtime, and declaring it again changes nothing.
    component = st.components.v2.component(
        "ulpscope.follow", html=_ROOT, css=_CSS, js=_JS, isolate_styles=False
    )
    component(data={"html": panels(followed)}, key="follow")
    page.details_shown["one-number"] = Result("", source, tables=_tables(followed))


def _choice(page: Page[Any], fix: Fix | None) -> _Choice:
    fixed = replace(page.params, **fix.values) if fix else None
    run = page.scenario.name, page.device.key, repr(fixed or page.params)
    choice: _Choice | None = st.session_state.get("followed")
    if not choice or choice.run != run or not (choice.is_picked or page.params == fixed):
        choice = st.session_state["followed"] = _Choice(run)
    return choice


def _which(followed: Followed) -> str:
    place = ", ".join(map(str, np.unravel_index(followed.index, followed.shape)))
    if not followed.differing:
        return f"Output [{place}]. No output differs."
    return f"Output [{place}]{' has the widest gap' * followed.is_worst}."


def _picker(choice: _Choice, shown: Followed, trials: range | None) -> None:
    def box(label: str, among: range, value: int, pick: Callable[[int], None]) -> None:
        st.caption(label, width="content")
        state = bound(f"follow:{label}:{among}", value, pick)
        st.number_input(
            label, among[0], among[-1], value, label_visibility="collapsed", width=90, **state
        )

    outputs = range(int(np.prod(shown.shape)))
    if trials and choice.trial is not None:
        box("Trial", trials, choice.trial, lambda trial: choice.pick(trial, None))
    box("Flat index", outputs, shown.index, lambda index: choice.pick(choice.trial, index))
    st.button("Random", on_click=lambda: choice.pick(choice.trial, random.choice(outputs)))
    st.button("Worst", on_click=choice.pick, args=(None, None))


def _tables(followed: Followed) -> dict[str, pd.DataFrame]:
    steps = [
        (followed.stages[step.stage].name, step.caption, answer.name, moment.total, moment.error)
        for step in steps_of(followed)
        for answer, moment in zip(followed.answers, step.moments, strict=True)
        if moment
    ]
    return {
        "steps": pd.DataFrame(steps, columns=["layer", "step", "side", "total", "error"]),
        "bill": pd.DataFrame(gap_parts(followed).items(), columns=["cause", "gap"]),
    }
