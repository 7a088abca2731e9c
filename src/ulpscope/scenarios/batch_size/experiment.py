"""One sample, sent through the block in batches of several sizes."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
import torch

from ulpscope.analysis.measures import Gap, error_histogram, gap_row, in_float64, measure_gap
from ulpscope.lab import Device, Progress, Result, Steps, cpu_device, weakest
from ulpscope.scenarios.batch_size import block
from ulpscope.scenarios.batch_size.block import Params
from ulpscope.text import counted, number

# The sweep leaves out batches past these, so that the chart stays quick.
_SWEEP_BATCH = 64
_SWEEP_VALUES = 2**21


@dataclass(frozen=True)
class _Run:
    """One batch size on the device."""

    tf32: bool
    from_cpu: Gap
    first_sample: torch.Tensor


def swept_batches(params: Params) -> list[int]:
    most = min(_SWEEP_BATCH, _SWEEP_VALUES // block.largest_tensor(replace(params, batch=1)))
    return sorted({1, params.batch, *(batch for batch in block.BATCHES if batch <= most)})


def work(params: Params) -> int:
    return sum(swept_batches(params)) * block.multiply_adds_per_sample(params)


def experiment(params: Params, device: Device) -> Steps[Result]:
    batches = swept_batches(params)
    x, *weights = block.make_inputs(params, batches[-1])
    stages = partial(block.run_block, params)
    exact = in_float64(stages, x[: params.batch], *weights)
    side = device.series_name
    runs, rows, provenances = {}, [], []
    for batch in batches:
        on_cpu = cpu_device().run(stages, x[:batch], *weights).value
        on_device = device.run(stages, x[:batch], *weights, flags=params.flags)
        tf32 = on_device.trace.used_tf32
        provenances.append(on_device.provenance)
        output = on_device.value[-1]
        runs[batch] = _Run(tf32.value, measure_gap(output, on_cpu[-1]), output[0].clone())
        sides = {"CPU": on_cpu, side: on_device.value}
        rows += [
            {
                "batch": batch,
                "series": name,
                "tf32": tf32.value and name == side,
                "max_abs": measure_gap(values[-1][0], exact[-1][0]).max_abs,
            }
            for name, values in sides.items()
        ]
        if batch == params.batch:
            by_stage = pd.DataFrame(
                gap_row(measure_gap(found, wanted), stage=stage, series=name)
                for name, values in sides.items()
                for stage, found, wanted in zip(block.STAGES, values, exact, strict=True)
            )
            errors = error_histogram({name: each[-1] for name, each in sides.items()}, exact[-1])
        yield Progress(len(runs) / len(batches), f"Batch {batch}")

    alone, chosen = runs[1], runs[params.batch]
    moved = measure_gap(chosen.first_sample, alone.first_sample)
    final = by_stage[by_stage["stage"] == block.STAGES[-1]]["max_abs"].tolist()
    return Result(
        finding=_finding(params, device, alone, chosen),
        provenance=weakest(*provenances),
        metrics={
            "max_abs": chosen.from_cpu.max_abs,
            "max_abs_alone": alone.from_cpu.max_abs,
            "differing": chosen.from_cpu.differing,
            "outputs": chosen.from_cpu.total,
            "first_sample_max_abs": moved.max_abs,
            "first_sample_differing": moved.differing,
            "cpu_error": final[0],
            "device_error": final[1],
            "used_tf32": chosen.tf32,
            "used_tf32_alone": alone.tf32,
        },
        tables={
            "batches": pd.DataFrame(rows),
            "stages": by_stage,
            "errors": errors,
            "first_sample": _pixel_gaps(chosen.first_sample, alone.first_sample),
        },
        explanation=_explanation(params, device, runs, by_stage, moved),
    )


def _pixel_gaps(in_batch: torch.Tensor, alone: torch.Tensor) -> pd.DataFrame:
    worst = (in_batch.double() - alone.double()).abs().amax(0).numpy()
    rows, columns = np.indices(worst.shape)
    return pd.DataFrame({"row": rows.ravel(), "column": columns.ravel(), "gap": worst.ravel()})


def _agreement(gap: Gap) -> str:
    return f"is within {number(gap.max_abs)} of the CPU" if gap.differing else "matches the CPU"


def _finding(params: Params, device: Device, alone: _Run, chosen: _Run) -> str:
    worst, at_batch = number(chosen.from_cpu.max_abs), f"at batch {params.batch}"
    if not device.is_gpu:
        return f"Both sides ran on the CPU, and the worst gap is {worst}: choose a GPU to compare."
    if chosen.tf32 and not alone.tf32:
        return (
            f"On one sample the GPU {_agreement(alone.from_cpu)}; {at_batch} it switches to a "
            f"TF32 kernel, and the worst gap is {worst}."
        )
    if chosen.tf32:
        also = ", as it does for one sample," if params.batch > 1 else ","
        return f"The GPU picks a TF32 kernel {at_batch}{also} and is up to {worst} from the CPU."
    if alone.tf32:
        return (
            f"Here it is the single sample that gets a TF32 kernel, and is up to "
            f"{number(alone.from_cpu.max_abs)} off; {at_batch} the GPU "
            f"{_agreement(chosen.from_cpu)}."
        )
    if not device.has_tf32:
        reason = "This GPU has no TF32"
    elif params.conv_tf32:
        reason = "TF32 is allowed, but the GPU picks a float32 kernel for this shape"
    else:
        reason = "With TF32 off, the GPU keeps to float32"
    return f"{reason}: {at_batch} it {_agreement(chosen.from_cpu)}."


def _explanation(
    params: Params, device: Device, runs: dict[int, _Run], by_stage: pd.DataFrame, moved: Gap
) -> tuple[str, ...]:
    word, chosen = device.word, runs[params.batch]
    cpu, own = by_stage["rel_l2"].to_numpy().reshape(2, -1)
    switched = [str(batch) for batch, run in runs.items() if run.tf32]
    choice = f"TF32 at batch {', '.join(switched)}" if switched else "float32 every time"
    paragraphs = [
        f"**The block** mixes {counted(params.in_channels, 'channel')} into "
        f"{params.out_channels * params.depth} with a 1×1 conv, filters each with a "
        f"{params.kernel}×{params.kernel} depthwise conv, adds them in groups of {params.depth}, "
        "and adds a bias. No stage mixes samples, so in exact arithmetic the batch size "
        "could not matter.",
        "**The shape picks the kernel.** A kernel is the routine that does one operation, and "
        "NVIDIA's cuDNN library has many for a conv. Some use TF32, which rounds each input from "
        "24 significant bits to 11 before multiplying. PyTorch allows that in convs by default. "
        f"Over the {counted(len(runs), 'batch size')} in the chart, this {word}'s 1×1 conv "
        f"used {choice}.",
        f"**Against float64**, which stands in for the exact answer, the {word}'s relative error "
        f"at batch {params.batch} is {number(own[0])} after the 1×1 conv and {number(own[-1])} at "
        f"the end. The CPU's is {number(cpu[0])} and {number(cpu[-1])}. "
        + (
            "The later stages inherit what TF32 lost in the first."
            if chosen.tf32
            else "Two float32 kernels can still differ in the last bits, by adding in other orders."
        ),
    ]
    if params.batch > 1:
        size = f", by up to {number(moved.max_abs)}" if moved.differing else ""
        paragraphs.append(
            f"**The first sample is the same tensor in every batch.** On the {word}, putting it in "
            f"a batch of {params.batch} changes {moved.differing:,} of its "
            f"{counted(moved.total, 'output')}{size}."
        )
    return tuple(paragraphs)
