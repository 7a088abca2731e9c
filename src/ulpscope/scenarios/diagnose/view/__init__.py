"""Diagnose: a visitor's own two outputs, or a report on their model."""

import streamlit as st

from ulpscope.scenarios.diagnose.view import link, outputs, plan, report, traces
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import title_row

_WAYS = {
    "example": ("Examples", outputs.show_example),
    "files": ("Upload two files", outputs.show_files),
    "paste": ("Paste two printouts", outputs.show_pasted),
    "plan": ("Find a layer's plan", plan.show_plan),
    "report": ("A whole model", report.show_report),
    "traces": ("Two traces", traces.show_traces),
}


def show(frame: Frame) -> None:
    source = title_row("Is it rounding, or a bug?")
    bar = st.container(horizontal=True, vertical_alignment="center")
    with bar:
        labels = {name: label for name, (label, _) in _WAYS.items()}
        way = link.choose("input", labels, st.segmented_control)
    _WAYS[way][1](frame, source, bar)
