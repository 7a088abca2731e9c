"""The model on the CPU, on the device and in float64: its outputs, its layers and its batch."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from ulpscope.analysis.diagnose.bench import Outputs
from ulpscope.analysis.diagnose.checks import check_fast_path, run_checks
from ulpscope.analysis.diagnose.result import Check
from ulpscope.analysis.measures import relative_l2
from ulpscope.analysis.walk import layer_label
from ulpscope.lab import Device, InputError, Progress, Provenance, Result, Source, Steps, cpu_device, weakest
from ulpscope.lab.following import can_follow
from ulpscope.ops.dot.call import DotCall
from ulpscope.lab.distribution import distribution_tables, error_rows, row_of_gaps
from ulpscope.lab.guesses import Tf32Use, guess_notes, tf32_use
from ulpscope.lab.phrases import TF32_IN_BRIEF
from ulpscope.nested import tensors_in
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.passes import ARITHMETICS, Model, Pass, built
from ulpscope.text import counted, listed, listed_layers, quoted_names, right_to
from ulpscope.traces.events import Event, ModuleCall, Trace
from ulpscope.traces.flags import flag_behind
from ulpscope.traces.values import copied

_MOST_OF_A_LAYER = 2**20  # outputs in one layer's distribution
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
    on_device = f"the {device.word} is" if device.is_gpu else "its second run is"
    sentences = [
        *(f"A check failed. {check.text}" for check in failed),
        f"The CPU is {rows[0].words}, and {on_device} {rows[1].words}. "
        + _cause(ran, use, int(layers["used_tf32"].sum()), params, device),
    ]
    if cpu.random_layers:
        sentences[-1] = "Each run draws its own random numbers, so these errors are not rounding."
    if len(ran.tensors) > 1:
        sentences.append(
            f"The model returns {len(ran.tensors)} tensors. This page shows {ran.name!r}."
        )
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


def same_shape(output: Tensor, exact: Pass) -> Tensor:
    if output.shape != exact.output.shape:
        raise InputError(
            f"This model's output is {[*output.shape]} in one run and {[*exact.output.shape]} in "
            "float64, so the two can't be compared."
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
    tensors = (each.tensors for each in (cpu, ran, again, exact))
    arithmetic = ARITHMETICS[params.arithmetic]
    outputs = Outputs(*runners, arithmetic.flags, *tensors, ran.trace, cpu.random_layers)  # type: ignore[call-arg]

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
        return f"The {device.word} computed in {listed(halves)}, with only 2 or 3 digits a number."
    if use.used:
        return f"{counted(max(tf32_layers, 1), 'layer')} {use.probably}ran in {TF32_IN_BRIEF}."
    if unseen := unseen_tf32(ran, params.arithmetic, device):
        return f"Its {quoted_names(unseen, 2)} may use {TF32_IN_BRIEF}."
    if not device.has_tf32:
        return f"This {device.word} has no {TF32_IN_BRIEF}."
    return f"{'Probably no' if use.guessed else 'No'} layer ran in {TF32_IN_BRIEF}."


def _used_tf32(events: list[Event]) -> bool:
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
            has_product = any(isinstance(event.call, DotCall) for event in events)
            rows.append((layer_label(*layer), *errors, has_product, _used_tf32(events)))
    columns = ["layer", "cpu_error", "gpu_error", "has_product", "used_tf32"]
    return pd.DataFrame(rows, columns=columns)


def layers_call(entry: Entry, params: Any, device: Device) -> Steps[Event | None]:
    """The main call of the layer that `params` names."""
    model, _, _, ran = yield from three_passes(entry, params, device)
    layer = next((x for x in ran.events if layer_label(*x) == params.layer), ModuleCall(""))
    progress = Progress(0.6, "Running up to that layer")
    return (yield from model.call_of(layer, device, params.arithmetic, progress))


def one_layer(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    """The error that one call adds, when every side is given the inputs that the device had."""
    event = yield from layers_call(entry, params, device)
    provenance = Provenance(event.source if event else Source.MEASURED, device.name)
    if not (event and event.call and event.results[0].is_floating_point()):
        return Result("This layer makes no call that can be run again by itself.", provenance)
    outputs = []
    for compute in (event.call.in_float64, event.call.run, lambda _: event.results):
        yield Progress(0.8, "Running that layer by itself")
        outputs.append(compute(event.operands)[0].flatten()[:_MOST_OF_A_LAYER])
    yield Progress(0.9, "Comparing")
    exact, on_cpu, on_device = outputs
    rows = error_rows({"CPU": on_cpu, device.series_name: on_device}, exact)
    trace = Trace(device.name, device.is_emulated, events=[event])
    use = tf32_use(trace, device)
    finding = (
        f"Given the same inputs, this layer is {rows[0].words} on the CPU, and {rows[1].words} on "
        f"the {device.word}."
    )
    if use.used:
        finding += f" There it {use.probably}ran in TF32."
    metrics = {"outputs": event.results[0].numel(), "can_follow": can_follow(event)}
    notes = (f"The call: {event.call}.",)
    return Result(finding, provenance, metrics, distribution_tables(rows), notes=notes)


def batch_size(model: Model, ran: Pass) -> int:
    """The length that the first input and the output both begin with, or else 1."""
    inputs = [x for x in tensors_in(model.runner.inputs) if x.ndim]
    return len(inputs[0]) if inputs and ran.output.shape[:1] == inputs[0].shape[:1] else 1


def first_sample(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    """The first sample alone, against the same sample in its batch."""
    model, cpu, exact, ran = yield from three_passes(entry, params, device)
    size, provenance = batch_size(model, ran), ran.trace.provenance
    if size == 1:
        return Result("This input is no batch of several samples, so it can't tell.", provenance)
    if (yield from failed_checks(model, params, device, cpu, exact, ran)):
        return Result("A check at the top failed, so a gap here may not be the batch's.", provenance)
    inputs = copied(model.runner.inputs, lambda x: x[:1] if x.shape[:1] == (size,) else x)
    single = Model(entry, replace(model.runner, inputs=inputs), (model.identity, "alone"))
    alone = yield from single.on_device(device, params.arithmetic, Progress(0.7, "Alone"))
    truth, in_batch = exact.output[:1], ran.output[:1]
    if alone.output.shape != truth.shape:
        return Result("Alone, the first sample gives an output of another shape.", provenance)
    rows = error_rows({"Alone": alone.output, f"In its batch of {size}": in_batch}, truth)
    rows.append(row_of_gaps("One against the other", alone.output, in_batch, truth))
    provenance = weakest(provenance, alone.trace.provenance)
    finding = f"On the {device.word}, the first sample's outputs alone and in its batch {rows[2].words}"
    if not rows[2].typical and provenance.source is Source.ESTIMATED:
        finding += " in this estimate"
    counts = [sum(map(_used_tf32, each.events.values())) for each in (alone, ran)]
    finding += "."
    if counts[0] != counts[1]:
        probably = max(tf32_use(each.trace, device).probably for each in (alone, ran))
        finding += (
            f" TF32 {probably}ran in {counted(counts[0], 'layer')} alone, and in {counts[1]} in "
            "the batch."
        )
    return Result(finding, provenance, {"batch_gap": rows[2].typical}, distribution_tables(rows))
