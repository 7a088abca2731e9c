"""Run the fuzzer's trials, and say what their failures mean."""

import math
from functools import partial
from typing import Any, NamedTuple

import pandas as pd

from ulpscope.analysis.measures import doubles, log_histogram, measure_gap
from ulpscope.arithmetic.formats import FP32
from ulpscope.lab import Device, Progress, Provenance, Result, Source, Steps, on_cpu, weakest
from ulpscope.lab.guesses import Tf32Use, guess_notes, tf32_use
from ulpscope.scenarios.fuzzed_conv.trials import (
    Params,
    channel_counts,
    convolve,
    draw_trial,
    rounding_limit,
)
from ulpscope.text import counted, listed, number

_FIRST_SUMMARY = 150  # trials: a shorter run ends before a chart of its start could be drawn


class _Label(NamedTuple):
    provenance: Provenance
    tf32: Tf32Use


def experiment(params: Params, device: Device) -> Steps[Result]:
    rows: list[dict[str, Any]] = []
    labels: set[_Label] = set()
    partial_result, summarised = None, 0
    for index in range(params.first_trial, params.first_trial + params.trials):
        row, label = _run_trial(params, device, index)
        rows.append(row)
        labels.add(label)
        if len(rows) < params.trials:
            # A summary reads every trial so far, so make fewer as the run grows.
            if len(rows) > max(_FIRST_SUMMARY, 1.2 * summarised):
                partial_result = _summarise(params, device, rows, labels)
                summarised = len(rows)
            status = f"Trial {len(rows):,} of {params.trials:,}"
            yield Progress(len(rows) / params.trials, status, partial_result)
    return _summarise(params, device, rows, labels)


def _run_trial(params: Params, device: Device, index: int) -> tuple[dict[str, Any], _Label]:
    trial, x, weight = draw_trial(params, index)
    conv = partial(convolve, trial)
    cpu = doubles(on_cpu(conv, x, weight))
    on_device = device.run(conv, x, weight, flags=params.flags)
    exact, found = doubles(conv(x.double(), weight.double())), doubles(on_device.value)
    gap, limit = measure_gap(found, cpu), rounding_limit(trial, x, weight)
    tf32 = tf32_use(on_device.trace, device)
    failed = {"absolute": gap.max_abs >= params.atol, "scaled": gap.max_abs > limit}
    row = {
        "trial": index,
        **trial,
        "terms": weight[0].numel(),
        "outputs": gap.total,
        "largest": gap.largest,
        "max_abs": gap.max_abs,
        "max_scaled": gap.max_scaled,
        "cpu_error": float(abs(cpu - exact).max()),
        "device_error": float(abs(found - exact).max()),
        "rounding_limit": limit,
        "tf32": tf32.used,
        "tf32_guessed": tf32.guessed,
        "failed_absolute": failed["absolute"],
        "failed_scaled": failed["scaled"],
        "failed": failed[params.tolerance],
        "source": on_device.provenance.source.value,
    }
    return row, _Label(on_device.provenance, tf32)


def _summarise(
    params: Params, device: Device, rows: list[dict[str, Any]], labels: set[_Label]
) -> Result:
    trials = pd.DataFrame(rows)
    worst = max(rows, key=lambda row: row["max_abs"])
    estimated = int((trials["source"] == Source.ESTIMATED).sum())
    note = (
        f"{estimated:,} of {counted(len(rows), 'trial')} had a shape with no recorded plan, so "
        "their kernels are estimated. The rest are emulated."
    )
    errors = {"CPU": trials["cpu_error"], device.series_name: trials["device_error"]}
    return Result(
        finding=_finding(params, device, trials),
        provenance=weakest(*(label.provenance for label in labels)),
        metrics={
            "failed_trials": int(trials["failed"].sum()),
            "max_abs": worst["max_abs"],
            "max_scaled": float(trials["max_scaled"].max()),
            "trials": len(rows),
            "failed_absolute": int(trials["failed_absolute"].sum()),
            "failed_scaled": int(trials["failed_scaled"].sum()),
            "tf32_trials": int(trials["tf32"].sum()),
            "worst_trial": worst["trial"],
        },
        tables={"trials": trials, "errors": log_histogram(errors)},
        explanation=_explanation(params, device, trials),
        notes=(
            *_channel_notes(params),
            *[note] * (0 < estimated < len(rows)),
            *guess_notes(*(label.tf32 for label in labels)),
        ),
    )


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
    # Under the scale-aware tolerance, the worst gap of all can be one that passed.
    worst = number((trials if failed.empty else failed)["max_abs"].max())
    if not device.is_gpu:
        return f"Both sides ran on the CPU, and the worst gap is {worst}: choose a GPU to compare."
    test = "absolute" if params.tolerance == "absolute" else "scale-aware"
    opening = f"{len(failed):,} of {counted(len(trials), 'trial')} failed the {test} tolerance"
    probably = "probably " * bool(trials["tf32_guessed"].any())
    if failed.empty:
        used = (
            f"although some {probably}used" if trials["tf32"].any() else f"and {probably}none used"
        )
        return f"{opening}, {used} TF32: the worst gap between CPU and GPU is {worst}."
    with_tf32 = int(failed["tf32"].sum())
    if with_tf32 == len(failed):
        return f"{opening}, with gaps up to {worst}; every failure {probably}ran in a TF32 kernel."
    if failed[~failed["tf32"]]["failed_scaled"].any():
        return f"{opening}, with gaps up to {worst}: more than a change of order can explain."
    if with_tf32:
        return (
            f"{opening}. {with_tf32:,} of those {probably}ran in a TF32 kernel; the rest failed in "
            "plain float32, just by adding in another order than the CPU."
        )
    return (
        f"{opening}, and TF32 is {probably}not the cause: float32 sums in another order differ by "
        f"up to {worst}, which is rounding at the size of these outputs."
    )


