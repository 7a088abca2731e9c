"""One layer by itself, on the activations that it had on the device."""

from typing import Any

from ulpscope.analysis.walk import layer_label
from ulpscope.lab import (
    Device,
    Progress,
    Provenance,
    Result,
    Source,
    Steps,
)
from ulpscope.lab.distribution import distribution_tables, error_rows
from ulpscope.lab.following import can_follow
from ulpscope.lab.guesses import tf32_use
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.experiment import three_passes
from ulpscope.traces.events import Event, ModuleCall, Trace

_MOST_OF_A_LAYER = 2**20  # outputs in one layer's distribution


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
    if not (event and event.run and event.results[0].is_floating_point()):
        return Result("This layer makes no call that can be run again by itself.", provenance)
    outputs = []
    for compute in (event.in_float64, event.run, lambda _: event.results):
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
