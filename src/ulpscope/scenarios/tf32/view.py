"""The TF32 page."""

import streamlit as st

from ulpscope.scenarios.tf32 import SCENARIO, Params, charts
from ulpscope.scenarios.tf32.experiment import follow, swept
from ulpscope.scenarios.tf32.operation import CONV_SIZES, MATMUL_SIZES
from ulpscope.ui import parts, plain
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.distribution import distribution_chart
from ulpscope.ui.follow.section import follow_section, show_distribution
from ulpscope.ui.view import Page, Section, View


def _cost_and_gain(page: Page[Params]) -> None:
    cost, gain = st.columns((3, 1), gap="medium")
    with cost:
        show_distribution(page)
    with gain:
        plain.paragraph("What TF32 buys: speed", "key")
        if (speed := page.detail("timings", Params())) is None:
            return
        if speed.tables["timings"].empty or not page.device.has_tf32:
            page.text(speed.finding)
            return
        page.chart(charts.speed_ups(speed.tables["timings"]), "tf32-speed", speed.provenance)
        st.caption(plain.escape(" ".join((f"Times {speed.provenance}.", *speed.notes))))


def _by_terms(page: Page[Params]) -> None:
    sweep = swept(page.params)
    detail = page.detail("by-terms", sweep)
    if detail is None:
        return
    parts.show_finding(page, detail)
    table = detail.tables["by_terms"]
    page.chart(charts.error_by_terms(table), "tf32-by-terms", detail.provenance)
    st.caption("These runs have small shapes of their own, so they can differ from the top one.")


def _timings(page: Page[Params]) -> None:
    if detail := page.detail("timings", Params()):
        parts.show_timings(page, detail, "Square matrices")


VIEW = View(
    SCENARIO,
    chart=lambda result, _: distribution_chart(result.tables, [*theme.FORMAT_COLOURS.values()]),
    main=_cost_and_gain,
    controls=lambda params: (
        "operation",
        "k" if params.operation == "matmul" else "channels",
        "distribution",
    ),
    hidden=lambda params: CONV_SIZES if params.operation == "matmul" else MATMUL_SIZES,
    mechanism=follow_section(follow),
    sections=(
        Section("Do longer sums lose more?", _by_terms),
        Section("The timings", _timings, folded=True),
    ),
)
