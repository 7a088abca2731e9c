"""Both versions with TF32 allowed and not, against each other and against float64."""

from dataclasses import dataclass, replace
from itertools import product

import pandas as pd
import torch

from ulpscope.analysis.measures import Gap, error_histogram, gap_row, in_float64, measure_gap
from ulpscope.lab import Device, Progress, Provenance, Result, Source, Steps, weakest
from ulpscope.lab.guesses import Tf32Use, guess_notes, tf32_use
from ulpscope.lab.timings import Contest, time_with_and_without_tf32
from ulpscope.scenarios.linear_vs_conv.blocks import (
    VERSIONS,
    Params,
    flags,
    make_inputs,
    with_linear,
)
from ulpscope.text import counted, duration, number, times

_CLEARLY_FASTER = 1.1  # timings closer than this factor are called the same


@dataclass(frozen=True)
class _Run:
    """One version of the block, with TF32 allowed or not."""

    output: torch.Tensor
    error: Gap
    layers: tuple[Tf32Use, ...]
    provenance: Provenance

    @property
    def tf32(self) -> bool:
        return any(layer.used for layer in self.layers)

    @property
    def where(self) -> str:
        """Which layers ran in TF32."""
        first, second = (layer.used for layer in self.layers)
        if first == second:
            return "both layers" if first else "neither layer"
        return "the first layer only" if first else "the second layer only"


def experiment(params: Params, device: Device) -> Steps[Result]:
    inputs = make_inputs(params)
    yield Progress(0, "In float64")
    exact = in_float64(with_linear, *inputs)
    # Each version heeds one flag, so four runs give all four pairs of settings.
    runs: dict[tuple[str, bool], _Run] = {}
    for version, allowed in product(VERSIONS, (False, True)):
        yield Progress(len(runs) / 4, f"{version} version")
        ran = device.run(VERSIONS[version], *inputs, flags=flags(allowed))
        # Only a matmul or a conv has a say in TF32.
        products = [event for event in ran.trace.calls if hasattr(event.call, "tf32")]
        layers = tuple(tf32_use(replace(ran.trace, events=[each]), device) for each in products)
        yield Progress(len(runs) / 4, f"{version} version")
        error = measure_gap(ran.value, exact)
        runs[version, allowed] = _Run(ran.value, error, layers, ran.provenance)
    gaps = {}
    for flag_pair in ((True, False), (False, False), (False, True), (True, True)):
        yield Progress(1, "Comparing")
        outputs = runs["Conv", flag_pair[0]].output, runs["Linear", flag_pair[1]].output
        gaps[flag_pair] = measure_gap(*outputs)
    yield Progress(1, "Comparing")
    linear, conv = runs["Linear", params.matmul_tf32], runs["Conv", params.conv_tf32]
    gap = gaps[params.conv_tf32, params.matmul_tf32]
    return Result(
        finding=_finding(params, device, linear, conv, gap),
        provenance=weakest(*(run.provenance for run in runs.values())),
        metrics={
            "sum_abs": gap.sum_abs,
            "mean_abs": gap.mean_abs,
            "max_abs": gap.max_abs,
            "outputs": gap.total,
            "linear_error": linear.error.max_abs,
            "conv_error": conv.error.max_abs,
            "linear_used_tf32": linear.tf32,
            "conv_used_tf32": conv.tf32,
        },
        tables={
            "settings": pd.DataFrame(
                gap_row(each, conv_tf32=flags[0], matmul_tf32=flags[1])
                for flags, each in gaps.items()
            ),
            "versions": pd.DataFrame(
                gap_row(
                    run.error,
                    version=version,
                    allowed=allowed,
                    used_tf32=run.tf32,
                    tf32_in=run.where,
                )
                for (version, allowed), run in runs.items()
            ),
            "errors": error_histogram({"Linear": linear.output, "Conv": conv.output}, exact),
        },
        explanation=_explanation(params, device, runs, gap),
        notes=guess_notes(*(layer for run in runs.values() for layer in run.layers)),
    )


def _is_estimate(*runs: _Run) -> bool:
    return any(run.provenance.source is Source.ESTIMATED for run in runs)


