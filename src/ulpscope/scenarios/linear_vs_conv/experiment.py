"""Both versions with TF32 allowed and not, against each other and against float64."""

from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from ulpscope.analysis.measures import gap_row, measure_gap
from ulpscope.lab import Device, Measured, Progress, Result, Steps, measure_all, metric, result_of
from ulpscope.lab.distribution import Row, row_of_gaps
from ulpscope.lab.phrases import LAST_BITS_ESTIMATED, TF32_IN_BRIEF
from ulpscope.lab.runs import with_tf32
from ulpscope.lab.timings import CLEARLY_FASTER, Contest, time_with_and_without_tf32
from ulpscope.scenarios.linear_vs_conv.blocks import Params, both_versions, figures, make_inputs
from ulpscope.text import duration, number, right_to, times

_COMPARING = Progress(1, "Comparing")


def experiment(params: Params, device: Device) -> Steps[Result]:
    # Each version heeds one flag, so four runs give all four pairs of settings.
    runs = [with_tf32(run, allowed) for run in both_versions(params) for allowed in (False, True)]
    found = yield from measure_all(runs, device)
    linears, convs = found[:2], found[2:]  # each by whether TF32 is allowed
    settings, versions = [], []
    for in_conv, in_matmul in ((True, False), (False, False), (False, True), (True, True)):
        yield _COMPARING
        gap = measure_gap(convs[in_conv].output, linears[in_matmul].output)
        settings.append(gap_row(gap, conv_tf32=in_conv, matmul_tf32=in_matmul))
    for each in found:
        yield _COMPARING
        facts = {
            "allowed": each.run.conv_tf32,
            "used_tf32": each.tf32.used,
            "tf32_in": _where(each),
        }
        versions.append(
            gap_row(measure_gap(each.output, each.exact), version=each.run.name, **facts)
        )
    linear, conv = linears[params.matmul_tf32], convs[params.conv_tf32]
    rows = _rows(linear, conv)
    if linear.tf32.used or conv.tf32.used:
        yield _COMPARING
        fixed = _rows(linears[False], convs[False])
        rows = [replace(row, with_fix=off.typical) for row, off in zip(rows, fixed, strict=True)]
    yield _COMPARING
    uses = {"linear_used_tf32": linear.tf32.used, "conv_used_tf32": conv.tf32.used}
    return result_of(
        _finding(params, device, linear, conv, rows),
        found,
        {**figures(params, (linear, conv)), **uses},
        _explanation(linears, convs),
        rows,
        settings=pd.DataFrame(settings),
        versions=pd.DataFrame(versions),
    )


def _where(version: Measured) -> str:
    """Which layers ran in TF32."""
    first, second = version.tf32_by_layer
    if first == second:
        return "both layers" if first else "neither layer"
    return "the first layer only" if first else "the second layer only"


def _rows(linear: Measured, conv: Measured) -> list[Row]:
    gaps = row_of_gaps("Linear against conv", linear.output, conv.output, linear.exact)
    return [linear.errors(), conv.errors(), gaps]


def _finding(
    params: Params, device: Device, linear: Measured, conv: Measured, rows: list[Row]
) -> str:
    """It words the typical error or gap of the chart's three rows."""
    probably = linear.tf32.probably or conv.tf32.probably
    in_linear, in_conv = _where(linear), _where(conv)
    of_linear, of_conv, agree = (row.words for row in rows)
    if not rows[-1].typical and (linear.is_estimate or conv.is_estimate):
        agree += " in this estimate"
    if {in_linear, in_conv} == {"both layers", "neither layer"}:
        user = "conv" if conv.tf32.used else "Linear"
        return (
            f"The Linear is {of_linear}, and the conv is {of_conv}. Only the {user} {probably}ran "
            f"in {TF32_IN_BRIEF}."
        )
    if in_linear != in_conv:
        return (
            f"They {agree}. {TF32_IN_BRIEF}, {probably}ran in {in_conv} of the conv, and "
            f"{in_linear} of the Linear."
        )
    if conv.tf32.used:
        right = right_to(max(row.typical for row in rows[:2]))
        where = "" if in_conv == "both layers" else f", in {in_conv}"
        return f"Both {probably}ran in {TF32_IN_BRIEF}{where}. They {agree}, and are {right}."
    if not device.has_tf32:
        return f"They {agree}. This {device.word} has no {TF32_IN_BRIEF}."
    if params.conv_tf32 or params.matmul_tf32:
        return (
            f"They {agree}. A flag allows {TF32_IN_BRIEF}, but at this size the GPU {probably}did "
            "not use it."
        )
    return f"They {agree}, since both flags forbid {TF32_IN_BRIEF}."


def sum_in_words(result: Result) -> str:
    """Why the figure that alarmed the person who asked is so large."""
    total, mean = (metric(result, name) for name in ("sum_abs", "mean_abs"))
    outputs = int(metric(result, "outputs"))
    if not total or outputs == 1:
        return f"With this page's own random inputs, the gaps add up to {number(total)}."
    return (
        f"Tiny gaps add up. With this page's own random inputs, {outputs:,} gaps that average "
        f"{number(mean)} make {number(total)}."
    )


def _explanation(linears: list[Measured], convs: list[Measured]) -> tuple[str, ...]:
    paragraphs = [
        "**They have different defaults.** TF32 keeps about 3 of each input's 7 digits. PyTorch "
        "allows it in convs, and forbids it in matmuls such as `Linear`.",
        "**Agreeing is not being right.** With TF32 in both, they shorten the same inputs alike, "
        "and share the error.",
        "**Don't add gaps up.** Their sum says more about how many outputs there are than about "
        "any one of them. Report the typical gap, or the worst.",
    ]
    for off, allowed in (linears, convs):
        if not allowed.tf32.used and not torch.equal(off.output, allowed.output):
            paragraphs.append(
                f"**The flag can change the order of adding.** The {off.run.name} version "
                f"{allowed.tf32.probably}avoids TF32 either way, yet its last digits move."
            )
    if any(each.is_estimate for each in linears + convs):
        paragraphs.append(LAST_BITS_ESTIMATED)
    return tuple(paragraphs)


def time_versions(params: Params, device: Device) -> Steps[Result]:
    """Its finding compares the versions as the flags are set."""
    shape = f"{params.batch}x{params.channels}x{params.hidden}"
    contests = [
        Contest(
            run.name,
            f"linear-vs-conv/{run.name}/{shape}",
            run.function,
            partial(make_inputs, params),
        )
        for run in both_versions(params)
    ]
    result = yield from time_with_and_without_tf32(device, contests)
    timings = result.tables["timings"]
    if len(timings) < len(contests):
        return result
    linear, conv = (
        float(timings["with_tf32" if allowed else "without_tf32"].iloc[row])
        for row, allowed in enumerate((params.matmul_tf32, params.conv_tf32))
    )
    when, noise = "with your flags", 1.0
    if not device.has_tf32:
        # Both settings run the same kernels, so their spread shows how far a timing can be trusted.
        both = timings[["without_tf32", "with_tf32"]].to_numpy()
        linear, conv = both.min(axis=1).tolist()
        when, noise = "at best", float((both.max(axis=1) / both.min(axis=1)).max())
    factor = max(linear, conv) / min(linear, conv)
    verdict = f"The {'Linear' if linear < conv else 'conv'} version is {times(factor)} as fast"
    if factor < max(CLEARLY_FASTER, noise):
        verdict = "Neither is clearly faster"
    finding = (
        f"{verdict}: {when}, the Linear takes {duration(linear)} and the conv {duration(conv)}."
    )
    return replace(result, finding=finding)
