"""A verdict on two outputs, and its evidence."""

import pandas as pd
import streamlit as st

from ulpscope import registry
from ulpscope.analysis.compare.comparison import Comparison
from ulpscope.analysis.compare.wording import LESSONS, TITLES
from ulpscope.analysis.verdicts import Verdict
from ulpscope.lab import Provenance
from ulpscope.scenarios.diagnose import charts
from ulpscope.scenarios.diagnose.judged import Judged, as_document
from ulpscope.text import number
from ulpscope.ui import parts, plain
from ulpscope.ui.navigation import link_to
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import let_the_browser_draw, show_figures
from ulpscope.ui.view import Figure

_PRESETS: dict[Verdict, str] = {"not-rounding": "planted-bug"}


def show_top(
    frame: Frame, judged: Judged, story: str | None = None, source: Provenance | None = None
) -> None:
    comparison = judged.comparison
    finding = st.container(key="finding")
    if comparison.parts:
        _show_parts(comparison)
    if judged.differing:
        _show_gaps(frame, judged, source)
    with finding:  # after the charts, as on a scenario's page
        if story:
            st.caption(plain.escape(story))
        plain.paragraph(comparison.headline, "finding")
        if judged.differing and not frame.presenting:
            show_figures(_figures(judged))
        for note in judged.notes:
            st.caption(plain.escape(note))
        if not comparison.certain and comparison.caveats:
            frame.text(f"Best guess: {TITLES[comparison.verdict]}. {comparison.caveats[0]}")


def _show_gaps(frame: Frame, judged: Judged, source: Provenance | None) -> None:
    drawn = int(judged.histogram["count"].sum())
    sizes = charts.gap_sizes(
        judged.histogram, judged.total - judged.differing, judged.differing - drawn
    )
    with st.container(key="main-chart"):
        frame.charts(
            [sizes, charts.gap_places(judged.gap_map)], "gap-sizes", "gap-places", source=source
        )


def _show_parts(comparison: Comparison) -> None:
    rows = [
        (name, part.title, _cause(part), number(part.max_abs))
        for name, part in sorted(comparison.parts.items(), key=lambda x: x[0] != comparison.name)
    ]
    table = pd.DataFrame(rows, columns=["Tensor", "Verdict", "Cause", "Largest finite gap"])
    st.dataframe(table, hide_index=True, height=min(38 + 35 * len(rows), 250))
    st.caption("The worst comes first, and the rest of this page is about it.")


def _cause(comparison: Comparison) -> str:
    return (comparison.cause or "").replace("-", " ")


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


def show_evidence(judged: Judged) -> None:
    let_the_browser_draw()
    comparison = judged.comparison
    lesson = f"Learn more: {registry.TITLES[comparison.lesson_page]}"
    if comparison.cause:
        # A verdict can be certain where its cause, read from a pattern in the gaps, is not.
        lesson = f"Likely cause: {_cause(comparison)}. {lesson}"
    link_to(comparison.lesson_page, lesson, comparison.lesson_preset)
    if comparison.evidence:
        st.header("The evidence")
        plain.bullets(comparison.evidence)
    if comparison.worst and judged.differing:
        st.caption(f"The worst elements, in shape {list(judged.shape)}:")
        plain.table(
            ((list(each.index), f"{each.a:.9g}", f"{each.b:.9g}") for each in comparison.worst),
            ("Index", "A", "B"),
        )
    st.header("What these outputs cannot settle")
    plain.bullets(comparison.caveats)
    if comparison.assert_close:
        st.header("A test that fits")
        st.code(comparison.assert_close, wrap_lines=True)


def offer(judged: Judged, provenance: Provenance | None) -> None:
    parts.offer_data("ulpscope-comparison", lambda: as_document(judged, provenance))
