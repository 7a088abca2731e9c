"""The switch that applies a fix, and the line of code beside it."""

from collections.abc import Mapping
from typing import TypeVar

import streamlit as st

from ulpscope.lab.parameters import Value
from ulpscope.lab.scenario import Fix, Scenario
from ulpscope.ui import plain, state
from ulpscope.ui.controls import bound

P = TypeVar("P")


def show_switch(scenario: Scenario[P], params: P, fix: Fix) -> None:
    summary = f": {fix.summary}" if fix.summary else ""
    with st.container(key="fix", gap="xxsmall"):
        if fix.values:
            show_toggle(
                scenario, params, fix, f"**Apply the fix**{summary}", f"fix:{scenario.name}"
            )
        else:  # it changes a test, and so nothing that this page runs
            st.caption(f"**The fix**{summary}")
        plain.code_line(fix.short_code)


def show_toggle(scenario: Scenario[P], params: P, fix: Fix, label: str, key: str) -> None:
    def flip(is_on: bool) -> None:
        # The same output stays followed, so that its story is seen to change.
        state.store(scenario, fix.values if is_on else unfixed(scenario, fix), keeps_followed=True)

    is_applied = _is_applied(fix, params)
    st.toggle(label, is_applied, wrap=True, **bound(key, is_applied, flip))


def mirrored_by(fix: Fix | None) -> str:
    """The switch, if any, that would only repeat "Apply the fix"."""
    switches = (
        [name for name, value in fix.values.items() if isinstance(value, bool)] if fix else []
    )
    return switches[0] if fix and len(switches) == len(fix.values) == 1 else ""


def flipped(scenario: Scenario[P], params: P, fix: Fix, *earlier: P) -> Mapping[str, Value]:
    """The values that a press of the switch sets."""
    return unfixed(scenario, fix, *earlier) if _is_applied(fix, params) else fix.values


def unfixed(scenario: Scenario[P], fix: Fix, *earlier: P) -> Mapping[str, Value]:
    """The values just before the fix. If the page opened with it, the defaults' or a preset's."""
    presets = (scenario.params(each.name) for each in scenario.presets)
    for params in (*(earlier or state.earlier(scenario)), scenario.params(), *presets):
        if not _is_applied(fix, params):
            return _values_in(params, fix)
    return {name: not value for name, value in fix.values.items() if isinstance(value, bool)}


def _values_in(params: object, fix: Fix) -> dict[str, Value]:
    return {name: getattr(params, name) for name in fix.values}


def _is_applied(fix: Fix, params: object) -> bool:
    return _values_in(params, fix) == dict(fix.values)
