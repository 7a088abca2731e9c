"""Run the fuzzer's trials, and say what their failures mean."""

import math
import time
from functools import partial
from typing import Any

import pandas as pd

from ulpscope.analysis.measures import in_float64, log_histogram, measure_gap
from ulpscope.arithmetic.formats import FP32
from ulpscope.lab import Device, Progress, Provenance, Result, Source, Steps, cpu_device, weakest
from ulpscope.scenarios.fuzzed_conv.trials import Params, convolve, draw_trial, rounding_limit
from ulpscope.text import counted, number

_STEP_SECONDS = 0.1


def experiment(params: Params, device: Device) -> Steps[Result]:
    rows: list[dict[str, Any]] = []
    provenances = set()
    partial_result, summarised, step_began = None, 0, time.monotonic()
    for index in range(params.first_trial, params.first_trial + params.trials):
        row, provenance = _run_trial(params, device, index)
        rows.append(row)
        provenances.add(provenance)
        if time.monotonic() - step_began > _STEP_SECONDS and len(rows) < params.trials:
            # A summary reads every trial so far, so make fewer as the run grows.
            if len(rows) > 1.2 * summarised:
                partial_result = _summarise(params, device, rows, weakest(*provenances))
                summarised = len(rows)
            label = f"Trial {len(rows):,} of {params.trials:,}"
            yield Progress(len(rows) / params.trials, label, partial_result)
            step_began = time.monotonic()
    return _summarise(params, device, rows, weakest(*provenances))


def _run_trial(params: Params, device: Device, index: int) -> tuple[dict[str, Any], Provenance]:
    trial, x, weight = draw_trial(params, index)
    conv = partial(convolve, trial)
    on_cpu = cpu_device().run(conv, x, weight).value
    on_device = device.run(conv, x, weight, flags=params.flags)
    exact = in_float64(conv, x, weight)
    gap, limit = measure_gap(on_device.value, on_cpu), rounding_limit(trial, x, weight)
    failed = {"absolute": gap.max_abs >= params.atol, "scaled": gap.max_abs > limit}
    row = {
        "trial": index,
        **trial,
        "terms": weight[0].numel(),
        "outputs": gap.total,
        "largest": gap.largest,
        "max_abs": gap.max_abs,
        "max_scaled": gap.max_scaled,
        "cpu_error": (on_cpu - exact).abs().max().item(),
        "device_error": (on_device.value - exact).abs().max().item(),
        "rounding_limit": limit,
        "tf32": on_device.trace.used_tf32.value,
        "failed_absolute": failed["absolute"],
        "failed_scaled": failed["scaled"],
        "failed": failed[params.tolerance],
        "source": on_device.provenance.source.value,
    }
    return row, on_device.provenance


def _summarise(
    params: Params, device: Device, rows: list[dict[str, Any]], provenance: Provenance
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
        provenance=provenance,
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
        explanation=_explanation(params, device, trials, worst),
        notes=(note,) if 0 < estimated < len(rows) else (),
    )


def _finding(params: Params, device: Device, trials: pd.DataFrame) -> str:
    failed = trials[trials["failed"]]
    worst = number(trials["max_abs"].max())
    if not device.is_gpu:
        return f"Both sides ran on the CPU, and the worst gap is {worst}: choose a GPU to compare."
    test = "absolute" if params.tolerance == "absolute" else "scale-aware"
    opening = f"{len(failed):,} of {counted(len(trials), 'trial')} failed the {test} tolerance"
    if failed.empty:
        used = "although some used TF32" if trials["tf32"].any() else "and none used TF32"
        return f"{opening}, {used}: the worst gap between CPU and GPU is {worst}."
    with_tf32 = int(failed["tf32"].sum())
    if with_tf32 == len(failed):
        return f"{opening}, with gaps up to {worst}; every failure ran in a TF32 kernel."
    if with_tf32 and not failed[~failed["tf32"]]["failed_scaled"].any():
        return (
            f"{opening}. {with_tf32:,} of those ran in a TF32 kernel; the rest failed in plain "
            "float32, just by adding in another order than the CPU."
        )
    if failed["failed_scaled"].any():
        return f"{opening}, with gaps up to {worst}: more than a change of order can explain."
    return (
        f"{opening}, and TF32 is not the cause: float32 sums in another order differ by up to "
        f"{number(failed['max_abs'].max())}, which is rounding at the size of these outputs."
    )


def _explanation(
    params: Params, device: Device, trials: pd.DataFrame, worst: dict[str, Any]
) -> tuple[str, ...]:
    word, total = device.word, counted(len(trials), "trial")
    fewest, most = trials["terms"].min(), trials["terms"].max()
    terms = counted(most, "term") if fewest == most else f"{fewest:,} to {most:,} terms"
    with_tf32 = trials[trials["tf32"]]
    if with_tf32.empty:
        tf32 = f"None of these trials ran in TF32 on the {word}."
    else:
        tf32 = (
            f"The GPU chose it in {len(with_tf32):,} of {total}, where gaps reach "
            f"{number(with_tf32['max_scaled'].max())} of the largest output."
        )
    coarse = math.ldexp(1, math.frexp(params.atol)[1] + FP32.fraction_bits)
    closer = int((trials["device_error"] < trials["cpu_error"]).sum())
    further = int((trials["device_error"] > trials["cpu_error"]).sum())
    paragraphs = [
        f"**Each output is a sum**, here of {terms}: one product for each channel and filter tap. "
        "Every float32 addition rounds, so two routines (kernels) that add in different orders "
        "can give different answers, and the gap tends to grow with the sum's length and size.",
        f"**An absolute tolerance ignores that size.** The worst gap, {number(worst['max_abs'])}, "
        f"came in trial {worst['trial']}, whose outputs reach {number(worst['largest'])}. "
        f"Float32 keeps about 7 digits. From {number(coarse, 5)} up, neighbouring float32 numbers "
        f"are more than {number(params.atol)} apart, so any difference fails that tolerance.",
        "**A scale-aware tolerance** asks what rounding could do at worst: the number of terms, "
        "times float32's precision (1.2e-7), times the sum of the products' sizes. No change in "
        f"the order of float32 additions can exceed it. Of {total}, "
        f"{trials['failed_absolute'].sum():,} failed the absolute test and "
        f"{trials['failed_scaled'].sum():,} failed this one.",
        "**TF32 is a separate cause.** It rounds each input from 24 significant bits to 11. "
        f"Allowing it does not force it: NVIDIA's cuDNN library decides by shape. {tf32}",
    ]
    if device.is_gpu:
        paragraphs.append(
            f"**Neither side is the truth.** Against float64, the GPU was closer in "
            f"{counted(closer, 'trial')} and the CPU in {further:,}."
        )
    return tuple(paragraphs)
