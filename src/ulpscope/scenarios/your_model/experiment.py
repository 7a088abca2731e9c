"""The model on the CPU, on the device and in float64: its checks, outputs and layers."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ulpscope.analysis.measures import relative_l2
from ulpscope.analysis.walk import layer_label
from ulpscope.lab import Device, InputError, Progress, Result, Steps
from ulpscope.lab.distribution import Row, distribution_tables, error_rows
from ulpscope.lab.guesses import Tf32Use, guess_notes
from ulpscope.lab.phrases import TF32_IN_BRIEF
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.passes import ARITHMETICS, Pass
from ulpscope.scenarios.your_model.predictions import count_changed
from ulpscope.scenarios.your_model.study import Study, studied
from ulpscope.scenarios.your_model.watching import largest_product
from ulpscope.text import counted, listed, quoted_names, right_to
from ulpscope.traces.flags import flag_behind

_PICKING = ("topk", "sort", "nms")
_HALVES = {torch.float16: "FP16", torch.bfloat16: "BF16"}
_EXPLANATION = (
    "**Every layer rounds.** Float32 keeps about 7 digits. A GPU adds in another order than the "
    "CPU, and so rounds differently. That moves the last digit or two.",
    "**TF32 rounds more.** It keeps about 3 digits of each input to a matmul or conv. PyTorch "
    "allows it in convs and RNNs unless you forbid it, and in matmuls only if you ask.",
    "**An error travels on.** Each layer inherits the error of those before it, and may shrink it "
    "or make it grow. Whether that matters depends on what the outputs are for.",
)


def experiment(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    study = yield from studied(entry, params, device, afresh=True)
    cpu, exact, ran = study.cpu, study.exact, study.ran
    rows = []
    for name, each in (("CPU", cpu), (device.series_name, ran)):
        yield Progress(0.95, "Comparing")
        rows += error_rows({name: same_shape(each.output, exact)}, exact.output)
    layers, use = _layers(study), ran.tf32
    sentences = [
        *(f"A check failed. {check.text}" for check in study.failed),
        f"{both_sides(rows)} {_cause(ran, use, int(layers['used_tf32'].sum()), params.arithmetic)}",
    ]
    if cpu.predictions:
        changed = count_changed(ran.output, exact.output) or "none"
        outcome = f"{changed} of {counted(cpu.predictions, 'prediction')} changed."
        if cpu.name == "logits":
            sentences[-1] += f" {outcome.capitalize()}"
        else:
            sentences[-1] += f" If the outputs are class scores, {outcome}"
    if cpu.random_layers:
        sentences[-1] = "Each run draws its own random numbers, so these errors are not rounding."
    if narrow := [event.name for event in exact.trace.events]:
        sentences.append(f"Even the exact answer used float32 for {quoted_names(narrow, 2)}.")
    if ran.output.shape != ran.shape:
        sentences.append("The outputs at padded positions are left out.")
    if picks := [event.name for event in ran.trace.events if event.name in _PICKING]:
        sentences.append(
            f"The model uses {picks[0]}, so a tiny error can make outputs change places, and then "
            "look large. To avoid that, return the scores from before it."
        )
    if len(ran.tensors) > 1:
        which = f"output[{ran.name}]" if ran.name.isdigit() else repr(ran.name)
        sentences.append(f"The model returns {len(ran.tensors)} tensors. This page shows {which}.")
    return Result(
        finding=sentences[0],
        provenance=ran.trace.provenance,
        metrics={
            "outputs": ran.output.numel(),
            "cpu_error": rows[0].typical,
            "gpu_error": rows[1].typical,
            "layers": len(layers),
            "tf32_layers": int(layers["used_tf32"].sum()),
            "failed_checks": len(study.failed),
        },
        tables={"layers": layers, **distribution_tables(rows)},
        explanation=_EXPLANATION,
        notes=(*sentences[1:], *guess_notes(use)),
    )


def both_sides(rows: list[Row]) -> str:
    """A sentence on the CPU's row and the device's."""
    cpu, device = (right_to(row.typical) for row in rows)
    if rows[1].name != "GPU":
        again = "" if cpu == device else f" With the chosen arithmetic, it is {device}."
        return f"The CPU is {cpu}.{again}"
    if cpu == device:
        return f"Both the CPU and the GPU are {cpu}."
    return f"The CPU is {cpu}, and the GPU is {device}."


def same_shape(output: Tensor, exact: Pass) -> Tensor:
    if output.shape != exact.output.shape:
        raise InputError(
            f"This model's output is {[*output.shape]} in one run and {[*exact.output.shape]} in "
            "float64, so they can't be compared. Return its scores from before they are filtered."
        )
    return output


def unseen_tf32(ran: Pass, arithmetic: str) -> list[str]:
    """The operations that may use TF32, and of which ulpscope can't tell whether they do."""
    flags, device = ARITHMETICS[arithmetic].flags, ran.device
    return [
        event.name
        for event in ran.trace.events
        if device.has_tf32 and not event.call and getattr(flags, flag_behind(event.name), False)
        if any(each.dtype == torch.float32 for each in event.outputs)
    ]


def half_formats(ran: Pass) -> list[str]:
    made = {layout.dtype for event in ran.trace.events for layout in event.outputs}
    return [name for dtype, name in _HALVES.items() if dtype in made]


def _cause(ran: Pass, use: Tf32Use, tf32_layers: int, arithmetic: str) -> str:
    if halves := half_formats(ran):
        return f"Some layers ran in {listed(halves)}, whose 16 bits keep only 2 or 3 digits."
    if use.used:
        return f"{counted(max(tf32_layers, 1), 'layer')} {use.probably}ran in {TF32_IN_BRIEF}."
    if unseen := unseen_tf32(ran, arithmetic):
        return f"Its {quoted_names(unseen, 2)} may use {TF32_IN_BRIEF}."
    if not ran.device.has_tf32:
        return f"This {ran.device.word} has no {TF32_IN_BRIEF}."
    return f"{'Probably no' if use.guessed else 'No'} layer ran in {TF32_IN_BRIEF}."


def _layers(study: Study) -> pd.DataFrame:
    """The error so far, after each layer whose own code computes something."""
    cpu, exact, ran, rows = study.cpu, study.exact, study.ran, []
    uses = ran.tf32_by_layer
    for layer, values in ran.sampled.items():
        truth, on_cpu, events = exact.sampled.get(layer), cpu.sampled.get(layer), ran.events[layer]
        if truth is None or on_cpu is None or not values.shape == truth.shape == on_cpu.shape:
            continue  # the runs took different paths
        if events or not layer.name:
            errors = relative_l2(on_cpu, truth), relative_l2(values, truth)
            has_product, use = largest_product(events) is not None, uses[layer]
            rows.append((layer_label(*layer), *errors, has_product, use.used, use.guessed))
    columns = ["layer", "cpu_error", "gpu_error", "has_product", "used_tf32", "tf32_guessed"]
    return pd.DataFrame(rows, columns=columns)
