"""Run the fuzzer's trials, and say what their failures mean."""

import math
from typing import Any

import pandas as pd

from ulpscope.analysis.measures import measure_gap
from ulpscope.arithmetic.formats import FP32
from ulpscope.lab import Device, Measured, Progress, Result, Source, Steps, measure, result_of
from ulpscope.lab.distribution import Row, count_bars
from ulpscope.lab.guesses import guess_notes, probably_if
from ulpscope.lab.phrases import TF32_IN_BRIEF
from ulpscope.lab.runs import without_tf32, worst_gap
from ulpscope.scenarios.fuzzed_conv.trials import Params, channel_counts, draw_trial, score, totals
from ulpscope.steps import finish
from ulpscope.text import agree_to, counted, number

_FIRST_SUMMARY = 150  # trials: a shorter run ends before a chart of its start could be drawn


def experiment(params: Params, device: Device) -> Steps[Result]:
    rows: list[dict[str, Any]] = []
    kinds: dict[object, Measured] = {}  # one trial for each source and caveat so far
    partial_result, summarised = None, 0
    for index in range(params.first_trial, params.first_trial + params.trials):
        settings, run = draw_trial(params, index)
        trial = finish(measure(run, device))  # it is short enough for one step
        rows.append({"trial": index, **settings, **_facts(params, device, trial)})
        kinds[trial.is_estimate, guess_notes(trial.tf32)] = trial
        if len(rows) < params.trials:
            # A summary reads every trial so far, so make fewer as the run grows.
            if len(rows) > max(_FIRST_SUMMARY, 1.2 * summarised):
                partial_result = _summarise(params, device, rows, [*kinds.values()])
                summarised = len(rows)
            status = f"Trial {len(rows):,} of {params.trials:,}"
            yield Progress(len(rows) / params.trials, status, partial_result)
    return _summarise(params, device, rows, [*kinds.values()])


def _facts(params: Params, device: Device, trial: Measured) -> dict[str, Any]:
    gap, scored = measure_gap(trial.output, trial.cpu), score(params, trial)
    fixed = finish(without_tf32(trial, device))
    gap_with_fix = measure_gap(fixed.output, trial.cpu) if fixed else gap
    return {
        "terms": trial.run.inputs[1][0].numel(),
        "outputs": gap.total,
        "largest": gap.largest,
        **scored,
        "max_scaled": gap.max_scaled,
        "cpu_error": worst_gap(trial.cpu, trial.exact),
        "device_error": worst_gap(trial.output, trial.exact),
        "tf32": trial.tf32.used,
        "tf32_guessed": trial.tf32.guessed,
        "max_scaled_with_fix": gap_with_fix.max_scaled,
        "failed_with_fix": gap_with_fix.max_abs > scored["rounding_limit"],
        "source": trial.trace.provenance.source.value,
    }


def _summarise(
    params: Params, device: Device, rows: list[dict[str, Any]], kinds: list[Measured]
) -> Result:
    trials, notes = pd.DataFrame(rows), _channel_notes(params)
    if 0 < (estimated := int((trials["source"] == Source.ESTIMATED).sum())) < len(rows):
        notes.append(
            f"{estimated:,} of {counted(len(rows), 'trial')} had a shape that was never tried on "
            "the real GPU, so their order of adding is a guess."
        )
    metrics = {
        **totals(params, rows),
        "max_scaled": float(trials["max_scaled"].max()),
        "trials": len(rows),
        "failed_with_fix": int(trials["failed_with_fix"].sum()),
        "tf32_trials": int(trials["tf32"].sum()),
    }
    finding, why = _finding(params, device, trials), _explanation(params, device, trials)
    return result_of(finding, kinds, metrics, why, _rows(device, trials), notes, trials=trials)


def _rows(device: Device, trials: pd.DataFrame) -> list[Row]:
    kinds = {"No TF32": ~trials["tf32"], "In TF32": trials["tf32"]}
    return [_row(name, device, trials[own].set_index("trial")) for name, own in kinds.items()]


def _row(name: str, device: Device, trials: pd.DataFrame) -> Row:
    """Each trial's worst gap, as a share of its largest output. The median trial is typical."""
    gaps, side = trials["max_scaled"], device.series_name
    bars = count_bars(gaps, trials["failed"])
    if trials.empty:
        return Row(name, bars, math.nan, "no trials", zero="equal")
    if trials["tf32_guessed"].any():
        name += " (probably)"
    typical = float(gaps.median())
    mostly = "mostly " if typical == 0 < gaps.max() else ""
    failed = f"{trials['failed'].sum():,} of {len(trials):,} fail"
    return Row(
        name,
        bars,
        typical,
        f"CPU and {side} {mostly}{agree_to(typical)}; {failed}",
        float(trials["max_scaled_with_fix"].median()) if trials["tf32"].any() else math.nan,
        _more_accurate(side, trials),
        zero="equal",
    )


