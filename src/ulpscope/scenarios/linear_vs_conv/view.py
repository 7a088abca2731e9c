"""The linear-vs-conv page."""

from dataclasses import replace

import streamlit as st

from ulpscope.scenarios.linear_vs_conv import SCENARIO, Params
from ulpscope.scenarios.linear_vs_conv.experiment import sum_in_words
from ulpscope.text import number
from ulpscope.ui import parts
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.distribution import distribution_chart
from ulpscope.ui.follow.section import follow_section, show_distribution
from ulpscope.ui.view import Page, Section, View

_SETTINGS = {
    (True, False): "Conv only (the default)",
    (False, False): "Neither",
    (False, True): "Linear only",
    (True, True): "Both",
}
_COLOURS = theme.BLUE, theme.RED, theme.GREY


def _main(page: Page[Params]) -> None:
    page.text(sum_in_words(page.result))
    show_distribution(page)
    used_tf32 = page.result.metrics["linear_used_tf32"] or page.result.metrics["conv_used_tf32"]
    if used_tf32 and not page.presenting:
        st.caption("The block ends in a sigmoid, which shrinks errors. So TF32 can leave 4 digits.")


def _settings(page: Page[Params]) -> None:
    gaps = page.result.tables["settings"]
    flags = zip(gaps["conv_tf32"], gaps["matmul_tf32"], strict=True)
    parts.show_table(
        {
            "TF32 allowed in": [_SETTINGS[pair] for pair in flags],
            "Worst gap": gaps["max_abs"].map(number),
            "Mean gap": gaps["mean_abs"].map(number),
            "All gaps added up": gaps["sum_abs"].map(number),
        }
    )


def _timings(page: Page[Params]) -> None:
    detail = page.detail("timings", replace(page.params, seed=0))
    if not (detail and parts.show_timings(page, detail, "Version")):
        return
    if not page.device.has_tf32:
        st.caption(f"This {page.device.word} has no TF32, so the columns differ only by noise.")
    else:
        st.caption("A small block spends most of its time starting up, which TF32 can't shorten.")


VIEW = View(
    SCENARIO,
    chart=lambda result, _: distribution_chart(result.tables, _COLOURS, "Digits right or agreeing"),
    main=_main,
    controls=("conv_tf32", "matmul_tf32", "batch"),
    mechanism=follow_section(),
    sections=(
        Section("The gap under each pair of flags", _settings, folded=True),
        Section("Which is faster?", _timings, folded=True),
    ),
)
