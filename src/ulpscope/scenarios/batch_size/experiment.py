"""One sample, sent through the layer in batches of several sizes."""

from dataclasses import replace
from functools import partial

import pandas as pd
import torch

from ulpscope.analysis.measures import Gap, gap_row, in_float64, measure_gap
from ulpscope.lab import Device, Measured, Progress, Result, Run, Steps, measure, result_of
from ulpscope.lab.distribution import error_rows
from ulpscope.lab.following import Followed, follow_runs
from ulpscope.lab.phrases import LAST_BITS_ESTIMATED, TF32_IN_BRIEF
from ulpscope.lab.runs import measure_all, without_tf32
from ulpscope.scenarios.batch_size import block
from ulpscope.scenarios.batch_size.block import Params
from ulpscope.text import agree_to, correct_digits, counted, listed, number, right_to

# The sweep leaves out batches past these, so that the chart stays quick.
_SWEEP_BATCH = 64
_SWEEP_VALUES = 2**21
_SWEEP_WORK = 1_220_000_000
_FLOAT64_WORK = 20_000_000  # multiply-adds in one step
_IN_FLOAT64 = Progress(0, "In float64")
_COMPARING = Progress(1, "Comparing")

Stages = tuple[torch.Tensor, ...]


def swept_batches(params: Params) -> list[int]:
    most = min(
        _SWEEP_BATCH,
        _SWEEP_VALUES // block.values_per_sample(params),
        _SWEEP_WORK // block.multiply_adds_per_sample(params),
    )
    return sorted({1, params.batch, *(batch for batch in block.BATCHES if batch <= most)})


def work(params: Params) -> int:
    return sum(swept_batches(params)) * block.multiply_adds_per_sample(params)


def experiment(params: Params, device: Device) -> Steps[Result]:
    # The whole batch, with its values after each stage.
    run = block.alone_and_in_batch(params)[-1]
    exact = yield from _in_float64(params, *run.inputs)
    staged = run._replace(function=partial(block.run_block, params))
    stages = yield from measure(staged, device, exact)
    by_stage = yield from _score_stages(params, device, stages)
    whole = replace(stages, output=stages.output[-1], cpu=stages.cpu[-1], exact=exact[-1])

    # The first sample, in batches of each size.
    batches = swept_batches(params)
    found = yield from measure_all(_first_sample(params, device, batches), device, exact[-1][:1])
    sweep = dict(zip(batches, found, strict=True))
    alone, chosen = sweep[1], sweep[params.batch]
    rows = error_rows({"CPU": chosen.cpu}, chosen.exact)
    for batch in sorted({1, params.batch}):
        fixed = yield from without_tf32(sweep[batch], device)
        if fixed:
            found.append(fixed)
        rows.append(sweep[batch].errors(fixed))

    yield _COMPARING
    uses = {"used_tf32": chosen.tf32.used, "used_tf32_alone": alone.tf32.used}
    metrics = block.figures(params, (alone, whole)) | uses
    yield _COMPARING
    moved = measure_gap(chosen.output, alone.output)
    return result_of(
        _finding(params, device, alone, chosen, moved),
        found,
        metrics,
        _explanation(params, device, sweep, moved, metrics),
        rows,
        batches=_score_batches(device, sweep),
        stages=by_stage,
    )


def follow(params: Params, device: Device, row: int | None, index: int | None) -> Steps[Followed]:
    """The first sample alone against in its batch, or from the CPU's row, against the CPU's."""
    batches = [params.batch] if row == 0 else sorted({1, params.batch})
    return follow_runs(device, _first_sample(params, device, batches), index)


def _first_sample(params: Params, device: Device, batches: list[int]) -> list[Run]:
    """Runs at these rising batch sizes, each of which returns only its first sample."""
    largest = block.alone_and_in_batch(replace(params, batch=batches[-1]))[-1]
    x, *weights = largest.inputs
    return [
        largest._replace(
            name=f"{device.series_name}, {'alone' if batch == 1 else f'batch of {batch}'}",
            function=lambda *inputs: largest.function(*inputs)[:1],
            inputs=(x[:batch], *weights),
        )
        for batch in batches
    ]


def _in_float64(params: Params, x: torch.Tensor, *weights: torch.Tensor) -> Steps[Stages]:
    """A few samples at a time, which keeps each step short and its memory small."""
    samples = _FLOAT64_WORK // block.multiply_adds_per_sample(params)
    yield _IN_FLOAT64
    wide, parts = [weight.double() for weight in weights], []
    for part in torch.split(x, max(1, samples)):
        yield _IN_FLOAT64
        if samples or params.layer != "block":
            parts.append(in_float64(partial(block.run_block, params), part, *wide))
        else:
            parts.append((yield from _channel_by_channel(params, part.double(), wide)))
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _channel_by_channel(
    params: Params, x: torch.Tensor, weights: list[torch.Tensor]
) -> Steps[Stages]:
    """The block's stages for one large sample. A depthwise conv is very slow in float64."""
    parts = []
    for own in zip(*(torch.split(weight, 1) for weight in weights), strict=True):
        yield _IN_FLOAT64
        parts.append(block.mix_and_filter(params, x, *own))
    mixed, filtered = (torch.cat(stage, 1) for stage in zip(*parts, strict=True))
    return mixed, filtered, *block.merge_channels(params, filtered)


