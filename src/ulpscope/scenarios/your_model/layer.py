"""One layer by itself, on the activations that it had on the device."""

from typing import Any

from ulpscope.analysis.walk import layer_label
from ulpscope.lab import Device, Progress, Result, Steps
from ulpscope.lab.distribution import distribution_tables, error_rows
from ulpscope.lab.following import can_follow
from ulpscope.lab.guesses import tf32_use
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.experiment import both_sides
from ulpscope.scenarios.your_model.passes import ARITHMETICS, Pass
from ulpscope.scenarios.your_model.study import studied
from ulpscope.scenarios.your_model.watching import largest_product
from ulpscope.traces.events import Event, ModuleCall, Trace

_MOST_OF_A_LAYER = 2**20  # outputs in one layer's distribution


def _layer_in(ran: Pass, params: Any) -> ModuleCall:
    return next((x for x in ran.sampled if layer_label(*x) == params.layer), ModuleCall(""))


def layers_call(entry: Entry, params: Any, device: Device) -> Steps[Event | None]:
    """The largest matmul or conv of the layer that `params` names."""
    study = yield from studied(entry, params, device)
    if not largest_product(study.ran.events[layer := _layer_in(study.ran, params)]):
        return None
    progress = Progress(0.6, "Running up to that layer")
    return (yield from study.model.call_of(layer, device, params.arithmetic, progress))


def one_layer(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    """The error that its matmul or conv adds, when every side gets the device's inputs."""
    event = yield from layers_call(entry, params, device)
    if not (event and event.run):
        return (yield from _error_so_far(entry, params, device))
    outputs, operands = [], event.operands
    if ARITHMETICS[params.arithmetic].autocast:  # the CPU runs without it
        operands = tuple(x if x is None else x.float() for x in operands)
    for compute in (event.in_float64, event.run, lambda _: event.results):
        yield Progress(0.8, "Running that layer by itself")
        outputs.append(compute(operands)[0].flatten()[:_MOST_OF_A_LAYER])
    yield Progress(0.9, "Comparing")
    exact, on_cpu, on_device = outputs
    rows = error_rows({"CPU": on_cpu, device.series_name: on_device}, exact)
    trace = Trace(device.name, device.is_emulated, events=[event])
    finding = f"This is the error that the layer's largest matmul or conv adds. {both_sides(rows)}"
    if (use := tf32_use(trace, device)).used:
        finding += f" It {use.probably}ran in TF32."
    metrics = {"outputs": event.results[0].numel(), "can_follow": can_follow(event)}
    notes = (f"The call: {event.call}. Each side got the inputs that the {device.word} had.",)
    return Result(finding, trace.provenance, metrics, distribution_tables(rows), notes=notes)


def _error_so_far(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    study = yield from studied(entry, params, device)
    cpu, exact, ran = study.cpu, study.exact, study.ran
    layer = _layer_in(ran, params)
    sides = {"CPU": cpu.sampled[layer], device.series_name: ran.sampled[layer]}
    rows = error_rows(sides, exact.sampled[layer])
    finding = f"This is the layer's error, with all that it inherited. {both_sides(rows)}"
    return Result(finding, ran.trace.provenance, tables=distribution_tables(rows))
