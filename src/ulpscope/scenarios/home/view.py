"""Home: one live example, and the way from a symptom to its page."""

from collections.abc import Sequence

import streamlit as st

from ulpscope.lab import Result
from ulpscope.registry import CARDS
from ulpscope.scenarios.home.charts import errors_by_output
from ulpscope.scenarios.home.experiment import SCENARIO, Params
from ulpscope.ui.below_fold import offer_result
from ulpscope.ui.navigation import link_to
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import show_top
from ulpscope.ui.view import Figure, Page, View

_TAGLINE = (
    "ulpscope shows why PyTorch gives different numbers on CPU and GPU, and tells rounding from a "
    "bug. With no GPU, it emulates one."
)
_NOT_SURE = [
    ("Judge my own outputs: rounding or a bug?", "diagnose", None),
    ("Take the tour", "tour", None),
    ("Is TF32 in effect on the chosen device?", "environment", None),
]


def symptom_links() -> dict[str, Sequence[tuple[str, str, str | None]]]:
    """Each group's symptoms, as (words, page, preset)."""
    groups: dict[str, list[tuple[str, str, str | None]]] = {}
    found = [(symptom, name) for name, card in CARDS.items() for symptom in card.symptoms]
    for symptom, name in sorted(found, key=lambda each: (each[0].group, each[0].position)):
        groups.setdefault(symptom.group, []).append((symptom.words, name, symptom.preset))
    return {**groups, "Not sure": _NOT_SURE}


def _figures(result: Result, _: Params) -> list[Figure]:
    other = result.tables["errors"]["side"].iloc[-1]
    labels = {
        "cpu": "on the CPU, at the widest gap",
        "device": f"on the {other}",
        "float64": "in float64",
    }
    return [Figure(label, f"{result.metrics[name]:#.8g}") for name, label in labels.items()]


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
    _, shown = show_top(VIEW, frame, _TAGLINE)
    if frame.presenting:
        return
    st.header("What are you seeing?", anchor=False)
    groups = symptom_links()
    for column, (group, symptoms) in zip(st.columns(len(groups)), groups.items(), strict=True):
        with column, st.container(gap=None):
            st.subheader(group, anchor=False)
            for words, page, preset in symptoms:
                link_to(page, words, preset)
    if shown:
        offer_result(shown)
