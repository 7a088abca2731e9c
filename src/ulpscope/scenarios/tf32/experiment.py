"""The operation in four formats, each against float64."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from ulpscope.analysis.measures import gap_row, measure_gap
from ulpscope.lab import Device, Progress, Result, Steps, measure_all, normal, result_of
from ulpscope.lab.distribution import Row
from ulpscope.lab.following import Followed, follow_runs
from ulpscope.lab.guesses import Tf32Use
from ulpscope.lab.timings import Contest, time_with_and_without_tf32
from ulpscope.scenarios.tf32.operation import Params, figures, in_four_formats
from ulpscope.text import correct_digits, listed, number, percent

_FORMATS = ("FP32", "TF32", "FP16", "BF16")  # the runs, and the chart's rows
_SWEPT_K = (8, 32, 128, 512, 2048, 8192)
_SWEPT_CHANNELS = (1, 4, 16, 64, 256)
_TF32_DIGITS = 3
_TIMED_SIZES = (512, 2048, 8192)


def experiment(params: Params, device: Device) -> Steps[Result]:
    found = yield from measure_all(in_four_formats(params), device)
    rows, gaps = [], []
    for format, each in zip(_FORMATS, found, strict=True):
        yield Progress(1, "Comparing")
        rows.append(each.errors())
        gaps.append(gap_row(measure_gap(each.output, each.exact), format=format))
    formats = pd.DataFrame(gaps)
    formats.loc[formats["non_finite"] > 0, ["max_abs", "mean_abs", "sum_abs", "rel_l2"]] = np.inf
    tf32, overflows = found[1].tf32, int(formats["non_finite"][2])
    changed_bits = not torch.equal(found[0].output, found[1].output)
    notes = []
    if params.allow_tf32 and changed_bits and not tf32.used:
        notes.append(
            f"The flag {tf32.probably}brought no TF32, but it changed the order of adding, so the "
            "two errors differ."
        )
    metrics = {
        **figures(params, found),
        "non_finite_fp16": overflows,
        "used_tf32": tf32.used,
        "flag_changed_bits": changed_bits,
    }
    finding = _finding(params, device, tf32, rows, overflows / found[0].output.numel())
    why, shown = _explanation(tf32, rows), _shown_rows(params, tf32, rows)
    return result_of(finding, found, metrics, why, shown, notes, formats=formats)


def _shown_rows(params: Params, use: Tf32Use, rows: list[Row]) -> list[Row]:
    """The second row is the run that the fix changes."""
    plain, tf32, *halves = rows
    if not params.allow_tf32:
        tf32 = replace(plain, name="float32, TF32 turned off")
    elif use.used:
        tf32 = replace(tf32, with_fix=plain.typical)
    else:
        tf32 = replace(tf32, name=f"float32, TF32 {use.probably}not used")
    return [plain, tf32, *halves]


def follow(params: Params, device: Device, row: int | None, index: int | None) -> Steps[Followed]:
    """The CPU against the device, in float32 whichever row was clicked."""
    off, on, *_ = in_four_formats(params)
    run = on if params.allow_tf32 and row != 0 else off
    followed = yield from follow_runs(device, [run], index)
    if row in (2, 3):
        return replace(followed, note="A 16-bit sum can't be followed, so this is its float32 run.")
    if params.allow_tf32 and row == 0:
        return replace(followed, note="This is the first row's run, with TF32 off.")
    return followed


def _finding(params: Params, device: Device, use: Tf32Use, rows: list[Row], lost: float) -> str:
    """`lost` is the share of the outputs that overflow in float16."""
    plain, rounded, probably = rows[0].words, rows[1].words, use.probably
    subject = f"this {params.operation}"
    if not device.has_tf32:
        return f"This {device.word} has no TF32, so even with the flag on, {subject} is {rounded}."
    if not use.used:
        return (
            f"Even with TF32 allowed, at this size the GPU {probably}did not use it: "
            f"{subject} is still {rounded}."
        )
    if not params.allow_tf32:
        return f"With TF32 off, {subject} is {plain}. With it on, it is {probably}{rounded}."
    if not rows[1].typical:
        return f"TF32 {probably}ran and lost nothing: these inputs are short enough already."
    finding = f"With TF32 on, {subject} is {probably}{rounded}. With it off, it is {plain}."
    if lost:
        finding += f" In float16, which ends at 65,504, {percent(lost)} of its outputs overflow."
    return finding


def _explanation(use: Tf32Use, rows: list[Row]) -> tuple[str, ...]:
    _, tf32, fp16, bf16 = rows
    half = "overflows" if np.isinf(fp16.typical) else f"is {fp16.words}"
    here = f"Here float16 {half}, and bfloat16 is {bf16.words}."
    if np.isclose(fp16.typical, 1, rtol=1e-12, atol=0):
        here += " Every float16 output is too small, and becomes 0."
    cancelling = ""
    if use.used and tf32.typical and correct_digits(tf32.typical) > _TF32_DIGITS:
        cancelling = " Here those roundings partly cancel in the sum, so an output keeps more."
    return (
        "**TF32 is a mode, not a dtype.** Tensors stay float32, but the GPU rounds each input to "
        "about 3 digits, so that its fast matrix units, the *tensor cores*, can multiply them."
        + cancelling,
        "**The flag only allows it.** NVIDIA's GPUs since the A100 choose it by shape. By default "
        "PyTorch allows it in convs, and not in matmuls.",
        "**Float16 and bfloat16 round the output too**, which TF32 does not. Float16 rounds each "
        "input as TF32 does, but has a far smaller range. Bfloat16 has float32's range, and keeps "
        f"one digit fewer of each input. {here}",
    )


def swept(params: Params) -> Params:
    """What `sweep_terms` runs, less the number of terms. Small fixed shapes keep it quick."""
    kept = Params(operation=params.operation, distribution=params.distribution, seed=params.seed)
    return replace(kept, m=64, n=64, size=10)


def sweep_terms(params: Params, device: Device) -> Steps[Result]:
    base = swept(params)
    if base.operation == "matmul":
        cases = [replace(base, k=k) for k in _SWEPT_K]
    else:
        cases = [replace(base, channels=channels) for channels in _SWEPT_CHANNELS]
    found, rows = [], []
    for case in cases:
        measured = yield from measure_all(in_four_formats(case), device)
        found += measured
        for format, error in zip(_FORMATS, figures(case, measured).values(), strict=True):
            rows.append((case.terms, format, error, measured[1].tf32.used))
    table = pd.DataFrame(rows, columns=["terms", "format", "rel_l2", "used_tf32"])
    probably = max(each.tf32.probably for each in found)
    return result_of(_sweep_finding(table, probably), found, by_terms=table)


def _sweep_finding(table: pd.DataFrame, probably: str) -> str:
    def trend(format: str) -> str:
        errors = list(table["rel_l2"][table["format"] == format].map(number))
        if len(set(errors)) == 1:
            return f"stays at {errors[0]}"
        if errors[0] == errors[-1]:
            return f"starts and ends at {errors[0]}"
        return f"goes from {errors[0]} to {errors[-1]}"

    finding = (
        f"From {table['terms'].min():,} products to {table['terms'].max():,}, the error "
        f"{trend('FP32')} with TF32 off, and {trend('TF32')} with it on."
    )
    if not table["used_tf32"].any():
        return f"{finding} TF32 {probably}never ran."
    if unused := [f"{terms:,}" for terms in table["terms"][~table["used_tf32"]].unique()]:
        return f"{finding} At {listed(unused)} products, TF32 {probably}did not run."
    return finding


def time_squares(_: Params, device: Device) -> Steps[Result]:
    def square(size: int) -> tuple[torch.Tensor, ...]:
        # Repeating a tile is much quicker than drawing every value.
        tile = normal(np.random.default_rng(0), _TIMED_SIZES[0], _TIMED_SIZES[0])
        return (tile.to(device.torch_device).repeat(size // len(tile), size // len(tile)),)

    # Without TF32 there is nothing to gain, and a CPU would take minutes over the largest.
    sizes = _TIMED_SIZES if device.has_tf32 else _TIMED_SIZES[:1]
    contests = [
        Contest(
            f"{size:,}-wide matmul", f"tf32/square/{size}", lambda x: x @ x, partial(square, size)
        )
        for size in sizes
    ]
    return time_with_and_without_tf32(device, contests)
