"""The fuzzed-conv page."""

from functools import partial

import streamlit as st

from ulpscope.lab import Result, metric
from ulpscope.lab.scripts import for_device
from ulpscope.scenarios.fuzzed_conv import SCENARIO, Params, charts, script
from ulpscope.scenarios.fuzzed_conv.trials import followed_pair, only_trial
from ulpscope.text import counted, number
from ulpscope.ui import plain
from ulpscope.ui.charts import theme
from ulpscope.ui.charts.errors import error_distribution
from ulpscope.ui.controls import bound
from ulpscope.ui.drawing import download
from ulpscope.ui.follow.section import Trials, follow_section
from ulpscope.ui.kernels_panel import show_call, traced_calls
from ulpscope.ui.view import Page, Section, View


def _gaps(
    result: Result,
    params: Params,
    across: str = "sum_size",
    chosen: int | None = None,
    *,
    clickable: bool = True,
) -> theme.Chart:
    atol = params.atol if params.tolerance == "absolute" else None
    return charts.gap_by(result.tables["trials"], across, atol, chosen, clickable=clickable)


def _chosen_trial(page: Page[Params]) -> int | None:
    """It is kept in the link, apart from the parameters, so that it changes no later run."""
    text = st.query_params.get("trial", "")
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        return None
    return int(text) if int(text) in _trial_numbers(page) else None


def _trial_numbers(page: Page[Params]) -> range:
    """Those that ran, which are fewer than were asked for if the run was stopped."""
    first = page.params.first_trial
    return range(first, first + int(metric(page.result, "trials")))


def _choose(trial: int | None) -> None:
    if trial is None:
        st.query_params.pop("trial", None)
    else:
        st.query_params["trial"] = str(trial)


def _pick_trial(page: Page[Params], chart: theme.Chart, name: str) -> None:
    if (clicked := page.pick(chart, name)) and clicked["trial"] != _chosen_trial(page):
        _choose(clicked["trial"])
        st.rerun()


def _main(page: Page[Params]) -> None:
    chosen = _chosen_trial(page)
    _pick_trial(page, _gaps(page.result, page.params, chosen=chosen), "fuzzed-conv")
    if chosen is not None:
        _show_trial(page, chosen)


def _trial_box(page: Page[Params]) -> None:
    if page.presenting:  # a slide has no room for it
        return
    numbers, chosen = _trial_numbers(page), _chosen_trial(page)
    st.number_input(
        "Click a trial, or type its number",
        numbers[0],
        numbers[-1],
        None,
        placeholder=f"Worst gap: trial {metric(page.result, 'worst_trial')}",
        **bound(f"fuzzed-conv:trial:{numbers}", chosen, _choose),
    )


def _by_other_measures(page: Page[Params]) -> None:
    across = st.radio(
        "Draw each trial's gap against",
        ("terms", "largest", "outputs"),
        format_func=charts.ACROSS.get,
        horizontal=True,
    )
    chart = _gaps(page.result, page.params, across, _chosen_trial(page))
    _pick_trial(page, chart, f"fuzzed-conv-by-{across}")


def _show_trial(page: Page[Params], index: int) -> None:
    """In a dialog, which is in view wherever the click was."""

    @st.dialog(f"Trial {index}", width="large", on_dismiss=lambda: _choose(None))
    def show() -> None:
        plain.prose(_trial_in_words(page, index))
        alone = only_trial(page.params, index)
        for label, event in traced_calls(page, alone) or ():
            show_call(page, label, event)
        if not page.presenting:
            source = for_device(script(alone), page.device, page.result)
            download("Script for this trial", source, f"fuzzed_conv_trial_{index}.py")

    show()


def _trial_in_words(page: Page[Params], index: int) -> list[str]:
    trial = page.result.tables["trials"].iloc[index - page.params.first_trial]
    verdict = {True: "fails", False: "passes"}
    return [
        f"{counted(trial['channels'], 'channel')} of {trial['size']}×{trial['size']}, padded by "
        f"{trial['padding']} with {number(trial['fill'])}; a {trial['kernel']}×{trial['kernel']} "
        f"filter with dilation {trial['dilation']} and stride {trial['stride']}. That makes "
        f"{counted(trial['outputs'], 'output')} of {counted(trial['terms'], 'product')} each, as "
        f"large as {number(trial['largest'])}, {'probably ' * bool(trial['tf32_guessed'])}"
        f"{'with' if trial['tf32'] else 'without'} TF32.",
        f"The worst gap is **{number(trial['max_abs'])}**. It {verdict[trial['failed_absolute']]} "
        f"the fixed tolerance ({number(page.params.atol)}) and "
        f"{verdict[trial['failed_scaled']]} the scaled one "
        f"({number(trial['rounding_limit'])}). Worst error against the exact answer: CPU "
        f"{number(trial['cpu_error'])}, {page.device.series_name} {number(trial['device_error'])}.",
    ]


def _errors(page: Page[Params]) -> None:
    page.text("The test compares the two sides. This compares each with the exact answer.")
    chart = error_distribution(
        page.result.tables["errors"],
        title="A trial's worst error",
        counting="trials",
        covering=(1e-8, 1e2),
    )
    page.chart(chart, "fuzzed-conv-errors")


VIEW = View(
    SCENARIO,
    chart=partial(_gaps, clickable=False),  # while trials are still coming in
    controls=("trials", "weights"),
    main=_main,
    custom_controls=_trial_box,
    mechanism=follow_section(
        followed_pair,
        Trials(_trial_numbers, lambda result: int(metric(result, "worst_trial")), only_trial),
    ),
    sections=(
        Section("Which side is nearer the exact answer?", _errors, folded=True),
        Section("The gap against other measures of size", _by_other_measures, folded=True),
    ),
)