def _more_accurate(side: str, trials: pd.DataFrame) -> str:
    """Which side is nearer the exact answer, in the median trial."""
    ratios = (trials["device_error"] / trials["cpu_error"]).fillna(1)  # both may be exact
    ratio = float(ratios.median())
    winner = "CPU" if ratio > 1 else side
    if ratio in (0, math.inf):
        return f"The {winner} is more accurate"
    if digits := abs(round(math.log10(ratio))):
        return f"The {winner} is more accurate, by {counted(digits, 'digit')}"
    return "Neither is clearly more accurate"


def _channel_notes(params: Params) -> list[str]:
    counts = channel_counts(params)
    if counts[-1] == params.max_channels:
        return []
    return [
        f"Doubling from {counts[0]} never reaches {params.max_channels}, so every trial has "
        f"{' or '.join(map(str, counts))} channels. For the whole range, set “Channel counts” to "
        "“Every count”."
    ]


def _finding(params: Params, device: Device, trials: pd.DataFrame) -> str:
    failed = trials[trials["failed"]]
    # Under the scaled tolerance, the worst gap of all can be one that passed.
    worst = number((trials if failed.empty else failed)["max_abs"].max())
    if not device.is_gpu:
        return f"Both sides ran on the CPU, and the worst gap is {worst}: choose a GPU to compare."
    test = " the scaled tolerance" if params.tolerance == "scaled" else ""
    opening = f"{len(failed):,} of {counted(len(trials), 'trial')} failed{test}"
    probably = probably_if(trials["tf32_guessed"])
    if failed.empty:
        used = (
            f"Some {probably}used" if trials["tf32"].any() else f"{probably}none used".capitalize()
        )
        return f"{opening}: the worst gap is {worst}. {used} {TF32_IN_BRIEF}."
    with_tf32 = int(failed["tf32"].sum())
    if with_tf32 == len(failed):
        return (
            f"{opening}, with gaps up to {worst}. Every failure {probably}ran in {TF32_IN_BRIEF}."
        )
    if failed[~failed["tf32"]]["failed_scaled"].any():
        return f"{opening}, with gaps up to {worst}: more than the order of adding can explain."
    order = "added in another order than the CPU, which rounds differently"
    if with_tf32:
        return (
            f"{opening}, with no bug. In {with_tf32:,} of them, the GPU {probably}used "
            f"{TF32_IN_BRIEF}. In the rest, it just {order}."
        )
    return f"{opening}, with gaps up to {worst} and no bug: the GPU {probably}just {order}."


def _explanation(params: Params, device: Device, trials: pd.DataFrame) -> tuple[str, ...]:
    probably = probably_if(trials["tf32_guessed"])
    if not device.has_tf32:
        tf32 = f"This {device.word} has none."
    elif not params.conv_tf32:
        tf32 = "Here it is turned off."
    else:
        tf32 = f"The GPU {probably}chose it in {counted(int(trials['tf32'].sum()), 'trial')}."
    coarse = math.ldexp(1, math.frexp(params.atol)[1] + FP32.fraction_bits)
    beyond = trials[trials["failed_scaled"]]
    all_tf32 = f", {probably}all in TF32" if len(beyond) and beyond["tf32"].all() else ""
    closer = int((trials["device_error"] < trials["cpu_error"]).sum())
    further = int((trials["device_error"] > trials["cpu_error"]).sum())
    neither = (
        f"**The CPU rounds too.** The GPU was nearer the exact answer in "
        f"{counted(closer, 'trial')}, and the CPU in {further:,}."
    )
    return (
        "**A fixed tolerance ignores size.** Float32 keeps about 7 digits. From "
        f"{coarse:,.10g} up, its numbers are more than {params.atol:g} apart, so any difference "
        "fails.",
        "**A scaled tolerance** allows the most that float32 rounding can do to each sum. Here "
        f"{counted(len(beyond), 'trial')} exceeded it{all_tf32}.",
        f"**TF32 is a separate cause.** It keeps about 3 digits of each input. {tf32}",
        *([neither] if device.is_gpu else []),
    )
