"""The fuzzed-conv page."""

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
    result: Result, params: Params, across: str = "terms", chosen: int | None = None
) -> theme.Chart:
    atol = params.atol if params.tolerance == "absolute" else None
    return charts.gap_by(result.tables["trials"], across, atol, theme.MAIN_HEIGHT, chosen)


def _chosen_trial(page: Page[Params]) -> int | None:
    """It is kept in the link, apart from the parameters, so that it changes no later run."""
    text = st.query_params.get("trial", "")
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        return None
    return int(text) if int(text) in _trial_numbers(page.params) else None


def _trial_numbers(params: Params) -> range:
    return range(params.first_trial, params.first_trial + params.trials)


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
    numbers, chosen = _trial_numbers(page.params), _chosen_trial(page)
    st.number_input(
        "Click a trial, or type its number",
        numbers[0],
        numbers[-1],
        None,
        placeholder=f"Worst gap: trial {metric(page.result, 'worst_trial')}",
        **bound(f"fuzzed-conv:trial:{numbers}", chosen, _choose),
    )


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
            _pick_trial(page, chart, f"fuzzed-conv-{name}")


def _by_output_size(page: Page[Params]) -> None:
    across = st.radio(
        "Measure the output by",
        ("largest", "outputs"),
        format_func=charts.ACROSS.get,
        horizontal=True,
    )
    chart = _gaps(page.result, page.params, across, _chosen_trial(page))
    _pick_trial(page, chart, f"fuzzed-conv-by-{across}")
    st.caption("Where trials overlap, the worst is drawn. Click one to inspect it.")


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
        f"{counted(trial['outputs'], 'output')} of {counted(trial['terms'], 'term')} each, as "
        f"large as {number(trial['largest'])}, {'probably ' * bool(trial['tf32_guessed'])}from a "
        f"{'TF32' if trial['tf32'] else 'float32'} kernel.",
        f"The worst gap is **{number(trial['max_abs'])}**. It {verdict[trial['failed_absolute']]} "
        f"the absolute tolerance ({number(page.params.atol)}) and "
        f"{verdict[trial['failed_scaled']]} the scale-aware one "
        f"({number(trial['rounding_limit'])}). Worst error against float64: CPU "
        f"{number(trial['cpu_error'])}, {page.device.series_name} {number(trial['device_error'])}.",
    ]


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
    main=_main,
    custom_controls=_trial_box,
    mechanism=follow_section(
        followed_pair,
        Trials(_trial_numbers, lambda result: int(metric(result, "worst_trial")), only_trial),
    ),
    sections=(
        Section("An absolute tolerance beside a scale-aware one", _tolerances),
        Section("The gap against the output's size", _by_output_size),
        Section("Each side against float64", _against_float64),
    ),
)
