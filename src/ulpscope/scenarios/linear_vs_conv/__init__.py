"""A Linear layer and a 1×1 conv with the same weights answer to different TF32 flags."""

from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from ulpscope.analysis.measures import Gap, error_histogram, gap_row, in_float64, measure_gap
from ulpscope.lab import Device, Fix, Preset, Result, Scenario, Workload, metric, standalone_script
from ulpscope.lab.draws import default_weights, normal
from ulpscope.lab.parameters import integer, random_seed, switch
from ulpscope.lab.timings import Contest, time_with_and_without_tf32
from ulpscope.steps import Progress, Steps
from ulpscope.text import counted, number
from ulpscope.traces.flags import Flags
from ulpscope.traces.provenance import Provenance, weakest

_QUESTION = "Why do a Linear and a 1×1 conv disagree?"
_POWERS = tuple(2**power for power in range(12))


@dataclass(frozen=True)
class Params:
    conv_tf32: bool = switch(True, "Allow TF32 in convs", "torch.backends.cudnn.allow_tf32")
    matmul_tf32: bool = switch(
        False, "Allow TF32 in matmuls", "torch.backends.cuda.matmul.allow_tf32"
    )
    batch: int = integer(64, 1, 2048, "Batch size", "Samples that go through together.", _POWERS)
    channels: int = integer(512, 1, 2048, "Channels", "The block's inputs and outputs.", _POWERS)
    hidden: int = integer(64, 1, 2048, "Hidden channels", "Between its two layers.", _POWERS)
    seed: int = random_seed()


def make_inputs(params: Params) -> tuple[torch.Tensor, ...]:
    """The input, then each layer's weight and bias."""
    rng = np.random.default_rng(params.seed)
    layers = [
        default_weights(rng, fan_in, *shape)
        for fan_in, fan_out in ((params.channels, params.hidden), (params.hidden, params.channels))
        for shape in ((fan_out, fan_in), (fan_out,))
    ]
    return normal(rng, params.batch, params.channels), *layers


def with_linear(x: torch.Tensor, *layers: torch.Tensor) -> torch.Tensor:
    hidden = functional.linear(x, layers[0], layers[1]).relu()
    return functional.linear(hidden, layers[2], layers[3]).sigmoid()


def with_conv(x: torch.Tensor, *layers: torch.Tensor) -> torch.Tensor:
    hidden = functional.conv2d(x[..., None, None], layers[0][..., None, None], layers[1]).relu()
    return functional.conv2d(hidden, layers[2][..., None, None], layers[3]).sigmoid().flatten(1)


_VERSIONS = {"Linear": with_linear, "Conv": with_conv}


@dataclass(frozen=True)
class _Run:
    """One version of the block, with TF32 allowed or not."""

    output: torch.Tensor
    error: Gap
    tf32: bool  # in either layer
    provenance: Provenance


def _flags(allowed: bool) -> Flags:
    return Flags(conv_tf32=allowed, matmul_tf32=allowed)


def _experiment(params: Params, device: Device) -> Steps[Result]:
    inputs = make_inputs(params)
    exact = in_float64(with_linear, *inputs)
    # Each version heeds one flag, so four runs give all four pairs of settings.
    runs = {}
    for version, allowed in product(_VERSIONS, (False, True)):
        ran = device.run(_VERSIONS[version], *inputs, flags=_flags(allowed))
        runs[version, allowed] = _Run(
            ran.value, measure_gap(ran.value, exact), ran.trace.used_tf32.value, ran.provenance
        )
        yield Progress(len(runs) / 4, f"{version} version")
    gaps = {
        (conv, matmul): measure_gap(runs["Conv", conv].output, runs["Linear", matmul].output)
        for conv, matmul in ((True, False), (False, False), (False, True), (True, True))
    }
    linear, conv = runs["Linear", params.matmul_tf32], runs["Conv", params.conv_tf32]
    gap = gaps[params.conv_tf32, params.matmul_tf32]
    return Result(
        finding=_finding(linear, conv, gap),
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
                gap_row(run.error, version=version, allowed=allowed, used_tf32=run.tf32)
                for (version, allowed), run in runs.items()
            ),
            "errors": error_histogram({"Linear": linear.output, "Conv": conv.output}, exact),
        },
        explanation=_explanation(params, device, linear, conv, gaps),
    )


def _finding(linear: _Run, conv: _Run, gap: Gap) -> str:
    if linear.tf32 != conv.tf32:
        return (
            f"Only the {'conv' if conv.tf32 else 'Linear'} ran in TF32: the gaps add up to "
            f"{number(gap.sum_abs)} over {counted(gap.total, 'output')}, but the worst is "
            f"{number(gap.max_abs)}."
        )
    agreement = f"are within {number(gap.max_abs)} of each other" if gap.differing else "match"
    error = number(max(linear.error.max_abs, conv.error.max_abs))
    if conv.tf32:
        return f"Both ran in TF32: they {agreement}, yet miss the exact answer by up to {error}."
    return f"Neither ran in TF32: they {agreement}, and miss the exact answer by {error} at most."


