"""The page of other causes: a symptom, a live result, a test for it, and a fix."""

import streamlit as st

from ulpscope.lab import Fix
from ulpscope.lab.parameters import parameters_of
from ulpscope.scenarios.other_causes import DEMONSTRATIONS, SCENARIO, Params
from ulpscope.scenarios.other_causes.charts import main_charts
from ulpscope.ui.view import Page, View


def _how_to_tell(page: Page[Params]) -> None:
    if not page.presenting:
        with st.container(border=True):
            st.markdown(f"**How to tell:** {DEMONSTRATIONS[page.params.cause].tell}")


def _fix(params: Params) -> Fix:
    chosen = DEMONSTRATIONS[params.cause]
    return Fix({"fixed": True}, chosen.fix_for(params), chosen.fix_cost)


VIEW = View(
    scenario=SCENARIO,
    chart=main_charts,
    controls=lambda params: ("cause", *DEMONSTRATIONS[params.cause].uses[:1]),
    custom_controls=_how_to_tell,
    hidden=lambda params: tuple(
        name for name in parameters_of(Params) if name not in DEMONSTRATIONS[params.cause].uses
    ),
    fix=_fix,
    topics=("cause",),
)
