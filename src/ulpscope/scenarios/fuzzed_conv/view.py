"""The fuzzed-conv page."""

import streamlit as st

from ulpscope.lab import Result, metric
from ulpscope.scenarios.fuzzed_conv import SCENARIO, Params, charts, script
from ulpscope.scenarios.fuzzed_conv.trials import only_trial
from ulpscope.text import counted, number
from ulpscope.ui import parts
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import error_distribution
from ulpscope.ui.drawing import download
from ulpscope.ui.view import Page, Section, View


def _gaps(result: Result, params: Params, across: str = "terms") -> theme.Chart:
    atol = params.atol if params.tolerance == "absolute" else None
    return charts.gap_by(result.tables["trials"], across, atol, theme.MAIN_HEIGHT)


def _inspect_if_clicked(page: Page[Params], chart: theme.Chart, name: str) -> None:
    if clicked := page.pick(chart, name):
        _show_trial(page, clicked["trial"], name)


def _hint(page: Page[Params]) -> None:
    st.caption("Click a trial to inspect it. Where trials overlap, the worst is drawn.")


def _tolerances(page: Page[Params]) -> None:
    result = page.result
    page.text(
        f"The same {counted(int(metric(result, 'trials')), 'trial')}, judged twice: "
        f"{metric(result, 'failed_absolute'):,} failed the absolute tolerance of "
        f"{number(page.params.atol)}, and {metric(result, 'failed_scaled'):,} the scale-aware one."
    )
    pair = charts.tolerances(result.tables["trials"], page.params.atol)
    for column, chart, name in zip(st.columns(2), pair, ("absolute", "scaled"), strict=True):
        with column:
            _inspect_if_clicked(page, chart, f"fuzzed-conv-{name}")


def _by_output_size(page: Page[Params]) -> None:
    across = st.radio(
        "Measure the output by",
        ("largest", "outputs"),
        format_func=charts.ACROSS.get,
        horizontal=True,
    )
    params, name = page.params, f"fuzzed-conv-by-{across}"
    index = parts.clicked_or_typed(
        page,
        _gaps(page.result, params, across),
        name,
        "trial",
        "Click a trial, or type its number",
        range(params.first_trial, params.first_trial + params.trials),
        int(metric(page.result, "worst_trial")),
    )
    _show_trial(page, index, name)


def _show_trial(page: Page[Params], index: int, place: str) -> None:
    found = page.result.tables["trials"].query(f"trial == {int(index)}")
    if found.empty:
        return
    trial = found.iloc[0]
    alone = only_trial(page.params, int(index))
    verdict = {True: "fails", False: "passes"}
    with st.container(border=True):
        st.markdown(
            f"**Trial {index}** ({trial['source']}): {counted(trial['channels'], 'channel')} of "
            f"{trial['size']}×{trial['size']}, padded by {trial['padding']} with "
            f"{number(trial['fill'])}; a {trial['kernel']}×{trial['kernel']} filter with dilation "
            f"{trial['dilation']} and stride {trial['stride']}. That makes "
            f"{counted(trial['outputs'], 'output')} of {counted(trial['terms'], 'term')} each, as "
            f"large as {number(trial['largest'])}, from a "
            f"{'TF32' if trial['tf32'] else 'float32'} kernel.\n\n"
            f"The worst gap is **{number(trial['max_abs'])}**. It "
            f"{verdict[trial['failed_absolute']]} the absolute tolerance "
            f"({number(page.params.atol)}) and {verdict[trial['failed_scaled']]} the scale-aware "
            f"one ({number(trial['rounding_limit'])}). Worst error against float64: CPU "
            f"{number(trial['cpu_error'])}, {page.device.series_name} "
            f"{number(trial['device_error'])}."
        )
        with st.container(horizontal=True):
            name = f"fuzzed_conv_trial_{index}.py"
            download("Script for this trial", script(alone), name, key=f"script:{place}")
            if st.button(
                "Run it alone, and see its kernel",
                key=f"alone:{place}",
                disabled=alone == page.params,
            ):
                page.set(first_trial=alone.first_trial, trials=1)


def _against_float64(page: Page[Params]) -> None:
    chart = error_distribution(
        page.result.tables["errors"],
        title="A trial's worst error against float64",
        counting="trials",
        covering=(1e-8, 1e2),
    )
    page.chart(chart, "fuzzed-conv-errors")


VIEW = View(
    SCENARIO,
    chart=_gaps,
    controls=("trials", "weights"),
    main=lambda page: _inspect_if_clicked(page, _gaps(page.result, page.params), "fuzzed-conv"),
    custom_controls=_hint,
    sections=(
        Section("An absolute tolerance beside a scale-aware one", _tolerances),
        Section("The gap against the output's size", _by_output_size),
        Section("Each side against float64", _against_float64),
    ),
)
