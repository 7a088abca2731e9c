"""The linear-vs-conv page."""

from dataclasses import replace

import streamlit as st

from ulpscope.lab import Fix
from ulpscope.lab.fixes import tf32_off
from ulpscope.lab.guesses import HOW_TO_CHECK
from ulpscope.scenarios.linear_vs_conv import SCENARIO, Params
from ulpscope.scenarios.linear_vs_conv.blocks import followed_pair
from ulpscope.scenarios.linear_vs_conv.charts import gaps_by_setting
from ulpscope.text import number
from ulpscope.ui import parts
from ulpscope.ui.charts.errors import error_distribution
from ulpscope.ui.follow.section import follow_section
from ulpscope.ui.view import Page, Section, View


def _against_float64(page: Page[Params]) -> None:
    tables = page.result.tables
    versions = tables["versions"]
    probably = "probably " * any(HOW_TO_CHECK in note for note in page.result.notes)
    left, right = st.columns(2)
    with left:
        chart = error_distribution(tables["errors"], covering=(1e-12, 1e-3))
        page.chart(chart, "linear-vs-conv-errors")
    with right:
        parts.show_table(
            {
                "Version": versions["version"],
                "TF32": versions["allowed"].map({True: "allowed", False: "off"}),
                f"TF32 {probably}ran in": versions["tf32_in"],
                "Mean error": versions["mean_abs"].map(number),
                "Worst error": versions["max_abs"].map(number),
            }
        )
        st.caption("The chart shows your settings. The table has TF32 both off and allowed.")


def _timings(page: Page[Params]) -> None:
    detail = page.detail("timings", replace(page.params, seed=0))
    if not (detail and parts.show_timings(page, detail, "Version")):
        return
    if not page.device.has_tf32:
        st.caption(f"This {page.device.word} has no TF32, so the columns differ only by noise.")
    else:
        st.caption(
            "A small block spends most of its time launching kernels, which TF32 can't shorten. "
            "`cudnn.benchmark` stays off here: it can change which kernel later runs get."
        )


def _fix(params: Params) -> Fix | None:
    """The code beside the switch must name every flag that the switch would turn off."""
    code = tf32_off(conv=params.conv_tf32, matmul=params.matmul_tf32)
    return replace(SCENARIO.fix, code=code, line=code) if SCENARIO.fix and code else SCENARIO.fix


VIEW = View(
    SCENARIO,
    chart=lambda result, params: gaps_by_setting(
        result.tables["settings"], result.tables["versions"], params.conv_tf32, params.matmul_tf32
    ),
    controls=("conv_tf32", "matmul_tf32", "batch"),
    fix=_fix,
    mechanism=follow_section(followed_pair),
    sections=(
        Section("Each version against float64", _against_float64),
        Section("Which is faster?", _timings),
    ),
)