def _finding(params: Params, device: Device, linear: _Run, conv: _Run, gap: Gap) -> str:
    ran = max(layer.probably for layer in (*linear.layers, *conv.layers)) + "ran"
    if linear.where != conv.where:
        opening = f"TF32 {ran} in {conv.where} of the conv, and {linear.where} of the Linear"
        if {linear.where, conv.where} == {"both layers", "neither layer"}:
            opening = f"Only the {'conv' if conv.tf32 else 'Linear'} {ran} in TF32"
        return (
            f"{opening}: the gaps add up to {number(gap.sum_abs)} over "
            f"{counted(gap.total, 'output')}, and the worst is {number(gap.max_abs)}."
        )
    agreement = f"are within {number(gap.max_abs)} of each other" if gap.differing else "match"
    if not gap.differing and _is_estimate(linear, conv):
        agreement += " in this estimate"
    error = number(max(linear.error.max_abs, conv.error.max_abs))
    if conv.tf32:
        where = f", in {conv.where}" * (conv.where != "both layers")
        return f"Both {ran} in TF32{where}: they {agreement}, and miss float64 by up to {error}."
    if not device.has_tf32:
        reason = f"this {device.word} has none"
    elif params.conv_tf32 or params.matmul_tf32:
        reason = "a flag only allows it, and these shapes get float32 kernels"
    else:
        reason = "both flags are off"
    return (
        f"Neither {ran} in TF32, as {reason}. They {agreement}, and miss float64 by up to {error}."
    )


def _explanation(
    params: Params, device: Device, runs: dict[tuple[str, bool], _Run], gap: Gap
) -> tuple[str, ...]:
    linear, conv = runs["Linear", params.matmul_tf32], runs["Conv", params.conv_tf32]
    probably = max(layer.probably for layer in (*linear.layers, *conv.layers))
    paragraphs = [
        "**They have different defaults.** *TF32* rounds each input from 24 significant bits to 11 "
        "before multiplying. On NVIDIA GPUs that have it, PyTorch by default allows it in convs "
        "and forbids it in matmuls, such as `Linear`. Where it is allowed, the library still "
        f"decides for each layer, by its shape. On this {device.word}, with these settings, TF32 "
        f"{probably}ran in {linear.where} of the Linear version, and in {conv.where} of the conv "
        "version.",
        "**Agreement is not accuracy.** Two TF32 kernels round the same inputs alike, so they can "
        "share their error. Judge each against float64, which stands in for the exact answer: as "
        f"set now, the Linear is off by up to {number(linear.error.max_abs)} and the conv by up to "
        f"{number(conv.error.max_abs)}.",
    ]
    if gap.differing:
        paragraphs.insert(
            1,
            f"**A sum of gaps grows with the tensor.** Over {counted(gap.total, 'output')} between "
            f"0 and 1, the mean gap is {number(gap.mean_abs)}, which adds up to "
            f"{number(gap.sum_abs)}. Report the worst gap, {number(gap.max_abs)}, or the mean.",
        )
    for version in VERSIONS:
        off, allowed = runs[version, False], runs[version, True]
        if not allowed.tf32 and not torch.equal(off.output, allowed.output):
            paragraphs.append(
                f"**A flag can change the kernel without bringing TF32.** The {version} version "
                f"{allowed.layers[0].probably}keeps to float32 either way, but with TF32 allowed "
                "it adds in another order, which moves its last bits."
            )
    if _is_estimate(*runs.values()):
        paragraphs.append(
            "**The last bits here are estimates.** The order of this GPU's sums is assumed, so "
            "outputs that are equal here may differ on the real one, and the other way round."
        )
    return tuple(paragraphs)


def time_versions(params: Params, device: Device) -> Steps[Result]:
    """Its finding compares the versions as the flags are set."""
    shape = f"{params.batch}x{params.channels}x{params.hidden}"
    contests = [
        Contest(version, f"linear-vs-conv/{version}/{shape}", block, lambda: make_inputs(params))
        for version, block in VERSIONS.items()
    ]
    result = yield from time_with_and_without_tf32(device, contests)
    timings = result.tables["timings"]
    if len(timings) < len(VERSIONS):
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
    if factor < max(_CLEARLY_FASTER, noise):
        verdict = "Neither is clearly faster"
    finding = (
        f"{verdict}: {when}, the Linear takes {duration(linear)} and the conv {duration(conv)}."
    )
    return replace(result, finding=finding)
