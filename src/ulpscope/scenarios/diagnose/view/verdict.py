"""A verdict on two outputs, and its evidence."""

import streamlit as st

from ulpscope import registry
from ulpscope.analysis.compare.wording import LESSONS, TITLES
from ulpscope.analysis.verdicts import Verdict
from ulpscope.lab import Provenance
from ulpscope.scenarios.diagnose import charts
from ulpscope.scenarios.diagnose.judged import Judged, as_document
from ulpscope.text import number
from ulpscope.ui import parts, plain
from ulpscope.ui.navigation import link_to
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import show_figures
from ulpscope.ui.view import Figure

_PRESETS: dict[Verdict, str] = {"not-rounding": "planted-bug"}


def show_top(frame: Frame, judged: Judged, story: str | None = None) -> None:
    comparison = judged.comparison
    with st.container(key="finding"):
        if story:
            st.caption(plain.escape(story))
        plain.paragraph(f"{TITLES[comparison.verdict]}. {comparison.summary}", "finding")
        if judged.differing and not frame.presenting:
            show_figures(_figures(judged))
        for note in judged.notes:
            st.caption(plain.escape(note))
    if not judged.differing:
        return
    drawn = int(judged.histogram["count"].sum())
    sizes = charts.gap_sizes(
        judged.histogram, judged.total - judged.differing, judged.differing - drawn
    )
    with st.container(key="main-chart"):
        frame.charts([sizes, charts.gap_places(judged.gap_map)], "gap-sizes", "gap-places")


def _figures(judged: Judged) -> list[Figure]:
    comparison = judged.comparison
    figures = [
        Figure(f"of {judged.total:,} elements differ", f"{judged.differing:,}"),
        Figure("largest finite gap", number(comparison.max_abs)),
    ]
    if comparison.closer in ("a", "b"):
        figures.append(Figure("is closer to the reference", comparison.closer.upper()))
    return figures


def lesson_link(verdict: Verdict) -> None:
    page = LESSONS[verdict]
    link_to(page, f"Learn more: {registry.TITLES[page]}", _PRESETS.get(verdict))


def show_evidence(judged: Judged, provenance: Provenance | None) -> None:
    comparison = judged.comparison
    if comparison.evidence:
        st.header("The evidence")
        plain.bullets(comparison.evidence)
    if comparison.worst and judged.differing:
        plain.table(
            ((list(each.index), f"{each.a:.9g}", f"{each.b:.9g}") for each in comparison.worst),
            (f"Worst elements, in shape {list(judged.shape)}", "A", "B"),
        )
    st.header("What these outputs cannot settle")
    plain.bullets(comparison.caveats)
    lesson_link(comparison.verdict)
    if comparison.assert_close:
        st.header("A test that fits")
        st.code(comparison.assert_close, wrap_lines=True)
    parts.offer_data("ulpscope-comparison", lambda: as_document(judged, provenance))