def _explanation(
    params: Params, device: Device, linear: _Run, conv: _Run, gaps: dict[tuple[bool, bool], Gap]
) -> tuple[str, ...]:
    gap = gaps[params.conv_tf32, params.matmul_tf32]
    used = {True: "TF32", False: "float32"}
    return (
        f"**The two blocks are the same arithmetic**: {params.channels:,} → {params.hidden:,} "
        f"channels, ReLU, back to {params.channels:,}, then a sigmoid. One is built from `Linear`, "
        "and the other from 1×1 `Conv2d` layers with the same weights.",
        "**They have different defaults.** TF32 rounds each input from 24 significant bits to 11 "
        "before multiplying. On NVIDIA GPUs that have it, PyTorch allows it in convs and forbids "
        f"it in matmuls, which `Linear` is. On this {device.word}, with these settings, "
        f"the Linear ran in {used[linear.tf32]} and the conv in {used[conv.tf32]}.",
        f"**A sum of gaps grows with the tensor.** Here {counted(gap.total, 'output')} between 0 "
        f"and 1 differ by {number(gap.mean_abs)} on average, which adds up to "
        f"{number(gap.sum_abs)}. Report the worst gap, {number(gap.max_abs)}, or the mean.",
        "**Agreement is not accuracy.** Two TF32 kernels round the same inputs alike, so they can "
        f"share their error. With both flags on, the worst gap is "
        f"{number(gaps[True, True].max_abs)}. Judge each against float64, which stands in for the "
        f"exact answer: as set now, the Linear is off by up to {number(linear.error.max_abs)} and "
        f"the conv by up to {number(conv.error.max_abs)}.",
    )


def _time_versions(params: Params, device: Device) -> Steps[Result]:
    shape = f"{params.batch}x{params.channels}x{params.hidden}"
    contests = [
        Contest(version, f"linear-vs-conv/{version}/{shape}", block, lambda: make_inputs(params))
        for version, block in _VERSIONS.items()
    ]
    return time_with_and_without_tf32(device, contests)


def _workloads(params: Params) -> tuple[Workload, ...]:
    inputs = make_inputs(params)
    return (
        Workload("Conv version", with_conv, inputs, _flags(params.conv_tf32)),
        Workload("Linear version", with_linear, inputs, _flags(params.matmul_tf32)),
    )


_SCRIPT = """
torch.backends.cudnn.allow_tf32 = params.conv_tf32
torch.backends.cuda.matmul.allow_tf32 = params.matmul_tf32

inputs = make_inputs(params)
exact = with_linear(*(tensor.double() for tensor in inputs))
linear = on_device(with_linear, *inputs).double()
conv = on_device(with_conv, *inputs).double()
gaps = (linear - conv).abs()
report(
    sum_abs=gaps.sum(),
    mean_abs=gaps.mean(),
    max_abs=gaps.max(),
    linear_error=(linear - exact).abs().max(),
    conv_error=(conv - exact).abs().max(),
)
"""


def _large_sum_of_small_gaps(result: Result) -> bool:
    return metric(result, "sum_abs") > 0.3 and metric(result, "max_abs") < 1e-3


SCENARIO = Scenario(
    name="linear-vs-conv",
    question=_QUESTION,
    params_type=Params,
    experiment=_experiment,
    presets=(
        Preset(
            "as-reported",
            "As reported",
            {"conv_tf32": True, "matmul_tf32": False},
            "By default only the conv uses TF32, and tiny gaps add up to an alarming sum.",
            lambda result: (
                _large_sum_of_small_gaps(result) and metric(result, "linear_error") < 1e-6
            ),
        ),
        Preset(
            "both-off",
            "TF32 in neither",
            {"conv_tf32": False, "matmul_tf32": False},
            "With TF32 off in both, they agree to float32 rounding.",
            lambda result: metric(result, "sum_abs") < 0.01 and metric(result, "conv_error") < 1e-6,
        ),
        Preset(
            "matmul-only",
            "TF32 in Linear only",
            {"conv_tf32": False, "matmul_tf32": True},
            "Swap the flags and the gap is as large, but now the conv is the accurate one.",
            lambda result: _large_sum_of_small_gaps(result) and metric(result, "conv_error") < 1e-6,
        ),
        Preset(
            "both-on",
            "TF32 in both",
            {"conv_tf32": True, "matmul_tf32": True},
            "With TF32 in both, they agree with each other while both are far from exact.",
            lambda result: 5 * metric(result, "max_abs") < metric(result, "linear_error"),
        ),
    ),
    fix=Fix(
        {"conv_tf32": False, "matmul_tf32": False},
        "torch.backends.cudnn.allow_tf32 = False\n"
        "torch.backends.cuda.matmul.allow_tf32 = False  # already the default",
        "Large convs and matmuls can run several times slower without TF32. For this block, see "
        "the timings.",
        summary="TF32 off",
    ),
    work=lambda params: 8 * params.batch * params.channels * params.hidden,
    details={"timings": _time_versions},
    workloads=_workloads,
    script=lambda params: standalone_script(_QUESTION, params, _SCRIPT, globals()),
    recorded_stops=(("batch",),),
)
