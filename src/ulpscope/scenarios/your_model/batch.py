"""Does the batch matter? The first sample alone, against the same sample in its batch."""

from dataclasses import replace
from typing import Any

from ulpscope.lab import Device, Progress, Result, Source, Steps, weakest
from ulpscope.lab.distribution import distribution_tables, error_rows, row_of_gaps
from ulpscope.lab.guesses import tf32_use
from ulpscope.nested import tensors_in
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.experiment import failed_checks, three_passes, used_tf32
from ulpscope.scenarios.your_model.passes import Model, Pass
from ulpscope.service.faults import RunError
from ulpscope.text import counted
from ulpscope.traces.values import copied


def batch_size(model: Model, ran: Pass) -> int:
    """The length that the first input and the output both begin with, or else 1."""
    inputs = [x for x in tensors_in(model.runner.inputs) if x.ndim]
    return len(inputs[0]) if inputs and ran.shape[:1] == inputs[0].shape[:1] else 1


def first_sample(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    model, cpu, exact, ran = yield from three_passes(entry, params, device)
    size, provenance = batch_size(model, ran), ran.trace.provenance
    if size == 1:
        return Result(
            "Can't tell: this needs an input and an output whose dimension 0 is a batch.",
            provenance,
        )
    if (yield from failed_checks(model, params, device, cpu, exact, ran)):
        return Result("Can't tell, until the failed check at the top is mended.", provenance)
    inputs = copied(model.runner.inputs, lambda x: x[:1] if x.shape[:1] == (size,) else x)
    single = Model(entry, replace(model.runner, inputs=inputs), (model.identity, "alone"))
    try:
        alone = yield from single.on_device(device, params.arithmetic, Progress(0.7, "Alone"))
    except RunError as error:
        return Result(f"Can't tell: the first sample does not run alone. {error}", provenance)
    if alone.shape != (1, *ran.shape[1:]):
        return Result("Can't tell: alone, the first sample gives another shape.", provenance)
    own = alone.output.flatten()
    truth, in_batch = (each.output.flatten()[: len(own)] for each in (exact, ran))
    rows = error_rows({"Alone": own, f"In its batch of {size}": in_batch}, truth)
    rows.append(row_of_gaps("One against the other", own, in_batch, truth))
    provenance = weakest(provenance, alone.trace.provenance)
    finding = f"The first sample's outputs, alone and in its batch, {rows[2].words}"
    if not rows[2].typical and provenance.source is Source.ESTIMATED:
        finding += " in this estimate"
    counts = [sum(map(used_tf32, each.events.values())) for each in (alone, ran)]
    finding += "."
    if counts[0] != counts[1]:
        probably = max(tf32_use(each.trace, device).probably for each in (alone, ran))
        finding += (
            f" TF32 {probably}ran in {counted(counts[0], 'layer')} alone, and in {counts[1]} in "
            "the batch."
        )
    return Result(finding, provenance, {"batch_gap": rows[2].typical}, distribution_tables(rows))
