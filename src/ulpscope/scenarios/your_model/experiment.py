"""The model on the CPU, on the device and in float64: its checks, outputs and layers."""

from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ulpscope.analysis.diagnose.bench import Outputs
from ulpscope.analysis.diagnose.checks import check_fast_path, run_checks
from ulpscope.analysis.diagnose.result import Check
from ulpscope.analysis.measures import relative_l2
from ulpscope.analysis.walk import layer_label
from ulpscope.lab import (
    Device,
    InputError,
    Progress,
    Result,
    Steps,
    cpu_device,
)
from ulpscope.lab.distribution import Row, distribution_tables, error_rows
from ulpscope.lab.guesses import Tf32Use, guess_notes, tf32_use
from ulpscope.lab.phrases import TF32_IN_BRIEF
from ulpscope.scenarios.your_model.building import built
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.passes import ARITHMETICS, Model, Pass
from ulpscope.scenarios.your_model.predictions import count_changed, gives_scores
from ulpscope.scenarios.your_model.watching import largest_product
from ulpscope.text import counted, listed, quoted_names, right_to
from ulpscope.traces.events import Event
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


def three_passes(
    entry: Entry, params: Any, device: Device
) -> Steps[tuple[Model, Pass, Pass, Pass]]:
    """The model, and its passes on the CPU, in float64 and on the device."""
    model = yield from built(entry, params)
    cpu = yield from model.on_cpu(Progress(0.05, "On the CPU"))
    exact = yield from model.exact(Progress(0.15, "In float64"))
    progress = Progress(0.45, f"On the {device.word}")
    return model, cpu, exact, (yield from model.on_device(device, params.arithmetic, progress))


def experiment(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    model, cpu, exact, ran = yield from three_passes(entry, params, device)
    failed = yield from failed_checks(model, params, device, cpu, exact, ran)
    rows = []
    for name, each in (("CPU", cpu), (device.series_name, ran)):
        yield Progress(0.95, "Comparing")
        rows += error_rows({name: same_shape(each.output, exact)}, exact.output)
    layers, use = _layers(cpu, exact, ran), tf32_use(ran.trace, device)
    sentences = [
        *(f"A check failed. {check.text}" for check in failed),
        f"{both_sides(rows)} {_cause(ran, use, int(layers['used_tf32'].sum()), params, device)}",
    ]
    if gives_scores(cpu, model.runner.model):
        changed = count_changed(ran.output, exact.output) or "None"
        total = counted(exact.output[..., 0].numel(), "top-1 prediction")
        sentences[-1] += f" {changed} of {total} changed."
    if cpu.random_layers:
        sentences[-1] = "Each run draws its own random numbers, so these errors are not rounding."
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
            "failed_checks": len(failed),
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


def failed_checks(
    model: Model, params: Any, device: Device, cpu: Pass, exact: Pass, ran: Pass
) -> Steps[list[Check]]:
    """Those of `diagnose`."""
    progress, again = Progress(0.9, "Checking for other causes"), ran
    if not device.is_emulated:
        again = yield from model.on_device(device, params.arithmetic, progress)
    runners = model.runner, model.on(device), model.on(cpu_device(), torch.float64)
    tensors = cpu.tensors, ran.tensors, again.tensors, exact.tensors
    arithmetic = ARITHMETICS[params.arithmetic]
    outputs = Outputs(*runners, arithmetic.flags, *tensors, ran.trace, cpu.random_layers)

    def work() -> list[Check]:
        fast_path = () if arithmetic.autocast else check_fast_path(outputs)
        return [check for check in (*run_checks(outputs), *fast_path) if not check.passed]

    return (yield from model.kept(("checks", params.arithmetic), device, work, progress))


def unseen_tf32(ran: Pass, arithmetic: str, device: Device) -> list[str]:
    """The operations that may use TF32, and of which ulpscope can't tell whether they do."""
    flags = ARITHMETICS[arithmetic].flags
    return [
        event.name
        for event in ran.trace.events
        if device.has_tf32 and not event.call and getattr(flags, flag_behind(event.name), False)
        if any(each.dtype == torch.float32 for each in event.outputs)
    ]


def half_formats(ran: Pass) -> list[str]:
    made = {layout.dtype for event in ran.trace.events for layout in event.outputs}
    return [name for dtype, name in _HALVES.items() if dtype in made]


def _cause(ran: Pass, use: Tf32Use, tf32_layers: int, params: Any, device: Device) -> str:
    if halves := half_formats(ran):
        return f"Some layers ran in {listed(halves)}, whose 16 bits keep only 2 or 3 digits."
    if use.used:
        return f"{counted(max(tf32_layers, 1), 'layer')} {use.probably}ran in {TF32_IN_BRIEF}."
    if unseen := unseen_tf32(ran, params.arithmetic, device):
        return f"Its {quoted_names(unseen, 2)} may use {TF32_IN_BRIEF}."
    if not device.has_tf32:
        return f"This {device.word} has no {TF32_IN_BRIEF}."
    return f"{'Probably no' if use.guessed else 'No'} layer ran in {TF32_IN_BRIEF}."


def used_tf32(events: list[Event]) -> bool:
    return any(event.used_tf32.value for event in events if event.used_tf32)


def _layers(cpu: Pass, exact: Pass, ran: Pass) -> pd.DataFrame:
    """The error so far, after each layer whose own code computes something."""
    rows = []
    for layer, values in ran.sampled.items():
        truth, on_cpu, events = exact.sampled.get(layer), cpu.sampled.get(layer), ran.events[layer]
        if truth is None or on_cpu is None or not values.shape == truth.shape == on_cpu.shape:
            continue  # the runs took different paths
        if events or not layer.name:
            errors = relative_l2(on_cpu, truth), relative_l2(values, truth)
            has_product = largest_product(events) is not None
            rows.append((layer_label(*layer), *errors, has_product, used_tf32(events)))
    columns = ["layer", "cpu_error", "gpu_error", "has_product", "used_tf32"]
    return pd.DataFrame(rows, columns=columns)
