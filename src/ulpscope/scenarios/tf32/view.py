"""The TF32 page."""

from dataclasses import replace

import streamlit as st

from ulpscope.lab import Fix, Result
from ulpscope.lab.fixes import CONV_TF32_OFF, MATMUL_TF32_OFF
from ulpscope.scenarios.tf32 import SCENARIO, Params, charts
from ulpscope.scenarios.tf32.experiment import swept
from ulpscope.scenarios.tf32.operation import CONV_SIZES, MATMUL_SIZES, followed_pair
from ulpscope.text import number
from ulpscope.ui import parts
from ulpscope.ui.charts import theme
from ulpscope.ui.follow.section import follow_section
from ulpscope.ui.view import Page, Section, View


def format_errors(result: Result, params: Params) -> theme.Chart:
    """Every format's errors. The one that the TF32 switch selects is shaded."""
    chosen = "TF32" if params.allow_tf32 else "FP32"
    return charts.format_errors(result.tables["errors"], result.tables["formats"], chosen)


def _formats(page: Page[Params]) -> None:
    gaps = page.result.tables["formats"]
    overflowed = gaps["non_finite"] > 0
    parts.show_table(
        {
            "Format": gaps["format"].replace("TF32", "TF32 allowed"),
            "Relative error": gaps["rel_l2"].map(number).mask(overflowed, "overflowed"),
            "Worst absolute error": gaps["max_abs"].map(number).mask(overflowed, "overflowed"),
            "Outputs that overflowed": gaps["non_finite"].map("{:,}".format),
        }
    )


def _by_terms(page: Page[Params]) -> None:
    sweep = swept(page.params)
    detail = page.detail("by-terms", sweep)
    if detail is None:
        return
    parts.show_finding(page, detail)
    table = detail.tables["by_terms"]
    page.chart(charts.error_by_terms(table), "tf32-by-terms", detail.provenance)
    if sweep.operation == "matmul":
        shapes = f"{sweep.m}×K by K×{sweep.n} matmuls"
    else:
        shapes = (
            f"{sweep.kernel}×{sweep.kernel} convs of {sweep.batch} samples of {sweep.size}×"
            f"{sweep.size}, with more and more input channels"
        )
    st.caption(
        f"To stay quick, this sweep uses inputs of its own, of the kind that you chose: {shapes}. "
        "Another shape can get another kernel, so its error can differ from the one at the top, "
        "even at the same K."
    )


def _speed(page: Page[Params]) -> None:
    detail = page.detail("timings", Params())
    if detail is None:
        return
    left, right = st.columns(2)
    with left:
        is_timed = parts.show_timings(page, detail, "n×n matmul")
    if is_timed:
        with right:
            page.chart(charts.speed_ups(detail.tables["timings"]), "tf32-speed", detail.provenance)


def _fix(params: Params) -> Fix:
    assert SCENARIO.fix is not None
    line = MATMUL_TF32_OFF if params.operation == "matmul" else CONV_TF32_OFF
    return replace(SCENARIO.fix, line=line)


VIEW = View(
    SCENARIO,
    chart=format_errors,
    controls=lambda params: (
        "operation",
        "k" if params.operation == "matmul" else "channels",
        "distribution",
    ),
    hidden=lambda params: CONV_SIZES if params.operation == "matmul" else MATMUL_SIZES,
    fix=_fix,
    mechanism=follow_section(followed_pair),
    sections=(
        Section("The four formats", _formats),
        Section("The error against the length of the sum", _by_terms),
        Section("The speed that TF32 buys", _speed),
    ),
)
