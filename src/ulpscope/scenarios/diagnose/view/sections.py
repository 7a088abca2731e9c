"""Any report's sections, on the page."""

from collections.abc import Iterable

import pandas as pd
import streamlit as st

from ulpscope import registry
from ulpscope.analysis.report import Bullets, Chart, Code, Report, Section, Table
from ulpscope.lab.exports import Document
from ulpscope.scenarios.diagnose.charts import of_report
from ulpscope.ui import parts, plain
from ulpscope.ui.drawing import download
from ulpscope.ui.navigation import link_to
from ulpscope.ui.page import Frame


def show_sections(frame: Frame, sections: Iterable[Section]) -> None:
    for section in filter(None, sections):
        if section.title:
            st.header(plain.escape(section.title))
        for block in section.blocks:
            match block:
                case Bullets(items):
                    plain.bullets(items)
                case Code(text):
                    st.code(text, wrap_lines=True)
                case Table(header, rows):
                    table = pd.DataFrame(rows, columns=list(header))
                    st.dataframe(table, hide_index=True, height=min(38 + 35 * len(rows), 390))
                case Chart():
                    with st.container(key="main-chart"):
                        frame.chart(of_report(block), "saved-result")
                case _:
                    plain.paragraph(block)


def show_details(frame: Frame, report: Report) -> None:
    """All that follows a report's finding and its chart, which have no titles."""
    lesson_link(report)
    show_sections(frame, (x for x in report.sections(whole=True) if x.title))


def lesson_link(report: Report) -> None:
    page, preset = report.lesson_page
    link_to(page, f"Learn more: {registry.TITLES[page]}", preset)


def offer(report: Report, document: Document | None = None) -> None:
    """`document` is the report's data, with more of its own."""

    def for_csv() -> Document:
        flat, tables = dict(document or report.to_dict()), {}
        for name, rows in list(flat.items()):
            if isinstance(rows, list) and rows and isinstance(rows[0], dict):
                tables[name] = [
                    {k: x for k, x in row.items() if k != "spread"} for row in flat.pop(name)
                ]
        return flat | {"tables": flat.get("tables", {}) | tables}

    name = f"ulpscope-{report.FORMAT.noun}"
    if fold := parts.offer_data(name, lambda: document or report.to_dict(), for_csv):
        with fold, st.container(horizontal=True, width="content"):
            download("Markdown, for an issue", report.as_markdown, f"{name}.md")
            download("One HTML page", report.as_page, f"{name}.html")
