"""The fuzzed-conv page."""

import streamlit as st

from ulpscope.lab import Result, metric
from ulpscope.lab.scripts import for_device, script_of
from ulpscope.scenarios.fuzzed_conv import SCENARIO, Params, charts
from ulpscope.scenarios.fuzzed_conv.trials import only_trial
from ulpscope.text import counted, number
from ulpscope.ui import plain
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.distribution import distribution_chart
from ulpscope.ui.drawing import download
from ulpscope.ui.follow.choice import chosen, follow_click
from ulpscope.ui.follow.section import Trials, follow_section
from ulpscope.ui.kernels_panel import show_call, traced_calls
from ulpscope.ui.view import Page, Section, View


def _distribution(result: Result, _: Params) -> theme.Chart:
    return distribution_chart(result.tables, title="Digits that agree")


def _trial_numbers(page: Page[Params]) -> range:
    """Those that ran, which are fewer than were asked for if the run was stopped."""
    first = page.params.first_trial
    return range(first, first + int(metric(page.result, "trials")))


def _followed_trial(page: Page[Params]) -> int:
    trial = chosen("trial")
    if trial is not None and trial in _trial_numbers(page):
        return trial
    return int(metric(page.result, "worst_trial"))


def _scatter(page: Page[Params], across: str) -> None:
    atol = page.params.atol if page.params.tolerance == "absolute" else None
    chart = charts.gap_by(page.result.tables["trials"], across, atol, _followed_trial(page))
    page.chart(chart, f"fuzzed-conv-by-{across}", on_click=follow_click)


def _main(page: Page[Params]) -> None:
    spread, scatter = st.columns((3, 2))
    with spread:
        key = "Solid trials fail, and faint ones pass."
        if page.result.metrics["failed_trials"]:
            left = int(metric(page.result, "failed_with_fix"))
            key += f" With the fix, {left:,} fail." if left else " With the fix, all pass."
        plain.paragraph(key, "key")
        page.chart(_distribution(page.result, page.params), "fuzzed-conv", on_click=follow_click)
    with scatter:
        plain.paragraph("Click a bar or a mark to follow a trial.", "key")
        _scatter(page, "largest")
    if not page.presenting:
        st.caption(
            "Digits go by a trial's largest output: a gap of 10 in 10,000 leaves 3. Accuracy is "
            "against the exact (float64) answer."
        )


def _by_other_measures(page: Page[Params]) -> None:
    across = st.radio(
        "Draw each trial's gap against",
        ("terms", "outputs"),
        format_func=charts.ACROSS.get,
        horizontal=True,
    )
    _scatter(page, across)


def _trials_kernel(page: Page[Params]) -> None:
    index = _followed_trial(page)
    alone = only_trial(page.params, index)
    for label, event in traced_calls(page, alone) or ():
        show_call(page, label, event)
    source = for_device(script_of(SCENARIO, alone), page.device)
    download("Script for this trial", source, f"fuzzed_conv_trial_{index}.py")


def _trial_in_words(page: Page[Params], index: int) -> str:
    trial = page.result.tables["trials"].iloc[index - page.params.first_trial]
    verdict = {True: "fails", False: "passes"}
    probably = "probably " if trial["tf32_guessed"] else ""
    return (
        f"Trial {index} has {counted(trial['channels'], 'channel')} of "
        f"{trial['size']}×{trial['size']}, padded by {trial['padding']} with "
        f"{number(trial['fill'])}, and a {trial['kernel']}×{trial['kernel']} filter with dilation "
        f"{trial['dilation']} and stride {trial['stride']}. It {probably}ran "
        f"{'with' if trial['tf32'] else 'without'} TF32. Its worst gap, "
        f"{number(trial['max_abs'])}, {verdict[trial['failed_absolute']]} the fixed tolerance "
        f"({number(page.params.atol)}) and {verdict[trial['failed_scaled']]} the scaled one "
        f"({number(trial['rounding_limit'])}). Worst error against the exact answer: CPU "
        f"{number(trial['cpu_error'])}, {page.device.series_name} {number(trial['device_error'])}."
    )


VIEW = View(
    SCENARIO,
    chart=_distribution,
    controls=("trials", "weights"),
    main=_main,
    mechanism=follow_section(
        trials=Trials(_trial_numbers, _followed_trial, only_trial, _trial_in_words)
    ),
    sections=(
        Section("The followed trial's kernel, and its script", _trials_kernel, folded=True),
        Section("The gap against other measures of size", _by_other_measures, folded=True),
    ),
)
