"""Does the batch matter? The first sample alone, against the same sample in its batch."""

from typing import Any

from ulpscope.lab import Device, Result, Source, Steps, weakest
from ulpscope.lab.distribution import distribution_tables, error_rows, row_of_gaps
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.study import studied
from ulpscope.service.faults import RunError
from ulpscope.text import counted


def first_sample(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    study = yield from studied(entry, params, device)
    exact, ran = study.exact, study.ran
    size, provenance = ran.samples, ran.trace.provenance
    if size == 1:
        return Result(
            "Can't tell: this needs 2 or more samples, along dimension 0 of the input and output.",
            provenance,
        )
    if study.failed:
        return Result("Can't tell, since a check at the top failed.", provenance)
    try:
        alone = yield from study.model.alone(size, device, params.arithmetic)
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
    counts = [sum(use.used for use in each.tf32_by_layer.values()) for each in (alone, ran)]
    finding += "."
    if counts[0] != counts[1]:
        probably = alone.tf32.probably or ran.tf32.probably
        finding += (
            f" TF32 {probably}ran in {counted(counts[0], 'layer')} alone, and in {counts[1]} in "
            "the batch."
        )
    return Result(finding, provenance, {"batch_gap": rows[2].typical}, distribution_tables(rows))
