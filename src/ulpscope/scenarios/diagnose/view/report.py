"""A report from `ulpscope.diagnose`, or any other saved result. No model reaches the server."""

import re

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from ulpscope.analysis.compare import Comparison
from ulpscope.analysis.diagnose import Diagnosis
from ulpscope.analysis.diff.result import DiffReport
from ulpscope.analysis.noise.result import NoiseReport
from ulpscope.scenarios.diagnose.charts import of_report
from ulpscope.scenarios.diagnose.examples import example_report
from ulpscope.scenarios.diagnose.view import sections
from ulpscope.scenarios.diagnose.view.sources import kept_file
from ulpscope.text import number
from ulpscope.ui import aside, plain
from ulpscope.ui.navigation import link_to
from ulpscope.ui.page import Frame
from ulpscope.ui.shell import show_figures
from ulpscope.ui.view import Figure

Saved = Diagnosis | DiffReport | Comparison | NoiseReport
_HOW = 'from ulpscope import diagnose\nreport = diagnose(model, x)\nreport.save("report.json")'


def show_report(frame: Frame, source: DeltaGenerator, _: DeltaGenerator) -> None:
    finding = st.container(key="finding")
    main, side = st.columns((3, 1), gap="medium")
    with side:
        if not frame.presenting:
            st.caption("Run this where your model is:")
            st.code(_HOW, wrap_lines=True)
            link_to("your-model", "Or run your model in this app")
        most = Diagnosis.FORMAT.max_bytes // 10**6
        file = kept_file(
            "Open a saved result of diagnose, compare, diff or noise",
            "report",
            max_upload_size=most,
        )
    report: Saved | None
    with finding:
        if file is None:
            st.caption("An example: a small image classifier with random weights.")
            report = frame.compute("example-report", lambda: example_report(frame.device))
        else:
            report = aside.compute("report", file.identity, lambda: _opened(file.data), "Reading")
        if report is None:
            return
        plain.paragraph(report.headline, "finding")
        if isinstance(report, Diagnosis) and not frame.presenting:
            show_figures(_figures(report))
    provenance = None
    if isinstance(report, Diagnosis):
        provenance = sections.provenance_of(report.source, report.device, was_uploaded=bool(file))
        with source:
            plain.badge(provenance)
    else:
        sections.own_data_badge(source)
    if chart := report.chart:
        with main, st.container(key="main-chart"):
            frame.chart(
                of_report(chart), "layer-errors" if provenance else "saved-result", provenance
            )
    if not frame.presenting:
        sections.show_details(report)
        sections.offer(report)


def _opened(data: bytes) -> Saved:
    kinds: dict[bytes, type[Saved]] = {
        b"diff": DiffReport,
        b"comparison": Comparison,
        b"noise": NoiseReport,
    }
    found = re.search(rb'"format"\s*:\s*"ulpscope-(\w+)"', data)
    return kinds.get(found[1] if found else b"", Diagnosis).parse(data)


def _figures(report: Diagnosis) -> list[Figure]:
    return [
        Figure("gap between the outputs, for their size", number(report.gap)),
        Figure("the CPU's error", number(report.cpu_error)),
        Figure("the device's error", number(report.device_error)),
    ]