def _worst_gaps(params: Params, trials: pd.DataFrame) -> str:
    """The worst trial in each kind of kernel, with its own cause."""
    causes = {
        False: "The worst gap {probably}in a float32 kernel, {gap}, comes from the sum's order",
        True: "The worst gap {probably}in a TF32 kernel, {gap}, comes from keeping about 3 digits",
    }
    sentences = []
    for tf32, cause in causes.items():
        gaps = trials[(trials["tf32"] == tf32) & (trials["max_abs"] > 0)]
        if not gaps.empty:
            worst = gaps.iloc[int(gaps["max_abs"].to_numpy().argmax())]
            probably = "that is probably " * bool(worst["tf32_guessed"])
            if not tf32 and worst["failed_scaled"]:
                cause = cause.replace("comes from the sum's order", "is more than rounding")
            sentences.append(
                f"{cause.format(probably=probably, gap=number(worst['max_abs']))}: that is trial "
                f"{worst['trial']}, whose outputs reach {number(worst['largest'])}."
            )
    coarse = math.ldexp(1, math.frexp(params.atol)[1] + FP32.fraction_bits)
    return " ".join(
        [
            f"Float32 keeps about 7 digits. From {coarse:,.10g} up, neighbouring float32 "
            f"numbers are more than {number(params.atol)} apart, so any difference in "
            "an output that large fails that tolerance.",
            *sentences,
        ]
    )


def _explanation(params: Params, device: Device, trials: pd.DataFrame) -> tuple[str, ...]:
    total = counted(len(trials), "trial")
    fewest, most = trials["terms"].min(), trials["terms"].max()
    terms = counted(most, "term") if fewest == most else f"{fewest:,} to {most:,} terms"
    with_tf32 = trials[trials["tf32"]]
    probably = "probably " * bool(trials["tf32_guessed"].any())
    if not device.has_tf32:
        tf32 = f"This {device.word} has no TF32, so no trial ran in it."
    elif not params.conv_tf32:
        tf32 = "Here it is turned off, so no trial ran in it."
    elif with_tf32.empty:
        tf32 = f"On the GPU, {probably}none of these trials ran in TF32."
    else:
        tf32 = (
            f"The GPU {probably}chose it in {len(with_tf32):,} of {total}, where gaps reach "
            f"{number(with_tf32['max_scaled'].max())} of the largest output."
        )
    channels = listed([str(count) for count in sorted(set(trials["channels"]))])
    if trials["channels"].nunique() > 8:
        channels = f"{trials['channels'].min()} to {trials['channels'].max()}"
    closer = int((trials["device_error"] < trials["cpu_error"]).sum())
    further = int((trials["device_error"] > trials["cpu_error"]).sum())
    ties = len(trials) - closer - further
    beyond = trials[trials["failed_scaled"]]
    all_tf32 = f", {probably}only where TF32 ran" * bool(len(beyond) and beyond["tf32"].all())
    paragraphs = [
        f"**Each output is a sum**, here of {terms}: one product for each channel and filter tap. "
        f"(Channel counts drawn: {channels}.) "
        "Every float32 addition rounds, so two routines (kernels) that add in different orders "
        "can give different answers, and the gap tends to grow with the sum's length and size.",
        f"**An absolute tolerance ignores that size.** {_worst_gaps(params, trials)}",
        "**A scale-aware tolerance** asks what rounding could do at worst: the number of terms, "
        "times float32's precision (1.2e-7), times the sum of the products' sizes. No change in "
        f"the order of float32 additions can exceed it, but TF32 can. Of {total}, "
        f"{trials['failed_absolute'].sum():,} failed the absolute test and "
        f"{len(beyond):,} failed this one{all_tf32}.",
        "**TF32 is a separate cause.** It rounds each input from 24 significant bits to 11. "
        f"Allowing it does not force it: NVIDIA's cuDNN library decides by shape. {tf32}",
    ]
    if device.is_gpu:
        paragraphs.append(
            f"**Neither side is the truth.** Against float64, the GPU was closer in "
            f"{counted(closer, 'trial')} and the CPU in {further:,}."
            + f" Their worst errors were equal in the other {ties:,}."
            * bool(ties)
        )
    return tuple(paragraphs)