def _score_batches(device: Device, sweep: dict[int, Measured]) -> pd.DataFrame:
    """Each side's error in each batch."""
    rows = []
    for batch, each in sweep.items():
        cpu, own = measure_gap(each.cpu, each.exact), measure_gap(each.output, each.exact)
        rows.append((batch, "CPU", False, False, cpu.max_abs, cpu.rel_l2))
        use = each.tf32
        rows.append((batch, device.series_name, use.used, use.guessed, own.max_abs, own.rel_l2))
    return pd.DataFrame(rows, columns=["batch", "series", "tf32", "guessed", "max_abs", "rel_l2"])


def _score_stages(params: Params, device: Device, stages: Measured) -> Steps[pd.DataFrame]:
    """Each side's error after each stage."""
    rows, names = [], block.STAGES[params.layer]
    for side, values in (("CPU", stages.cpu), (device.series_name, stages.output)):
        for name, found, wanted in zip(names, values, stages.exact, strict=True):
            yield _COMPARING
            rows.append(gap_row(measure_gap(found, wanted), stage=name, series=side))
    return pd.DataFrame(rows)


def _finding(params: Params, device: Device, alone: Measured, chosen: Measured, moved: Gap) -> str:
    """It words the chart's measure, the first sample's typical error."""
    errors = alone.errors().typical, chosen.errors().typical
    first, second = map(right_to, errors)
    batch = f"a batch of {params.batch}"
    is_alike = alone.tf32_by_layer == chosen.tf32_by_layer
    fewer, more = sorted(correct_digits(error or 1) for error in errors)
    if is_alike and fewer and more == fewer + 1:  # they lie on either side of a whole count
        first = second = f"right to {fewer} or {more} digits"
    if params.batch == 1:
        opening = f"Alone, this sample is {first}"
    elif first != second:
        if first.startswith("right") and second.startswith("right"):
            only = "only " if errors[1] > errors[0] else ""
            second = f"{only}to {correct_digits(errors[1])}"
        opening = f"Alone, this sample is {first}. In {batch}, {second}"
    else:
        opening = f"Alone and in {batch}, this sample is {first}"
        if not (moved.differing or alone.is_estimate or chosen.is_estimate):
            opening += ", with the same bits"
    finding = opening + _tf32_clause(params, device, alone, chosen)
    if moved.differing and is_alike:
        agreement = agree_to(moved.rel_l2).replace("agree", "differ slightly: they agree")
        finding += f" The batch gets another routine, so the two runs {agreement}."
    return finding


def _tf32_clause(params: Params, device: Device, alone: Measured, chosen: Measured) -> str:
    probably = alone.tf32.probably or chosen.tf32.probably
    if not device.is_gpu:
        return ". Both sides ran on the CPU: choose a GPU to compare."
    if chosen.tf32.used:
        verb = "used" if alone.tf32.used else "switched to"
        return f": the GPU {probably}{verb} {TF32_IN_BRIEF}."
    if alone.tf32.used:
        return f": {probably}only the lone sample got {TF32_IN_BRIEF}."
    if not device.has_tf32:
        return f". This GPU has no {TF32_IN_BRIEF}."
    if params.allows_tf32:
        return f". At this size the GPU {probably}did not use {TF32_IN_BRIEF}."
    return f". This run forbids {TF32_IN_BRIEF}."


def _explanation(
    params: Params, device: Device, runs: dict[int, Measured], moved: Gap, metrics: dict[str, float]
) -> tuple[str, ...]:
    chosen, first = runs[params.batch], block.STAGES[params.layer][0]
    user = "block" if any(any(run.tf32_by_layer[1:]) for run in runs.values()) else first
    switched = [str(batch) for batch, run in runs.items() if run.tf32.used]
    choice = f"used TF32 at batch {listed(switched)}" if switched else "never used TF32"
    if len(switched) == len(runs):
        choice = "used TF32 every time"
    probably = max(run.tf32.probably for run in runs.values())
    default = "forbids that in a Linear" if params.layer == "linear" else "allows that in convs"
    if params.allows_tf32 == (params.layer == "linear"):
        default += f", but this run {'allows' if params.allows_tf32 else 'forbids'} it"
    paragraphs = [
        "**The shape picks the routine.** A GPU has many routines, or *kernels*, for one layer. "
        "Some use TF32, which keeps about 3 of each input's 7 digits. By default PyTorch "
        f"{default}. Here the {user} {probably}{choice}."
    ]
    if moved.differing and runs[1].tf32_by_layer == chosen.tf32_by_layer:
        paragraphs.append(
            "**Kernels also add in different orders**, and each addition rounds. That changes "
            f"{moved.differing:,} of this sample's {counted(moved.total, 'output')}, by up to "
            f"{number(moved.max_abs)}."
        )
    if device.is_gpu:
        outcome = f"all {metrics['outputs']:,} outputs are equal"
        if metrics["differing"]:
            cause = "TF32" if chosen.tf32.used else "the order of adding"
            outcome = (
                f"outputs differ by up to {number(metrics['max_abs'])}, "
                f"{chosen.tf32.probably}because of {cause}"
            )
        paragraphs.append(f"**Against the CPU**, {outcome}.")
    if runs[1].is_estimate or chosen.is_estimate:
        paragraphs.append(LAST_BITS_ESTIMATED)
    return tuple(paragraphs)
