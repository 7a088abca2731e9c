"""Should I turn TF32 off? The model in each arithmetic, and what follows from that."""

import math
from dataclasses import dataclass
from typing import Any

import pandas as pd

from ulpscope.analysis.measures import relative_l2
from ulpscope.lab import Device, Progress, Result, Steps, weakest
from ulpscope.lab.guesses import Tf32Use
from ulpscope.lab.timings import BUSY_NOTE, CLEARLY_FASTER
from ulpscope.scenarios.your_model.catalog import Entry
from ulpscope.scenarios.your_model.experiment import half_formats, same_shape, unseen_tf32
from ulpscope.scenarios.your_model.passes import ARITHMETICS
from ulpscope.scenarios.your_model.predictions import count_changed
from ulpscope.scenarios.your_model.study import studied
from ulpscope.service.faults import RunError
from ulpscope.text import counted, listed, number, quoted_names, right_to

_FIGURES = ("error", "changed", "metric", "seconds")
METRIC_DIGITS = 4  # a metric is shown, and compared, to this many
# If a fault touches 3 in n samples, then n samples show it 19 times out of 20.
_RULE_OF_THREE = 3


@dataclass(frozen=True)
class Outcome:
    """One row of the table."""

    error: float
    changed: int | None  # predictions that are not the exact answer's
    metric: float | None
    seconds: float | None
    tf32: Tf32Use
    unseen: list[str]  # operations that may use TF32 unseen


def compare_arithmetics(entry: Entry, params: Any, device: Device) -> Steps[Result]:
    study = yield from studied(entry, params, device)
    model, cpu, exact = study.model, study.cpu, study.exact
    outcomes, sources, notes = {}, [], []
    for done, (name, arithmetic) in enumerate(ARITHMETICS.items()):
        progress, timing = Progress(done / len(ARITHMETICS), arithmetic.label), None
        try:
            ran = yield from model.on_device(device, name, progress)
            if device.is_gpu and not device.is_emulated:
                timing = yield from model.time(device, name, progress)
        except RunError as error:
            if not arithmetic.autocast:
                raise
            notes.append(f"{arithmetic.label} is left out. {error}")
            continue
        yield progress
        output = same_shape(ran.output, exact)
        outcomes[name] = Outcome(
            math.inf if output.isnan().any() else relative_l2(output, exact.output),
            count_changed(output, exact.output) if cpu.predictions else None,
            ran.metric if isinstance(ran.metric, float) else None,
            timing.seconds if timing else None,
            ran.tf32,
            unseen_tf32(ran, name),
        )
        sources.append(ran.trace.provenance)
        if isinstance(ran.metric, str):
            notes.append(ran.metric)
        if timing and timing.busy:
            notes.append(BUSY_NOTE)
        if name == "float32" and (halves := half_formats(ran)):
            notes.append(f"The model itself computes in {listed(halves)}, even in the first row.")

    do_samples_mix = any(check.name == "independent-samples" for check in study.failed)
    samples = 1 if do_samples_mix else cpu.samples
    finding = "Can't tell: the model draws random numbers, which hide what rounding does."
    if not cpu.random_layers:
        finding = advice(outcomes, cpu.predictions, samples, device, cpu.name == "logits")
    rows = {name: {x: getattr(each, x) for x in _FIGURES} for name, each in outcomes.items()}
    figures = {
        f"{name}_{column}": value
        for name, row in rows.items()
        for column, value in row.items()
        if value is not None
    }
    table = pd.DataFrame({"arithmetic": name, **row} for name, row in rows.items())
    table["source"] = [str(each.source) for each in sources]
    return Result(
        finding,
        weakest(*sources[:3]),  # the advice does not rest on the rows for autocast
        {"samples": samples, "predictions": cpu.predictions, **figures},
        {"table": table, "advice": pd.DataFrame({"text": [finding]})},
        notes=tuple(dict.fromkeys(notes)),
    )


def advice(
    outcomes: dict[str, Outcome], predictions: int, samples: int, device: Device, are_logits: bool
) -> str:
    """Unless `are_logits`, it is only assumed that the outputs make predictions."""
    off, defaults, everywhere = (outcomes[name] for name in ("float32", "defaults", "tf32"))
    if not device.has_tf32:
        return f"There is nothing to turn off: this {device.word} has no TF32."
    if off.tf32.used:
        return "Can't tell: the model turns TF32 on by itself, so the fix does not reach it."
    if not math.isfinite(off.error):
        return "Can't tell: the outputs hold NaN or infinity even with TF32 off."
    is_on = defaults.tf32.used or bool(defaults.unseen)
    on = defaults if is_on else everywhere
    if on.unseen and device.is_emulated:
        return f"Can't tell: TF32 is not emulated in {quoted_names(on.unseen, 2)}. Use a real GPU."

    if on.metric is not None and not are_logits:  # the user's own measure beats an assumption
        predictions = 0
    harmless, effects = _effects(off, on, predictions)
    is_faster = None
    if off.seconds and on.seconds:
        is_faster = off.seconds / on.seconds >= CLEARLY_FASTER
        speed = f"{number(off.seconds / on.seconds)} times as fast"
        effects.append(f"it is {speed if is_faster else 'no faster'}")
    basis = f"{samples:,} samples" if samples > 1 else "one input"
    evidence = f"{listed(effects)}. This rests on {basis}"
    are_enough = samples >= 2 * _RULE_OF_THREE
    if harmless and are_enough:
        evidence += f", so up to 1 in {samples // _RULE_OF_THREE:,} others could still change"
    elif harmless:
        evidence += ", which is too little to rely on"
    if predictions and harmless is not None and not are_logits:
        evidence += ". It assumes that the outputs are class scores"
    if not is_on:
        probably = defaults.tf32.probably or ("" if on.tf32.used else on.tf32.probably)
        lead = (
            f"There is {probably}nothing to turn off: with PyTorch's defaults, no "
            "layer of this model uses TF32."
        )
        if not (on.tf32.used or on.unseen):
            return f"{lead} Nor does any when TF32 is allowed everywhere."
        return f"{lead} With TF32 everywhere, {evidence}."
    if is_faster is False or not math.isfinite(on.error):
        return f"Turn it off: with TF32, {evidence}."
    if harmless is None:
        return f"That depends on what the outputs are for. With TF32, {evidence}."
    if harmless:
        return f"{'Leave' if are_enough else 'Probably leave'} it on: {evidence}."
    return f"Turn it off if this matters to you: with TF32, {evidence}."


def _effects(off: Outcome, on: Outcome, predictions: int) -> tuple[bool | None, list[str]]:
    """Whether TF32 did no harm, if a prediction or a metric can say, and what it did."""
    unharmed, effects = [], []
    if predictions and on.changed is not None and off.changed is not None:
        unharmed.append(on.changed <= off.changed)
        effects.append(f"{on.changed or 'none'} of {counted(predictions, 'prediction')} changed")
        if off.changed:
            effects[-1] += f" ({off.changed} did without TF32)"
    if on.metric is not None and off.metric is not None:
        before, after = (number(each, METRIC_DIGITS) for each in (off.metric, on.metric))
        unharmed.append(before == after)
        move = f"goes from {before} to {after}"
        if before == after:
            move = f"stays at {after} (to {METRIC_DIGITS} digits)"
        effects.append(f"your metric {move}")
    if not unharmed or not math.isfinite(on.error):
        return None, [f"the outputs are {right_to(on.error)}"]
    return all(unharmed), effects
