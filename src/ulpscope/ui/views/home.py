"""Home: one live example, and the way from a symptom to its page."""

import streamlit as st

from ulpscope.charts.first_look import errors_by_output
from ulpscope.scenarios.base import Result
from ulpscope.scenarios.first_look import SCENARIO, Params
from ulpscope.ui.navigation import link_to
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import show_top
from ulpscope.ui.view import Figure, Page, View

# Each group's symptoms, as (words, page, preset).
SYMPTOMS: dict[str, tuple[tuple[str, str, str | None], ...]] = {
    "CPU and GPU disagree": (
        ("In the third or fourth digit", "tf32", None),
        ("Only in the last digit or two", "reduction-order", None),
        ("At one batch size, but not at another", "batch-size", None),
        ("On a few random shapes in my tests", "fuzzed-conv", None),
        ("After training, with every seed set", "training-drift", None),
    ),
    "Something else is odd": (
        ("Linear and a 1×1 conv disagree", "linear-vs-conv", None),
        ("One layer on the GPU gives a device error", "layer-placement", None),
        ("1024.5 × 1 gave 1024", "mantissa", None),
        ("Two runs on one GPU differ", "other-causes", "atomics"),
        ("One seed gives different random numbers", "other-causes", "seeds"),
    ),
    "Not sure": (
        ("Judge my own outputs: rounding or a bug?", "diagnose", None),
        ("Take the 15-minute tour", "tour", None),
        ("Is TF32 in effect on this machine?", "environment", None),
    ),
}


def _figures(result: Result, _: Params) -> list[Figure]:
    other = result.tables["errors"]["side"].iloc[-1]
    labels = {"cpu": "one output, on the CPU", "device": f"on the {other}", "float64": "in float64"}
    return [Figure(label, f"{result.metrics[name]:.8g}") for name, label in labels.items()]


def _invite(page: Page[Params]) -> None:
    if not page.presenting:
        st.caption("Neither side is exact, so both are scored against float64, which is far finer.")


VIEW = View(
    SCENARIO,
    lambda result, _: errors_by_output(result),
    ("conv_tf32", "seed"),
    figures=_figures,
    custom_controls=_invite,
)


def show(frame: Frame) -> None:
    show_top(VIEW, frame)
    if frame.presenting:
        return
    st.header("What are you seeing?", anchor=False)
    for column, (group, symptoms) in zip(st.columns(len(SYMPTOMS)), SYMPTOMS.items(), strict=True):
        with column, st.container(gap=None):
            st.subheader(group, anchor=False)
            for words, page, preset in symptoms:
                link_to(page, words, preset)
