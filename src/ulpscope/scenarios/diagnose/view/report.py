"""A report from `ulpscope.diagnose`. The model itself never reaches the server."""

from dataclasses import asdict

import pandas as pd
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from ulpscope.analysis.compare.wording import TITLES
from ulpscope.analysis.diagnose import Report, printing
from ulpscope.analysis.diagnose.report import REPORT, parse_report
from ulpscope.analysis.verdicts import Verdict
from ulpscope.lab import Provenance, Source
from ulpscope.scenarios.diagnose.charts import layer_errors
from ulpscope.scenarios.diagnose.examples import example_report
from ulpscope.scenarios.diagnose.view.sources import kept_file
from ulpscope.scenarios.diagnose.view.verdict import lesson_link
from ulpscope.scenarios.environment.survey import in_words
from ulpscope.text import number
from ulpscope.ui import aside, parts, plain
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import show_figures
from ulpscope.ui.view import Figure

_HOW = 'from ulpscope import diagnose\nreport = diagnose(model, x)\nreport.save("report.json")'


def show_report(frame: Frame, source: DeltaGenerator, _: DeltaGenerator) -> None:
    finding = st.container(key="finding")
    main, side = st.columns((3, 1), gap="medium")
    with side:
        if not frame.presenting:
            st.caption("Run this where your model is:")
            st.code(_HOW, wrap_lines=True)
        file = kept_file("Open a saved report", "report", max_upload_size=REPORT.max_bytes // 10**6)
    with finding:
        if file is None:
            st.caption("An example: a small image classifier with random weights.")
            report = frame.compute("example-report", lambda: example_report(frame.device))
        else:
            report = aside.compute(
                "report", file.identity, lambda: parse_report(file.data), "Reading"
            )
        if report is None:
            return
        plain.paragraph(headline(report.verdict, report.certain, report.summary), "finding")
        if not frame.presenting:
            show_figures(_figures(report))
    with source:
        # What was measured elsewhere is, on this server, a recording.
        was_elsewhere = file is not None and report.source == "measured"
        label = Source.RECORDED if was_elsewhere else Source(report.source)
        provenance = Provenance(label, report.device[:80])
        plain.badge(provenance)
    if report.layers:
        marked = report.first_layer if report.culprit is None else report.culprit
        with main, st.container(key="main-chart"):
            frame.chart(layer_errors(report.layers, marked), "layer-errors", provenance)
    if not frame.presenting:
        _show_details(report)


def headline(verdict: Verdict, certain: bool, summary: str) -> str:
    """A summary that is not certain opens with "Can't tell", and gets no title."""
    return f"{TITLES[verdict]}. {summary}" if certain else summary


def _figures(report: Report) -> list[Figure]:
    return [
        Figure("relative gap between the outputs", number(report.gap)),
        Figure("CPU against float64", number(report.cpu_error)),
        Figure("device against float64", number(report.device_error)),
    ]


def _show_details(report: Report) -> None:
    st.caption(printing.LAYERS_NOTE)
    if report.fix:
        st.header("The fix")
        st.code(report.fix, wrap_lines=True)
        if cost := printing.cost(report):
            plain.paragraph(cost)
    st.header("Checks for causes other than rounding")
    plain.bullets((*printing.check_lines(report), *report.notes))
    lesson_link(report.verdict)
    tables = {
        "One setting at a time": printing.trial_table(report),
        "Every layer": printing.layer_table(report.layers),
    }
    for title, (header, *rows) in tables.items():
        if rows:
            st.header(title)
            st.dataframe(pd.DataFrame(rows, columns=list(header)), hide_index=True)
    with st.expander("The environment that the report was made in"):
        plain.table(in_words(report.environment).items())
    document = REPORT.header | asdict(report)
    rest = dict(document)
    tables = {name: rest.pop(name) for name in ("checks", "layers", "trials")}
    parts.offer_data("ulpscope-report", lambda: document, lambda: rest | {"tables": tables})
